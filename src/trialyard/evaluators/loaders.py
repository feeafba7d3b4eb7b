"""An evaluator's data: its loaders, what is in their batches, and how processes share them."""

import copy
import hashlib
import inspect
import math
from collections.abc import Iterator, Mapping, Sized
from typing import Any, NamedTuple

import nni
import numpy as np
import pytorch_lightning as pl
import torch
from torch import Tensor, nn
from torch.utils import data as torch_data
from torch.utils.data import DistributedSampler

from trialyard.core.errors import InputError, suggest
from trialyard.data import load
from trialyard.data.splits import AUGMENTATIONS, Batch, data_identity
from trialyard.evaluators.ranks import is_plain, remove_padding, sampler_of, unshard
from trialyard.models.bundles.networks.metadata import unwrap_model

TARGET_KEYS = ("label", "labels", "target", "targets", "y")


@nni.trace
class Batches:
    """One split of `trialyard.data.load(dataset)`. It reaches a trial as these few arguments."""

    def __init__(
        self,
        dataset: str,
        split: str,
        batch_size: int,
        size: int | None = None,
        shuffle: bool = False,
        augmentation: str = "none",
    ) -> None:
        self.data = data = load(dataset, size=size)
        self.split, self.classes = getattr(data, split), data.classes
        self.data_identity = f"{data_identity(data)} at {'x'.join(map(str, data.shape))}"
        self.batch_size, self.shuffle, self.augmentation = batch_size, shuffle, augmentation
        self.sampler: torch_data.DistributedSampler | None = None  # on several devices
        self.batch_sampler = None  # Lightning expects it of whatever has a sampler

    def __len__(self) -> int:
        return math.ceil(len(self.sampler or self.split) / self.batch_size)

    def __iter__(self) -> Iterator[Batch]:
        order = None
        if self.sampler:
            order = torch.tensor(list(self.sampler))
        elif self.shuffle:
            order = torch.randperm(len(self.split))
        for inputs, targets in self.split.batches(self.batch_size, order):
            yield AUGMENTATIONS[self.augmentation](inputs, torch.default_generator), targets


def as_loaders(data: Any, batch_size: int, shuffle: bool = False) -> Any:
    """Put a DataLoader around each data set, and leave loaders as they are."""
    if isinstance(data, list | tuple):
        return [as_loaders(one, batch_size, shuffle) for one in data]
    if isinstance(data, torch_data.Dataset):
        shuffle = shuffle and not isinstance(data, torch_data.IterableDataset)
        return torch_data.DataLoader(data, batch_size, shuffle)
    return data


def identity_of(train: Any, validation: Any) -> str | None:
    """Return a text that differs between data sets, as far as is known without loading them."""
    if isinstance(validation, Batches):
        return validation.data_identity
    if validation is None:  # a data module has them
        return None
    return f"{_describe(train)} and {_describe(validation)}"


def _describe(source: Any) -> str:
    if isinstance(source, list | tuple):
        return ", ".join(map(_describe, source))
    if isinstance(source, torch_data.DataLoader):
        chosen = getattr(source.sampler, "indices", None)
        return _describe(source.dataset) + ("" if chosen is None else f" at {_digest(chosen)}")
    if isinstance(source, torch_data.Subset):
        return f"{_describe(source.dataset)} at {_digest(source.indices)}"
    name = getattr(source, "data_identity", type(source).__name__)
    if isinstance(source, torch_data.TensorDataset):
        name += f" {_digest(*source.tensors)}"
    if isinstance(source, Sized) and not isinstance(source, Batches):
        name += f" of {len(source)}"
    return name


def _digest(*columns: Any) -> str:
    """Return a hash of a few hundred evenly spaced rows."""
    digest = hashlib.sha256()
    for column in columns:
        rows = torch.as_tensor(column[:: max(1, len(column) // 256)])
        digest.update(rows.detach().cpu().to_dense().double().numpy().tobytes())
    return digest.hexdigest()[:8]


def count_classes(*sources: Any) -> int | None:
    """Return the number of classes, if every source can tell without reading its examples."""
    flat = [one for some in sources for one in (some if isinstance(some, list) else [some])]
    counts = [_classes_of(source) for source in flat if source is not None]
    return max(filter(None, counts)) if counts and all(counts) else None


def _classes_of(source: Any) -> int | None:
    if isinstance(source, torch_data.DataLoader):
        relabels = source.collate_fn is not torch_data.default_collate
        return None if relabels else _classes_of(source.dataset)
    if isinstance(source, torch_data.TensorDataset):
        labels = source.tensors[-1]
        is_labels = 0 < labels.numel() == len(labels) and not labels.is_floating_point()
        return max(2, int(labels.max()) + 1) if is_labels else None
    if getattr(source, "target_transform", None) is not None:
        return None
    if isinstance(count := getattr(source, "num_classes", None), int):
        return count
    classes = getattr(source, "classes", None)
    return len(classes) if isinstance(classes, list | tuple | np.ndarray) else None


class Unpacked(NamedTuple):
    """A batch as the model's arguments and the targets."""

    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    targets: Tensor


def unpack(batch: Any, model: nn.Module, target: str | None) -> Unpacked:
    """Unpack a batch that is a pair or a dict. `target` is a dict's key for the targets."""
    if isinstance(batch, tuple | list) and len(batch) == 2:
        return Unpacked((batch[0],), {}, batch[1])
    if not isinstance(batch, Mapping):
        raise InputError("each batch must be a pair of inputs and targets, or a dict")
    inputs = dict(batch)
    targets = inputs.pop(_target_key(list(inputs), target))
    parameters = inspect.signature(unwrap_model(model).forward).parameters
    if named := [key for key in inputs if key in parameters]:
        if any(one.kind is one.VAR_KEYWORD for one in parameters.values()):
            named += [key for key in inputs if isinstance(inputs[key], Tensor)]
        if set(named) != {next(iter(parameters))}:
            return Unpacked((), {key: inputs[key] for key in named}, targets)
    # One argument goes by position, as a bundle passes it.
    keys = named[:1] or [key for key, value in inputs.items() if isinstance(value, Tensor)]
    if len(keys) != 1:
        raise InputError(
            f"cannot tell which of the batch's keys {list(inputs)} the model takes; name the "
            "parameters of its forward after them, or let the data yield (inputs, targets)"
        )
    return Unpacked((inputs[keys[0]],), {}, targets)


def _target_key(keys: list[str], target: str | None) -> str:
    if target is not None:
        if target not in keys:
            raise InputError(f"the batch has no key {target!r}; {suggest(target, keys)}")
        return target
    usual = [key for key in keys if key in TARGET_KEYS]
    if len(usual) != 1:
        raise InputError(
            f"cannot tell which of the batch's keys {keys} holds the targets; name it with target="
        )
    return usual[0]


def shard_loaders(trainer: pl.Trainer) -> None:
    """Shard the loaders so that each validation or test row counts once. Call it in `setup`.

    Lightning pads its shards with repeated rows, and does not shard `Batches`.
    """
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
    """Make the shards exact. Where that is unsafe, let each process score every row."""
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
    """Return whether each process gets only a part of the first loader."""
    first = loaders[0] if isinstance(loaders, list | tuple) else loaders
    return getattr(sampler_of(first), "num_replicas", 1) > 1


def row_weight(trainer: pl.Trainer, rows: int) -> int:
    """Return the `batch_size` to log, which Lightning averages over processes and rounds down."""
    return rows * trainer.world_size
