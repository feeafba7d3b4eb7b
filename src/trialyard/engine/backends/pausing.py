"""Freezes a local trial's processes, where that is safe and memory allows.

Each check looks at the processes as they are. If one fails, the trial is not paused, and the
scheduler decides only whether to stop it.
"""

import contextlib
import itertools
import os
import re
import signal
from collections import deque
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import psutil

from trialyard.core.objective import Objective
from trialyard.core.process import cgroup_numbers
from trialyard.engine.backends.base import Reporter

SPARE_SHARE = 0.1  # of the memory, which paused trials leave free at the least
MOST_FILES = 2000  # that are looked at for a trial's writes, the nearest first
CUDA_DEVICE, OTHER_DEVICES = "/dev/nvidia-uvm", ("/dev/kfd", "/dev/dri/", "/dev/accel")
REMOTE_CONTROLS = ("docker", "podman")  # whose work goes on in processes that are not theirs
_TIMED_METRIC = re.compile(
    r"time|sec(ond)?s?(\b|_)|minutes|hours|(\b|_)m?s\b|latency|duration|throughput|speed|fps", re.I
)
_TIME_BUDGET = re.compile(r"max.?(time|seconds|minutes|hours)|time.?(limit|budget)", re.I)


def reads_the_clock(config: Mapping[str, Any]) -> bool:
    """Return whether a pause might change a score: the search is for a time, or trains for one."""
    objective = Objective.of_config(config)
    settings = f"{config['trainingService']['trialCommand']} {config.get('searchSpace')}"
    metrics = objective.metrics if objective else []
    return bool(any(map(_TIMED_METRIC.search, metrics)) or _TIME_BUDGET.search(settings))


def memory(root: Path = Path("/")) -> tuple[int, int]:
    """Return the bytes that can be had without swapping, and all bytes, within any cgroup."""
    system = psutil.virtual_memory()
    available, total = system.available, system.total
    for limit, used, cached in itertools.chain(
        cgroup_numbers(root, "", "memory.max", "memory.current", "memory.stat:inactive_file"),
        cgroup_numbers(
            root,
            "memory",
            *("memory.limit_in_bytes", "memory.usage_in_bytes", "memory.stat:total_inactive_file"),
        ),
    ):
        available, total = min(available, limit - used + cached), min(total, limit)
    return available, total


class Frozen:
    """The process groups of one paused trial."""

    def __init__(self, processes: list[psutil.Process], groups: set[int]) -> None:
        self._groups = groups
        self._oom_scores: dict[Path, str] = {}
        self._signal(signal.SIGSTOP)
        for process in processes:  # should memory still run out, Linux ends these first
            with contextlib.suppress(OSError):
                path = Path(f"/proc/{process.pid}/oom_score_adj")
                self._oom_scores[path] = path.read_text()
                path.write_text("1000")

    def thaw(self) -> None:
        for path, score in self._oom_scores.items():
            with contextlib.suppress(OSError):
                path.write_text(score)
        self._signal(signal.SIGCONT)

    def _signal(self, number: int) -> None:
        for group in self._groups:
            with contextlib.suppress(OSError):
                os.killpg(group, number)


