"""One trial of a search: its parameters and result, how it ended, and why it failed."""

import contextlib
import json
import math
import os
import re
from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from trialyard.core.files import STDERR
from trialyard.core.objective import has_result, score_of
from trialyard.core.space import Keys
from trialyard.core.status import Status

# A kill from outside, as in a shutdown, says nothing about the trial's parameters.
OUTSIDE_SIGNALS = ("SIGKILL", "SIGTERM", "SIGHUP")
_TIME_LIMIT = "Stopped at the time limit"  # all that versions 1 and 2 stored of it


class Ending(NamedTuple):
    """How a trial's run ended. The manager stores it as JSON in the `data` of the last event."""

    exit_code: int | None = None
    signal: str | None = None
    interrupted: bool = False  # since its experiment stopped
    cause: str | None = None  # outside the trial: an errno's name, or what became of its node
    attempts: int = 0  # so far, with this one, where that is known
    threads: int | None = None  # its OMP_NUM_THREADS, where that is known
    timed_out: bool = False  # it was stopped at its time limit
    paused: bool = False  # it has not ended, and may go on

    @property
    def was_killed_from_outside(self) -> bool:
        return self.signal in OUTSIDE_SIGNALS


def ending_of(data: Any, message: str) -> Ending:
    """Read the ending from an event's data, or from its message if it was stored by version 1."""
    if isinstance(data, dict) and isinstance(stored := data.get("ending"), dict):
        return Ending(
            exit_code=stored.get("exitCode"),
            signal=stored.get("signal"),
            interrupted=bool(stored.get("interrupted")),
            cause=stored.get("cause"),
            attempts=stored.get("attempts") or 0,
            threads=stored.get("threads"),
            timed_out=stored.get("timedOut", _TIME_LIMIT in message),
            paused=bool(stored.get("paused")),
        )
    return _from_version_1(message) if message else Ending()


def _from_version_1(message: str) -> Ending:
    """Migrate an ending that was stored only as a message, whose wording is thus fixed."""
    found = re.match(r"(?:Exit code (\d+))?(?:(?:: k|K)illed by (\w+))?(Interrupted)?", message)
    code, signal, interrupted = found.groups() if found else (None, None, None)
    timed_out = _TIME_LIMIT in message
    return Ending(int(code) if code else None, signal, bool(interrupted), timed_out=timed_out)


@dataclass(slots=True)
class TrialRecord:
    """One trial, as results, reports and the dashboard show it."""

    id: str
    number: int
    status: Status
    parameters: dict[str, Any]
    score: float | None  # finite; of a trial that was stopped early, its last
    metrics: dict[str, Any]  # the report that holds the score, under `default`
    curve: list[float]  # NaN where a report has no score
    seconds: float | None
    error: str | None  # one line
    folder: Path
    message: str = ""  # all that is known of how it ended
    ending: Ending = field(default_factory=Ending)
    ended: float | None = None  # as time.time()
    progress: float | None = None  # the share of its length at its latest report, if it told
    place: str = ""  # where it last ran, such as `GPU 0`, if its back end told
    parameter_id: int | None = None  # the tuner's count of its points; a queued trial has none
    sent: Any = field(default=None, repr=False)  # as the trial got them; in NAS, the whole model
    spans: list[tuple[float, float]] = field(default_factory=list, repr=False)  # when it ran

    @property
    def succeeded(self) -> bool:
        """Whether it finished with a finite score."""
        return has_result(self)

    @property
    def status_word(self) -> str:
        """Its status, in words for people."""
        return "timed out" if self.ending.timed_out else self.status.word

    @property
    def was_evaluated(self) -> bool:
        """Whether it tells about its parameters: it succeeded, diverged or was stopped early."""
        return self.succeeded or self.status in (Status.EARLY_STOPPED, Status.DIVERGED)


def score_or_nan(metric: Any) -> float:
    """Return a report's score, or NaN if it has none."""
    if (score := score_of(metric)) is None:
        score = score_of(_without_arrays(metric))
    try:
        return math.nan if score is None else float(score)
    except OverflowError:
        return math.nan


