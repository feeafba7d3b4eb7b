"""What this machine offers: its cores, its data cache, and this environment's programs."""

import contextlib
import math
import os
import sys
import sysconfig
from pathlib import Path


def usable_cores() -> int:
    """The cores that this process may use, within its affinity and its container's quota."""
    cores = len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1
    with contextlib.suppress(OSError, ValueError):
        quota, period = map(int, Path("/sys/fs/cgroup/cpu.max").read_text().split())
        cores = min(cores, math.ceil(quota / period))
    return cores


def compute_threads() -> int:
    """As many as OMP_NUM_THREADS gives torch, or else one for each core."""
    asked = os.environ.get("OMP_NUM_THREADS", "")
    return (int(asked) if asked.isdecimal() else 0) or usable_cores()


def cache_folder() -> Path:
    import platformdirs  # which a bundle's small install lacks

    folder = os.environ.get("TRIALYARD_DATA") or platformdirs.user_cache_dir("trialyard")
    return Path(folder).expanduser().absolute()


def activated_path() -> str:
    """PATH with this environment's programs first, so that a trial's `python` is this one."""
    programs = dict.fromkeys([os.path.dirname(sys.executable), sysconfig.get_path("scripts")])
    return os.pathsep.join([*programs, os.environ.get("PATH", os.defpath)])
