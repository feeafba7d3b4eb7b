"""A small convolutional network for images of any size."""

import math

from pydantic import PositiveInt
from torch import Tensor, nn

from trialyard.models.registry import image_shape, register

WORKING_SIDE = 32  # of the first feature maps at most, so that large images cost little more


@register("convnet")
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
