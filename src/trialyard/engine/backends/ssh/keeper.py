"""Runs on each machine, and starts, signals and ends its trials.

The manager sends this file's text, so it may use only the standard library of Python 3.8. Calls
come on stdin and answers go to stdout, each a line of JSON. It ends when stdin closes or falls
silent, and its trials end with it. One keeper runs them all, since sshd allows ten sessions.
"""

from __future__ import annotations

import contextlib
import fcntl
import json
import os
import shutil
import signal
import subprocess
import sys
import tarfile
import threading
import time
import types
from pathlib import Path
from typing import Any

IN_ORDER = ("ping", "signal")  # are handled in their order; any other call gets a thread
# Under sshd, bash would read ~/.bashrc once more, which may undo PATH or CUDA_VISIBLE_DEVICES.
_BASH = ("bash", "--norc", "-c")
# Kills a trial's group if its input closes without a line, as when the keeper is killed.
_WATCHDOG = 'read -r _ || kill -KILL -- "-$1"'


class Keeper:
    """Has a method for each call that the manager can make."""

    def __init__(self) -> None:
        self.timeout = 300.0  # seconds of silence, after which the manager counts as gone
        self._runs: dict[str, tuple[subprocess.Popen[bytes], subprocess.Popen[bytes]]] = {}
        self._monitor: Any = None

    def ping(self, timeout: float) -> None:
        self.timeout = timeout

    def open(self, experiment: str, environment: str, code: str) -> dict[str, Any]:
        """Make its folder, and wait until an earlier keeper has left it."""
        top = Path.home() / "nni-experiments" / experiment
        folder = top / "environments" / environment
        for one in (top, folder.parent, folder, folder / "trials"):
            one.mkdir(mode=0o700, parents=True, exist_ok=True)
        self._lock = (folder / "keeper.lock").open("w")
        with contextlib.suppress(OSError):  # some file systems have no locks
            fcntl.flock(self._lock, fcntl.LOCK_EX)
        has_affinity = hasattr(os, "sched_getaffinity")
        cores = len(os.sched_getaffinity(0)) if has_affinity else os.cpu_count()
        return {"folder": str(folder), "has_code": (folder / code).is_dir(), "cores": cores}

    def unpack(self, archive: str, folder: str) -> None:
        self.remove(draft := f"{folder}.part")
        os.mkdir(draft, 0o700)
        with tarfile.open(archive) as packed:
            packed.extractall(draft)
        os.rename(draft, folder)
        os.remove(archive)

    def gpus(self, source: str, indices: list[int] | None) -> dict[str, bool]:
        """Return each GPU's activity, by running the `source` of `trialyard.core.gpus`."""
        if not self._monitor:
            module = sys.modules["gpus"] = types.ModuleType("gpus")
            exec(source, vars(module))  # it inherits this file's lazy annotations
            self._monitor = module.Monitor(indices)
        return dict(self._monitor.activity())

    def prepare(self, folder: str, keep: bool) -> bool:
        """Make a trial's folder. Return whether it is new."""
        if keep and os.path.isdir(folder):
            return False
        self.remove(folder)
        os.mkdir(folder, 0o700)
        return True

    def start(
        self, run: str, command: str, variables: dict[str, str], logs: list[str], threads: int
    ) -> str:
        """Start a trial, and return the number of threads that it is told to use."""
        environment = {"OMP_NUM_THREADS": str(threads), **os.environ, **variables}
        direct = environment.get("no_proxy") or environment.get("NO_PROXY")
        environment["no_proxy"] = f"{direct},localhost" if direct else "localhost"  # the channel
        with open(logs[0], "ab") as stdout, open(logs[1], "ab") as stderr:
            leader = subprocess.Popen(
                [*_BASH, command],
                cwd=variables["NNI_CODE_DIR"],
                env=environment,
                stdin=subprocess.DEVNULL,
                stdout=stdout,
                stderr=stderr,
                start_new_session=True,
            )
        watchdog = subprocess.Popen(
            [*_BASH, _WATCHDOG, "trialyard-watchdog", str(leader.pid)],
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            start_new_session=True,
        )
        self._runs[run] = leader, watchdog
        return environment["OMP_NUM_THREADS"]

    def wait(self, run: str, grace: float) -> int:
        """Wait until nothing is left of a run, and return its exit code."""
        leader, watchdog = self._runs[run]
        code = leader.wait()
        deadline, any_left = time.monotonic() + grace, self.signal(run, "SIGTERM")
        while any_left and time.monotonic() < deadline:
            time.sleep(0.05)
            any_left = self.signal(run, None)
        del self._runs[run]
        watchdog.communicate(b"" if any_left else b"\n")
        return code

    def signal(self, run: str, name: str | None) -> bool:
        """Send a signal by name, as its number may differ here, and return if any got it."""
        with contextlib.suppress(KeyError, OSError):
            os.killpg(self._runs[run][0].pid, signal.Signals[name] if name else 0)
            return True
        return False

    def files(self, folder: str, names: list[str] | None) -> dict[str, tuple[int, int]]:
        """Return the size and the time of each file in a folder, or only of those named."""
        found, root = {}, Path(folder)
        every = (Path(above, name) for above, _, files in os.walk(root) for name in files)
        for path in every if names is None else map(root.joinpath, names):
            with contextlib.suppress(FileNotFoundError):
                if path.is_file():
                    state = path.stat()
                    found[str(path.relative_to(root))] = state.st_size, state.st_mtime_ns
        return found

    def remove(self, folder: str) -> None:
        shutil.rmtree(folder, ignore_errors=True)


def main() -> None:
    keeper, writing, last_call = Keeper(), threading.Lock(), time.monotonic()

    def handle(number: int | None, name: str, arguments: dict[str, Any]) -> None:
        try:
            result, problem = getattr(keeper, name)(**arguments), None
        except Exception as error:
            result, problem = None, str(error) or repr(error)
        if number is not None:
            with writing:  # on a new line, since a login script may have printed something
                print("\n" + json.dumps({"answers": number, "result": result, "problem": problem}))
                sys.stdout.flush()

    def end_on_silence() -> None:
        while time.monotonic() - last_call < keeper.timeout:
            time.sleep(0.25)
        os._exit(1)

    threading.Thread(target=end_on_silence, daemon=True).start()
    for line in sys.stdin.buffer:
        last_call, call = time.monotonic(), json.loads(line)
        if call[1] in IN_ORDER:
            handle(*call)
        else:
            threading.Thread(target=handle, args=call, daemon=True).start()
    os._exit(0)


if __name__ == "__main__":
    main()
