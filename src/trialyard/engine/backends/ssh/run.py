"""One run of a trial on another machine."""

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
        """`request` has the arguments of the keeper's `start`, and `release` gives up its GPUs."""
        self.place, self.mirror = place, mirror
        self._link, self._machine, self._request = link, machine, request
        self._ran_there_last, self._release = ran_there_last, release
        self._early: list[int] | None = []  # the signals that came before its start
        self._has_exited = False

    async def wait(self) -> Exit:
        try:
            exit_ = await self._run()
        except FAILURES as error:
            exit_ = await self._failure(error)
        else:
            await self._bring_back()
        finally:
            self._release()
        with contextlib.suppress(*FAILURES):
            await self.mirror.close(is_whole=False)
        return exit_._replace(last_errors=last_errors(self.mirror.here))

    def send_signal(self, number: int) -> None:
        if self._early is None:
            self._link.tell("signal", run=self._request["run"], name=signal.Signals(number).name)
        else:
            self._early.append(number)

    async def stop(self, ended: asyncio.Future[Exit]) -> None:
        """A machine that does not confirm even a kill is given up, or a stop would hang on it."""
        await super().stop(ended)
        await asyncio.wait([ended], timeout=3 * GRACE_SECONDS)
        if not (ended.done() or self._has_exited or self._early is not None):
            self._link.close("it does not answer")

    async def _run(self) -> Exit:
        await self.mirror.open(self._ran_there_last)
        logs = [f"{self.mirror.there}/{name}" for name in LOGS]
        threads = await self._link.call("start", **self._request, logs=logs)
        early, self._early = self._early or [], None
        for number in early:
            self.send_signal(number)
        waiting = self._link.call("wait", run=self._request["run"], grace=GRACE_SECONDS)
        exited = asyncio.create_task(waiting)
        while not (await asyncio.wait([exited], timeout=LOG_SECONDS))[0]:
            with contextlib.suppress(*FAILURES):  # the last fetch will tell
                await self.mirror.fetch_logs()
        self._has_exited = True
        return Exit(exited.result(), threads=int(threads) if threads.isdecimal() else None)

    async def _failure(self, error: BaseException) -> Exit:
        """Neither a lost machine nor one that cannot start a trial says anything of the trial."""
        await asyncio.wait([self._link.lost], timeout=1)  # SFTP may hear of a loss first
        if self._link.lost.done():
            problem = f"Lost {self._machine}: {self._link.lost.result()}"
            return Exit(problem=problem, cause=f"lost {self._machine}")
        problem = f"Could not start on {self._machine}: {reason(error)}"
        return Exit(problem=problem, cause=f"could not start on {self._machine}")

    async def _bring_back(self) -> None:
        try:
            await self.mirror.fetch()
        except FAILURES as error:
            with contextlib.suppress(OSError), (self.mirror.here / STDERR).open("a") as stderr:
                where = f"{self.mirror.there} on {self._machine}"
                print(f"error: cannot fetch all of {where}: {reason(error)}", file=stderr)
        else:
            with contextlib.suppress(*FAILURES):
                await self.mirror.close(is_whole=True)
