"""The flags and parameters of a trial on images. Generated configs and spaces name them."""

from pathlib import Path
from typing import Annotated, Literal, Self

from pydantic import (
    BaseModel,
    ConfigDict,
    Field,
    NonNegativeInt,
    PositiveInt,
    field_validator,
    model_validator,
)

VERSION = 1  # what the parameters mean stays the same within a version
LARGEST_SIDE = 1024  # that any of timm's networks was trained on


Metric = Literal["accuracy", "balanced-accuracy", "f1", "log-loss", "rmse", "mae", "r2"]
Share = Annotated[float, Field(ge=0, le=1)]


class Recipe(BaseModel):
    """Train a network on images for a given time. The last line of output is the result."""

    model_config = ConfigDict(extra="forbid", frozen=True)

    recipe: PositiveInt = Field(default=VERSION, description="the version of these parameters")
    dataset: str = Field(default="fashion-mnist", description="a name, or an image folder")
    labels: Path | None = Field(default=None, description="tune's list of that folder's images")
    size: int | None = Field(default=None, ge=1, le=LARGEST_SIDE, description="the images' side")
    aspect: float | None = Field(
        default=None, gt=0, description="their width over height, at the area that size gives"
    )
    pretrained: str | None = Field(default=None, description="a network of timm's")
    metric: Metric = "accuracy"
    seed: int = Field(default=0, ge=0, lt=2**32)
    device: str = Field(default="auto", description="auto, cpu, cuda, cuda:N or mps")
    # `tune` asks for auto. The configs that it wrote before there was a choice trained in fp32.
    precision: Literal["auto", "fp32", "bf16"] = Field(default="fp32", description="of training")

    seconds: float = Field(default=60, gt=0, le=1e8, description="at most, scoring included")
    epochs: NonNegativeInt | None = Field(default=None, description="by default, as many as fit")
    share: Share = Field(default=1, description="of the training images to use")
    network: Literal["convnet", "residual_convnet"] = "convnet"  # unless one is `pretrained`
    width: PositiveInt = Field(default=16, description="a quarter of the last layer's channels")
    side: PositiveInt = Field(default=32, description="that residual_convnet strides images to")
    members: PositiveInt = Field(default=1, description="of residual_convnet's ensemble")
    resize: int | None = Field(
        default=None, ge=1, le=LARGEST_SIDE, description="a pretrained network scales images to it"
    )
    unfrozen: Share = Field(default=0, description="share of a pretrained network's layers")
    batch_size: int = Field(default=128, ge=2)
    lr: float = Field(default=0.05, gt=0, le=1e6, description="learning rate at the cycle's peak")
    smoothing: Share = Field(default=0.1, description="of the labels")
    shift: float = Field(default=0, ge=0, le=0.5, description="move images by this share at most")
    flip: bool = Field(default=False, description="mirror half of the images")
    erase: Share = Field(default=0, description="cover a patch of this share of each side")
    tta: bool = Field(default=False, description="with shift, predict from shifted views too")

    @property
    def image_size(self) -> int | tuple[int, int] | None:
        """The side to decode images to, or their height and width."""
        if not (self.size and self.aspect):
            return self.size
        stretch = self.aspect**0.5
        return max(1, round(self.size / stretch)), max(1, round(self.size * stretch))

    @model_validator(mode="after")
    def _suits_its_network(self) -> Self:
        if self.members > 1 and (self.pretrained or self.network == "convnet"):
            raise ValueError("only residual_convnet can have several members")
        return self

    @field_validator("recipe")
    @classmethod
    def _is_known(cls, version: int) -> int:
        if version > VERSION:
            raise ValueError(f"version {version} is from a newer trialyard; upgrade to run it")
        return version
