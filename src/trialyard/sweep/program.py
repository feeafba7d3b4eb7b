"""Runs a user's program, copies its output to the trial's logs, and collects its metrics."""

import contextlib
import json
import os
import pty
import select
import signal
import subprocess
import tty
from typing import Any

import nni

from trialyard.core.objective import SCORE_VARIABLE
from trialyard.errors import TrialyardError
from trialyard.launch.channel import Channel
from trialyard.launch.client import FORWARDED, WARM_PYTHON, Forked
from trialyard.launch.rendezvous import ColdStart
from trialyard.patches.lost_runs import LOST_RUN, report_lost_run
from trialyard.sweep.curve import Curve, Source
from trialyard.sweep.lightning_callback import CHANNEL_VARIABLE, LOGGED
from trialyard.sweep.printed import Lines, Reader

QUIET_SECONDS = 0.2  # after its exit; a process that it left behind may hold its output open
UNBUFFERED = {"PYTHONUNBUFFERED": "1"}


class Program:
    def __init__(self, reader: Reader, curve: Curve) -> None:
        self._reader, self._curve = reader, curve
        self._streams: dict[int, tuple[int, Lines]] = {}  # by what we read: where it is copied to
        self.was_stopped = False

    def run(self, words: list[str], parameters: Any, *, is_python: bool) -> int:
        """Returns the exit code, or the number of the signal that ended it, negated.

        If it `is_python`, `words` are only Python's arguments.
        """
        record = nni.dump({"parameter_id": 0, "parameters": parameters})
        with Channel({"type": "parameter", "parameter": record}, self._handle) as channel:
            process = self._start(words, channel.url, is_python)
            while self._streams:
                has_exited = process.poll() is not None
                watched = [*self._streams, channel.fileno()]
                ready = select.select(watched, [], [], QUIET_SECONDS)[0]
                for stream in list(self._streams):
                    if stream in ready or (has_exited and not ready):
                        self._read(stream, has_data=stream in ready)
                if channel.fileno() in ready:
                    channel.handle_request()
            channel.timeout = 0.01
            # It may have closed its output and still report.
            while (code := process.poll()) is None:
                channel.handle_request()
        return code

    def _watch_signals(self, forked: Forked | None = None) -> None:
        """They come to our whole group, which has any program in it but a forked one."""

        def note(number: int, _: Any) -> None:
            self.was_stopped |= number not in (signal.SIGUSR1, signal.SIGUSR2)
            if forked:
                forked.send_signal(number)

        for name in FORWARDED:
            signal.signal(getattr(signal, name), note)

    def _start(self, words: list[str], channel: str, is_python: bool) -> subprocess.Popen | Forked:
        """Each line must come as it is printed, and most programs do that only on a terminal."""
        (stdout, its_stdout), (stderr, its_stderr) = (os.pipe if is_python else _pty)(), os.pipe()
        self._streams = {stdout: (1, Lines()), stderr: (2, Lines())}
        variables = {
            **os.environ,
            **UNBUFFERED,
            "NNI_TRIAL_COMMAND_CHANNEL": channel,
            CHANNEL_VARIABLE: channel,
            SCORE_VARIABLE: "",
            "TRIALYARD_CUSTOM_TUNER": "1",  # so that a report needs no `default`
        }
        try:
            if is_python:
                with contextlib.suppress(ColdStart):  # WARM_PYTHON will say why
                    forked = Forked(words, variables, [0, its_stdout, its_stderr])
                    self._watch_signals(forked)
                    forked.start()
                    return forked
                words = [*WARM_PYTHON, *words]
            self._watch_signals()
            return subprocess.Popen(words, stdout=its_stdout, stderr=its_stderr, env=variables)
        except OSError as error:
            raise TrialyardError(f"cannot run {words[0]}: {error.strerror}") from None
        finally:
            os.close(its_stdout)
            os.close(its_stderr)

    def _read(self, stream: int, has_data: bool) -> None:
        log, lines = self._streams[stream]
        data = b""
        with contextlib.suppress(OSError):  # which is how a terminal ends
            data = os.read(stream, 2**16) if has_data else b""
        with open(log, "wb", closefd=False) as file:
            file.write(data)
        for line in lines.feed(data):
            if not self.was_stopped:  # what it prints on its way out is no point of the curve
                source = Source.PROGRESS_BAR if line.is_progress_bar else Source.LINE
                self._curve.add(self._reader.metrics_in(line.text), source)
        if not data:
            del self._streams[stream]

    def _handle(self, command: dict[str, Any]) -> None:
        if self.was_stopped:
            return
        if command["type"] == LOGGED:
            self._curve.add(command["metrics"], Source.LIGHTNING)
        elif command["type"] == LOST_RUN:
            report_lost_run(command["cause"])
        elif command["type"] == "metric":
            metric = json.loads(command["metric"])
            self._curve.add_from_nni(json.loads(metric["value"]), metric["type"] == "FINAL")


def _pty() -> tuple[int, int]:
    ours, theirs = pty.openpty()
    tty.setraw(theirs)
    return ours, theirs
