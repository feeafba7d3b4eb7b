"""The network that `trialyard tune` trains on images from scratch."""

import itertools
import math

import torch
from pydantic import PositiveInt
from torch import Tensor, nn
from torch.nn import functional

from trialyard.models.convnet import normalised, stem, strided_sides
from trialyard.models.registry import image_shape, register
from trialyard.models.winograd import WinogradConv2d

LAST_STAGES_SIDE = 16  # of the feature maps that enter the last two stages, at most


@register("residual_convnet")
class ResidualConvNet(nn.Module):
    """An ensemble of `members` networks, each of seven or more convolutions with batch norm.

    Images are first strided down to `side`. A prediction is the mean over the members, over the
    image and its `mirror` image, and with `shifts` over two views moved by a pixel too.
    """

    def __init__(
        self,
        in_shape: tuple[int, ...],
        outputs: int,
        width: PositiveInt = 16,
        side: PositiveInt = 32,
        members: PositiveInt = 1,
        mirror: bool = False,
        shifts: bool = False,
    ) -> None:
        super().__init__()
        shape = image_shape("residual_convnet", in_shape)
        self.members = nn.ModuleList(_member(shape, outputs, width, side) for _ in range(members))
        self.mirror, self.shift = mirror, math.ceil(min(shape[1:]) / side) if shifts else 0

    def forward(self, images: Tensor) -> Tensor:
        if self.training:  # each learns alone, from its own part of the batch
            parts = zip(self.members, images.tensor_split(len(self.members)), strict=True)
            return torch.cat([member(part) for member, part in parts])
        views = self._views(images)
        return torch.stack([member(view) for member in self.members for view in views]).mean(0)

    def _views(self, images: Tensor) -> list[Tensor]:
        other = images.flip(3) if self.mirror else images
        views = [images, other] if self.mirror else [images]
        if by := self.shift:
            views.append(functional.pad(images, (by, 0, by, 0), "replicate")[..., :-by, :-by])
            views.append(functional.pad(other, (0, by, 0, by), "replicate")[..., by:, by:])
        return views


class _Residual(nn.Sequential):
    def forward(self, maps: Tensor) -> Tensor:
        return maps + super().forward(maps)


def _member(shape: tuple[int, ...], outputs: int, width: int, side: int) -> nn.Sequential:
    longest = max(strided_sides(shape, side))
    halvings = max(0, math.ceil(math.log2(longest / LAST_STAGES_SIDE)))
    # Larger maps have fewer channels, so that each stage costs about the same.
    channels = [max(4, 2 * width >> earlier) for earlier in reversed(range(max(1, halvings)))]
    layers = normalised(stem(shape, channels[0], side), pool=halvings > 0)
    for inputs, wider in itertools.pairwise(channels):
        layers += _layer(inputs, wider, pool=True)
    return nn.Sequential(
        *layers,
        *_layer(channels[-1], width),
        *_layer(width, 2 * width, pool=True),
        _Residual(*_layer(2 * width, 2 * width), *_layer(2 * width, 2 * width)),
        *_layer(2 * width, 4 * width, pool=True),
        _Residual(*_layer(4 * width, 4 * width)),
        nn.AdaptiveAvgPool2d(1),
        nn.Flatten(),
        nn.Linear(4 * width, outputs),
    )


def _layer(inputs: int, outputs: int, pool: bool = False) -> list[nn.Module]:
    return normalised(WinogradConv2d(inputs, outputs), pool)
