"""One entry of `machineList`: its connection, which is dialled again when lost, and its GPUs."""

import asyncio
import inspect
import logging
from collections.abc import Awaitable, Mapping
from typing import Any

from trialyard.engine.backends.gpus import GpuScheduler
from trialyard.engine.backends.ssh.files import Code
from trialyard.engine.backends.ssh.link import Link
from trialyard.engine.backends.ssh.login import KEEPALIVE_SECONDS, reason
from trialyard.engine.backends.ssh.run import FAILURES

REDIAL_SECONDS = 2  # at first; then twice as long each time, up to the time between keepalives

_log = logging.getLogger("NNIManager")


class Machine:
    link: Link
    folder: str  # on the machine, for this experiment
    code_folder: str
    cores: int

    def __init__(self, settings: Mapping[str, Any], number: int, experiment: str) -> None:
        """`settings` are the training service's, with the machine's own."""
        self._settings, self._experiment = settings, experiment
        self.name = settings["host"] + f":{settings['port']}" * (settings["port"] != 22)
        self.environment = f"remote-worker{number}"  # as NNI names it
        self.gpus = GpuScheduler(settings, self._look_at_gpus)
        self.trials: set[str] = set()  # that run on it
        self.started = 0  # runs so far
        self.problem: str | None = "it has not answered yet"

    @property
    def is_up(self) -> bool:
        return self.problem is None and not self.link.lost.done()

    async def dial(self, channel_port: int, code: Code) -> None:
        """Get it ready for trials, or note the `problem`."""
        link = None
        try:
            self.link = link = await Link.open(self._settings, channel_port)
            found = await link.call(
                "open", experiment=self._experiment, environment=self.environment, code=code.name
            )
            self.folder, self.cores = found["folder"], found["cores"]
            self.code_folder = f"{self.folder}/{code.name}"
            await self.gpus.check()
            if not found["has_code"]:
                await code.send(link, self.code_folder)
        except FAILURES as error:
            if link:
                link.close()
            if (problem := reason(error)) != self.problem:
                _log.warning("Cannot use %s: %s", self.name, problem)
            self.problem = problem
        else:
            self.problem = None
            _log.info("%s is ready, as %s", self.name, self.environment)

    async def keep_connected(self, first: Awaitable[None], channel_port: int, code: Code) -> None:
        """Dial whenever it is down, once the `first` dial has ended."""
        await first
        pause: float = REDIAL_SECONDS
        while True:
            if self.problem is None:
                self.problem, pause = await asyncio.shield(self.link.lost), REDIAL_SECONDS
                _log.warning("Lost %s: %s", self.name, self.problem)
            await asyncio.sleep(pause)
            pause = min(2 * pause, KEEPALIVE_SECONDS)
            await self.dial(channel_port, code)

    def hang_up(self) -> None:
        if hasattr(self, "link"):
            self.link.close()

    async def _look_at_gpus(self) -> dict[str, bool]:
        from trialyard.core import gpus

        source, indices = inspect.getsource(gpus), self._settings.get("gpuIndices")
        return dict(await self.link.call("gpus", source=source, indices=indices))
