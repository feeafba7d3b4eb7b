"""Starts and follows a search over the user's own code, and reads a stored sweep back.

`sweep` is here. `optimize` and `rerun` share its limits, its config and its way to start.
"""

import contextlib
import math
import os
import shlex
import shutil
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from trialyard.core.errors import InputError, TrialyardError
from trialyard.core.files import (
    CONFIG,
    DATABASE,
    OUTPUT,
    OUTPUT_MARKER,
    STDERR,
    STDOUT,
    experiments_home,
    make_experiment_folder,
    write_output,
)
from trialyard.core.objective import Direction, Objective
from trialyard.core.process import SEED_VARIABLE
from trialyard.core.status import Status
from trialyard.core.text import brief, printable, say
from trialyard.engine.config import ASSESSOR, TUNER
from trialyard.engine.config.cluster import Cluster, Slurm
from trialyard.engine.config.files import as_yaml, trial_command
from trialyard.engine.config.gpus import gpu_settings
from trialyard.engine.runner.progress import Progress
from trialyard.engine.runner.search import SearchFailed, check_cluster, run_search
from trialyard.results.code import record_revision, revision_of
from trialyard.results.experiment import Experiment
from trialyard.results.folders import refuse_in_use
from trialyard.results.provenance import is_rerun, seed_given
from trialyard.results.records import TrialRecord, cause_of, log_tail, search_error
from trialyard.search.arguments import checked_objective
from trialyard.sweep import REPEAT, SETTINGS, STOPPED_THE_SEARCH, TRIAL_DIR, NoMetric
from trialyard.sweep.command import CONFIG_FILE, Command
from trialyard.sweep.distributions import space_of, starting_points
from trialyard.sweep.output.curve import LAST, check_rule
from trialyard.sweep.output.printed import LineParser
from trialyard.sweep.output.series import ScoreDecision
from trialyard.sweep.output.text import LineSplitter

MODULE = "trialyard.sweep.command_trial"
SHOWN_LINES = 8  # of each stream
DEFAULT_TRIALS = 30  # with no other limit
MAX_INITIAL_FAILURES = 3  # if none of these gives a score, the rest would not either
FAILURES_IN_A_ROW = 10  # with one cause, after which that is taken to lie outside the parameters


def objective_of(maximize: Any, minimize: Any, require: Any, flag: str = "--{} NAME") -> Objective:
    """Return the objective for goals and limits that are each one text or a list."""
    if not (maximize or minimize):
        either = " or ".join(flag.format(direction) for direction in Direction)
        raise InputError(f"name the score with {either}")
    return checked_objective("maximize", maximize=maximize, minimize=minimize, require=require)


def tuner_arguments(objective: Objective) -> dict[str, Any]:
    """Return the tuner's arguments. A single goal needs no name, as it is NNI's `default`."""
    return (Objective.to(objective.direction) if objective.is_plain else objective).arguments


