"""The settings that every recipe has."""

from pathlib import Path
from typing import Annotated, Literal

from pydantic import BaseModel, ConfigDict, Field, NonNegativeInt, PositiveInt

NonNegative = Annotated[float, Field(ge=0, le=1e6)]


class Settings(BaseModel):
    """Train a network. The last line of output is the result, as JSON."""

    # A script subclasses this to add parameters and to change defaults. The docstring is its help.
    model_config = ConfigDict(extra="forbid", frozen=True)

    dataset: str = Field(default="fashion-mnist", description="a name, or an image folder")
    size: PositiveInt | None = Field(default=None, description="fit images to this side")
    augment: Literal["none", "shift", "shift_flip"] = "none"
    epochs: PositiveInt = 5
    max_steps: PositiveInt | None = Field(default=None, description="stop after this many batches")
    batch_size: PositiveInt = 64
    optimizer: Literal["sgd", "adam", "adamw"] = "sgd"
    lr: float = Field(default=0.001, gt=0, le=1e6, description="learning rate")
    momentum: float = Field(default=0.0, ge=0, le=1, description="of SGD")
    weight_decay: NonNegative = 0.0
    schedule: Literal["constant", "cosine"] = Field(default="constant", description="by epoch")
    seed: int = Field(default=0, ge=0, lt=2**32)
    device: str = Field(default="auto", description="auto, cpu, cuda, cuda:N or mps")
    precision: Literal["fp32", "bf16"] = "fp32"
    compile: bool = Field(default=False, description="train through torch.compile")
    log_every: NonNegativeInt = Field(default=0, description="steps between lines of progress")
    output: Path | None = Field(default=None, description="keep checkpoints here, and resume")