def result_fields(status: Status, metric: Any) -> dict[str, Any]:
    """Return the `status`, `score`, `metrics` and `error` of a trial with this last report."""
    metric = _without_arrays(metric)
    score, error = score_or_nan(metric), None
    if status in (Status.SUCCEEDED, Status.EARLY_STOPPED) and not math.isfinite(score):
        if score_of(metric) is not None:
            status, error = Status.DIVERGED, "Diverged: the score is not finite."
        elif metric is not None:
            error = "The result is neither a number nor a dict with a number under 'default'."
        elif status == Status.SUCCEEDED:
            error = "No final result; call nni.report_final_result()."
    plain = {} if metric is None else {"default": metric}
    return {
        "status": status,
        "score": score if math.isfinite(score) else None,
        "metrics": metric if isinstance(metric, dict) else plain,
        "error": error,
    }


def _without_arrays(metric: Any) -> Any:
    """Unpack NumPy arrays, which stock NNI stores as dicts even if they hold one number."""
    if not isinstance(metric, dict):
        return metric
    if "__ndarray__" not in metric:
        return {name: _without_arrays(value) for name, value in metric.items()}
    number = metric["__ndarray__"]
    while isinstance(number, list) and len(number) == 1:
        number = number[0]
    return metric["__ndarray__"] if isinstance(number, list) else number


def leaves(values: dict[str, Any], keys: Keys = ()) -> dict[Keys, Any]:
    """Return nested values by the keys that lead to them. A choice's `_name` stands for it."""
    found: dict[Keys, Any] = {}
    for name, value in values.items():
        if isinstance(value, dict) and value:
            found |= leaves(value, (*keys, str(name)))
        else:
            found[keys if keys and name == "_name" else (*keys, str(name))] = value
    return found


def dotted_names(places: Iterable[Keys]) -> dict[Keys, str]:
    """Return a unique name for each place, with dots between its keys.

    Where two would have one name, a key with a dot is quoted: `a.b` is nested, and `"a.b"` is not.
    """
    names = {keys: ".".join(keys) for keys in places}
    while len(set(names.values())) < len(names):
        counts = Counter(names.values())
        names |= {keys: _quoted(keys) for keys, name in names.items() if counts[name] > 1}
    return names


def _quoted(keys: Keys) -> str:
    return ".".join(
        json.dumps(key, ensure_ascii=False) if "." in key or '"' in key else key for key in keys
    )


def flattened(values: dict[str, Any]) -> dict[str, Any]:
    """Return nested values under dotted names."""
    found = leaves(values)
    return {name: found[keys] for keys, name in dotted_names(found).items()}


TAIL_BYTES, LAST_LINES = 2000, 8
_EXCEPTION = re.compile(r"[A-Za-z_][\w.]*(: |$)")
_NUMBER = re.compile(r"0x[0-9a-f]+|\d+(\.\d+)?(e[-+]?\d+)?")


def log_tail(path: Path, size: int = TAIL_BYTES) -> str:
    """Return the last `size` bytes of a log as text, or nothing if it cannot be read."""
    with contextlib.suppress(OSError), path.open("rb") as log:
        log.seek(max(0, os.fstat(log.fileno()).st_size - size))
        return log.read(size).decode(errors="replace").strip()
    return ""


def last_errors(trial: Path) -> str:
    """Return the end of a trial's stderr, for the message of its ending."""
    return "\n".join(log_tail(trial / STDERR).split("\n")[-LAST_LINES:])


def stderr_tail(trial: Path) -> str:
    """Return the end of a trial's stderr, since stock NNI stores no reason for a failure."""
    return log_tail(trial / STDERR) or log_tail(trial / "stderr")


def error_line(message: str, ending: Ending) -> str:
    """Return a failure's cause, from the manager's message of the exit and the last stderr."""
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
    return lines[-1].strip().removeprefix("error: ")  # which whatever shows it says already


def by_cause(trials: list[TrialRecord]) -> list[list[TrialRecord]]:
    """Group the trials that have an error by its cause, the commonest first."""
    groups = defaultdict(list)
    for trial in trials:
        if trial.error:
            groups[cause_of(trial)].append(trial)
    return sorted(groups.values(), key=len, reverse=True)


def cause_of(trial: TrialRecord) -> str | None:
    """Return text that is the same for trials that failed alike, whatever numbers it holds."""
    return trial.error and f"{trial.ending.exit_code} {_NUMBER.sub('#', trial.error)}"


def search_error(experiment: Path) -> str | None:
    """Return the last error in the manager's log."""
    log = log_tail(experiment / "log" / "nnimanager.log", 10 * TAIL_BYTES)
    errors = re.findall(r"ERROR \(NNIManager\) (.*?)(?=\n\[\d{4}-|\Z)", log, re.DOTALL)
    return errors[-1] if errors else None
