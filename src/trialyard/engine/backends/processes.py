"""Commands in process groups of their own, which end as a whole and never outlive the manager."""

import asyncio
import contextlib
import functools
import os
import signal
import subprocess
import time
from typing import Any

from trialyard.engine.backends.base import GRACE_SECONDS
from trialyard.engine.backends.warm.forks import open_pidfd

# Hears of each group's start and end. Its input closes when the manager dies, even by SIGKILL.
_WATCHDOG = """
    while read -r change group; do
        if [ "$change" = + ]; then live[$group]=1; else unset "live[$group]"; fi
    done
    for group in "${!live[@]}"; do kill -KILL -- "-$group"; done"""
# The child enlists itself, so there is no moment at which a crash would miss it.
_ENLISTING = 'echo + $$ >&0; exec "$@" </dev/null'

_cleanups: set[asyncio.Task[None]] = set()


@functools.cache
def _watchdog() -> subprocess.Popen[bytes]:
    return subprocess.Popen(
        ["/bin/bash", "-c", _WATCHDOG, "trialyard-watchdog"],
        stdin=subprocess.PIPE,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
        bufsize=0,
        start_new_session=True,
    )


async def leftovers_ended() -> None:
    """Return when nothing is left of the groups whose leaders have ended."""
    await asyncio.gather(*_cleanups)


class ProcessGroup:
    """A command and all that it starts, in a session of its own."""

    def __init__(self, command: list[str], **options: Any) -> None:
        """`options` are those of `subprocess.Popen`."""
        if _watchdog().poll() is not None:
            _watchdog.cache_clear()
        self._leader = subprocess.Popen(
            ["/bin/sh", "-c", _ENLISTING, "sh", *command],
            stdin=_watchdog().stdin,
            start_new_session=True,
            **options,
        )
        self.pid, self._is_gone = self._leader.pid, False

    async def wait(self) -> int:
        """Return the leader's exit code, or its signal's number negated."""
        loop, descriptor, ended = asyncio.get_running_loop(), open_pidfd(self.pid), asyncio.Event()
        loop.add_reader(descriptor, ended.set)
        try:
            await ended.wait()
        finally:
            loop.remove_reader(descriptor)
            os.close(descriptor)
        code = self._leader.wait()
        _cleanups.add(cleanup := asyncio.create_task(self._end_the_rest()))
        cleanup.add_done_callback(_cleanups.discard)
        return code

    def send_signal(self, number: int) -> bool:
        """Return whether any process was left to get it."""
        with contextlib.suppress(OSError):
            if not self._is_gone:
                os.killpg(self.pid, number)
                return True
        return False

    async def _end_the_rest(self) -> None:
        deadline, any_left = time.monotonic() + GRACE_SECONDS, self.send_signal(signal.SIGTERM)
        while any_left and time.monotonic() < deadline:
            await asyncio.sleep(0.05)
            any_left = self.send_signal(0)
        if any_left:
            self.send_signal(signal.SIGKILL)
        self._is_gone = True  # the id may now pass to a stranger
        if pipe := _watchdog().stdin:
            with contextlib.suppress(OSError):
                pipe.write(f"- {self.pid}\n".encode())
