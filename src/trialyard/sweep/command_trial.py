"""One trial of `trialyard sweep`: runs the user's program, and reports what it prints or logs.

Stored configs name this module and its flags.
"""

import argparse
import collections
import contextlib
import fcntl
import json
import math
import os
import pty
import select
import signal
import subprocess
import sys
import time
import tty
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import nni
import psutil

from trialyard.core.errors import InputError, TrialyardError
from trialyard.core.masking import masked_command
from trialyard.core.objective import SCORE_VARIABLE
from trialyard.core.process import trial_seed
from trialyard.engine.backends.warm.channel import Channel
from trialyard.engine.backends.warm.client import FORWARDED, Forked, exit_as
from trialyard.engine.backends.warm.forks import FOLDER_VARIABLE
from trialyard.engine.backends.warm.protocol import ColdStart
from trialyard.engine.config.cluster import JOB_VARIABLE
from trialyard.engine.nni_fixes.reporting import (
    LOST_RUN,
    encoded_report,
    report_lost_run,
    send_report,
    send_reports,
)
from trialyard.sweep import REPEAT, SETTINGS, SearchMustStop
from trialyard.sweep.command import CONFIG_FILE, Command
from trialyard.sweep.hooks.trackers import CHANNEL_VARIABLE, TRACKED
from trialyard.sweep.lightning_callback import LOGGED
from trialyard.sweep.output.curve import CurveBuilder, Report
from trialyard.sweep.output.logged import Record
from trialyard.sweep.output.printed import NOTICE
from trialyard.sweep.output.series import ScoreDecision, Source
from trialyard.sweep.output.text import LineSplitter
from trialyard.sweep.trial_setup import (
    TrialContext,
    output_folder,
    parse_flags,
    program_variables,
    scorer_of,
    stopping_the_search,
)
from trialyard.trial import Trial

QUIET_SECONDS = 0.2  # after its exit; a process that it left behind may hold its output open
BURST_SECONDS = 0.05  # lines within this time are reported together, as a history printed at once
MAX_REPORTS = 200  # in one request
PIPE_BYTES = 1 << 20  # which it can print while we are busy; the most that Linux gives by default
STOP_SECONDS = 4.5  # for it to end; the manager kills us after five, before we have kept its files


