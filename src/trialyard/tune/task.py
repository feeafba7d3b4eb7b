"""What a user asked of `trialyard tune`, and what its driver needs from a kind of data."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Protocol

from trialyard.core.errors import InputError
from trialyard.results.experiment import Experiment
from trialyard.tables.options import Options
from trialyard.training.images.recipe import LARGEST_SIDE
from trialyard.tune.budget import Budget
from trialyard.tune.search import Search

LARGEST_CONVNET_SIDE = 512


@dataclass(frozen=True)
class ImageOptions:
    pretrained: str | None = None
    size: int | None = None
    device: str | None = None
    image: str | None = None  # a table's column of files

    def __post_init__(self) -> None:
        largest = LARGEST_SIDE if self.pretrained else LARGEST_CONVNET_SIDE
        if self.size is not None and not 1 <= self.size <= largest:
            raise InputError(f"--size must be from 1 to {largest} pixels, got {self.size}")


@dataclass(frozen=True)
class Request:
    data: str
    folder: Path
    budget: Budget
    options: Options = field(default_factory=Options)
    images: ImageOptions = ImageOptions()


class Task(Protocol):
    """One kind of data. It is made from a Request, and refuses the flags that do not suit it."""

    uses_all_cores: bool  # in each trial
    needs_trial: bool  # to have finished, for a model to be exported
    overtime: float  # the share of the budget by which a late trial may outlast it
    spare: float  # seconds by which the search ends early, for a slow export

    def prepare(self, capacity: int | None, prepared: Path) -> Search:
        """Read the data and plan its search. `capacity` is how many trials a cluster holds.

        Whatever the trials need of the user's rows goes into the folder `prepared`.
        """

    def export(self, experiment: Experiment) -> list[str]:
        """Select the best model, write its bundle, and say what it holds."""


def refuse_flags(values: dict[str, object], reason: str) -> None:
    for name, value in values.items():
        if value not in (None, ()):
            flag = "type" if name == "types" else name.replace("_", "-")
            raise InputError(f"--{flag} {reason}")
