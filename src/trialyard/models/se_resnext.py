"""SE-ResNeXt: ResNeXt (Xie et al. 2017) with squeeze-and-excitation (Hu et al. 2018)."""

from collections.abc import Sequence
from typing import Annotated

from pydantic import Field
from torch import Tensor, nn

from trialyard.models.small_networks import image_shape

Probability = Annotated[float, Field(ge=0, lt=1)]


def se_resnext50(in_shape: tuple[int, ...], outputs: int, dropout: Probability = 0.5) -> nn.Module:
    return SEResNeXt(in_shape, outputs, (3, 4, 6, 3), groups=32, dropout=dropout)


def se_resnext101(in_shape: tuple[int, ...], outputs: int, dropout: Probability = 0.5) -> nn.Module:
    return SEResNeXt(in_shape, outputs, (3, 4, 23, 3), groups=32, dropout=dropout)


def se_resnext152(in_shape: tuple[int, ...], outputs: int, dropout: Probability = 0.5) -> nn.Module:
    return SEResNeXt(in_shape, outputs, (3, 8, 36, 3), groups=64, dropout=dropout, deep_stem=True)


class SEResNeXt(nn.Module):
    def __init__(
        self,
        in_shape: tuple[int, ...],
        outputs: int,
        blocks_per_stage: Sequence[int],
        *,
        groups: int,
        dropout: float,
        deep_stem: bool = False,
    ) -> None:
        super().__init__()
        colours = image_shape("se_resnext", in_shape)[0]
        if deep_stem:
            stem = [_conv(colours, 64, 3, stride=2), _conv(64, 64, 3), _conv(64, 128, 3)]
        else:
            stem = [_conv(colours, 64, 7, stride=2)]
        self.stem = nn.Sequential(*stem, nn.MaxPool2d(3, stride=2, padding=1))
        self.blocks = nn.Sequential()
        channels = 128 if deep_stem else 64
        for stage, count in enumerate(blocks_per_stage):
            width = 128 * 2**stage
            for index in range(count):
                stride = 2 if stage > 0 and index == 0 else 1
                self.blocks.append(Block(channels, width, groups, stride))
                channels = 2 * width
        # nn.Linear's own start is the recipe's: uniform within 1/sqrt(fan in).
        self.head = nn.Sequential(nn.Dropout(dropout), nn.Linear(channels, outputs))

    def forward(self, images: Tensor) -> Tensor:
        return self.head(self.blocks(self.stem(images)).mean((2, 3)))


class Block(nn.Module):
    def __init__(self, channels: int, width: int, groups: int, stride: int) -> None:
        super().__init__()
        wide = 2 * width
        self.residual = nn.Sequential(
            _conv(channels, width, 1),
            _conv(width, width, 3, stride=stride, groups=groups),
            _conv(width, wide, 1, relu=False),
        )
        self.excitation = nn.Sequential(
            nn.Linear(wide, wide // 16), nn.ReLU(), nn.Linear(wide // 16, wide), nn.Sigmoid()
        )
        self.shortcut: nn.Module = nn.Identity()
        if channels != wide:
            self.shortcut = _conv(channels, wide, 1, stride=stride, relu=False)

    def forward(self, inputs: Tensor) -> Tensor:
        residual = self.residual(inputs)
        scale = self.excitation(residual.mean((2, 3)))[:, :, None, None]
        return (residual * scale + self.shortcut(inputs)).relu_()


def _conv(
    channels: int, width: int, kernel: int, *, stride: int = 1, groups: int = 1, relu: bool = True
) -> nn.Sequential:
    convolution = nn.Conv2d(channels, width, kernel, stride, kernel // 2, groups=groups, bias=False)
    activation = [nn.ReLU(inplace=True)] if relu else []
    return nn.Sequential(convolution, nn.BatchNorm2d(width), *activation)