@dataclass(frozen=True)
class Limits:
    """How many trials a search runs, for how long, and how many at once."""

    trials: int | None
    seconds: float | None
    jobs: int
    gpus: float | None = None  # of this machine, for each trial

    def __post_init__(self) -> None:
        for name, count in (("trials", self.trials), ("jobs", self.jobs)):
            if count is not None and (type(count) is not int or count < 1):
                raise InputError(f"{name} must be a whole number from 1 up, got {count!r}")
        gpu_settings(self.gpus)  # which checks them

    @property
    def deadline(self) -> float | None:
        """The time at which a search that starts now must end."""
        return self.seconds and time.time() + self.seconds

    def settings(self, spent: float = 0) -> dict[str, Any]:
        """Return the keys of a config. `spent` is the time that the experiment has run before."""
        seconds = self.seconds and f"{math.ceil(spent + self.seconds)}s"
        return {
            "trialConcurrency": self.jobs,
            "maxTrialNumber": self.trials or (None if self.seconds else DEFAULT_TRIALS),
            "maxExperimentDuration": seconds,
            **gpu_settings(self.gpus),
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
        """Return the flags that decide what a trial's score means."""
        flags = [f"--metric={name}" for name in objective.metrics]
        if self.score != LAST:
            flags += [f"--score={self.score}", f"--direction={objective.direction}"]
        return flags

    def trial_flags(self, objective: Objective, seed: int | None) -> list[str]:
        """Return the flags that every trial of `sweep` and `optimize` gets."""
        progress = [f"--progress={self.progress}"] if self.progress else []
        return [*self.flags(objective), *progress, f"--seed={seed or 0}"]

    def settings(self) -> dict[str, Any]:
        """Return the keys of a config."""
        assessor = {"className": ASSESSOR, "classArgs": {"grace": self.grace} if self.grace else {}}
        return {
            "assessor": assessor if self.early_stopping else None,
            "maxTrialDuration": self.timeout and f"{self.timeout:.3f}s",
        }


def new_config(
    name: str,
    objective: Objective,
    space: Mapping[str, Any],
    starts: list[dict[str, Any]],
    limits: Limits,
    rules: Rules,
    seed: int | None,
) -> dict[str, Any]:
    """Return a search's config, but for the command of its trials."""
    arguments = tuner_arguments(objective) | {"seed": seed}
    arguments |= {"initial_points": starts} if starts else {}
    return {
        "experimentName": name,
        "searchSpace": dict(space),
        "trialCodeDirectory": os.getcwd(),
        **limits.settings(),
        "tuner": {"className": TUNER, "classArgs": arguments},
        **rules.settings(),
    }


@contextmanager
def new_folder() -> Iterator[Path]:
    """Make an experiment's folder, which stays only if its search starts."""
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
    return run_search(
        folder / CONFIG, port=port, deadline=deadline, id_=folder.name, watch=SweepWatch()
    )


class SweepWatch:
    """Shows how the score is read, and gives up on a search whose trials cannot succeed."""

    def __init__(self) -> None:
        self._has_explained = False

    def lines_on(self, trial: TrialRecord) -> list[str]:
        """Return how the score is read, for the first trial that has decided it."""
        if self._has_explained or not (decision := ScoreDecision.read(trial.folder)):
            return []
        self._has_explained = True
        return decision.lines(trial.number)

    def why_give_up(self, progress: Progress) -> str | None:
        """Return why the search must stop. A crash may lie in the parameters, but no typo does."""
        ended = progress.ended
        if not ended:
            return None
        if reason := _failing_alike(ended):
            return reason
        if any(trial.was_evaluated for trial in ended):
            return None
        lacks_metric = any(trial.ending.exit_code == NoMetric.exit_code for trial in ended)
        only_fails = (
            not progress.has_reports
            and len(ended) >= MAX_INITIAL_FAILURES + progress.concurrency - 1
        )
        return f"No score so far. {_error_of(ended[-1])}" if lacks_metric or only_fails else None


def _failing_alike(ended: list[TrialRecord]) -> str | None:
    """Return that the last of the trials have all failed for one cause, if they have."""
    causes = [cause_of(one) for one in ended[-FAILURES_IN_A_ROW:] if one.status is Status.FAILED]
    if len(causes) == FAILURES_IN_A_ROW and len(set(causes)) == 1:
        return f"{FAILURES_IN_A_ROW} trials in a row have failed alike. {_error_of(ended[-1])}"
    return None


def _error_of(trial: TrialRecord) -> str:
    return f"Trial {trial.number}: {trial.error}"


def why_it_failed(experiment: Experiment) -> str | None:
    """Return the cause and the advice that a failed search of any kind gives in its terminal."""
    if StoredSweep.of(experiment) and has_only_failed(experiment):
        return str(_no_score_error(experiment))
    ended = sorted((one for one in experiment.trials if one.error or one.was_evaluated), key=_end)
    return _failing_alike(ended) or search_error(experiment.folder) or experiment.why_no_best()


def _end(trial: TrialRecord) -> float:
    return trial.ended or 0


def has_only_failed(experiment: Experiment) -> bool:
    """Return whether trials have failed and none has succeeded or stopped the search."""
    trials = experiment.trials
    if any(trial.ending.cause == STOPPED_THE_SEARCH or trial.succeeded for trial in trials):
        return False
    return any(trial.error for trial in trials)


def note_on_best_value(experiment: Experiment, option: str) -> str | None:
    """Return a note if another trial would win by its curve's best value than by its last."""
    has_a_rule = "--score=" in experiment.trial_command.partition(" -- ")[0]
    if has_a_rule or experiment.comparison or experiment.why_no_best():
        return None
    objective, winner = experiment.objective, experiment.best()
    sign = 1 if objective.direction is Direction.MAXIMIZE else -1

    def peak(trial: TrialRecord) -> float:
        scores = (score for score in (*trial.curve, trial.score) if score is not None)
        return max((sign * score for score in scores if math.isfinite(score)), default=-math.inf)

    judged = (one for one in experiment.trials if one.was_evaluated and one.curve)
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


@dataclass(frozen=True)
class StoredSweep:
    """The command of a sweep, as its experiment has stored it."""

    experiment: Experiment
    command: Command
    repeat_folder: Path | None  # if the command has a folder to write to

    @classmethod
    def of(cls, experiment: Experiment) -> Self | None:
        """Return an experiment's sweep, or None if it is another kind of search."""
        words = shlex.split(experiment.trial_command) if MODULE in experiment.trial_command else []
        if "--" not in words:
            return None
        command = Command.from_stored(words)
        writes = any(TRIAL_DIR in word for word in command.words)
        return cls(experiment, command, experiment.folder / REPEAT if writes else None)

    def line_of(self, trial: TrialRecord) -> str:
        """Return a trial's command, which is ready to paste once `repeat_folder` exists."""
        seed = seed_given(self.experiment, trial) or 0
        config = self.settings_of(trial)
        words = self.command.filled(
            trial.parameters, self.repeat_folder or Path(), seed, str, config
        )
        line = shlex.join(["python", *words] if self.command.python_arguments == 0 else words)
        line = f"{SEED_VARIABLE}={seed} {line}" if is_rerun(self.experiment) else line
        if (original := self.command.config) and not self.command.takes_config:
            # Numbered, or pasting it twice would overwrite the backup of the original.
            return f"{shlex.join(['cp', '--backup=numbered', str(config), original])} && {line}"
        return line

    def settings_of(self, trial: TrialRecord) -> Path | None:
        """Return the settings file with a trial's values, if the sweep has one."""
        original = self.command.config
        return trial.folder / SETTINGS / Path(original).name if original else None


def sweep(
    command: Command,
    objective: Objective,
    limits: Limits,
    rules: Rules,
    *,
    name: str | None,
    seed: int | None,
    pattern: str | None,
    metrics_file: str | None,
    port: int | None,
    cluster: Cluster | Slurm | None,
) -> Experiment:
    """Search the arguments of a command, and return the finished experiment."""
    deadline = limits.deadline
    command.check()
    if command.config:
        _check_settings(command, Path(command.config))
    LineParser(objective.metrics, pattern)  # which checks the pattern
    if cluster:
        check_cluster(cluster, limits.jobs)

    space = space_of(command.parameters)
    first = starting_points(command.parameters, space)
    config = new_config(name or command.name, objective, space, first, limits, rules, seed)
    sources = command.source_files()
    flags = rules.trial_flags(objective, seed) + ["--distributed"] * sources.is_distributed
    flags += [] if pattern is None else [f"--pattern={pattern}"]
    flags += [] if metrics_file is None else [f"--metrics-file={_own_path(metrics_file)}"]
    flags += ["--trackers"]  # a search from before they were read keeps to its printed scores
    config["trialCommand"] = trial_command(MODULE, [*flags, *command.stored()], cluster)
    if command.environment:
        say(f"Trials run in the active environment, {command.environment}")

    try:
        with new_folder() as folder:
            record_revision(folder, revision_of(sources.files, sources.places))
            return start(config, folder, port, deadline)
    except SearchFailed as failure:
        if has_only_failed(failure.experiment):
            raise _no_score_error(failure.experiment) from None
        raise


def _own_path(metrics_file: str) -> str:
    """Return the path of `--metrics-file` within a trial's own folders, or refuse it."""
    if metrics_file.startswith(f"{TRIAL_DIR}/"):
        return metrics_file
    path = os.path.relpath(metrics_file or os.curdir)
    if os.path.isdir(path):
        raise InputError(
            f"--metrics-file {metrics_file} is a folder; name a file, as '{path}/*.csv'"
        )
    if Path(path).parts[0] == os.pardir or TRIAL_DIR in path:
        raise InputError(
            f"--metrics-file {metrics_file} would be the same file for all trials; it must lie in "
            f"the working folder, or begin with '{TRIAL_DIR}/'"
        )
    return path


def _check_settings(command: Command, path: Path) -> None:
    """Refuse a settings file that no trial would get, or that cannot take a value of `--set`."""
    from trialyard.sweep.settings_file import SettingsFile  # which most sweeps do without

    file, stored = SettingsFile(path), Command.from_stored(command.stored())
    if not stored.takes_config and os.path.isabs(stored.config or ""):
        raise InputError(
            f"--config {path} is outside the working folder, so the command needs the path of each "
            f"trial's copy. Give it '{CONFIG_FILE}'"
        )
    # Each option of a choice, and the bounds of a range.
    samples = {name: one.spec["_value"] for name, one in command.parameters.items()}
    for index in range(max(map(len, samples.values()))):
        values = {name: some[index % len(some)] for name, some in samples.items()}
        file.edited(command.settings(values, Path(TRIAL_DIR), 0))


def record_code(experiment: Experiment) -> None:
    """Before a resume, find a sweep's files anew, since an edit may have added an import."""
    folder = experiment.trial_setting("trialCodeDirectory") or os.curdir
    if (stored := StoredSweep.of(experiment)) and os.path.isdir(folder):
        refuse_in_use(experiment.folder)
        with contextlib.chdir(folder):
            if problem := stored.command.why_it_cannot_run():
                raise InputError(problem)
            sources = stored.command.source_files()
        record_revision(experiment.folder, revision_of(sources.files, sources.places))


def best_lines(experiment: Experiment) -> list[str]:
    """Return the best trial's command and files, or nothing if the experiment is no sweep."""
    if not (stored := StoredSweep.of(experiment)) or experiment.why_no_best():
        return []
    best = experiment.best()
    typical = f"The leader's typical run is {experiment.name_of(best)}:"
    lines = ["", typical if experiment.comparison else "Best command:", f"  {stored.line_of(best)}"]
    if stored.repeat_folder:
        stored.repeat_folder.mkdir(exist_ok=True)
    if settings := stored.settings_of(best):
        lines.append(f"Best settings: {settings}")
    if (best.folder / OUTPUT_MARKER).exists():
        lines.append(f"Its files: {best.folder / OUTPUT}")
    note = note_on_best_value(experiment, "--score best")
    return [*lines, f"Config: {experiment.folder / CONFIG}", *(["", note] if note else [])]


def score_reading(trial: TrialRecord) -> list[str]:
    """Return where a sweep's trial gave its score, with the line that held it."""
    decision = ScoreDecision.read(trial.folder)
    return list(map(printable, decision.lines(trial.number))) if decision else []


def _no_score_error(experiment: Experiment) -> TrialyardError:
    """Return the error for a sweep without a score, with the last lines of a failed trial."""
    trial = next(trial for trial in experiment.trials if trial.error)
    lines = [f"no trial has given a score. Trial {trial.number} ended with:"]
    lines += [f"  | {line}" for log in (STDOUT, STDERR) for line in _last_lines(trial.folder / log)]
    if trial.ending.exit_code is None:  # it was killed or never ran, which its logs do not tell
        lines.append(str(trial.error))
    if trial.ending.exit_code == NoMetric.exit_code:
        lines.append("Give one of its names as the score, or find the number with --pattern.")
    stored = StoredSweep.of(experiment)
    is_ours = stored and not (stored.command.environment or stored.command.other_python)
    if is_ours and "ModuleNotFoundError" in lines[-1]:
        lines.append("Trials ran in trialyard's own environment. Activate yours, and try again.")
    return TrialyardError("\n".join(map(printable, [*lines, f"Its logs are in {trial.folder}"])))


def _last_lines(log: Path) -> list[str]:
    lines = LineSplitter().feed(f"{log_tail(log)}\n".encode())
    return [line.text for line in lines][-SHOWN_LINES:]
