"""Augmentation of a whole batch at once, on its device."""

import torch
from torch import Tensor


def augment(
    images: Tensor, generator: torch.Generator, *, flip: bool, shift: float = 1 / 8
) -> Tensor:
    """Move each image by up to `shift` of its side, and with `flip` mirror half of them."""
    count, channels, height, width = images.shape

    def shifted(side: int) -> Tensor:
        reach = max(1, int(side * shift)) if shift else 0
        shifts = torch.randint(-reach, reach + 1, (count, 1), generator=generator)
        return (torch.arange(side) + shifts).clamp_(0, side - 1)  # the edge fills the gap

    rows, columns = shifted(height), shifted(width)
    if flip:
        mirrored = torch.rand(count, 1, generator=generator) < 0.5
        columns = torch.where(mirrored, columns.flip(1), columns)
    # A blocking copy would wait for the GPU to finish the step before.
    rows, columns = (one.to(images.device, non_blocking=images.is_cuda) for one in (rows, columns))
    picks = (rows[:, :, None] * width + columns[:, None, :]).view(count, 1, -1)
    return images.flatten(2).gather(2, picks.expand(-1, channels, -1)).view(images.shape)
