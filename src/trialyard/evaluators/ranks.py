"""Turns what a user's module logs in several processes into metrics of all rows, each once.

Lightning gives each process a shard, fills the shards with repeated rows, and leaves each with its
own metrics. Here, shards that need no filling stay, and their metrics are combined. Otherwise every
process scores all rows: shards of unequal length would hang a module that gathers its outputs.
"""

import enum
import math
from typing import Any, NamedTuple

import pytorch_lightning as pl
import torch
from torch.utils.data import DistributedSampler
from torchmetrics import Metric

# Relative, since a sweep also loads this module in a Python that lacks trialyard.
from .trainer_state import by_name, numbers_logged


class Sharding(enum.Enum):
    """Which rows of a validation or test each process gets."""

    ALL = enum.auto()
    SHARD = enum.auto()
    UNEVEN = enum.auto()  # the script's own sampler repeats or drops some
    UNKNOWN = enum.auto()  # as from a stream, which may or may not divide itself


class RankValue(NamedTuple):
    """What one process logged under one name."""

    value: float
    reduction: str | None = None  # mean, sum, max or min; None if the parts cannot be combined
    weight: float = 1
    is_from_hook: bool = False  # computed by the module's own code once the batches were done


class AllRows(pl.Callback):
    """Combines the processes' metrics. It runs first, so that other callbacks see its results."""

    def __init__(self, trainer: Any) -> None:
        self._evaluated: dict[str, float | str] = {}  # a value, or why there is none
        self._samplers: dict[str, list[DistributedSampler]] = {}  # by stage
        self._unsharded: set[str] = set()  # stages
        self._unsynced: list[Metric] = []
        self._weights: dict[str, torch.Tensor] = {}  # of the means, by Lightning's key
        self._rows = Sharding.UNKNOWN
        self._exchanges_before, self._has_exchanged = 0, False
        self._watch(trainer)

    @classmethod
    def of(cls, trainer: Any) -> "AllRows":
        """Return the Trainer's own instance. The first call must come from a `setup` hook."""
        if not any(isinstance(callback, cls) for callback in trainer.callbacks):
            trainer.callbacks = [cls(trainer), *trainer.callbacks]
        return next(callback for callback in trainer.callbacks if isinstance(callback, cls))

    def read(self, trainer: Any) -> tuple[dict[str, float], dict[str, str]]:
        """Return the metrics, and why any other cannot be known. Every process must call it."""
        logged = numbers_logged(trainer)
        trained = by_name(trainer.fit_loop.epoch_loop._results)
        own = {
            name: RankValue(
                value, _training_reduction(trained[name][1]) if name in trained else None
            )
            for name, value in logged.items()
            if name not in self._evaluated or (trainer.training and name in trained)
        }
        everywhere = {name for names in gather(list(logged)) for name in names}
        found = {name: one for name, one in self._evaluated.items() if name in everywhere}
        for name, parts in _gather_parts(own).items():
            found[name] = _combine(name, parts, Sharding.SHARD, has_exchanged=False)
        return (
            {name: one for name, one in found.items() if not isinstance(one, str)},
            {name: one for name, one in found.items() if isinstance(one, str)},
        )

    def _watch(self, trainer: Any) -> None:
        """Wrap the Trainer: no public hook sees a sampler, or follows the module's hook."""
        data_connector, logger_connector = trainer._data_connector, trainer._logger_connector
        prepare, end_epoch = data_connector._prepare_dataloader, logger_connector.on_epoch_end

        def prepare_without_padding(loader: Any, shuffle: bool, mode: Any) -> Any:
            loader = prepare(loader, shuffle, mode)
            if mode.evaluating or mode == "sanity_check":
                self._avoid_padding(loader, mode.dataloader_prefix)
            return loader

        def note_exchanges() -> None:
            self._has_exchanged |= _collective_calls() != self._exchanges_before
            if not trainer.training:
                self._spare_from_syncing(trainer)
            end_epoch()

        data_connector._prepare_dataloader = prepare_without_padding
        logger_connector.on_epoch_end = note_exchanges

    def _avoid_padding(self, loader: Any, stage: str) -> None:
        if not is_plain(sampler := sampler_of(loader)):
            return
        self._samplers.setdefault(stage, []).append(sampler)
        if len(sampler.dataset) % sampler.num_replicas or getattr(loader, "drop_last", False):
            self._unsharded.add(stage)
        if stage in self._unsharded:  # all its loaders, since one metric may span them
            for one in self._samplers.pop(stage):
                unshard(one)

    def on_validation_start(self, trainer: Any, pl_module: Any) -> None:
        self._rows, self._has_exchanged = _rows_of(trainer), False
        if self._rows is Sharding.ALL:  # synchronised, they would count each row once a process
            metrics = (one for one in pl_module.modules() if isinstance(one, Metric))
            self._unsynced = [metric for metric in metrics if metric.sync_on_compute]
            self._set_syncing(False)

    def on_validation_batch_start(self, *_: Any, **__: Any) -> None:
        self._exchanges_before = _collective_calls()

    def on_validation_batch_end(
        self,
        trainer: Any,
        pl_module: Any,
        outputs: Any,
        batch: Any,
        batch_idx: int,
        dataloader_idx: int = 0,
    ) -> None:
        if batch_idx:  # in the first batch, DDP itself shares the model's buffers
            self._has_exchanged |= _collective_calls() != self._exchanges_before
        self._spare_from_syncing(trainer)
        # `sync_dist` will overwrite these with their mean over the processes, rounded down.
        for key, item in trainer._results.valid_items():
            if hasattr(item, "cumulated_batch_size"):
                self._weights[key] = item.cumulated_batch_size.clone()

    def on_validation_epoch_end(self, trainer: Any, pl_module: Any) -> None:
        self._exchanges_before = _collective_calls()

    def on_validation_end(self, trainer: Any, pl_module: Any) -> None:
        logged = numbers_logged(trainer)
        own = {
            name: _part(item, self._weights.get(key))
            for name, (key, item) in by_name(trainer._results).items()
            if name in logged and item.meta.on_epoch and not item.has_reset
        }
        parts = _gather_parts(own)
        found = {
            name: _combine(name, parts[name], self._rows, self._has_exchanged) for name in parts
        }
        self._evaluated |= found
        self._set_syncing(True)
        self._unsynced, self._weights = [], {}
        if trainer.sanity_checking and self._rows is Sharding.SHARD and not self._has_exchanged:
            from_hooks = any(part.is_from_hook for some in parts.values() for part in some)
            if from_hooks or any(isinstance(one, str) for one in found.values()):
                self._unsharded.add("val")  # the module knows only the rows that it is given

    def on_sanity_check_end(self, trainer: Any, pl_module: Any) -> None:
        if "val" in self._unsharded and self._rows is not Sharding.ALL:
            trainer.fit_loop.epoch_loop.val_loop._combined_loader = None  # so it is prepared anew

    on_test_start, on_test_end = on_validation_start, on_validation_end
    on_test_batch_start, on_test_batch_end = on_validation_batch_start, on_validation_batch_end
    on_test_epoch_end = on_validation_epoch_end

    def _spare_from_syncing(self, trainer: Any) -> None:
        """Turn off `sync_dist`, which would multiply a sum that already has all rows."""
        if self._rows is Sharding.ALL:
            for item in trainer._results.values():
                item.meta.sync._fn = item.meta.sync.no_op

    def _set_syncing(self, syncs: bool) -> None:
        for metric in self._unsynced:
            metric.sync_on_compute = metric._to_sync = syncs


