"""The built-in networks, which `registry` lists by name. Building one downloads nothing."""

import itertools
import math
import re
from collections.abc import Sequence
from typing import Annotated, Any

import torch
from pydantic import Field, NonNegativeInt, PositiveInt
from torch import Tensor, nn
from torch.nn import functional

from trialyard.core.errors import InputError, TrialyardError, suggest
from trialyard.models.winograd import WinogradConv2d

WORKING_SIDE = 32  # of the first feature maps at most, so that large images cost little more

LAST_STAGES_SIDE = 16  # of the feature maps that enter the last two stages, at most

DINOV2_PATCH = 14  # pixels a side

Probability = Annotated[float, Field(ge=0, lt=1)]


def image_shape(name: str, in_shape: tuple[int, ...], smallest: int = 1) -> tuple[int, ...]:
    """Return `in_shape`. Raise InputError unless it is that of large enough images."""
    if len(in_shape) != 3 or min(in_shape[1:]) < smallest:
        raise InputError(
            f"network {name!r} needs images of at least {smallest}x{smallest} pixels, "
            f"got inputs of {'x'.join(map(str, in_shape))}"
        )
    return in_shape


def mlp(
    in_shape: tuple[int, ...], outputs: int, features: PositiveInt = 512, layers: NonNegativeInt = 2
) -> nn.Module:
    """Build a multilayer perceptron with `layers` hidden layers of `features` units each."""
    modules: list[nn.Module] = [nn.Flatten()]
    width = math.prod(in_shape)
    for _ in range(layers):
        modules += [nn.Linear(width, features), nn.ReLU()]
        width = features
    return nn.Sequential(*modules, nn.Linear(width, outputs))


