"""The multilayer perceptron."""

import itertools
import math

import torch
from pydantic import NonNegativeInt, PositiveInt
from torch import Tensor, nn
from torch.nn import functional

from trialyard.core.errors import InputError
from trialyard.models.winograd import WinogradConv2d


def mlp(
    in_shape: tuple[int, ...], outputs: int, features: PositiveInt = 512, layers: NonNegativeInt = 2
) -> nn.Module:
    """`layers` hidden layers of `features` units each."""
    modules: list[nn.Module] = [nn.Flatten()]
    width = math.prod(in_shape)
    for _ in range(layers):
        modules += [nn.Linear(width, features), nn.ReLU()]
        width = features
    return nn.Sequential(*modules, nn.Linear(width, outputs))


# JOINED: Two small convolutional networks.


def cnn(in_shape: tuple[int, ...], outputs: int, channels: PositiveInt = 8) -> nn.Module:
    """Two padded 3x3 convolutions, of `channels` and twice as many, and one linear layer."""
    colours, height, width = image_shape("cnn", in_shape, smallest=4)
    return nn.Sequential(
        *_pooled(nn.Conv2d(colours, channels, 3, padding=1)),
        *_pooled(nn.Conv2d(channels, 2 * channels, 3, padding=1)),
        nn.Flatten(),
        nn.Linear(2 * channels * (height // 4) * (width // 4), outputs),
    )


def small_cnn(
    in_shape: tuple[int, ...], outputs: int, channels: PositiveInt = 16, features: PositiveInt = 128
) -> nn.Module:
    """Two unpadded 5x5 convolutions, of `channels` and twice as many, and three linear layers."""
    colours, *sides = image_shape("small_cnn", in_shape, smallest=16)
    height, width = (((side - 4) // 2 - 4) // 2 for side in sides)
    return nn.Sequential(
        *_pooled(nn.Conv2d(colours, channels, 5)),
        *_pooled(nn.Conv2d(channels, 2 * channels, 5)),
        nn.Flatten(),
        nn.Linear(2 * channels * height * width, features),
        nn.ReLU(),
        nn.Linear(features, features),
        nn.ReLU(),
        nn.Linear(features, outputs),
    )


def _pooled(convolution: nn.Conv2d) -> list[nn.Module]:
    # The same function as ReLU and then pooling, with a quarter of the values to rectify.
    return [convolution, nn.MaxPool2d(2), nn.ReLU()]


# JOINED: A small convolutional network for images of any size.

WORKING_SIDE = 32  # of the first feature maps at most, so that large images cost little more


class ConvNet(nn.Module):
    """Five convolutions with batch norm, of `width` channels and up to four times as many.

    With `mirror`, a prediction is the mean of those for an image and for its mirror image.
    """

    def __init__(
        self, in_shape: tuple[int, ...], outputs: int, width: PositiveInt = 16, mirror: bool = False
    ) -> None:
        super().__init__()
        sides = strided_sides(image_shape("convnet", in_shape), WORKING_SIDE)
        pools_stem = max(sides) > WORKING_SIDE / 2
        positions = math.prod(math.ceil(side / (8 if pools_stem else 4)) for side in sides)
        self.layers = nn.Sequential(
            *normalised(stem(in_shape, width, WORKING_SIDE), pool=pools_stem),
            *normalised(_three_by_three(width, width)),
            *normalised(_three_by_three(width, 2 * width), pool=True),
            *normalised(_three_by_three(2 * width, 2 * width)),
            *normalised(_three_by_three(2 * width, 4 * width), pool=True),
            nn.Flatten(),
            nn.Linear(4 * width * positions, outputs),
        )
        self.mirror = mirror

    def forward(self, images: Tensor) -> Tensor:
        if self.mirror and not self.training:
            return (self.layers(images) + self.layers(images.flip(3))) / 2
        return self.layers(images)


def strided_sides(shape: tuple[int, ...], most: int) -> list[int]:
    """The height and width of what `stem` gives."""
    return [math.ceil(side / math.ceil(side / most)) for side in shape[1:]]


def stem(shape: tuple[int, ...], outputs: int, most: int) -> nn.Conv2d:
    """A first convolution, which strides images down to `most` pixels a side."""
    down, across = (math.ceil(side / most) for side in shape[1:])
    rows, columns = (2 * (stride // 2) + 3 for stride in (down, across))
    padding = (rows // 2, columns // 2)
    return nn.Conv2d(shape[0], outputs, (rows, columns), (down, across), padding, bias=False)


def _three_by_three(inputs: int, outputs: int) -> nn.Conv2d:
    return nn.Conv2d(inputs, outputs, 3, padding=1, bias=False)


def normalised(convolution: nn.Conv2d, pool: bool = False) -> list[nn.Module]:
    # Pooling comes first, which leaves a quarter of the values to normalise and rectify.
    pooling = [nn.MaxPool2d(2, ceil_mode=True)] if pool else []
    norm = nn.BatchNorm2d(convolution.out_channels, momentum=0.2)
    return [convolution, *pooling, norm, nn.ReLU(inplace=True)]


def image_shape(name: str, in_shape: tuple[int, ...], smallest: int = 1) -> tuple[int, ...]:
    """`in_shape`, once it is known to be that of images which the network `name` can take."""
    if len(in_shape) != 3 or min(in_shape[1:]) < smallest:
        raise InputError(
            f"network {name!r} needs images of at least {smallest}x{smallest} pixels, "
            f"got inputs of {'x'.join(map(str, in_shape))}"
        )
    return in_shape


# JOINED: The network that `trialyard tune` trains on images from scratch.

LAST_STAGES_SIDE = 16  # of the feature maps that enter the last two stages, at most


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
