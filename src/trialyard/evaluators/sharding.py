"""Splits data among a Trainer's processes so that each row of a validation or test counts once."""

import copy
from typing import Any

import pytorch_lightning as pl
import torch
from lightning_fabric.utilities.distributed import DistributedSamplerWrapper
from torch.utils.data import DistributedSampler

from trialyard.evaluators.loaders import Batches


def shard_loaders(trainer: pl.Trainer) -> None:
    """Call it in `setup`. Lightning pads its shards with repeated rows, and shards no `Batches`."""
    if trainer.world_size == 1:
        return
    connector: Any = trainer._data_connector  # no public hook sees a loader with its sampler
    ranks = trainer.distributed_sampler_kwargs or {}
    may_shard = trainer._accelerator_connector.use_distributed_sampler
    seed = trainer.strategy.broadcast(torch.initial_seed() % 2**31)

    def prepare(loader: Any, shuffle: bool, mode: str) -> Any:
        loader = type(connector)._prepare_dataloader(connector, loader, shuffle, mode)
        if isinstance(loader, Batches) and may_shard:
            loader = copy.copy(loader)
            shuffles = loader.shuffle and mode == "train"
            loader.sampler = DistributedSampler(loader.split, shuffle=shuffles, seed=seed, **ranks)
        if mode != "train":
            _remove_padding(loader)
        return loader

    connector._prepare_dataloader = prepare


def _sampler(loader: Any) -> Any:
    own = getattr(loader, "sampler", None)
    return getattr(getattr(loader, "batch_sampler", None), "sampler", own)


def _remove_padding(loader: Any) -> None:
    """Where exact shards are unsafe, each process scores every row, which leaves means and R²."""
    sampler = _sampler(loader)
    if type(sampler) not in (DistributedSampler, DistributedSamplerWrapper):
        return
    rows, size = len(sampler.dataset), loader.batch_size
    fewest, extra = divmod(rows, sampler.num_replicas)
    if not (
        type(sampler) is DistributedSampler  # a wrapped one may draw differently in each process
        and size
        and not getattr(loader, "drop_last", False)
        and fewest >= 2  # as R² needs
        and (not extra or fewest % size)  # else some process would wait for another's last batch
    ):
        sampler.num_replicas, sampler.rank = 1, 0
    sampler.total_size = rows
    sampler.num_samples = len(range(sampler.rank, rows, sampler.num_replicas))


def _first_sampler(loaders: Any) -> Any:
    return _sampler(loaders[0] if isinstance(loaders, list | tuple) else loaders)


def is_sharded(loaders: Any) -> bool:
    """Whether each process gets only a part of the first loader."""
    return getattr(_first_sampler(loaders), "num_replicas", 1) > 1


def repeated_rows(loaders: Any) -> int:
    """How many rows of the first loader are padding."""
    sampler = _first_sampler(loaders)
    is_padded = isinstance(sampler, DistributedSampler)
    return max(0, sampler.total_size - len(sampler.dataset)) if is_padded else 0


def row_weight(trainer: pl.Trainer, rows: int) -> int:
    """The `batch_size` to log. Lightning takes its mean over the processes, and rounds it down."""
    return rows * trainer.world_size


def gather(value: Any) -> list[Any]:
    """What each process passed."""
    values = [None] * torch.distributed.get_world_size()
    torch.distributed.all_gather_object(values, value)
    return values
