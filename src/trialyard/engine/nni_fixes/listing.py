"""Repairs of NNI's list of experiments, `~/nni-experiments/.experiment`."""

import contextlib
import glob
import json
import os
import time
from pathlib import Path
from types import ModuleType
from typing import Any

import psutil

from trialyard.core.files import atomic_write, holder
from trialyard.core.status import SearchStatus
from trialyard.engine.nni_fixes.tools import Function, replace, wrap
from trialyard.results.last_status import read_last_status
from trialyard.results.locate import listed_folder

MANAGER = "trialyard.engine"


def is_manager(pid: int, experiment_id: str) -> bool:
    """Whether the process is our manager of that experiment, or stock NNI's."""
    try:
        command = psutil.Process(pid).cmdline()  # empty for a zombie
    except (psutil.Error, TypeError):
        return False
    return experiment_id in command and (
        MANAGER in command or any(part.endswith("main.js") for part in command)
    )


def _is_up(experiment_id: str, entry: dict[str, Any]) -> bool:
    if entry.get("pid"):
        return is_manager(entry["pid"], experiment_id)
    # An architecture search without a manager. One that leaves no status takes no lock either.
    folder = listed_folder(experiment_id, entry)
    return read_last_status(folder) is None or holder(folder) is not None


def notice_dead_managers(utils: ModuleType) -> None:
    """NNI takes any process with a dead manager's id for that manager: it lists the experiment as
    running, refuses to resume it, and `nnictl stop` kills the stranger."""

    @replace(utils)
    def update_experiment() -> None:
        listing = utils.Experiments()
        for experiment_id, entry in list(listing.get_all_experiments().items()):
            is_live = isinstance(entry, dict) and entry.get("status") != SearchStatus.STOPPED
            if is_live and not _is_up(experiment_id, entry):
                listing.update_experiment(experiment_id, "status", SearchStatus.STOPPED)


def write_list_atomically(config_utils: ModuleType) -> None:
    """NNI rewrites the list in place, so a crash at that moment empties it."""

    @replace(config_utils.Experiments)
    def write_file(self: Any) -> None:
        with atomic_write(Path(self.experiment_file)) as file:
            file.write(json.dumps(self.experiments, indent=4, default=str).encode())


def lock_exclusively(common_utils: ModuleType) -> None:
    """Two commands can take the list's lock at once, and then one experiment goes unlisted."""

    @wrap(common_utils.SimplePreemptiveLock)
    def _acquire(original: Function, self: Any) -> None:
        original(self)
        rivals = set(glob.glob(glob.escape(self._lock_file) + ".*")) - {self._lock_file_name}
        for rival in rivals:
            with contextlib.suppress(OSError):
                if self.is_locked and time.time() - os.stat(rival).st_mtime < self._stale:
                    self._release()


def notice_exit_at_once(command_utils: ModuleType) -> None:
    """`nnictl stop` looks once a second, and waits a minute for a manager that is a zombie."""

    @replace(command_utils)
    def _wait_till_process_killed(pid: int, timeout: float) -> bool:
        deadline = time.monotonic() + timeout
        with contextlib.suppress(psutil.NoSuchProcess):
            process = psutil.Process(pid)
            while process.status() != psutil.STATUS_ZOMBIE:
                if time.monotonic() > deadline:
                    return False
                time.sleep(0.02)
        return True
