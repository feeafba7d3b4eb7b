"""One line for each experiment, for `trialyard ls`."""

import contextlib
import enum
import json
import os
import time
from dataclasses import asdict, dataclass
from datetime import datetime
from pathlib import Path

from trialyard.core.errors import TrialyardError
from trialyard.core.status import SearchStatus, Status
from trialyard.results.activity import Activity, Managers, activity_of, live_managers
from trialyard.results.experiment import Experiment, open_experiment
from trialyard.results.formats import aligned, short, strict
from trialyard.results.last_status import read_last_status
from trialyard.results.locate import Known, is_experiment, known_experiments

DAMAGE = (TrialyardError, ValueError, TypeError, LookupError, AttributeError)  # as reading raises
_AGES = (("d", 86_400), ("h", 3_600), ("min", 60))
_SIZES = (("TB", 1e12), ("GB", 1e9), ("MB", 1e6), ("kB", 1e3))


class State(enum.StrEnum):
    RUNNING = "running"
    DONE = "done"
    STOPPED = "stopped"
    FAILED = "failed"
    DAMAGED = "damaged"


@dataclass
class Summary:
    id: str
    name: str | None
    status: State
    trials: int
    best: float | None
    started: float | None  # as time.time()
    bytes: int


def summaries() -> list[Summary]:
    """The latest first."""
    managers = live_managers()
    return [summary_of(one, managers) for one in known_experiments(half_written=True).values()]


def summary_of(known: Known, managers: Managers | None = None) -> Summary:
    folder, experiment = known.folder, None
    is_live = activity_of(folder, managers) is Activity.SEARCHING
    size = disk_use(folder) if is_experiment(folder, half_written=True) else 0
    status = State.RUNNING if is_live else State.DAMAGED  # one that is starting has no database yet
    summary = Summary(folder.name, known.name or None, status, 0, None, known.started or None, size)
    with contextlib.suppress(*DAMAGE):  # whatever is in one folder, the others are listed
        if is_experiment(folder):
            experiment = open_experiment(folder, curves=False)
            summary.best = None if experiment.why_no_best() else experiment.best().score
            summary.trials = len(experiment.trials)
            summary.started = experiment.started or summary.started
            summary.status = state_of(experiment, is_live)
    return summary


def state_of(experiment: Experiment, is_live: bool) -> State:
    last, trials = read_last_status(experiment.folder), experiment.trials
    if is_live and last in (None, SearchStatus.RUNNING):
        return State.RUNNING
    ended = [trial for trial in trials if trial.status.has_ended]
    has_only_failed = bool(trials) and all(trial.status is Status.FAILED for trial in trials)
    if last is SearchStatus.ERROR or has_only_failed:
        return State.FAILED
    most = experiment.config.get("maxTrialNumber")
    has_run_dry = last is None and not most and len(ended) == len(trials) > 0
    is_done = last is SearchStatus.DONE or has_run_dry or experiment.has_reached_a_limit()
    return State.DONE if is_done else State.STOPPED


def disk_use(folder: Path | str) -> int:
    """The size of its files, without what its links point to."""
    total = 0
    with contextlib.suppress(OSError), os.scandir(folder) as entries:
        for entry in entries:
            with contextlib.suppress(OSError):  # a running search deletes checkpoints
                if entry.is_dir(follow_symlinks=False):
                    total += disk_use(entry.path)
                else:
                    total += entry.stat(follow_symlinks=False).st_size
    return total


def as_json(rows: list[Summary]) -> str:
    """One experiment on each line."""
    records = (asdict(row) | {"started": _iso_time(row.started)} for row in rows)
    lines = ",\n".join(json.dumps(strict(record)) for record in records)
    return f"[\n{lines}\n]" if rows else "[]"


def as_table(rows: list[Summary]) -> str:
    columns = [
        ["name", *(short(row.name) for row in rows)],
        ["id", *(short(row.id) for row in rows)],
        ["status", *(row.status.value for row in rows)],
        ["trials", *(f"{row.trials:,}" for row in rows)],
        ["best", *(short(row.best) for row in rows)],
        ["age", *(_age(row.started) for row in rows)],
        ["disk", *(_size(row.bytes) for row in rows)],
    ]
    return "\n".join(aligned(columns))


def _iso_time(when: float | None) -> str | None:
    with contextlib.suppress(ValueError, OverflowError, OSError):
        if when is not None:
            return datetime.fromtimestamp(when).astimezone().isoformat(timespec="seconds")
    return None


def _age(started: float | None) -> str:
    if started is None:
        return "-"
    seconds = max(0, time.time() - started)
    unit, size = next((age for age in _AGES if seconds >= age[1]), ("s", 1))
    return f"{seconds // size:.0f} {unit}"


def _size(count: int) -> str:
    unit, size = next((size for size in _SIZES if count >= size[1]), ("B", 1))
    return f"{count / size:.{int(size > 1 and count < 10 * size)}f} {unit}"
