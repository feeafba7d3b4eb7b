"""How a trial's run ended, which the manager stores as JSON in the `data` of its last event."""

import re
from typing import Any, NamedTuple

# A kill from outside, as in a shutdown, says nothing about the trial's parameters.
OUTSIDE_SIGNALS = ("SIGKILL", "SIGTERM", "SIGHUP")
_TIME_LIMIT = "Stopped at the time limit"  # all that versions 1 and 2 stored of it


class Ending(NamedTuple):
    exit_code: int | None = None
    signal: str | None = None
    interrupted: bool = False  # since its experiment stopped
    cause: str | None = None  # outside the trial: an errno's name, or what became of its node
    attempts: int = 0  # so far, with this one, where that is known
    threads: int | None = None  # its OMP_NUM_THREADS, where that is known
    timed_out: bool = False  # it was stopped at its time limit

    @property
    def was_killed_from_outside(self) -> bool:
        return self.signal in OUTSIDE_SIGNALS


def ending_of(data: Any, message: str) -> Ending:
    if isinstance(data, dict) and isinstance(stored := data.get("ending"), dict):
        return Ending(
            exit_code=stored.get("exitCode"),
            signal=stored.get("signal"),
            interrupted=bool(stored.get("interrupted")),
            cause=stored.get("cause"),
            attempts=stored.get("attempts") or 0,
            threads=stored.get("threads"),
            timed_out=stored.get("timedOut", _TIME_LIMIT in message),
        )
    return _from_version_1(message) if message else Ending()


def _from_version_1(message: str) -> Ending:
    """The migration of experiments that stored only a message, whose wording is thus fixed."""
    found = re.match(r"(?:Exit code (\d+))?(?:(?:: k|K)illed by (\w+))?(Interrupted)?", message)
    code, signal, interrupted = found.groups() if found else (None, None, None)
    timed_out = _TIME_LIMIT in message
    return Ending(int(code) if code else None, signal, bool(interrupted), timed_out=timed_out)
