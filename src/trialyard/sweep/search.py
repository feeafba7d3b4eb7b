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

from trialyard.core.errors import InputError
from trialyard.core.files import (
    CONFIG,
    DATABASE,
    experiments_home,
    make_experiment_folder,
    write_output,
)
from trialyard.core.objective import Direction, Objective
from trialyard.core.status import Status
from trialyard.core.text import brief
from trialyard.engine.config import ASSESSOR, TUNER
from trialyard.engine.config.files import as_yaml
from trialyard.engine.runner.progress import Progress
from trialyard.engine.runner.search import run_search
from trialyard.results.experiment import Experiment
from trialyard.results.records import TrialRecord, cause_of
from trialyard.search.arguments import checked_objective
from trialyard.sweep import STOPPED_THE_SEARCH, NoMetric
from trialyard.sweep.decision import Decision
from trialyard.sweep.scoring import LAST, check_rule

DEFAULT_TRIALS = 30  # with no other limit
FIRST_FEW = 3  # trials; if none of them gives a score, the rest would not either
FAILURES_IN_A_ROW = 10  # with one cause, after which that is taken to lie outside the parameters


def objective_of(maximize: Any, minimize: Any, require: Any, flag: str = "--{} NAME") -> Objective:
    """Each takes one text or a list. The score is the first metric to maximize, if there is one."""
    if not (maximize or minimize):
        either = " or ".join(flag.format(direction) for direction in Direction)
        raise InputError(f"name the score with {either}")
    return checked_objective("maximize", maximize=maximize, minimize=minimize, require=require)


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


@dataclass(frozen=True)
class Rules:
    """How trials are scored and stopped."""

    score: str = LAST
    progress: str | None = None
    grace: float | None = None
    early_stopping: bool = True
    timeout: float | None = None

    def __post_init__(self) -> None:
        check_rule(self.score)
        checked_objective("maximize", grace=self.grace, progress=self.progress)
        if not isinstance(self.early_stopping, bool):
            raise InputError(f"early_stopping must be True or False, got {self.early_stopping!r}")

    def flags(self, objective: Objective) -> list[str]:
        """Return those that decide what a trial's score means. It must give each metric."""
        flags = [f"--metric={name}" for name in objective.metrics]
        if self.score != LAST:
            flags += [f"--score={self.score}", f"--direction={objective.direction}"]
        return flags

    def trial_flags(self, objective: Objective, seed: int | None) -> list[str]:
        progress = [f"--progress={self.progress}"] if self.progress else []
        return [*self.flags(objective), *progress, f"--seed={seed or 0}"]

    def settings(self) -> dict[str, Any]:
        """As a config has them."""
        assessor = {"className": ASSESSOR, "classArgs": {"grace": self.grace} if self.grace else {}}
        return {
            "assessor": assessor if self.early_stopping else None,
            "maxTrialDuration": self.timeout and f"{self.timeout:.3f}s",
        }


def new_config(
    name: str,
    objective: Objective,
    space: Mapping[str, Any],
    start: Mapping[str, Any],
    limits: Limits,
    rules: Rules,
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
        **rules.settings(),
        "trainingService": {"platform": "local"},
    }


@contextmanager
def new_folder() -> Iterator[Path]:
    """An experiment's folder, which stays only if its search starts."""
    from nni.experiment.management import generate_experiment_id

    folder = experiments_home() / generate_experiment_id()
    make_experiment_folder(folder)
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
    return run_search(folder / CONFIG, port=port, deadline=deadline, id_=folder.name, watch=Watch())


class Watch:
    """Follows the trials of a search over the user's own code."""

    def __init__(self) -> None:
        self._has_explained = False

    def lines_on(self, trial: TrialRecord) -> list[str]:
        """Say once how the score is read."""
        if self._has_explained or not (decision := Decision.read(trial.folder)):
            return []
        self._has_explained = True
        return decision.lines(trial.number)

    def why_give_up(self, progress: Progress) -> str | None:
        """One failure may lie in its trial's parameters, but a missing metric is a typo."""
        ended = progress.ended
        if not ended:
            return None
        last, latest = f"Trial {ended[-1].number}: {ended[-1].error}", ended[-FAILURES_IN_A_ROW:]
        causes = [cause_of(trial) for trial in latest if trial.status is Status.FAILED]
        if len(causes) == FAILURES_IN_A_ROW and len(set(causes)) == 1:
            return f"{FAILURES_IN_A_ROW} trials in a row have failed alike. {last}"
        if any(trial.was_judged for trial in ended):
            return None
        lacks_metric = any(trial.ending.exit_code == NoMetric.exit_code for trial in ended)
        only_fails = not progress.has_reports and len(ended) >= FIRST_FEW + progress.concurrency - 1
        return f"No score so far. {last}" if lacks_metric or only_fails else None


def has_only_failed(experiment: Experiment) -> bool:
    trials = experiment.trials
    if any(trial.ending.cause == STOPPED_THE_SEARCH or trial.succeeded for trial in trials):
        return False
    return any(trial.error for trial in trials)


def other_winner(experiment: Experiment, option: str) -> str | None:
    """Say which trial would win by its curve's best value, if that is another than by its last."""
    if "--score=" in experiment.trial_command.partition(" -- ")[0] or experiment.why_no_best():
        return None
    objective, winner = experiment.objective, experiment.best()
    sign = 1 if objective.direction is Direction.MAXIMIZE else -1

    def peak(trial: TrialRecord) -> float:
        scores = (score for score in (*trial.curve, trial.score) if score is not None)
        return max((sign * score for score in scores if math.isfinite(score)), default=-math.inf)

    judged = (one for one in experiment.trials if one.was_judged and one.curve)
    judged = (one for one in judged if not one.ending.timed_out)  # which wins under no rule
    other = max(
        (one for one in judged if not objective.violation(one.metrics)), key=peak, default=winner
    )
    if peak(other) <= peak(winner):
        return None
    return (
        f"Note: each trial's last value counted. With {option}, trial {other.number} would win, "
        f"which reached {brief(sign * peak(other))} on its way."
    )
