"""The dashboard of a search in the foreground, as `engine/runner/dashboard.py` starts it.

The arguments are a listening socket and the experiment's folder. Stdin has the token, and closes
when the search has ended. A line on stdout then tells the command not to wait for this process.
"""

import contextlib
import math
import os
import signal
import socket
import sys
import threading
import time
from collections.abc import Callable
from pathlib import Path

from trialyard.core.listener import Listener
from trialyard.core.process import collect_garbage_rarely
from trialyard.engine.runner.dashboard import LINGER_SECONDS, STOP_SECONDS
from trialyard.results.folders import is_searching
from trialyard.ui.app import run_dashboard
from trialyard.ui.catalog import Catalog
from trialyard.ui.open_pages import OpenPages


def _end_with_search(folder: Path, open_pages: OpenPages) -> None:
    """End this process once the search has ended.

    Each open page first gets the final result. A hidden one may ask only once a minute. If a page
    has stopped the search, the dashboard stays for as long as one is open.
    """
    while os.read(0, 1):
        pass
    if open_pages.has_stopped_search:
        _release_command()
        _wait_while(open_pages.is_any_open, math.inf)
    else:
        _hand_out_result(folder, open_pages)
    signal.alarm(STOP_SECONDS)  # ends the process, even if a request never does
    os.kill(os.getpid(), signal.SIGTERM)


def _hand_out_result(folder: Path, open_pages: OpenPages) -> None:
    limit = time.monotonic() + LINGER_SECONDS
    # The manager of a command that was killed takes a moment to stop.
    _wait_while(lambda: is_searching(folder), time.monotonic() + STOP_SECONDS)
    open_pages.search_has_ended = True
    _wait_while(open_pages.is_visible_page_waiting, limit)
    if open_pages.is_waiting():
        _release_command()
        _wait_while(open_pages.is_waiting, limit)


def _release_command() -> None:
    """Tell the command that started this process not to wait for it."""
    with contextlib.suppress(OSError):
        os.write(1, b"\n")


def _wait_while(condition: Callable[[], bool], limit: float) -> None:
    while condition() and time.monotonic() < limit:
        time.sleep(0.1)


def main() -> None:
    collect_garbage_rarely()
    listener = Listener(socket.socket(fileno=int(sys.argv[1])), sys.stdin.readline().strip())
    open_pages = OpenPages(folder := Path(sys.argv[2]))
    threading.Thread(target=_end_with_search, args=[folder, open_pages], daemon=True).start()
    run_dashboard(Catalog(folder, open_pages), listener)


if __name__ == "__main__":
    main()