class Program:
    """Runs a user's program, copies its output to the trial's logs, and reports its curve."""

    def __init__(
        self, curve: CurveBuilder, manager: str, context: TrialContext, variables: dict[str, str]
    ) -> None:
        """Prepare to report to `manager`, the address of the trial's channel."""
        self._variables = variables
        self._curve, self._manager, self._context = curve, manager, context
        # For each descriptor that we read, the one that it is copied to, and its lines.
        self._streams: dict[int, tuple[int, LineSplitter]] = {}
        self._unsent: collections.deque[Report] = collections.deque()
        self._report_at = self._kill_at = math.inf
        self._has_exited = False
        self.was_stopped = False

    def run(self, command: Command, words: list[str], parameters: Any) -> int:
        """Run the command with a trial's `words`, and return its exit code or negated signal."""
        record = nni.dump({"parameter_id": 0, "parameters": parameters})
        if files := self._context.metrics_files:
            for earlier in files.read_earlier():
                self._curve.add_record(earlier)
        with Channel({"type": "parameter", "parameter": record}, self._handle) as channel:
            self._port = channel.server_address[1]
            self._process = self._start(command, words, channel.url)
            self._context.guard.on_write(self._kill)
            try:
                code = self._follow(channel)
            except BaseException:
                self._kill()
                self._process.wait()
                raise
        return code

    def _follow(self, channel: Channel) -> int:
        """Read its output and its messages until it has ended, and return its exit code."""
        while (code := self._process.poll()) is None or self._streams:
            self._has_exited = code is not None
            wait = QUIET_SECONDS if self._streams else 0.01  # it may close its output and go on
            wait = 0 if self._unsent else max(0, min(wait, self._report_at - time.monotonic()))
            ready = select.select([*self._streams, channel.fileno()], [], [], wait)[0]
            is_quiet = self._has_exited and not ready and wait == QUIET_SECONDS
            for stream in list(self._streams):
                if stream in ready or is_quiet:
                    self._read(stream, has_data=stream in ready)
            if channel.fileno() in ready:
                channel.handle_request()
            self._read_metrics_files()
            if self._curve.has_new_points:
                self._report_at = min(self._report_at, time.monotonic() + BURST_SECONDS)
            if time.monotonic() >= self._report_at:
                self._report_at = math.inf
                self._unsent += self._curve.new_reports()
            if self._unsent:  # a few at a time, so that the program never waits for the manager
                self._send_next()
            if time.monotonic() >= self._kill_at and not self._has_exited:
                self._kill()
        self._has_exited = True
        self._read_metrics_files(has_ended=not code)
        return code

    def report_remaining_points(self, has_ended: bool) -> None:
        """Send the curve's last points. The program `has_ended` if it ran to its end."""
        self._unsent += self._curve.new_reports(has_ended)
        while self._unsent:
            self._send_next()

    def _send_next(self) -> None:
        """Send some reports, marked as late if the program has gone on or exited since."""
        reports = [self._unsent.popleft() for _ in range(min(MAX_REPORTS, len(self._unsent)))]
        is_late = reports[-1].is_late or bool(self._unsent)
        for stream in [] if is_late else select.select(self._streams, [], [], 0)[0]:
            self._read(stream, has_data=True)
        is_late = is_late or self._curve.has_unreported_point or self._process.poll() is not None
        if self._curve.has_new_points:
            self._report_at = min(self._report_at, time.monotonic() + BURST_SECONDS)
        encoded = [_encoded(report, is_late or report is not reports[-1]) for report in reports]
        supervisor = self._process.supervisor_pid if isinstance(self._process, Forked) else None
        send_reports(self._manager, encoded, supervisor=supervisor, port=self._port)

    def _kill(self) -> None:
        if isinstance(self._process, Forked):
            self._process.send_signal(signal.SIGKILL)
        for child in psutil.Process().children(recursive=True):
            with contextlib.suppress(psutil.Error):
                child.kill()

    def _watch_signals(self, forked: Forked | None = None) -> None:
        """Note the signals that stop the trial, and pass them on to a forked program.

        They come to our whole process group, which any other program is in.
        """

        def note(number: int, _: Any) -> None:
            has_exited = self._has_exited or (forked and select.select([forked], [], [], 0)[0])
            if not has_exited and number not in (signal.SIGUSR1, signal.SIGUSR2):
                self.was_stopped = True
                self._kill_at = min(self._kill_at, time.monotonic() + STOP_SECONDS)
            if forked and not has_exited:
                forked.send_signal(number)

        for name in FORWARDED:
            signal.signal(getattr(signal, name), note)

    def _start(self, command: Command, words: list[str], channel: str) -> subprocess.Popen | Forked:
        """Start the program unbuffered: Python by a variable, and any other on a terminal."""
        is_python = command.python_arguments is not None
        (stdout, its_stdout), (stderr, its_stderr) = (_pipe if is_python else _pty)(), _pipe()
        self._streams = {stdout: (1, LineSplitter()), stderr: (2, LineSplitter())}
        workspace = self._context.workspace
        variables = {
            # torchrun then leads each line with its rank, and no two ranks' lines run together.
            "PET_TEE": "3",
            "PET_LOG_DIR": str(self._context.folder / "ranks"),
            **self._variables,
            "PWD": workspace.folder,
            "NNI_TRIAL_COMMAND_CHANNEL": channel,
            CHANNEL_VARIABLE: channel,
            SCORE_VARIABLE: "",
            "TRIALYARD_CUSTOM_TUNER": "1",  # so that a report needs no `default`
        }
        try:
            if is_python:
                python, words = command.other_python, words[command.python_arguments :]
                try:
                    moved = variables | {FOLDER_VARIABLE: workspace.folder}
                    forked = Forked(words, moved, [0, its_stdout, its_stderr], python)
                    self._watch_signals(forked)
                    forked.start()
                    return forked
                except ColdStart as reason:
                    if JOB_VARIABLE not in os.environ:  # a batch job always does
                        print(f"{NOTICE}starting cold, since {reason}", file=sys.stderr, flush=True)
                words = [python or sys.executable, *map(workspace.inside, words[:2]), *words[2:]]
            self._watch_signals()
            return subprocess.Popen(
                words, stdout=its_stdout, stderr=its_stderr, env=variables, cwd=workspace.folder
            )
        except OSError as error:
            raise TrialyardError(f"cannot run {words[0]}: {error.strerror}") from None
        finally:
            os.close(its_stdout)
            os.close(its_stderr)

    def _read(self, stream: int, has_data: bool) -> None:
        """Copy the waiting output of a stream to its log, and add its lines to the curve."""
        log, lines = self._streams[stream]
        data = b""
        with contextlib.suppress(OSError):  # which is how a terminal ends
            data = os.read(stream, PIPE_BYTES) if has_data else b""
        with open(log, "wb", closefd=False) as file:
            file.write(data)
        for line in lines.feed(data):
            if not self.was_stopped:  # what it prints on its way out is no point of the curve
                self._curve.add_line(line)
        if not data:
            del self._streams[stream]

    def _read_metrics_files(self, has_ended: bool = False) -> None:
        if (files := self._context.metrics_files) and not self.was_stopped:
            for path, is_void, records in files.read(has_ended):
                if is_void:
                    self._curve.forget_file(path)
                for record in records:
                    self._curve.add_record(record)

    def _handle(self, command: dict[str, Any]) -> None:
        """Take a message that the program has sent on its channel."""
        if self.was_stopped:
            return
        if command["type"] == LOST_RUN:
            return report_lost_run(command["cause"])
        if command["type"] == TRACKED:
            for record in command["records"]:
                self._curve.add_record(Record.from_tracker(record))
            return
        if command["type"] == LOGGED:
            self._curve.refuse(command.get("refused", {}))
            self._curve.add_logged(command["metrics"], Source.LIGHTNING, command.get("progress"))
        elif command["type"] == "metric":
            metric = json.loads(command["metric"])
            is_final = metric["type"] == "FINAL"
            self._curve.add_from_nni(json.loads(metric["value"]), is_final, metric.get("progress"))
        if self._curve.has_new_points:
            self._report_at = 0


