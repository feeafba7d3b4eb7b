"""Data augmentation, applied to a whole batch at once on its device."""

from dataclasses import dataclass

import torch
from torch import Tensor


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
