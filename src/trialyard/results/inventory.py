"""Lists and deletes experiments for `trialyard ls` and `rm`, and `nnictl experiment delete`."""

import contextlib
import enum
import errno
import json
import os
import shutil
import time
from collections.abc import Callable, Iterable
from dataclasses import asdict, dataclass
from datetime import datetime
from functools import partial
from pathlib import Path

from trialyard.core.errors import InputError, TrialyardError
from trialyard.core.files import (
    DATABASE,
    LATEST,
    LOCK_FILE,
    NAS_IDENTITY,
    FolderLock,
    experiments_home,
)
from trialyard.core.status import SearchStatus, Status
from trialyard.core.text import printable
from trialyard.results.experiment import Experiment, open_experiment
from trialyard.results.folders import (
    Activity,
    KnownExperiment,
    Managers,
    activity_of,
    find_matching,
    is_experiment,
    known_experiments,
    listed_folder,
    listing,
    live_managers,
    lock_experiment,
    read_last_status,
    refuse_in_use,
    unknown_experiment,
)
from trialyard.results.formats import aligned, finite_or_none, short

DAMAGE = (TrialyardError, ValueError, TypeError, LookupError, AttributeError)  # as reading raises
_AGES = (("d", 86_400), ("h", 3_600), ("min", 60))
_SIZES = (("TB", 1e12), ("GB", 1e9), ("MB", 1e6), ("kB", 1e3))


class State(enum.StrEnum):
    """An experiment's state, as a listing shows it."""

    RUNNING = "running"
    DONE = "done"
    STOPPED = "stopped"
    FAILED = "failed"
    DAMAGED = "damaged"


@dataclass
class Summary:
    """One line of the listing."""

    id: str
    name: str | None
    status: State
    trials: int
    best: float | None
    started: float | None  # as time.time()
    bytes: int


def summaries() -> list[Summary]:
    """Summarize every known experiment, the latest first."""
    managers = live_managers()
    return [summary_of(one, managers) for one in known_experiments(half_written=True).values()]


def summary_of(known: KnownExperiment, managers: Managers | None = None) -> Summary:
    """Summarize one experiment. One that cannot be read is marked as damaged."""
    folder, experiment = known.folder, None
    is_live = activity_of(folder, managers) is Activity.SEARCHING
    size = disk_use(folder) if is_experiment(folder, half_written=True) else 0
    status = State.RUNNING if is_live else State.DAMAGED  # one that is starting has no database yet
    summary = Summary(folder.name, known.name or None, status, 0, None, known.started or None, size)
    with contextlib.suppress(*DAMAGE):  # whatever is in one folder, the others are listed
        if is_experiment(folder):
            experiment = open_experiment(folder, curves=False)
            summary.best = experiment.best_score()
            summary.trials = len(experiment.trials)
            summary.started = experiment.started or summary.started
            summary.status = state_of(experiment, is_live)
    return summary


def state_of(experiment: Experiment, is_live: bool) -> State:
    """Return an experiment's state, from its last status, its trials and its limits."""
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
    """Return the size of a folder's files, without what its links point to."""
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
    """Format the listing as a JSON list, with one experiment on each line."""
    records = (asdict(row) | {"started": _iso_time(row.started)} for row in rows)
    lines = ",\n".join(json.dumps(finite_or_none(record)) for record in records)
    return f"[\n{lines}\n]" if rows else "[]"


def as_table(rows: list[Summary]) -> str:
    """Format the listing for a terminal."""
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


# These go last, so that a deletion that is cut short can be run again.
_LAST = (DATABASE.parts[0], NAS_IDENTITY.parts[0], "log")
CLOSING_SECONDS = 3  # for a network file system to drop a deleted file that has been closed
_STILL_OPEN = (errno.ENOTEMPTY, errno.EBUSY)


def removable(exps: Iterable[str]) -> list[KnownExperiment]:
    """Return the experiments with these folders, ids or names, if all may be deleted."""
    known = known_experiments(half_written=True)
    return check_removable(_only_match(exp, known) for exp in exps)


def check_removable(experiments: Iterable[KnownExperiment]) -> list[KnownExperiment]:
    """Return the experiments once each, or raise if one is in use or holds other things."""
    chosen = {}
    for one in experiments:
        real = one.folder.resolve()
        if one.folder.is_symlink() and real.exists():
            raise InputError(
                printable(f"{one.folder} is a link; to delete what it names, give {real}")
            )
        if is_experiment(real, half_written=True) and experiments_home().resolve().is_relative_to(
            real
        ):
            raise InputError(printable(f"{real} holds more than an experiment"))
        refuse_in_use(one.folder)
        chosen[real] = one
    return list(chosen.values())


def remove(folders: list[Path]) -> None:
    """Delete the experiments' folders, and take them off NNI's list.

    Nothing is deleted unless every lock is had. A folder of something else is only unlisted.
    """
    own = [folder for folder in folders if is_experiment(folder, half_written=True)]
    try:
        with contextlib.ExitStack() as locks:
            held = {folder: locks.enter_context(lock_experiment(folder)) for folder in own}
            for folder in folders:
                real = folder.resolve()
                if folder in own:
                    _delete(real, held[folder])
                _unlist(real)
    except OSError as error:
        cause = error.strerror
        if error.errno in _STILL_OPEN:
            cause = "a program still has a file open there; end it, and delete again"
        raise TrialyardError(printable(f"cannot delete {error.filename}: {cause}")) from None


def _only_match(exp: str, known: dict[str, KnownExperiment]) -> KnownExperiment:
    given = Path(os.path.abspath(os.path.expanduser(exp)))
    if exp and os.path.isdir(given):
        same = (one for one in known.values() if one.folder.resolve() == given.resolve())
        if (listed := next(same, None)) or is_experiment(given):
            return (listed or KnownExperiment(0, given, ""))._replace(folder=given)
    found = find_matching(exp, known)
    if not found:
        raise unknown_experiment(exp, known)
    if len(found) > 1:
        ids = " ".join(one.folder.name for one in found)
        raise InputError(printable(f"{len(found)} experiments are named {exp!r}; give ids: {ids}"))
    return found[0]


def _delete(folder: Path, lock: FolderLock) -> None:
    """Delete a locked folder.

    NFS keeps a deleted file as `.nfsXXXX` while it is open, so the lock must end first.
    """
    for path in sorted(folder.iterdir(), key=lambda p: p.name in _LAST and _LAST.index(p.name) + 1):
        if path.is_dir() and not path.is_symlink():
            _once_closed(partial(shutil.rmtree, path))  # which follows no link
        elif path.name != LOCK_FILE:
            _once_closed(partial(path.unlink, missing_ok=True))
    lock.release()
    _once_closed(folder.rmdir)


def _once_closed(delete: Callable[[], None]) -> None:
    patience = time.monotonic() + CLOSING_SECONDS
    while True:
        try:
            return delete()
        except OSError as error:
            if error.errno not in _STILL_OPEN or time.monotonic() > patience:
                raise
        time.sleep(0.02)


def _unlist(folder: Path) -> None:
    """Take away what points at the folder, but not at another with the same id."""
    from nni.tools.nnictl.config_utils import Experiments

    home = experiments_home()
    for id_, entry in listing().items():
        listed = listed_folder(id_, entry)
        has_moved_here = not is_experiment(listed) and (home / id_).resolve() == folder
        if listed.resolve() == folder or has_moved_here:
            Experiments(str(home)).remove_experiment(id_)
    for link in (folder.with_name(LATEST), home / LATEST, home / folder.name):
        if link.is_symlink() and link.resolve() == folder:
            link.unlink()
