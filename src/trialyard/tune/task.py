"""What a user asks of `trialyard tune`, and the search that a kind of data plans for it."""

import json
import math
import time
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Protocol

from trialyard.core.errors import InputError
from trialyard.core.files import atomic_write
from trialyard.core.objective import Direction
from trialyard.core.text import parse_duration
from trialyard.engine.config import TUNER
from trialyard.engine.config.cluster import Cluster
from trialyard.engine.config.files import as_yaml, trial_command
from trialyard.engine.config.gpus import gpu_settings
from trialyard.results.experiment import Experiment
from trialyard.tables.options import Options
from trialyard.training.images.recipe import LARGEST_SIDE

SHORTEST, LONGEST = 10, 30 * 86400  # NNI, the trials and the report need seconds to start
WRAP_UP_SECONDS = 2.0  # to stop the search, export the model and write the report


def parse_budget(typed: str) -> float:
    seconds = parse_duration("--budget", typed)
    if not SHORTEST <= seconds <= LONGEST:
        raise InputError(f"--budget must be from {SHORTEST}s to 30d, got {typed.strip()}")
    return seconds


@dataclass(frozen=True)
class Budget:
    """The wall time that the whole command may take."""

    seconds: float
    started: float = field(default_factory=time.time)

    @property
    def deadline(self) -> float:
        """When the search should end, as `time.time()`."""
        return self.started + self.seconds - WRAP_UP_SECONDS

    @property
    def left(self) -> float:
        return self.deadline - time.time()

    def too_small(self, cause: str, needed: float = 0) -> InputError:
        enough = max(needed, 2 * self.seconds)
        advice = f"{math.ceil(enough / 60)}m" if enough > 60 else f"{10 * math.ceil(enough / 10)}s"
        return InputError(f"the budget is too small: {cause}; try --budget {advice}")


# The search that was planned for some data, and its config and space as files.

CONFIG, SPACE = "config.yml", "search_space.json"
PREPARED = "prepared_table"  # in the experiment: the user's rows, which a table's trials read
LISTING = "images.json"  # in that, for a table of images
LEFT_OUT = "left_out.txt"


@dataclass(frozen=True)
class Search:
    """The search that was planned for some data."""

    name: str
    lines: list[str]  # what was understood and planned
    warnings: list[str]
    command: list[str]  # the module that each trial runs, and its arguments
    space: dict[str, Any]
    direction: Direction
    tuner_arguments: dict[str, Any]
    seconds: float | None  # after which no trial starts; None if the tuner ends the search
    tuner: str = TUNER
    concurrency: int = 1
    cluster: Cluster | None = None
    gpus: float | None = None
    spreads: bool = False  # without `gpus`, its trials take a card that no other search has


def write_search(search: Search, folder: Path) -> Path:
    """Write the config and its space into `folder`, and return the config's path."""
    module, *arguments = search.command
    config: dict[str, Any] = {
        "experimentName": f"tune {search.name}",
        "searchSpaceFile": SPACE,
        "trialCommand": trial_command(module, arguments, search.cluster),
        "trialConcurrency": search.concurrency,
    }
    if search.seconds is not None:
        config["maxExperimentDuration"] = f"{max(1, math.floor(search.seconds))}s"
    direction = {"optimize_mode": search.direction.value}
    config["tuner"] = {"className": search.tuner, "classArgs": direction | search.tuner_arguments}
    config |= {key: x for key, x in gpu_settings(search.gpus).items() if x is not None}
    if search.spreads and search.gpus is None:
        config["trainingService"]["maxTrialNumberPerGpu"] = 2
    text = as_yaml(config)
    with atomic_write(folder / SPACE) as file:
        file.write(json.dumps(search.space, indent=2).encode() + b"\n")
    with atomic_write(folder / CONFIG) as file:
        file.write(f"# trialyard run {CONFIG}\n{text}".encode())
    return folder / CONFIG


# What a user asked of `trialyard tune`, and what its driver needs from a kind of data.

LARGEST_CONVNET_SIDE = 512


@dataclass(frozen=True)
class ImageOptions:
    """The flags that are only for images."""

    pretrained: str | None = None  # a network's name, auto or none
    size: int | None = None
    device: str | None = None
    image: str | None = None  # a table's column of files

    @property
    def declines_pretrained(self) -> bool:
        return (self.pretrained or "").strip().lower() == "none"

    @property
    def named_network(self) -> str | None:
        is_name = (self.pretrained or "auto").strip().lower() not in ("auto", "none")
        return self.pretrained if is_name else None

    def __post_init__(self) -> None:
        largest = LARGEST_SIDE if self.named_network else LARGEST_CONVNET_SIDE
        if self.size is not None and not 1 <= self.size <= largest:
            raise InputError(f"--size must be from 1 to {largest} pixels, got {self.size}")


@dataclass(frozen=True)
class Request:
    """The data, the output folder, the budget and the flags."""

    data: str
    folder: Path
    budget: Budget
    options: Options = field(default_factory=Options)
    images: ImageOptions = ImageOptions()
    gpus: float | None = None  # of this machine, for each trial

    def __post_init__(self) -> None:
        gpu_settings(self.gpus)  # which checks them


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
