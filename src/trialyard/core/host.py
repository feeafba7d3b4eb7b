"""What this machine offers: its cores, its data cache, and this environment's programs."""

import contextlib
import math
import os
import sys
import sysconfig
from collections.abc import Iterator
from pathlib import Path


def usable_cores() -> int:
    """The cores that this process may use, within its affinity and its cgroups' quotas."""
    if sys.platform != "linux":
        return os.cpu_count() or 1
    return min([len(os.sched_getaffinity(0)), *cpu_quotas(Path("/"))])


def cpu_quotas(root: Path) -> Iterator[int]:
    """In whole cores. A cgroup's parents limit it too, and a container may see only the top one."""
    with contextlib.suppress(OSError):
        for line in (root / "proc/self/cgroup").read_text().splitlines():
            _, controllers, path = line.split(":", 2)
            if not controllers:
                mount, files = "sys/fs/cgroup", ["cpu.max"]
            elif "cpu" in controllers.split(","):  # version 1
                mount, files = "sys/fs/cgroup/cpu", ["cpu.cfs_quota_us", "cpu.cfs_period_us"]
            else:
                continue
            for group in (own := Path(path.lstrip("/")), *own.parents):
                with contextlib.suppress(OSError, ValueError):  # no limit: no file, or "max"
                    text = " ".join((root / mount / group / name).read_text() for name in files)
                    quota, period = map(int, text.split())
                    if quota > 0:
                        yield math.ceil(quota / period)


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
