"""Offers the dashboard of one search, from its command or its manager.

Its port is open from the start, but its process starts only when the first browser connects. So a
search that nobody watches pays nothing for it.
"""

import contextlib
import os
import select
import subprocess
import sys
import threading
import time
from pathlib import Path
from typing import Self
from urllib.parse import quote

from trialyard.core.listener import listen

DEFAULT_PORTS = range(8400, 8600)
MAX_STARTS = 3
STOP_SECONDS = 10
LINGER_SECONDS = 600  # the longest that it outlives its search, for a page that lacks the result


def page_of(folder: Path) -> str:
    return f"/experiments/{quote(os.fsencode(folder.name))}"


class Dashboard:
    def __init__(self, folder: Path, environment: dict[str, str] | None = None) -> None:
        self._environment = environment
        self._folder, self._listener = folder, listen(None, DEFAULT_PORTS)
        self.address = self._listener.address(page_of(folder))
        self._process: subprocess.Popen[bytes] | None = None
        self._starts = 0

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._listener.socket.close()
        if self._process:
            # A page in sight first gets the final result. Python waits for this thread as it exits.
            threading.Thread(target=_end, args=[self._process]).start()

    def wait(self, seconds: float) -> None:
        """Sleep, unless a browser is waiting for a server that is not up."""
        if self._starts == MAX_STARTS or (self._process and self._process.poll() is None):
            return time.sleep(seconds)
        waiting = select.poll()
        waiting.register(self._listener.socket, select.POLLIN)
        if waiting.poll(seconds * 1000):
            with contextlib.suppress(OSError):  # the search goes on without
                self._start()

    def _start(self) -> None:
        """Start the server, which ends when its stdin closes, and so also if we are killed."""
        self._starts += 1
        descriptor = self._listener.socket.fileno()
        with (self._folder / "log" / "dashboard.log").open("ab") as log:
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-m", "trialyard.ui", str(descriptor), self._folder],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=log,
                env=self._environment,
                bufsize=0,
                pass_fds=[descriptor],
                start_new_session=True,
            )
        assert self._process.stdin
        self._process.stdin.write(f"{self._listener.token}\n".encode())


def _end(process: subprocess.Popen[bytes]) -> None:
    """Wait for the server's end, unless it says that it stays on for a hidden page."""
    assert process.stdin
    assert process.stdout
    process.stdin.close()
    answer = select.poll()
    answer.register(process.stdout, select.POLLIN)
    with process.stdout:
        has_ended = bool(answer.poll(STOP_SECONDS * 1000)) and not process.stdout.read(1)
    if has_ended:
        process.wait()
    else:
        threading.Thread(target=process.wait, daemon=True).start()
