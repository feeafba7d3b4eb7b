"""The data sets that `load` returns, and the batches that are cut from them and augmented."""

from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from trialyard.data.image_files import read_image


@dataclass(frozen=True)
class Augmentation:
    """Random shifts, horizontal flips and random erasing, drawn for each image of a batch."""

    shift: float = 0  # move each image by up to this share of its side
    flip: bool = False  # mirror half of them
    erase: float = 0  # cover a patch of each, of this share of its sides, with its mean colour

    def __call__(self, images: Tensor, generator: torch.Generator) -> Tensor:
        if self.shift or self.flip:
            images = self._shift_and_flip(images, generator)
        return self._erase(images, generator) if self.erase else images

    def _erase(self, images: Tensor, generator: torch.Generator) -> Tensor:
        def covered(side: int) -> Tensor:
            centres = torch.rand(len(images), 1, generator=generator) * side - 0.5
            near = (torch.arange(side) - centres).abs() < self.erase * side / 2
            return near.to(images.device, non_blocking=images.is_cuda)

        rows, columns = map(covered, images.shape[2:])
        patch = rows[:, None, :, None] & columns[:, None, None, :]
        return torch.where(patch, images.mean((2, 3), keepdim=True), images)

    def _shift_and_flip(self, images: Tensor, generator: torch.Generator) -> Tensor:
        count, channels, height, width = images.shape

        def shifted(side: int) -> Tensor:
            reach = max(1, int(side * self.shift)) if self.shift else 0
            shifts = torch.randint(-reach, reach + 1, (count, 1), generator=generator)
            return (torch.arange(side) + shifts).clamp_(0, side - 1)  # the edge fills the gap

        rows, columns = shifted(height), shifted(width)
        if self.flip:
            mirrored = torch.rand(count, 1, generator=generator) < 0.5
            columns = torch.where(mirrored, columns.flip(1), columns)
        # A blocking copy would wait for the GPU to finish the step before.
        rows, columns = (x.to(images.device, non_blocking=images.is_cuda) for x in (rows, columns))
        picks = (rows[:, :, None] * width + columns[:, None, :]).view(count, 1, -1)
        return images.flatten(2).gather(2, picks.expand(-1, channels, -1)).view(images.shape)


AUGMENTATIONS = {
    "none": Augmentation(),
    "shift": Augmentation(1 / 8),
    "shift_flip": Augmentation(1 / 8, flip=True),
}


Batch = tuple[Tensor, Tensor]


@dataclass(frozen=True)
class ImageFiles:
    """Images that are too many for memory, and are decoded from their files batch by batch."""

    paths: Sequence[str]
    shape: tuple[int, ...]

    def stream(self, chunks: Iterable[Tensor]) -> Iterator[Tensor]:
        """Yield the images at each chunk of indices, decoding one chunk ahead."""
        with ThreadPoolExecutor(torch.get_num_threads()) as pool:
            ahead = None
            for chunk in chunks:
                ready = ahead
                ahead = pool.map(lambda i: read_image(self.paths[i], self.shape), chunk.tolist())
                if ready is not None:
                    yield torch.from_numpy(np.stack(list(ready)))
            if ahead is not None:
                yield torch.from_numpy(np.stack(list(ahead)))


class File(NamedTuple):
    """An image file of a split."""

    path: str
    name: str  # its path below the folder, or the table's cell


@dataclass(frozen=True)
class Split:
    """The training, validation or test examples of a data set.

    ``len(split)`` is the number of examples. Batches are float32, and pixels lie in 0..1.

    Attributes
    ----------
    inputs : Tensor or ImageFiles
        The inputs as they are stored, which may be as bytes or at another size.
    targets : Tensor
        A class index for each example, or a column of numbers.
    shape : tuple of int
        The shape of one input in a batch.
    files : sequence of File
        The file of each image. It is empty for a named data set.

    Examples
    --------
    >>> from trialyard.data import load
    >>> inputs, targets = next(load("digits").train.batches(32))
    >>> inputs.shape, targets.shape
    (torch.Size([32, 1, 8, 8]), torch.Size([32]))
    """

    inputs: Tensor | ImageFiles
    targets: Tensor
    shape: tuple[int, ...]
    files: Sequence[File] = field(default=(), repr=False)  # a named data set has none

    def __len__(self) -> int:
        return len(self.targets)

    def tensors(self) -> Batch:
        """Return the whole split as one batch.

        Returns
        -------
        inputs, targets : Tensor
            Copies, which may be changed without changing the split.
        """
        return next(self.batches(len(self)))

    def batches(self, size: int, order: Tensor | None = None) -> Iterator[Batch]:
        """Iterate over the split in batches.

        Parameters
        ----------
        size : int
            The number of examples in a batch. The last batch may have fewer.
        order : Tensor, optional
            The indices of the examples to take. By default, all are taken as they are stored.

        Yields
        ------
        inputs, targets : Tensor
            One batch, on the split's device.
        """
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
        """Return the split with its tensors on another device.

        Parameters
        ----------
        device : torch.device
            Where the tensors go. Images that stay in their files move batch by batch.

        Returns
        -------
        Split
        """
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
    """A data set, as `load` returns it.

    Attributes
    ----------
    name : str
        The name of a named data set, or the absolute path of a folder.
    classes : tuple of str
        The class names, by index. It is empty if the target is a number.
    train, validation : Split
        The examples to learn from, and those to choose a model by.
    test : Split or None
        The examples for a final score, if the data set has any.

    Examples
    --------
    >>> from trialyard.data import load
    >>> data = load("diabetes")
    >>> data.shape, data.classes, data.outputs, data.test
    ((10,), (), 1, None)
    """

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
        """The number of outputs that a network needs: one for each class or numeric target."""
        return len(self.classes) or self.train.targets.shape[1]


def data_identity(data: Data) -> str:
    """Return a text that differs between data sets, and stays the same when a folder moves."""
    return data._contents or data.name


def unreadable_images(data: Data) -> tuple[str, ...]:
    """Return a line for each image that was left out, which names it and says why."""
    return data._unreadable
