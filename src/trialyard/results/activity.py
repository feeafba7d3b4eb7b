"""Whether an experiment is in use, and the lock that gives it to one process at a time."""

import contextlib
import enum
import itertools
import socket
from pathlib import Path
from typing import NamedTuple

from trialyard.core.files import FolderInUse, FolderLock, Holder, holder, make_experiment_folder
from trialyard.core.text import printable


class Activity(enum.Enum):
    IDLE = enum.auto()
    SEARCHING = enum.auto()
    VIEWED = enum.auto()


class LiveManager(NamedTuple):
    pid: int
    only_views: bool
    port: str
    url_prefix: str


Managers = dict[Path, LiveManager]  # by the experiment's resolved folder


def live_managers() -> Managers:
    """Those on this machine. Stock NNI's and those of trialyard 0.1 hold no lock."""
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
    """To ask about many folders, give `live_managers()`."""
    if manager := (live_managers() if managers is None else managers).get(folder.resolve()):
        return Activity.VIEWED if manager.only_views else Activity.SEARCHING
    return Activity.SEARCHING if holder(folder) else Activity.IDLE


def is_searching(folder: Path) -> bool:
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
    """For whoever runs, views or deletes it. Makes the folder of a new one."""
    refuse_in_use(folder)
    make_experiment_folder(folder)
    return FolderLock(folder, folder.name)