class Freezer:
    """Pauses the trials of one search, and watches the memory that they keep."""

    def __init__(self, config: Mapping[str, Any], experiment: Path, channel_port: int) -> None:
        self._config, self._experiment, self._port = config, experiment.resolve(), channel_port
        self._largest = 0  # bytes of one trial
        self._frozen: dict[Frozen, int] = {}  # with the bytes of each

    def freeze(
        self, reporter: Reporter, shell: int | None, started: float, gpus: str | None
    ) -> Frozen | str:
        """Freeze a trial, or return why it must not be.

        `shell` leads its process group, if a shell runs it. It `started` at that `time.time()`,
        and was given the GPUs `gpus`, or else all.
        """
        try:
            processes, groups = self._processes_of(reporter, shell)
            channels = {self._port, reporter.port} - {None}
            obstacle = _why_bound_to_others(processes, groups, channels)
            obstacle = obstacle or _why_no_room_on_device(processes, gpus)
            if obstacle := obstacle or self._why_files_are_at_risk(processes, started):
                return obstacle
            size = sum(process.memory_full_info().uss for process in processes)
        except (psutil.Error, OSError, LookupError) as error:
            return f"its processes cannot be examined ({error})"
        self._largest = max(self._largest, size)
        available, total = memory()
        # The next trial in each slot may be twice as large as any so far.
        needed = 2 * self._largest * self._config["trialConcurrency"] + SPARE_SHARE * total
        if available < max(needed, size + sum(self._frozen.values())):
            return "too little memory is free"
        self._frozen[frozen := Frozen(processes, groups)] = size
        return frozen

    def thaw(self, frozen: Frozen) -> None:
        del self._frozen[frozen]
        frozen.thaw()

    def is_short_of_memory(self) -> bool:
        if not self._frozen:
            return False
        available, total = memory()
        return available < self._largest + SPARE_SHARE * total

    def _processes_of(
        self, reporter: Reporter, shell: int | None
    ) -> tuple[list[psutil.Process], set[int]]:
        """Return a trial's processes, and the groups that are killed if the manager dies."""
        roots = [psutil.Process(reporter.pid)] if type(reporter.pid) is int else []
        # In a container, a process has an id that here is another's.
        if not roots or self._port not in (port for _, port in _ports(roots[0])):
            raise LookupError("the one that reports is unknown")
        roots += psutil.Process(reporter.supervisor).children() if reporter.supervisor else []
        groups = {group for root in roots if _is_forked_trial(group := os.getpgid(root.pid), shell)}
        servers = [psutil.Process(os.getsid(group)) for group in groups]
        groups |= {shell} if shell else set()
        found = {
            *roots,
            *(psutil.Process(id_) for id_ in psutil.pids() if _group_of(id_) in groups),
        }
        for group in groups:
            below = _family(psutil.Process(group))
            # The first trial that needs a warm server starts it, and it serves all the others.
            found |= below.difference(*(_family(one) for one in servers if one in below))
        return list(found), groups

    def _why_files_are_at_risk(self, processes: list[psutil.Process], started: float) -> str | None:
        """Return a file that the trial has written where the next one would write too.

        A script that runs one trial at a time may count on finding its files as it left them.
        """
        folders = {Path(process.cwd()) for process in processes}
        has_own_folder = any(folder.is_relative_to(self._experiment) for folder in folders)
        if has_own_folder or self._config["trialConcurrency"] > 1:
            return None
        written = next((path for one in folders for path in self._written(one, started)), None)
        return written and f"the next trial might overwrite {written}"

    def _written(self, folder: Path, since: float) -> Iterator[str]:
        """Yield the files below `folder` that have changed since a time."""
        queue, count = deque([str(folder)]), 0
        while queue and count < MOST_FILES:
            with contextlib.suppress(OSError), os.scandir(queue.popleft()) as entries:
                for entry in itertools.islice(entries, MOST_FILES):
                    count += 1
                    if entry.name.startswith((".", "__pycache__")):
                        continue
                    if entry.is_dir(follow_symlinks=False):
                        queue += [entry.path] if entry.path != str(self._experiment.parent) else []
                    elif entry.stat(follow_symlinks=False).st_mtime > since:
                        yield entry.path


def _why_bound_to_others(
    processes: list[psutil.Process], groups: set[int], channels: set[int | None]
) -> str | None:
    """Return what ties a trial to other processes. It reports on the ports `channels`."""
    if any(_group_of(process.pid) not in groups for process in processes):
        return "it has processes in groups of their own, as the ranks of torchrun are"
    if any(process.name() in REMOTE_CONTROLS for process in processes):
        return "it runs in a container"
    if any(channels.isdisjoint(pair) for process in processes for pair in _ports(process)):
        return "it uses the network, as several ranks do, and a peer might time out"
    return None


def _why_no_room_on_device(processes: list[psutil.Process], gpus: str | None) -> str | None:
    opened = {path for process in processes for path in _opened(process)}
    if any(path.startswith(OTHER_DEVICES) for path in opened):
        return "it holds a device whose memory cannot be measured"
    if CUDA_DEVICE in opened:
        from trialyard.core.gpus import have_room

        if not have_room(None if gpus is None else gpus.split(",")):
            return "its GPU has too little room"
    return None


def _group_of(pid: int) -> int | None:
    try:
        return os.getpgid(pid)
    except OSError:
        return None


def _family(process: psutil.Process) -> set[psutil.Process]:
    return {process, *process.children(recursive=True)}


def _is_forked_trial(group: int, shell: int | None) -> bool:
    """Return whether a supervisor has forked this group's leader. Its server leads the session."""
    session = os.getsid(group)
    supervisor = psutil.Process(psutil.Process(group).ppid())
    return session != shell and supervisor.ppid() == session


def _ports(process: psutil.Process) -> Iterator[tuple[int, int | None]]:
    """Yield the local and the remote port of each TCP socket that listens or is connected."""
    for link in process.net_connections("tcp"):
        if link.status in (psutil.CONN_LISTEN, psutil.CONN_ESTABLISHED):
            yield link.laddr.port, link.raddr.port if link.raddr else None


def _opened(process: psutil.Process) -> Iterator[str]:
    """Yield the path of each open descriptor. psutil's list leaves out devices."""
    for descriptor in Path(f"/proc/{process.pid}/fd").iterdir():
        with contextlib.suppress(OSError):
            yield os.readlink(descriptor)
