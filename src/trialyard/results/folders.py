"""Finds an experiment's folder, and tells whether a process is using it and how it last ended."""

import contextlib
import difflib
import enum
import itertools
import json
import os
import socket
import time
from pathlib import Path
from typing import Any, NamedTuple

from trialyard.core.errors import InputError, TrialyardError
from trialyard.core.files import (
    DATABASE,
    LATEST,
    NAS_IDENTITY,
    SEARCH_STATUS,
    FolderInUse,
    FolderLock,
    Holder,
    atomic_write,
    experiments_home,
    holder,
    make_experiment_folder,
)
from trialyard.core.status import SearchStatus
from trialyard.core.text import printable
from trialyard.results.database import Database

MOST_LISTED = 20
HOW_TO_START = (
    "start one with `trialyard sweep --maximize NAME -- COMMAND` or `trialyard run CONFIG`"
)
_MARKS = (DATABASE, NAS_IDENTITY)
# What a start writes before those. They count only in a place where an experiment is expected.
_EARLY_MARKS = ("db", "log/experiment.log", "log/nnictl_stdout.log", "log/nnimanager.log")


class KnownExperiment(NamedTuple):
    """An experiment as a listing has it, before its database is read."""

    started: float
    folder: Path
    name: str


def find_folder(exp: str | Path | None) -> Path:
    """Return the folder of an experiment, or raise InputError.

    `exp` is a folder, an id or a name, in this order. None means the latest experiment.
    """
    if exp is not None and is_experiment(given := Path(os.path.expanduser(exp))):
        return given.resolve()
    known = known_experiments()
    if exp is None and known:
        return next(iter(known.values())).folder
    if exp is None:
        raise InputError(f"there is no experiment yet; {HOW_TO_START}")
    if found := find_matching(str(exp), known):
        return found[0].folder
    raise unknown_experiment(str(exp), known)


def find_matching(exp: str, known: dict[str, KnownExperiment]) -> list[KnownExperiment]:
    """Return the experiment with this id, or else those with this name."""
    return (
        [known[exp]] if exp in known else [one for one in known.values() if one.name == exp != ""]
    )


def unknown_experiment(exp: str, known: dict[str, KnownExperiment]) -> InputError:
    """Return the error for a name that matches nothing, with the likely cause."""
    problem = f"unknown experiment {exp!r}."
    words = [*known, *(one.name for one in known.values() if one.name)]
    if broken := find_matching(exp, known_experiments(half_written=True)):
        folder = broken[0].folder
        problem = f"the folder of {exp!r} is no longer in {folder.parent}."
        if os.path.isdir(folder):
            problem = f"the experiment in {folder} never started, or is damaged."
    elif os.path.isdir(os.path.expanduser(exp)):
        problem = f"{exp!r} is not an experiment's folder, since it has no {DATABASE}."
    elif nearest := difflib.get_close_matches(exp, words, n=1):
        problem = f"unknown experiment {exp!r}; did you mean {nearest[0]!r}?"
    return InputError(f"{printable(problem)} {_describe(known)}")


def folders_named(name: str) -> list[Path]:
    """Return the folders of the experiments with this name, the latest first."""
    return [known.folder for known in known_experiments().values() if known.name == name != ""]


def known_experiments(half_written: bool = False) -> dict[str, KnownExperiment]:
    """Return those that NNI lists or that lie in its default folder, the latest first.

    `half_written` adds those that never got as far as a database, or whose folder is gone.
    """
    entries: dict[str, dict[str, Any]] = {}
    with contextlib.suppress(OSError):
        entries = {path.name: {} for path in experiments_home().iterdir() if path.name != LATEST}
    known = {}
    for id_, entry in (entries | listing()).items():
        places = (listed_folder(id_, entry), experiments_home() / id_)
        folder = next(filter(is_experiment, places), places[0])
        written = _last_written(folder, _MARKS)
        if half_written and not written:
            written = _last_written(folder, _EARLY_MARKS)
        if written or (half_written and entry):
            times = [written] if written else []
            if isinstance(listed := entry.get("startTime"), int | float):
                times.append(listed / 1000)  # `nnictl view` lists an old one anew
            name = entry.get("experimentName") if entry else _stored_name(folder)
            known[id_] = KnownExperiment(min(times, default=0), folder, str(name or ""))
    return dict(sorted(known.items(), key=lambda item: item[1].started, reverse=True))


def is_experiment(folder: Path, half_written: bool = False) -> bool:
    """Return whether the folder holds an experiment."""
    return _last_written(folder, _MARKS + _EARLY_MARKS if half_written else _MARKS) > 0


def listed_folder(id_: str, entry: dict[str, Any]) -> Path:
    """Return the folder that an entry of NNI's list names."""
    return Path(os.path.expanduser(str(entry.get("logDir") or experiments_home())), id_)


