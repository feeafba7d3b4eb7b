"""Runs one trial once on another machine."""

import asyncio
import contextlib
import signal
from collections.abc import Callable
from typing import Any

import asyncssh

from trialyard.core.errors import TrialyardError
from trialyard.core.files import STDERR
from trialyard.engine.backends.base import GRACE_SECONDS, Exit, Place, Run
from trialyard.engine.backends.ssh.files import LOGS, Mirror
from trialyard.engine.backends.ssh.link import Link, reason
from trialyard.results.records import last_errors

LOG_SECONDS = 1  # between fetches of what a trial prints
FAILURES = (TrialyardError, OSError, asyncssh.Error)  # of the link, the keeper or a disk


class SshRun(Run):
    def __init__(
        self,
        link: Link,
        machine: str,
        mirror: Mirror,
        place: Place,
        request: dict[str, Any],
        *,
        ran_there_last: bool,
        release: Callable[[], None],
    ) -> None:
        """Prepare the keeper's `start` with `request`. `release` gives up the run's GPUs."""
        self.place, self.mirror = place, mirror
        self._link, self._machine, self._request = link, machine, request
        self._ran_there_last, self._release = ran_there_last, release
        self._pending_signals: list[int] | None = []  # the signals that came before its start
        self._has_exited = False

    async def wait(self) -> Exit:
        try:
            exit_ = await self._run()
        except FAILURES as error:
            exit_ = await self._failure(error)
        else:
            await self._fetch_outputs()
        finally:
            self._release()
        with contextlib.suppress(*FAILURES):
            await self.mirror.close(is_complete=False)
        return exit_._replace(last_errors=last_errors(self.mirror.here))

    def send_signal(self, number: int) -> None:
        if self._pending_signals is None:
            self._link.tell("signal", run=self._request["run"], name=signal.Signals(number).name)
        else:
            self._pending_signals.append(number)

    async def stop(self, ended: asyncio.Future[Exit]) -> None:
        """Stop the run, and give up a machine that does not confirm even a kill."""
        await super().stop(ended)
        await asyncio.wait([ended], timeout=3 * GRACE_SECONDS)
        if not (ended.done() or self._has_exited or self._pending_signals is not None):
            self._link.close("it does not answer")

    async def _run(self) -> Exit:
        await self.mirror.open(self._ran_there_last)
        logs = [f"{self.mirror.there}/{name}" for name in LOGS]
        threads = await self._link.call("start", **self._request, logs=logs)
        early, self._pending_signals = self._pending_signals or [], None
        for number in early:
            self.send_signal(number)
        waiting = self._link.call("wait", run=self._request["run"], grace=GRACE_SECONDS)
        exited = asyncio.create_task(waiting)
        while not (await asyncio.wait([exited], timeout=LOG_SECONDS))[0]:
            with contextlib.suppress(*FAILURES):  # the last fetch will tell
                await self.mirror.fetch_logs()
        self._has_exited = True
        return Exit(exited.result(), threads=threads)

    async def _failure(self, error: BaseException) -> Exit:
        """Return the exit of a run whose machine was lost or could not start it, for a retry."""
        await asyncio.wait([self._link.lost], timeout=1)  # SFTP may hear of a loss first
        if self._link.lost.done():
            problem = f"Lost {self._machine}: {self._link.lost.result()}"
            return Exit(problem=problem, cause=f"lost {self._machine}")
        problem = f"Could not start on {self._machine}: {reason(error)}"
        return Exit(problem=problem, cause=f"could not start on {self._machine}")

    async def _fetch_outputs(self) -> None:
        try:
            await self.mirror.fetch()
        except FAILURES as error:
            with contextlib.suppress(OSError), (self.mirror.here / STDERR).open("a") as stderr:
                where = f"{self.mirror.there} on {self._machine}"
                print(f"error: cannot fetch all of {where}: {reason(error)}", file=stderr)
        else:
            with contextlib.suppress(*FAILURES):
                await self.mirror.close(is_complete=True)