def cnn(in_shape: tuple[int, ...], outputs: int, channels: PositiveInt = 8) -> nn.Module:
    """Build two padded 3x3 convolutions, of `channels` and twice as many, and a linear layer."""
    colours, height, width = image_shape("cnn", in_shape, smallest=4)
    return nn.Sequential(
        *_conv_pool_relu(nn.Conv2d(colours, channels, 3, padding=1)),
        *_conv_pool_relu(nn.Conv2d(channels, 2 * channels, 3, padding=1)),
        nn.Flatten(),
        nn.Linear(2 * channels * (height // 4) * (width // 4), outputs),
    )


def small_cnn(
    in_shape: tuple[int, ...], outputs: int, channels: PositiveInt = 16, features: PositiveInt = 128
) -> nn.Module:
    """Build unpadded 5x5 convolutions, of `channels` and twice that, and three linear layers."""
    colours, *sides = image_shape("small_cnn", in_shape, smallest=16)
    height, width = (((side - 4) // 2 - 4) // 2 for side in sides)
    return nn.Sequential(
        *_conv_pool_relu(nn.Conv2d(colours, channels, 5)),
        *_conv_pool_relu(nn.Conv2d(channels, 2 * channels, 5)),
        nn.Flatten(),
        nn.Linear(2 * channels * height * width, features),
        nn.ReLU(),
        nn.Linear(features, features),
        nn.ReLU(),
        nn.Linear(features, outputs),
    )


def _conv_pool_relu(convolution: nn.Conv2d) -> list[nn.Module]:
    # The same function as ReLU and then pooling, with a quarter of the values to rectify.
    return [convolution, nn.MaxPool2d(2), nn.ReLU()]


class ConvNet(nn.Module):
    """A network of five convolutions with batch norm, of `width` to `4 * width` channels.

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
            *conv_block(stem(in_shape, width, WORKING_SIDE), pool=pools_stem),
            *conv_block(_conv3x3(width, width)),
            *conv_block(_conv3x3(width, 2 * width), pool=True),
            *conv_block(_conv3x3(2 * width, 2 * width)),
            *conv_block(_conv3x3(2 * width, 4 * width), pool=True),
            nn.Flatten(),
            nn.Linear(4 * width * positions, outputs),
        )
        self.mirror = mirror

    def forward(self, images: Tensor) -> Tensor:
        if self.mirror and not self.training:
            return (self.layers(images) + self.layers(images.flip(3))) / 2
        return self.layers(images)


def strided_sides(shape: tuple[int, ...], max_side: int) -> list[int]:
    """Return the height and width of the feature maps that `stem` gives."""
    return [math.ceil(side / math.ceil(side / max_side)) for side in shape[1:]]


def stem(shape: tuple[int, ...], outputs: int, max_side: int) -> nn.Conv2d:
    """Build a first convolution, which strides images down to at most `max_side` pixels a side."""
    down, across = (math.ceil(side / max_side) for side in shape[1:])
    rows, columns = (2 * (stride // 2) + 3 for stride in (down, across))
    padding = (rows // 2, columns // 2)
    return nn.Conv2d(shape[0], outputs, (rows, columns), (down, across), padding, bias=False)


def _conv3x3(inputs: int, outputs: int) -> nn.Conv2d:
    return nn.Conv2d(inputs, outputs, 3, padding=1, bias=False)


def conv_block(convolution: nn.Conv2d, pool: bool = False) -> list[nn.Module]:
    """Return `convolution` followed by optional max pooling, batch norm and ReLU."""
    # Pooling comes first, which leaves a quarter of the values to normalise and rectify.
    pooling = [nn.MaxPool2d(2, ceil_mode=True)] if pool else []
    norm = nn.BatchNorm2d(convolution.out_channels, momentum=0.2)
    return [convolution, *pooling, norm, nn.ReLU(inplace=True)]


class ResidualConvNet(nn.Module):
    """The network that `tune` trains: an ensemble of `members` small residual networks.

    Images are first strided down to `side`. A prediction is the mean over the members and over the
    test-time augmentations: the `mirror` image, and with `shifts` two views moved by a pixel.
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
    layers = conv_block(stem(shape, channels[0], side), pool=halvings > 0)
    for inputs, wider in itertools.pairwise(channels):
        layers += _winograd_block(inputs, wider, pool=True)
    return nn.Sequential(
        *layers,
        *_winograd_block(channels[-1], width),
        *_winograd_block(width, 2 * width, pool=True),
        _Residual(*_winograd_block(2 * width, 2 * width), *_winograd_block(2 * width, 2 * width)),
        *_winograd_block(2 * width, 4 * width, pool=True),
        _Residual(*_winograd_block(4 * width, 4 * width)),
        nn.AdaptiveAvgPool2d(1),
        nn.Flatten(),
        nn.Linear(4 * width, outputs),
    )


def _winograd_block(inputs: int, outputs: int, pool: bool = False) -> list[nn.Module]:
    return conv_block(WinogradConv2d(inputs, outputs), pool)


def se_resnext50(in_shape: tuple[int, ...], outputs: int, dropout: Probability = 0.5) -> nn.Module:
    return SEResNeXt(in_shape, outputs, (3, 4, 6, 3), groups=32, dropout=dropout)


def se_resnext101(in_shape: tuple[int, ...], outputs: int, dropout: Probability = 0.5) -> nn.Module:
    return SEResNeXt(in_shape, outputs, (3, 4, 23, 3), groups=32, dropout=dropout)


def se_resnext152(in_shape: tuple[int, ...], outputs: int, dropout: Probability = 0.5) -> nn.Module:
    return SEResNeXt(in_shape, outputs, (3, 8, 36, 3), groups=64, dropout=dropout, deep_stem=True)


class SEResNeXt(nn.Module):
    """ResNeXt (Xie et al. 2017) with squeeze-and-excitation (Hu et al. 2018)."""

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
    """A bottleneck block of SE-ResNeXt, with a grouped convolution and a channel gate."""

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


class Pretrained(nn.Module):
    """A timm `architecture` on pixels in 0..1. Its weights are random until `fetch_weights`.

    With `resize`, it first scales each image to the area of a square of that side.
    """

    mean: Tensor
    std: Tensor
    resizes = False  # as in a pickle from before there was a choice

    def __init__(
        self,
        in_shape: tuple[int, ...],
        outputs: int,
        architecture: str = "resnet18.a1_in1k",
        resize: PositiveInt | None = None,
    ) -> None:
        import timm  # slow to import

        super().__init__()
        given = image_shape("pretrained", in_shape)[1:]
        self.architecture = timm_name(architecture)
        self.sides = given  # of the images that the body gets
        self.body_options: dict[str, Any] = {"num_classes": 0}
        if resize:
            step = DINOV2_PATCH if is_dinov2(self.architecture) else 1
            scale = resize / math.sqrt(math.prod(given))
            self.sides = tuple(step * max(1, round(side * scale / step)) for side in given)
            if is_dinov2(self.architecture):  # timm interpolates its position embeddings
                self.body_options |= {"img_size": self.sides}
        self.resizes = self.sides != given
        self.pooling = max(1, min(a // b for a, b in zip(given, self.sides, strict=True)))
        body: Any = timm.create_model(self.architecture, **self.body_options)
        self.body = body
        self.head = nn.Linear(getattr(body, "head_hidden_size", body.num_features), outputs)
        for name in ("mean", "std"):
            self.register_buffer(name, torch.tensor(body.pretrained_cfg[name]).view(-1, 1, 1))

    def features(self, images: Tensor) -> Tensor:
        if self.resizes:
            if self.pooling > 1:  # in place of antialiasing, which torch cannot trace to ONNX
                images = functional.avg_pool2d(images, self.pooling)
            images = functional.interpolate(images, self.sides, mode="bicubic")
        return self.body((images - self.mean) / self.std)  # grey broadcasts to three channels

    def forward(self, images: Tensor) -> Tensor:
        return self.head(self.features(images))

    def fetch_weights(self) -> None:
        """Fill the body with its published weights. Ask the hub only if this machine lacks them."""
        import timm

        from trialyard.data.weights import local_weights

        path = local_weights(self.architecture)
        source = {"file": str(path), "custom_load": False} if path else None
        try:
            published = timm.create_model(
                self.architecture, True, pretrained_cfg_overlay=source, **self.body_options
            )
        except Exception as error:  # the hub's client has errors of many kinds
            reason = str(error).strip().partition("\n")[0] or type(error).__name__
            raise TrialyardError(
                f"cannot get the weights of {self.architecture}: {reason}"
            ) from None
        self.body.load_state_dict(published.state_dict())


def is_dinov2(architecture: str) -> bool:
    """Tell whether it is DINOv2, which timm lists with a fixed size but which takes any."""
    return "_dinov2." in architecture


def timm_name(typed: str) -> str:
    """Return the full name in timm's registry. Refuse any other, which might name a host."""
    import timm

    name = re.sub(r"^(hf[-_]hub:)?timm/", "", typed.strip().lower())
    known = timm.list_pretrained()
    if name not in known and timm.is_model_pretrained(name):
        default: Any = timm.get_pretrained_cfg(name)
        name = f"{name}.{default.tag}".removesuffix(".None")
    if name not in known:
        hint = suggest(name, known)
        hint = hint if hint.startswith("did") else "timm.list_pretrained() lists them"
        raise InputError(f"timm has no pretrained network {typed!r}; {hint}")
    return name


def published_settings(architecture: str) -> Any:
    """Return timm's record of how the network was trained, such as its `input_size`."""
    import timm

    return timm.get_pretrained_cfg(architecture)