def listing() -> dict[str, dict[str, Any]]:
    """Read NNI's list of experiments, by id."""
    with contextlib.suppress(OSError, ValueError, AttributeError):
        listed = json.loads((experiments_home() / ".experiment").read_bytes())
        return {id_: entry for id_, entry in listed.items() if isinstance(entry, dict)}
    return {}


def _stored_name(folder: Path) -> Any:
    with contextlib.suppress(TrialyardError, ValueError, TypeError, AttributeError):
        params, *_ = Database(folder, trial_ids=[]).read().profile or ()
        return json.loads(params).get("experimentName")
    return None


def _last_written(folder: Path, marks: tuple[Path | str, ...]) -> float:
    """Return when the first of the marks that exists was written, or 0 if none does."""
    for mark in marks:
        with contextlib.suppress(OSError, ValueError):
            return max((folder / mark).stat().st_mtime, 1)  # an archive may date its files 0
    return 0


def _describe(known: dict[str, KnownExperiment]) -> str:
    if not known:
        return "No experiment is known here; give one's folder."
    lines = [
        printable(f"  {id_}  {time.strftime('%Y-%m-%d %H:%M', time.localtime(started))}  {name}")
        for id_, (started, _, name) in list(known.items())[:MOST_LISTED]
    ]
    if older := list(known)[MOST_LISTED:]:
        lines.append(printable(f"  and before those: {', '.join(older)}"))
    return "\n".join(["The known ones, latest first:", *map(str.rstrip, lines)])


class Activity(enum.Enum):
    """What a process is doing with an experiment."""

    IDLE = enum.auto()
    SEARCHING = enum.auto()
    VIEWED = enum.auto()


class LiveManager(NamedTuple):
    """A manager that runs on this machine."""

    pid: int
    only_views: bool
    port: str
    url_prefix: str


Managers = dict[Path, LiveManager]  # by the experiment's resolved folder


def live_managers() -> Managers:
    """Find the managers among this machine's processes.

    Stock NNI's and those of trialyard 0.1 hold no lock, so the locks alone do not tell.
    """
    import psutil

    found: Managers = {}
    for process in psutil.process_iter(["cmdline"]):
        flags = dict(itertools.pairwise(process.info["cmdline"] or []))
        with contextlib.suppress(OSError, KeyError):
            folder = Path(flags["--experiments-directory"], flags["--experiment-id"]).resolve()
            if folder not in found or found[folder].only_views:
                address = flags.get("--port", ""), flags.get("--url-prefix", "")
                found[folder] = LiveManager(process.pid, flags.get("--action") == "view", *address)
    return found


def activity_of(folder: Path, managers: Managers | None = None) -> Activity:
    """Return what is being done with an experiment. For many, give `live_managers()`."""
    if manager := (live_managers() if managers is None else managers).get(folder.resolve()):
        return Activity.VIEWED if manager.only_views else Activity.SEARCHING
    return Activity.SEARCHING if holder(folder) else Activity.IDLE


def is_searching(folder: Path) -> bool:
    """Return whether a process is running the experiment's search."""
    return activity_of(folder) is Activity.SEARCHING


def refuse_in_use(folder: Path) -> None:
    """Raise FolderInUse, which says who has the experiment and how to end that."""
    user, manager = holder(folder), live_managers().get(folder.resolve())
    if manager and not user:
        user = Holder(manager.pid, socket.gethostname(), "NNI's manager")
    if user:
        state = "being viewed" if manager and manager.only_views else "still running"
        advice = f"first run: nnictl stop {folder.name}" if manager else "wait, or stop that"
        raise FolderInUse(printable(f"{folder.name} is {state}, in use by {user}; {advice}"))


def lock_experiment(folder: Path) -> FolderLock:
    """Lock an experiment to run, view or delete it. A new one's folder is made."""
    refuse_in_use(folder)
    make_experiment_folder(folder)
    return FolderLock(folder, folder.name)


STATUS_VERSION = 1


def read_last_status(folder: Path) -> SearchStatus | None:
    """Read the search's last status before it was stopped. Stock NNI and 0.1 store none."""
    with contextlib.suppress(OSError, ValueError, LookupError, TypeError):
        stored = json.loads((folder / SEARCH_STATUS).read_bytes())
        if stored["version"] == STATUS_VERSION:
            return SearchStatus(stored["status"])
    return None


def write_last_status(folder: Path, status: SearchStatus) -> None:
    """Store the search's status, if its folder can be written to."""
    with contextlib.suppress(OSError), atomic_write(folder / SEARCH_STATUS) as file:
        file.write(json.dumps({"version": STATUS_VERSION, "status": status}).encode())
