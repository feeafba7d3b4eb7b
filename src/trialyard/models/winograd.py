"""A 3x3 convolution by Winograd's minimal filtering (Lavin and Gray 2016), for training on a CPU.

A tile of 8x8 outputs takes 100 products for each pair of channels, not 576. It serves processors
without bf16 instructions; `benchmarks/throughput.py --kernels` measures the gain.
"""

import functools
import math

import numpy as np
import torch
from torch import Tensor, nn

# Toom-Cook interpolation points. With these the error stays near 1e-5 of the outputs.
POINTS = (0, 1, -1, 1 / 2, -1 / 2, 2, -2, -4, 1 / 4)
MAX_TILE = len(POINTS) - 1
# With fewer channels or larger maps, the transforms cost more than the products save.
MIN_CHANNELS, MAX_SIDE = 32, 16


class WinogradConv2d(nn.Conv2d):
    """A padded 3x3 convolution without bias. It uses Winograd only to train in fp32 on a CPU."""

    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__(inputs, outputs, 3, padding=1, bias=False)

    def forward(self, images: Tensor) -> Tensor:
        if (
            self.training
            and images.is_cpu
            and images.dtype == torch.float32
            and not torch.is_autocast_enabled("cpu")  # 16 bits are too few for the transforms
            and not torch.compiler.is_compiling()
            and self.in_channels >= MIN_CHANNELS
            and max(images.shape[2:]) <= MAX_SIDE
        ):
            return convolve(images, self.weight)
        return super().forward(images)


def convolve(images: Tensor, filters: Tensor) -> Tensor:
    """Compute `conv2d(images, filters, padding=1)` by matrix products, which autograd follows."""
    count, inputs, height, width = images.shape
    outputs = len(filters)
    rows, columns = _transforms(height), _transforms(width)
    # Tiles side by side share their filters, so they join the batch.
    across = math.ceil(width / MAX_TILE)
    tiles = _on_both_axes(rows[0], columns[0], images.permute(2, 3, 0, 1))
    weights = _on_both_axes(rows[1], columns[1][::across], filters.permute(2, 3, 1, 0))
    products = tiles.view(-1, across * count, inputs) @ weights.view(-1, inputs, outputs)
    result = _on_both_axes(rows[2], columns[2], products.view(*tiles.shape[:2], -1))
    result = result.view(height, width, count, outputs).permute(2, 3, 0, 1)
    return result.contiguous(memory_format=torch.channels_last)


def _on_both_axes(first: Tensor, second: Tensor, values: Tensor) -> Tensor:
    """Multiply the first two axes of `values` by a matrix each, and flatten the others."""
    half = (first @ values.flatten(1)).view(len(first), values.shape[1], -1)
    return torch.bmm(second.expand(len(first), -1, -1), half)


@functools.cache
def _transforms(side: int) -> tuple[Tensor, Tensor, Tensor]:
    """Return the input, filter and output transforms along one axis, by point and then by tile."""
    tiles = math.ceil(side / MAX_TILE)
    size = math.ceil(side / tiles)
    points = size + 2

    def evaluation(terms: int) -> np.ndarray:
        """Return the matrix that evaluates a polynomial at the points and at infinity."""
        finite = np.vander(np.array(POINTS[: points - 1], float), terms, increasing=True)
        return np.vstack([finite, np.eye(terms)[-1]])

    inputs = np.zeros((points, tiles, tiles * size + 2))
    outputs = np.zeros((tiles * size, points, tiles))
    for tile, start in enumerate(range(0, tiles * size, size)):
        inputs[:, tile, start : start + points] = np.linalg.inv(evaluation(points)).T
        outputs[start : start + size, :, tile] = evaluation(size).T
    return (
        torch.tensor(inputs[..., 1 : side + 1], dtype=torch.float32).flatten(0, 1),
        torch.tensor(evaluation(3), dtype=torch.float32).repeat_interleave(tiles, 0),
        torch.tensor(outputs[:side], dtype=torch.float32).flatten(1),
    )
