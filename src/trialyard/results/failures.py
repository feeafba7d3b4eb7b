"""Why trials failed."""

import contextlib
import os
import re
from collections import defaultdict
from pathlib import Path

from trialyard.core.files import STDERR
from trialyard.results.ending import Ending
from trialyard.results.records import TrialRecord

TAIL_BYTES, LAST_LINES = 2000, 8
_EXCEPTION = re.compile(r"[A-Za-z_][\w.]*(: |$)")
_NUMBER = re.compile(r"0x[0-9a-f]+|\d+(\.\d+)?(e[-+]?\d+)?")


def log_tail(path: Path, size: int = TAIL_BYTES) -> str:
    with contextlib.suppress(OSError), path.open("rb") as log:
        log.seek(max(0, os.fstat(log.fileno()).st_size - size))
        return log.read(size).decode(errors="replace").strip()
    return ""


def last_errors(trial: Path) -> str:
    """Return the end of a trial's stderr, for the message of its ending."""
    return "\n".join(log_tail(trial / STDERR).split("\n")[-LAST_LINES:])


def stderr_tail(trial: Path) -> str:
    """Stock NNI stores no reason for a failure, but the trial's log may have one."""
    return log_tail(trial / STDERR) or log_tail(trial / "stderr")


def error_line(message: str, ending: Ending) -> str:
    """The cause, out of the manager's message: how the trial exited, then its last stderr."""
    lines = [line for line in message.splitlines() if line.strip()]
    if not lines:
        return "Failed, and left no message."
    if ending.signal:
        return lines[0]  # what it printed before says nothing about that
    count = f" (after {ending.attempts} attempts)" if ending.attempts > 1 and lines[1:] else ""
    return _last_error(lines) + count


def _last_error(lines: list[str]) -> str:
    for index in range(len(lines) - 1, 0, -1):
        ends_traceback = lines[index - 1].startswith("  ") and _EXCEPTION.match(lines[index])
        if ends_traceback:  # and the exception's text may go on for some lines
            return " ".join(line.strip() for line in lines[index:])
    return lines[-1].strip()


def by_cause(trials: list[TrialRecord]) -> list[list[TrialRecord]]:
    """The trials with an error, the commonest cause first."""
    groups = defaultdict(list)
    for trial in trials:
        if trial.error:
            groups[cause_of(trial)].append(trial)
    return sorted(groups.values(), key=len, reverse=True)


def cause_of(trial: TrialRecord) -> str | None:
    """The same for trials that failed alike. Numbers do not tell causes apart."""
    return trial.error and f"{trial.ending.exit_code} {_NUMBER.sub('#', trial.error)}"


def search_error(experiment: Path) -> str | None:
    """The last error in the manager's log."""
    log = log_tail(experiment / "log" / "nnimanager.log", 10 * TAIL_BYTES)
    errors = re.findall(r"ERROR \(NNIManager\) (.*?)(?=\n\[\d{4}-|\Z)", log, re.DOTALL)
    return errors[-1] if errors else None
