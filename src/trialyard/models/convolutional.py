"""Two small convolutional networks."""

from pydantic import PositiveInt
from torch import nn

from trialyard.models.registry import image_shape, register


@register
def cnn(in_shape: tuple[int, ...], outputs: int, channels: PositiveInt = 8) -> nn.Module:
    """Two padded 3x3 convolutions, of `channels` and twice as many, and one linear layer."""
    colours, height, width = image_shape("cnn", in_shape, smallest=4)
    return nn.Sequential(
        *_pooled(nn.Conv2d(colours, channels, 3, padding=1)),
        *_pooled(nn.Conv2d(channels, 2 * channels, 3, padding=1)),
        nn.Flatten(),
        nn.Linear(2 * channels * (height // 4) * (width // 4), outputs),
    )


@register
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
