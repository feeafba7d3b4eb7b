"""What this process has: its cores, its data cache, its stop signals, and its trial's state.

A trial's progress is the share of its own length that it has done, from 0 to 1. Trials of different
lengths are compared at the same share, and each intermediate result carries the share that was set
last.
"""

import contextlib
import gc
import math
import os
import shutil
import signal
import sys
import sysconfig
import threading
from collections.abc import Callable, Iterator
from pathlib import Path

from trialyard.core.errors import TrialyardError


def usable_cores() -> int:
    """Count the cores that this process may use, within its affinity and its cgroups' quotas."""
    if sys.platform != "linux":
        return os.cpu_count() or 1
    return min([len(os.sched_getaffinity(0)), *cpu_quotas(Path("/"))])


def cpu_quotas(root: Path) -> Iterator[int]:
    """Yield each quota that this process's cgroups set, in whole cores."""
    quotas = [*cgroup_numbers(root, "", "cpu.max")]
    quotas += cgroup_numbers(root, "cpu", "cpu.cfs_quota_us", "cpu.cfs_period_us")
    return (math.ceil(quota / period) for quota, period in quotas if quota > 0)


def cgroup_numbers(root: Path, controller: str, *files: str) -> Iterator[list[int]]:
    """Yield the numbers in `files` for this process's cgroup, and for each parent that limits it.

    `controller` is one of version 1, or empty for version 2. `FILE:KEY` is one line of a file.
    """

    def numbers(folder: Path, name: str) -> list[str]:
        name, _, key = name.partition(":")
        words = (folder / name).read_text().split()
        return [words[words.index(key) + 1]] if key else words

    with contextlib.suppress(OSError):
        for line in (root / "proc/self/cgroup").read_text().splitlines():
            _, controllers, path = line.split(":", 2)
            own = Path(path.lstrip("/"))
            for group in (own, *own.parents) if controller in controllers.split(",") else ():
                with contextlib.suppress(OSError, ValueError):  # no limit: no file, or "max"
                    folder = root / "sys/fs/cgroup" / controller / group
                    yield [int(word) for name in files for word in numbers(folder, name)]


def compute_threads() -> int:
    """Return as many threads as OMP_NUM_THREADS gives torch, or else one for each core."""
    asked = os.environ.get("OMP_NUM_THREADS", "")
    return (int(asked) if asked.isdecimal() else 0) or usable_cores()


def collect_garbage_rarely() -> None:
    """Keep the garbage collector from scanning the libraries and the trials again and again."""
    gc.set_threshold(100_000)


def cache_folder() -> Path:
    """Return the folder for downloaded data: TRIALYARD_DATA, or else the user's cache."""
    import platformdirs  # which a bundle's small install lacks

    folder = os.environ.get("TRIALYARD_DATA") or platformdirs.user_cache_dir("trialyard")
    return Path(folder).expanduser().absolute()


def active_environment() -> str | None:
    """Return the folder of the user's active virtual or conda environment, unless that is ours."""
    found = shutil.which("python")
    prefixes = [Path(found).absolute().parent.parent] if found else []
    prefixes += map(Path, filter(None, map(os.environ.get, ("VIRTUAL_ENV", "CONDA_PREFIX"))))
    for prefix in prefixes:
        is_marked = (prefix / "pyvenv.cfg").exists() or (prefix / "conda-meta").exists()
        if is_marked and (prefix / "bin/python").exists():
            return None if prefix.samefile(sys.prefix) else str(prefix.absolute())
    return None


def activated_path(environment: str | None = None) -> str:
    """Return PATH with the programs of an environment first, by default those of ours."""
    ours = list(dict.fromkeys([os.path.dirname(sys.executable), sysconfig.get_path("scripts")]))
    folders = os.environ.get("PATH", os.defpath).split(os.pathsep)
    if not environment:
        return os.pathsep.join([*ours, *folders])
    if folders[: len(ours)] == ours:  # as in a trial, whose manager has put them there
        del folders[: len(ours)]
    return os.pathsep.join([os.path.join(environment, "bin"), *folders])


@contextlib.contextmanager
def on_stop_signal(handle: Callable[[int], object]) -> Iterator[None]:
    """Call `handle` with the number of each SIGINT, SIGTERM and SIGHUP."""
    numbers = [signal.SIGINT, signal.SIGTERM]
    if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # as it is under nohup
        numbers.append(signal.SIGHUP)
    with contextlib.ExitStack() as restore:
        if threading.current_thread() is threading.main_thread():
            for number in numbers:
                before = signal.signal(number, lambda number, _: handle(number))
                restore.callback(signal.signal, number, before)
        yield


class _Stop(BaseException):
    """Unwinds the work after a stop signal.

    It is no KeyboardInterrupt, which scikit-learn's network would swallow.
    """


@contextlib.contextmanager
def interruptible(outcome: Callable[[], str]) -> Iterator[None]:
    """Turn a stop signal into an error that unwinds the work and tells its `outcome`."""

    def stop(number: int) -> None:
        if not isinstance(sys.exception(), _Stop):  # a second signal lets the cleaning up finish
            raise _Stop(number)

    with on_stop_signal(stop):
        try:
            yield
        except _Stop as stopped:
            [number] = stopped.args
            error = TrialyardError(f"stopped by {signal.Signals(number).name}; {outcome()}")
            error.exit_code = 128 + number
            raise error from None


SEED_VARIABLE = "TRIALYARD_SEED"  # set for each trial of `trialyard rerun`
PRECISION_VARIABLE = "TRIALYARD_PRECISION"  # overrides what the precision `auto` chooses


def trial_seed(first: int) -> int:
    """Return this trial's seed. Outside a rerun, seeds count up from the first trial's."""
    number = int(os.environ.get("NNI_TRIAL_SEQ_ID") or 0)
    return int(os.environ.get(SEED_VARIABLE) or first + number)


_share: float | None = None


def set_progress(share: float | None) -> None:
    """Note the share that this process's trial has done, or None if its length is unknown."""
    global _share
    _share = share


def current_progress() -> float | None:
    """Return the share that was set last."""
    return _share