def _encoded(report: Report, is_late: bool) -> str:
    marks = {"is_late": is_late or None, "restarts": report.restarts or None}
    return encoded_report(
        "PERIODICAL", report.sequence, report.value, progress=report.progress, **marks
    )


def _pipe() -> tuple[int, int]:
    ours, theirs = os.pipe()
    with contextlib.suppress(OSError, AttributeError):  # only Linux resizes one, within a quota
        fcntl.fcntl(ours, fcntl.F_SETPIPE_SZ, PIPE_BYTES)
    return ours, theirs


def _pty() -> tuple[int, int]:
    ours, theirs = pty.openpty()
    tty.setraw(theirs)
    return ours, theirs


__preload__ = "trialyard.sweep.trial_setup:warm_up"  # for the warm server


def main() -> None:
    flags = parse_flags(*sys.argv[1:])
    command, parameters = Command.from_stored(sys.argv[1:]), nni.get_next_parameter()
    output_folder().mkdir(parents=True, exist_ok=True)
    if os.environ.get("NNI_OUTPUT_DIR"):
        with stopping_the_search():
            return _run(flags, command, parameters)
    # A trial that is repeated by hand has nobody to report to.
    output, seed, config = output_folder(), trial_seed(flags.seed), None
    if command.config:
        if not command.takes_config:
            raise InputError(f"the command has no {CONFIG_FILE}, so it runs only in its sweep")
        config = output / Path(command.config).name
        _write_settings(command.config, command.settings(parameters, output, seed), config)
    words = command.filled(parameters, output, seed, config=config)
    if (start := command.python_arguments) is not None:
        words = [command.other_python or sys.executable, *words[start:]]
    os.execvpe(words[0], words, program_variables(command, flags))


def _write_settings(original: str, values: Mapping[str, str], target: Path) -> None:
    from trialyard.sweep.settings_file import SettingsFile  # which most sweeps do without

    text = SettingsFile(Path(original)).edited(values)
    target.parent.mkdir(parents=True, exist_ok=True)
    target.unlink(missing_ok=True)  # it may be a link to the original
    target.write_bytes(text.encode())


def _place_settings(
    command: Command, parameters: dict[str, Any], context: TrialContext, seed: int
) -> Path | None:
    """Write the trial's settings file, if it has one, and return its path.

    It takes the original's place in the working copy, where it finds the files that it includes.
    A second one is kept for repeating the trial.
    """
    if not (original := command.config):
        return None
    target = Path(context.workspace.inside(os.path.abspath(original)))
    if not context.workspace.owns(target):
        target = context.output / target.name
    values = command.settings(parameters, context.output, seed, context.workspace.inside)
    _write_settings(original, values, target)
    repeated = command.settings(parameters, context.shared / REPEAT, seed)
    _write_settings(original, repeated, context.folder / SETTINGS / target.name)
    return target


def _run(flags: argparse.Namespace, command: Command, parameters: dict[str, Any]) -> None:
    if problem := command.why_it_cannot_run():
        raise SearchMustStop(f"{problem} any more. Put it back, and resume the search.")
    context = TrialContext(command.own_paths(), flags.metrics_file, flags.metric)
    seed = trial_seed(flags.seed)
    config = _place_settings(command, parameters, context, seed)
    shown = command.filled(parameters, context.output, seed, config=config)
    print(f"$ {masked_command(shown)}", flush=True)
    words = command.filled(parameters, context.output, seed, context.workspace.inside, config)
    watch = None
    if config and not command.takes_config:  # so it might find the original instead
        from trialyard.engine.backends.ray.node_files import ReadWatch

        watch = ReadWatch([config])
    first = ScoreDecision.read(context.shared)
    first = first if first and first.code == context.revision else None
    curve = CurveBuilder(
        flags.metric,
        parameters,
        pattern=flags.pattern,
        scorer=scorer_of(flags),
        progress=flags.progress,
        decision=first,
        is_distributed=flags.distributed,
    )
    manager = os.environ["NNI_TRIAL_COMMAND_CHANNEL"]
    program = Program(curve, manager, context, program_variables(command, flags))
    try:
        code = program.run(command, words, parameters)
        context.refuse_shared_writes(command.remedy_for(context.guard.written()))
    finally:
        context.keep_files()
    program.report_remaining_points(has_ended=not (code or program.was_stopped))
    if code or program.was_stopped:
        exit_as(code or -signal.SIGINT)
    if watch and not watch.was_read():
        raise SearchMustStop(
            f"the command never read the trial's copy of {command.config}, so --set had no effect.",
            f"Give it the path of that copy, which is '{CONFIG_FILE}'.",
        )
    result, decision = curve.final_result()
    decision = decision._replace(code=context.revision)
    decision.write(context.folder)
    if not first:
        decision.write(context.shared, is_durable=True)
    send_report(manager, "FINAL", 0, result, progress=1)


if __name__ == "__main__":
    with Trial():
        main()