def _collective_calls() -> int:
    """Return how many collective calls, such as `all_gather`, this process has made."""
    world: Any = torch.distributed.group.WORLD
    return world._get_sequence_number_for_group()


def _rows_of(trainer: Any) -> Sharding:
    samplers = [sampler_of(loader) for loader in trainer._active_loop._combined_loader.flattened]
    if not all(isinstance(sampler, DistributedSampler) for sampler in samplers):
        return Sharding.UNKNOWN
    kinds, shards = set(), gather([len(sampler) for sampler in samplers])
    for sampler, lengths in zip(samplers, zip(*shards, strict=True), strict=True):
        if sampler.num_replicas == 1:
            kinds.add(Sharding.ALL)
        elif sum(lengths) == len(sampler.dataset):
            kinds.add(Sharding.SHARD)
        else:
            return Sharding.UNEVEN
    return kinds.pop() if len(kinds) == 1 else Sharding.UNKNOWN


def _is_per_batch(item: Any) -> bool:
    return "_step" in item.meta.fx or "_batch_" in item.meta.fx


def _part(item: Any, weight: torch.Tensor | None) -> RankValue:
    """Read an accumulator, which holds this process's rows alone even with `sync_dist`."""
    meta = item.meta
    if not item.is_tensor:  # a torchmetrics object, which combines its own state
        return RankValue(float(item.compute()))
    value, rows = float(item.value), 1.0
    if meta.is_mean_reduction:
        rows = float(item.cumulated_batch_size if weight is None else weight)
        value = value / rows if rows else math.nan
    # A mean of the shards' finished values, such as their AUCs, is not that of all rows.
    combines = _is_per_batch(item) or (meta.sync.should and not meta.is_mean_reduction)
    reduction = meta.reduce_fx.__name__ if combines and not meta.sync.rank_zero_only else None
    return RankValue(value, reduction, rows, is_from_hook=not _is_per_batch(item))


