"""The search that was planned for some data, and its config and space as files."""

import json
import math
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from trialyard.core.files import atomic_write
from trialyard.core.objective import Direction
from trialyard.engine.config import TUNER
from trialyard.engine.config.cluster import Cluster
from trialyard.engine.config.files import as_yaml, trial_command

CONFIG, SPACE = "config.yml", "search_space.json"
PREPARED = "prepared_table"  # in the experiment: the user's rows, which a table's trials read
LISTING = "images.json"  # in that, for a table of images
LEFT_OUT = "left_out.txt"


@dataclass(frozen=True)
class Search:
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
    config["trainingService"] = {"platform": "local"}
    text = as_yaml(config)
    with atomic_write(folder / SPACE) as file:
        file.write(json.dumps(search.space, indent=2).encode() + b"\n")
    with atomic_write(folder / CONFIG) as file:
        file.write(f"# trialyard run {CONFIG}\n{text}".encode())
    return folder / CONFIG
