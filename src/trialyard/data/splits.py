"""What `load` returns, and how batches are cut from it."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from trialyard.data.cache import ImageFiles

Batch = tuple[Tensor, Tensor]


class File(NamedTuple):
    path: str
    name: str  # as its owner knows it: below the folder, or as the table has it


@dataclass(frozen=True)
class Split:
    """Examples as they are stored. Batches come out as floats of `shape`, pixels in 0..1."""

    inputs: Tensor | ImageFiles
    targets: Tensor
    shape: tuple[int, ...]
    files: Sequence[File] = field(default=(), repr=False)  # a named data set has none

    def __len__(self) -> int:
        return len(self.targets)

    def tensors(self) -> Batch:
        """The whole split as one batch, in memory of its own."""
        return next(self.batches(len(self)))

    def batches(self, size: int, order: Tensor | None = None) -> Iterator[Batch]:
        """Cut batches of `size` examples, by the indices in `order` or else as stored."""
        device = self.targets.device
        order = torch.arange(len(self)) if order is None else order
        chunks = order.to(device).split(size)
        stored = self.inputs
        if isinstance(stored, ImageFiles):
            inputs = (pixels.to(device) for pixels in stored.stream(order.split(size)))
        else:
            inputs = (stored.index_select(0, chunk) for chunk in chunks)
        for chunk, batch in zip(chunks, inputs, strict=True):
            yield self._as_floats(batch), self.targets.index_select(0, chunk)

    def to(self, device: torch.device) -> "Split":
        inputs = self.inputs if isinstance(self.inputs, ImageFiles) else self.inputs.to(device)
        return replace(self, inputs=inputs, targets=self.targets.to(device))

    def _as_floats(self, batch: Tensor) -> Tensor:
        if batch.dtype == torch.uint8:
            batch = batch.float().div_(255)
        if batch.shape[1:] != self.shape:
            shrinks = batch.shape[-1] > self.shape[-1]
            batch = functional.interpolate(
                batch, self.shape[1:], mode="bilinear", antialias=shrinks
            )
        return batch


@dataclass(frozen=True)
class Data:
    """A data set. `classes` is empty where the target is a number, and `test` may be missing."""

    name: str
    classes: tuple[str, ...]
    train: Split
    validation: Split
    test: Split | None = None
    _contents: str | None = field(default=None, repr=False)  # of a folder, whose name is its path
    _unreadable: tuple[str, ...] = field(default=(), repr=False)

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of one input: channels, height and width for images."""
        return self.train.shape

    @property
    def outputs(self) -> int:
        return len(self.classes) or self.train.targets.shape[1]


def data_identity(data: Data) -> str:
    """Words that differ between two data sets, and stay the same when a folder moves."""
    return data._contents or data.name


def unreadable_images(data: Data) -> tuple[str, ...]:
    """A line for each image that was left out, which names it and says why."""
    return data._unreadable