def _training_reduction(item: Any) -> str | None:
    """Return how to combine a training metric. All processes have equal batches."""
    if not _is_per_batch(item):
        return None
    is_own = item.is_tensor and not item.meta.sync.should
    return item.meta.reduce_fx.__name__ if is_own else "mean"


def _gather_parts(own: dict[str, RankValue]) -> dict[str, list[RankValue]]:
    parts: dict[str, list[RankValue]] = {}
    for process in gather(own):
        for name, part in process.items():
            parts.setdefault(name, []).append(part)
    return parts


def _combine(name: str, parts: list[RankValue], rows: Sharding, has_exchanged: bool) -> float | str:
    """Return the metric of all rows, or a sentence that says why it cannot be known."""
    first, values = parts[0], [part.value for part in parts]
    processes = torch.distributed.get_world_size()
    if rows is Sharding.UNEVEN:
        return (
            f"the loader's own sampler repeats or drops rows among the {processes} processes, so "
            f"{name} is not that of all rows; remove the sampler, or use one device"
        )
    if rows is Sharding.ALL:
        if first.is_from_hook and has_exchanged:
            return (
                f"the module gathers {name} from {processes} processes whose rows cannot be shared "
                f"equally, so some would count twice; log a torchmetrics object, use a number of "
                f"rows that {processes} divides, or use one device"
            )
        return first.value
    if len(parts) < processes:
        if first.is_from_hook and has_exchanged:
            return first.value
    elif first.reduction == "mean":
        return sum(part.value * part.weight for part in parts) / sum(part.weight for part in parts)
    elif first.reduction in ("max", "min"):
        return float(getattr(torch.tensor(values, dtype=torch.float64), first.reduction)())
    elif first.reduction == "sum":
        if rows is Sharding.SHARD:
            return sum(values)
        return (
            f"{name} is a sum, and it is unknown whether the {processes} processes read the same "
            "rows; log a mean, or use one device"
        )
    elif all(math.isnan(one) or math.isclose(one, first.value, rel_tol=1e-6) for one in values):
        return sum(values) / processes if any(map(math.isnan, values)) else first.value
    return (
        f"{name} covers only the rows of one of the {processes} processes; log it for each batch "
        "in every process, or as a torchmetrics object, or use one device"
    )


def sampler_of(loader: Any) -> Any:
    own = getattr(loader, "sampler", None)
    return getattr(getattr(loader, "batch_sampler", None), "sampler", own)


def is_plain(sampler: Any) -> bool:
    """Return whether `sampler` is torch's DistributedSampler, or Lightning's wrapper of one."""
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
    """Return the `value` of each process."""
    values = [None] * torch.distributed.get_world_size()
    torch.distributed.all_gather_object(values, value)
    return values
