"""The samplers that divide a loader's rows among a Trainer's processes."""

from typing import Any

import torch


def sampler_of(loader: Any) -> Any:
    own = getattr(loader, "sampler", None)
    return getattr(getattr(loader, "batch_sampler", None), "sampler", own)


def is_plain(sampler: Any) -> bool:
    """Whether it is torch's DistributedSampler, or the wrapper of either Lightning package."""
    kind = type(sampler)
    is_wrapper = kind.__name__ == "DistributedSamplerWrapper" and "lightning" in kind.__module__
    return kind is torch.utils.data.DistributedSampler or is_wrapper


def remove_padding(sampler: Any) -> None:
    """Make a plain sampler repeat no row, which leaves some shards a row shorter."""
    sampler.total_size = rows = len(sampler.dataset)
    sampler.num_samples = len(range(sampler.rank, rows, sampler.num_replicas))


def unshard(sampler: Any) -> None:
    """Make a plain sampler give all rows to this process."""
    sampler.num_replicas, sampler.rank = 1, 0
    remove_padding(sampler)


def gather(value: Any) -> list[Any]:
    """What each process passed."""
    values = [None] * torch.distributed.get_world_size()
    torch.distributed.all_gather_object(values, value)
    return values
