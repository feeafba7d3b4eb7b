"""Runs on a node as a batch job: starts the trial, and writes what it reports to the job's folder.

Each file there has one writer and exists before the job does, since NFS may hide a new file for a
minute, but shows what another machine has written and closed as soon as a file is opened again.
"""

import contextlib
import json
import os
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path
from typing import Any

from trialyard.core.files import STDERR, STDOUT
from trialyard.core.process import activated_path
from trialyard.engine.backends.base import GRACE_SECONDS
from trialyard.engine.backends.warm.channel import Channel
from trialyard.engine.config.cluster import JOB_VARIABLE
from trialyard.engine.nni_fixes.reporting import reports_in

VERSION = 1
TRIAL = "trial.json"  # the command, its variables and its parameters
STOP = "stop"  # empty, until the manager stops the trial
EVENTS = "events"  # lines of JSON: the trial's commands to the manager, and these three
STARTED, TERMINATED, EXITED = "job_started", "job_terminated", "job_exited"

STOP_POLL_SECONDS = 0.5


def is_stopped(folder: Path) -> bool:
    """Return whether the manager has stopped the job, or its folder was deleted."""
    try:
        return bool((folder / STOP).read_bytes())
    except OSError as error:
        return isinstance(error, FileNotFoundError)


class BatchJob:
    """One execution of a job. Slurm starts another in the same folder if it requeues the job."""

    def __init__(self, folder: Path) -> None:
        self._folder, self._trial = folder, json.loads((folder / TRIAL).read_bytes())
        self._is_terminated = self._is_stopped = False

    def run(self) -> int:
        """Run the trial, and return the job's exit code."""
        signal.signal(signal.SIGTERM, self._on_termination)
        allocated = os.environ.get("SLURM_CPUS_PER_TASK") or os.environ.get("SLURM_CPUS_ON_NODE")
        threads = os.environ.get("OMP_NUM_THREADS") or allocated or "1"
        self._write({"type": STARTED, "threads": threads})
        with Channel(self._trial["parameters"], self._on_command) as channel:
            self._process = self._start(channel.url, threads)
            for number in (signal.SIGUSR1, signal.SIGUSR2, signal.SIGINT):  # as with --signal=B:
                signal.signal(number, lambda number, _: self._send_signal(number))
            code = self._follow(channel)
        self._end_the_rest()
        self._write({"type": EXITED, "code": code})
        return 0 if self._is_stopped else code if code >= 0 else 128 - code

    def _start(self, channel: str, threads: str) -> subprocess.Popen[bytes]:
        variables = self._trial["variables"]
        output, code = Path(variables["NNI_OUTPUT_DIR"]), variables["NNI_CODE_DIR"]
        own = {"NNI_TRIAL_COMMAND_CHANNEL": channel, "OMP_NUM_THREADS": threads, "PWD": code}
        own |= {"PATH": activated_path(), JOB_VARIABLE: str(self._folder)}
        node = os.environ.get("SLURMD_NODENAME") or socket.gethostname()
        with (output / "trial.log").open("a") as log:
            job = os.environ.get("SLURM_JOB_ID")
            print(f"trialyard-exec: running on node {node} as Slurm job {job}", file=log)
        with (output / STDOUT).open("ab") as stdout, (output / STDERR).open("ab") as stderr:
            return subprocess.Popen(
                ["bash", "--norc", "-c", self._trial["command"]],
                cwd=code,
                env=os.environ | variables | own,
                stdout=stdout,
                stderr=stderr,
                process_group=0,
            )

    def _follow(self, channel: Channel) -> int:
        """Answer the trial until it exits, and interrupt and then kill it if it is stopped."""
        channel.timeout, due = 0.05, 0.0
        while (code := self._process.poll()) is None:
            channel.handle_request()
            if time.monotonic() < due:
                continue
            if self._is_stopped:
                self._send_signal(signal.SIGKILL)
            elif is_stopped(self._folder):
                self._is_stopped = True
                self._send_signal(signal.SIGINT)
            due = time.monotonic() + (GRACE_SECONDS if self._is_stopped else STOP_POLL_SECONDS)
        return code

    def _end_the_rest(self) -> None:
        """End the trial's other processes. In a terminated job they get all of Slurm's grace."""
        deadline = time.monotonic() + GRACE_SECONDS
        if not self._is_terminated:
            self._send_signal(signal.SIGTERM)
        while self._send_signal(0) and (self._is_terminated or time.monotonic() < deadline):
            time.sleep(0.05)
        self._send_signal(signal.SIGKILL)

    def _on_termination(self, *_: object) -> None:
        """Note that Slurm ends the job. It sends the same signal to the trial itself."""
        self._is_terminated = True
        self._write({"type": TERMINATED})

    def _on_command(self, command: dict[str, Any]) -> None:
        if self._is_terminated and command.get("type") == "metric":
            # A script may catch the signal, and report the result of a half-trained model.
            reports = {text: json.loads(text) for text in reports_in(command)}
            command["metric"] = [
                text
                for text, x in reports.items()
                if x["type"] != "FINAL" or x.get("progress") == 1
            ]
        self._write(command)

    def _write(self, event: dict[str, Any]) -> None:
        """Append an event, on a new line, since a node that crashed may have left half of one."""
        with contextlib.suppress(FileNotFoundError), (self._folder / EVENTS).open("ab") as events:
            events.write(f"\n{json.dumps(event)}\n".encode())
            events.flush()
            os.fsync(events.fileno())

    def _send_signal(self, number: int) -> bool:
        """Signal the trial's processes, and return whether any was left."""
        with contextlib.suppress(OSError):
            os.killpg(self._process.pid, number)
            return True
        return False


if __name__ == "__main__":
    sys.exit(0 if is_stopped(Path(sys.argv[1])) else BatchJob(Path(sys.argv[1])).run())
