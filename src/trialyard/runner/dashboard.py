"""The dashboard of a search in the foreground.

Its port is open from the start, but its process starts only when the first browser connects. So a
search that nobody watches pays nothing for it.
"""

import contextlib
import os
import select
import signal
import subprocess
import sys
import threading
import time
from pathlib import Path
from typing import Self
from urllib.parse import quote

from trialyard.web.listener import listen

DEFAULT_PORTS = range(8400, 8600)
MOST_STARTS = 3
STOP_SECONDS = 10


def page_of(folder: Path) -> str:
    return f"/experiments/{quote(os.fsencode(folder.name))}"


class Dashboard:
    def __init__(self, folder: Path) -> None:
        self._folder, self._listener = folder, listen(None, DEFAULT_PORTS)
        self.address = self._listener.address(page_of(folder))
        self._process: subprocess.Popen[bytes] | None = None
        self._starts = 0

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._listener.socket.close()
        if self._process:
            # An open page first gets the last results. Python waits for this thread as it exits.
            threading.Thread(target=_end, args=[self._process]).start()

    def wait(self, seconds: float) -> None:
        """Sleep, unless a browser is waiting for a server that is not up."""
        if self._starts == MOST_STARTS or (self._process and self._process.poll() is None):
            return time.sleep(seconds)
        waiting = select.poll()
        waiting.register(self._listener.socket, select.POLLIN)
        if waiting.poll(seconds * 1000):
            with contextlib.suppress(OSError):  # the search goes on without
                self._start()

    def _start(self) -> None:
        """The server ends when its stdin closes, so also if this process is killed."""
        self._starts += 1
        descriptor = self._listener.socket.fileno()
        with (self._folder / "log" / "dashboard.log").open("ab") as log:
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-m", "trialyard.ui", str(descriptor), self._folder],
                stdin=subprocess.PIPE,
                stdout=log,
                stderr=log,
                bufsize=0,
                pass_fds=[descriptor],
                start_new_session=True,
            )
        assert self._process.stdin
        self._process.stdin.write(f"{self._listener.token}\n".encode())


def _end(process: subprocess.Popen[bytes]) -> None:
    with contextlib.suppress(subprocess.TimeoutExpired):
        assert process.stdin
        process.stdin.close()
        process.wait(STOP_SECONDS)
    if process.poll() is None:
        os.killpg(process.pid, signal.SIGKILL)
        process.wait()
