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

LAST_POLL_SECONDS = 1.3  # a page asks every second


def _end_with_search(catalog: Catalog) -> None:
    while os.read(0, 1):
        pass
    catalog.is_closing = True
    if time.monotonic() - catalog.last_asked < 2 * LAST_POLL_SECONDS:
        time.sleep(LAST_POLL_SECONDS)
    os.kill(os.getpid(), signal.SIGTERM)


def main() -> None:
    listener = Listener(socket.socket(fileno=int(sys.argv[1])), sys.stdin.readline().strip())
    catalog = Catalog(Path(sys.argv[2]))
    threading.Thread(target=_end_with_search, args=[catalog], daemon=True).start()
    run_dashboard(catalog, listener)


if __name__ == "__main__":
    main()
