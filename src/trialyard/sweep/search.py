"""What `sweep`, `optimize` and `rerun` share: their limits, their config, and how they start."""

import math
import os
import shutil
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from trialyard.config.writing import ASSESSOR, TUNER, as_yaml
from trialyard.core.layout import CONFIG, DATABASE, experiments_home
from trialyard.core.objective import Direction, Objective
from trialyard.errors import InputError
from trialyard.files import write_output
from trialyard.results.experiment import Experiment
from trialyard.runner.progress import Progress
from trialyard.runner.search import run_search
from trialyard.search.arguments import checked_objective
from trialyard.sweep import NoMetric

DEFAULT_TRIALS = 30  # with no other limit
FIRST_FEW = 3  # trials; if none of them gives a score, the rest would not either


def objective_of(maximize: Any, minimize: Any, require: Any, flag: str = "--{} NAME") -> Objective:
    """Each takes one text or a list. The score is the first metric to maximize, if there is one."""
    if not (maximize or minimize):
        either = " or ".join(flag.format(direction) for direction in Direction)
        raise InputError(f"name the score with {either}")
    return checked_objective("maximize", maximize=maximize, minimize=minimize, require=require)


def metric_flags(objective: Objective) -> list[str]:
    """For a trial, which must give each of them."""
    return [f"--metric={name}" for name in objective.metrics]


def tuner_arguments(objective: Objective) -> dict[str, Any]:
    """A trial reports its score as NNI's `default`, so a single goal needs no name."""
    return (Objective.to(objective.direction) if objective.is_plain else objective).arguments


@dataclass(frozen=True)
class Limits:
    trials: int | None
    seconds: float | None
    jobs: int

    def __post_init__(self) -> None:
        for name, count in (("trials", self.trials), ("jobs", self.jobs)):
            if count is not None and (type(count) is not int or count < 1):
                raise InputError(f"{name} must be a whole number from 1 up, got {count!r}")

    @property
    def deadline(self) -> float | None:
        return self.seconds and time.time() + self.seconds

    def settings(self, spent: float = 0) -> dict[str, Any]:
        """As a config has them. `spent` is the time that the experiment has run before."""
        seconds = self.seconds and f"{math.ceil(spent + self.seconds)}s"
        return {
            "trialConcurrency": self.jobs,
            "maxTrialNumber": self.trials or (None if self.seconds else DEFAULT_TRIALS),
            "maxExperimentDuration": seconds,
        }


def new_config(
    name: str,
    objective: Objective,
    space: Mapping[str, Any],
    start: Mapping[str, Any],
    limits: Limits,
    seed: int | None,
) -> dict[str, Any]:
    """All but the trial's command."""
    arguments = tuner_arguments(objective) | {"seed": seed}
    arguments |= {"initial_points": [dict(start)]} if start else {}
    return {
        "experimentName": name,
        "searchSpace": dict(space),
        "trialCodeDirectory": os.getcwd(),
        **limits.settings(),
        "tuner": {"className": TUNER, "classArgs": arguments},
        "assessor": {"className": ASSESSOR},
        "trainingService": {"platform": "local"},
    }


@contextmanager
def new_folder() -> Iterator[Path]:
    """An experiment's folder, which stays only if its search starts."""
    from nni.experiment.management import generate_experiment_id

    folder = experiments_home() / generate_experiment_id()
    try:
        yield folder
    finally:
        if not (folder / DATABASE).exists():
            shutil.rmtree(folder, ignore_errors=True)


def start(
    config: dict[str, Any], folder: Path, port: int | None, deadline: float | None = None
) -> Experiment:
    """Write the config into the experiment's folder, and run it."""
    given = {key: value for key, value in config.items() if value is not None}
    write_output(folder / CONFIG, [as_yaml(given).encode()])
    return run_search(
        folder / CONFIG, port=port, deadline=deadline, id_=folder.name, give_up=gives_no_score
    )


def gives_no_score(progress: Progress) -> bool:
    """One failure may lie in its trial's parameters. A command that lacks the metric has a typo."""
    if any(trial.was_judged for trial in progress.ended):
        return False
    if any(trial.ending.exit_code == NoMetric.exit_code for trial in progress.ended):
        return True
    return not progress.has_reports and len(progress.ended) >= FIRST_FEW + progress.concurrency - 1


def has_only_failed(experiment: Experiment) -> bool:
    trials = experiment.trials
    return any(trial.error for trial in trials) and not any(trial.succeeded for trial in trials)
