"""Tells the manager that a trial's run ends for a reason outside its parameters.

NNI sees only an exit code, which is the same for a full disk as for a mistake in the script.
"""

import atexit
import contextlib
import errno
import os
import sys
from types import ModuleType

# The failures of a disk or a network that may pass. A missing file or a refusal is none of them.
IO_ERRORS = (
    *("EIO", "ENOSPC", "EDQUOT", "ESTALE", "EREMOTEIO", "ETIMEDOUT", "ECONNRESET", "ECONNABORTED"),
    *("ENETDOWN", "ENETRESET", "ENETUNREACH", "EHOSTDOWN", "EHOSTUNREACH"),
)
LOST_RUN = "lost_run"  # the type of the command


def report_lost_run(cause: str, channel: str | None = None, ends_search: str = "") -> None:
    """On the trial's channel, since its disk may be what has failed.

    `ends_search` says why no other trial may start. This one then runs again on resume.
    """
    if channel := channel or os.environ.get("NNI_TRIAL_COMMAND_CHANNEL"):
        with contextlib.suppress(Exception):  # it must not hide the error itself
            from trialyard.engine.nni_fixes.reporting import exchange

            exchange(channel, "PUT", {"type": LOST_RUN, "cause": cause, "endsSearch": ends_search})


def report_if_io_error(error: BaseException | None) -> None:
    """`error` is what ends the trial. Libraries wrap an OSError, so its causes count too."""
    seen = set()
    while error is not None and id(error) not in seen:
        seen.add(id(error))
        if (name := _errno_name(error)) in IO_ERRORS:
            return report_lost_run(name)
        error = error.__cause__ or error.__context__
    return None


def _errno_name(error: BaseException) -> str:
    if isinstance(error, ConnectionResetError):  # http.client raises one without a number
        return "ECONNRESET"
    number = error.errno if isinstance(error, OSError) else None
    return errno.errorcode.get(number, "") if isinstance(number, int) else ""


def watch_for_io_errors(_: ModuleType) -> None:
    """At exit, since a script may replace `sys.excepthook`."""
    atexit.register(lambda: report_if_io_error(getattr(sys, "last_value", None)))
