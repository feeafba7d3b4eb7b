"""The dashboard of a search in the foreground, as `engine/runner/dashboard.py` starts it.

The arguments are a listening socket and the experiment's folder. Stdin has the token, and closes
when the search has ended. A line on stdout then tells the command not to wait for this process.
"""

import contextlib
import os
import signal
import socket
import sys
import threading
import time
from collections.abc import Callable
from pathlib import Path

from trialyard.core.listener import Listener
from trialyard.engine.runner.dashboard import LINGER_SECONDS, STOP_SECONDS
from trialyard.results.folders import is_searching
from trialyard.ui.app import run_dashboard
from trialyard.ui.audience import Audience
from trialyard.ui.catalog import Catalog


def _end_with_search(folder: Path, audience: Audience) -> None:
    """Each open page first gets the final result. A hidden one may ask only once a minute."""
    while os.read(0, 1):
        pass
    limit = time.monotonic() + LINGER_SECONDS
    # The manager of a command that was killed takes a moment to stop.
    _wait_while(lambda: is_searching(folder), time.monotonic() + STOP_SECONDS)
    audience.search_has_ended = True
    _wait_while(audience.is_waiting_in_sight, limit)
    if audience.is_waiting():
        with contextlib.suppress(OSError):
            os.write(1, b"\n")
        _wait_while(audience.is_waiting, limit)
    signal.alarm(STOP_SECONDS)  # ends the process, even if a request never does
    os.kill(os.getpid(), signal.SIGTERM)


def _wait_while(condition: Callable[[], bool], limit: float) -> None:
    while condition() and time.monotonic() < limit:
        time.sleep(0.1)


def main() -> None:
    listener = Listener(socket.socket(fileno=int(sys.argv[1])), sys.stdin.readline().strip())
    folder, audience = Path(sys.argv[2]), Audience()
    threading.Thread(target=_end_with_search, args=[folder, audience], daemon=True).start()
    run_dashboard(Catalog(folder, audience), listener)


if __name__ == "__main__":
    main()
