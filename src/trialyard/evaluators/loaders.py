"""What an evaluator is given as data, and what it can learn from that before training."""

import hashlib
import math
from collections.abc import Iterator, Sized
from typing import Any

import nni
import numpy as np
import torch
from torch.utils import data as torch_data

from trialyard.data import load
from trialyard.data.augment import AUGMENTATIONS
from trialyard.data.splits import Batch, identify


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
        self.data_identity = f"{identify(data)} at {'x'.join(map(str, data.shape))}"  # for resumes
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
    """Put a loader around each data set, and leave loaders as they are."""
    if isinstance(data, list | tuple):
        return [as_loaders(one, batch_size, shuffle) for one in data]
    if isinstance(data, torch_data.Dataset):
        shuffle = shuffle and not isinstance(data, torch_data.IterableDataset)
        return torch_data.DataLoader(data, batch_size, shuffle)
    return data


def identity_of(train: Any, validation: Any) -> str | None:
    """Words that differ between two data sets, as far as is known without loading an example."""
    if isinstance(validation, Batches):
        return validation.data_identity
    if validation is None:  # a data module has them
        return None
    return f"{_described(train)} and {_described(validation)}"


def _described(source: Any) -> str:
    if isinstance(source, list | tuple):
        return ", ".join(map(_described, source))
    if isinstance(source, torch_data.DataLoader):
        chosen = getattr(source.sampler, "indices", None)
        return _described(source.dataset) + ("" if chosen is None else f" at {_digest(chosen)}")
    if isinstance(source, torch_data.Subset):
        return f"{_described(source.dataset)} at {_digest(source.indices)}"
    name = getattr(source, "data_identity", type(source).__name__)
    if isinstance(source, torch_data.TensorDataset):
        name += f" {_digest(*source.tensors)}"
    if isinstance(source, Sized) and not isinstance(source, Batches):
        name += f" of {len(source)}"
    return name


def _digest(*columns: Any) -> str:
    """Of some hundred rows, evenly spaced."""
    digest = hashlib.sha256()
    for column in columns:
        rows = torch.as_tensor(column[:: max(1, len(column) // 256)])
        digest.update(rows.detach().cpu().to_dense().double().numpy().tobytes())
    return digest.hexdigest()[:8]


def count_classes(*sources: Any) -> int | None:
    """How many classes the data has, if every source can say so without reading its examples."""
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
