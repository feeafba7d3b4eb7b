"""Splits data among a Trainer's processes so that each row of a validation or test counts once."""

import copy
from typing import Any

import pytorch_lightning as pl
import torch
from torch.utils.data import DistributedSampler

from trialyard.evaluators.hooks.shards import is_plain, remove_padding, sampler_of, unshard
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


def _remove_padding(loader: Any) -> None:
    """Where exact shards are unsafe, each process scores every row, which leaves means and R²."""
    if not is_plain(sampler := sampler_of(loader)):
        return
    rows, size = len(sampler.dataset), loader.batch_size
    fewest, extra = divmod(rows, sampler.num_replicas)
    if (
        type(sampler) is DistributedSampler  # a wrapped one may draw differently in each process
        and size
        and not getattr(loader, "drop_last", False)
        and fewest >= 2  # as R² needs
        and (not extra or fewest % size)  # else some process would wait for another's last batch
    ):
        remove_padding(sampler)
    else:
        unshard(sampler)


def is_sharded(loaders: Any) -> bool:
    """Whether each process gets only a part of the first loader."""
    first = loaders[0] if isinstance(loaders, list | tuple) else loaders
    return getattr(sampler_of(first), "num_replicas", 1) > 1


def row_weight(trainer: pl.Trainer, rows: int) -> int:
    """The `batch_size` to log. Lightning takes its mean over the processes, and rounds it down."""
    return rows * trainer.world_size
