"""Repairs of the files that all of a user's NNI processes share.

They are the list of experiments, and the registered algorithms and training services. NNI creates
and rewrites them in place. A program that starts at that moment reads an empty file and crashes,
and of two changes at once one is lost.
"""

import contextlib
import functools
import glob
import json
import os
import time
from pathlib import Path
from types import ModuleType
from typing import Any

import psutil
import yaml
from filelock import FileLock

from trialyard.core.files import atomic_write, holder
from trialyard.core.status import SearchStatus
from trialyard.engine.nni_fixes.hook import Function, replace, wrap
from trialyard.results.folders import listed_folder, read_last_status

MANAGER = "trialyard.engine"


def is_manager(pid: int, experiment_id: str) -> bool:
    """Return whether the process is our manager of that experiment, or stock NNI's."""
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
    """List an experiment as stopped once its manager is gone.

    NNI takes any process with a dead manager's id for that manager: it lists the experiment as
    running, refuses to resume it, and `nnictl stop` kills the stranger.
    """

    @replace(utils)
    def update_experiment() -> None:
        listing = utils.Experiments()
        for experiment_id, entry in list(listing.get_all_experiments().items()):
            is_live = isinstance(entry, dict) and entry.get("status") != SearchStatus.STOPPED
            if is_live and not _is_up(experiment_id, entry):
                listing.update_experiment(experiment_id, "status", SearchStatus.STOPPED)


def write_list_atomically(config_utils: ModuleType) -> None:
    """Write the list of experiments atomically.

    NNI rewrites the list in place, so a crash at that moment empties it.
    """

    @replace(config_utils.Experiments)
    def write_file(self: Any) -> None:
        with atomic_write(Path(self.experiment_file)) as file:
            file.write(json.dumps(self.experiments, indent=4, default=str).encode())


def lock_exclusively(common_utils: ModuleType) -> None:
    """Make the lock on the list of experiments exclusive.

    Two commands can take the list's lock at once, and then one experiment goes unlisted.
    """

    @wrap(common_utils.SimplePreemptiveLock)
    def _acquire(original: Function, self: Any) -> None:
        original(self)
        rivals = set(glob.glob(glob.escape(self._lock_file) + ".*")) - {self._lock_file_name}
        for rival in rivals:
            with contextlib.suppress(OSError):
                if self.is_locked and time.time() - os.stat(rival).st_mtime < self._stale:
                    self._release()


def notice_exit_at_once(command_utils: ModuleType) -> None:
    """Make `nnictl stop` return as soon as the manager has ended.

    `nnictl stop` looks once a second, and waits a minute for a manager that is a zombie.
    """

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


ALGORITHMS, SERVICES = "registered_algorithms.yml", "training_services.json"


def create_whole(config: ModuleType) -> None:
    """Create a missing registry atomically, under a lock."""

    @replace(config)
    def get_config_file(name: str) -> Path:
        path = config.get_config_directory() / name
        if not _has_content(path):
            with _lock(path):
                if not _has_content(path):
                    _write(path, config.get_builtin_config_file(name).read_text())
        return path


def change_algorithms_in_turn(config_manager: ModuleType) -> None:
    """Change the registered algorithms atomically, under a lock."""
    _take_turns(config_manager, ALGORITHMS, "register_algo_meta", "unregister_algo_meta")

    @replace(config_manager)
    def _save_custom_config(algorithms: Any) -> None:
        by_type: dict[str, list[Any]] = {}
        for algorithm in algorithms:
            by_type.setdefault(f"{algorithm.algo_type}s", []).append(algorithm.dump())
        _write(config_manager.get_config_file(ALGORITHMS), yaml.dump(by_type))


def change_services_in_turn(ts_management: ModuleType) -> None:
    """Change the registered training services atomically, under a lock."""
    _take_turns(ts_management, SERVICES, "register", "unregister")

    @replace(ts_management)
    def _save(services: Any) -> None:
        _write(ts_management.get_config_file(SERVICES), json.dumps(services, indent=4))


def _take_turns(module: ModuleType, name: str, *functions: str) -> None:
    def locked(original: Function, *args: Any, **kwargs: Any) -> Any:
        with _lock(module.get_config_file(name)):
            return original(*args, **kwargs)

    for function in functions:
        wrap(module, function)(locked)


def _has_content(path: Path) -> bool:
    return path.exists() and path.stat().st_size > 0


@functools.cache  # only the same object can be taken again by its holder
def _lock(path: Path) -> FileLock:
    return FileLock(f"{path}.lock")


def _write(path: Path, text: str) -> None:
    with atomic_write(path.resolve()) as file:  # a link to a shared file stays a link
        file.write(text.encode())
