"""The dashboard of a search in the foreground, as `runner/dashboard.py` starts it.

The arguments are a listening socket and the experiment's folder, and stdin has the token.
"""

import os
import signal
import socket
import sys
import threading
import time
from pathlib import Path

from trialyard.ui.app import run_dashboard
from trialyard.ui.catalog import Catalog
from trialyard.web.listener import Listener

LAST_POLL_SECONDS = 5  # a page in sight asks every second, unless it is busy
LAST_CURVES_SECONDS = 0.5  # it asks for them once it has the trials


def _end_with_search(catalog: Catalog) -> None:
    """An open page first gets the last results."""
    while os.read(0, 1):
        pass
    ended = time.monotonic()
    while (
        catalog.last_polled < ended and time.monotonic() < catalog.last_polled + LAST_POLL_SECONDS
    ):
        time.sleep(0.05)
    if catalog.last_polled >= ended:
        time.sleep(LAST_CURVES_SECONDS)
    os.kill(os.getpid(), signal.SIGTERM)


def main() -> None:
    listener = Listener(socket.socket(fileno=int(sys.argv[1])), sys.stdin.readline().strip())
    catalog = Catalog(Path(sys.argv[2]), ends_with_search=True)
    threading.Thread(target=_end_with_search, args=[catalog], daemon=True).start()
    run_dashboard(catalog, listener)


if __name__ == "__main__":
    main()
