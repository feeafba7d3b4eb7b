"""Trials on this machine: forked by a warm server, handed to Ray's relay, or run by a shell."""

import asyncio
import contextlib
import errno
import functools
import json
import logging
import signal
import time
from pathlib import Path
from typing import Any

from trialyard.core.files import STDERR, STDOUT, TRIALS
from trialyard.engine.backends.base import (
    CROWDED_GPU,
    Backend,
    Exit,
    Launch,
    Place,
    Reporter,
    Run,
    describe_gpus,
)
from trialyard.engine.backends.gpus import Claims, GpuScheduler
from trialyard.engine.backends.pausing import Freezer, Frozen, reads_the_clock
from trialyard.engine.backends.processes import ProcessGroup, leftovers_ended
from trialyard.engine.backends.servers import Server, Servers
from trialyard.engine.backends.warm import protocol
from trialyard.engine.nni_fixes.reporting import IO_ERRORS
from trialyard.results.records import last_errors, log_tail

ENVIRONMENT = "local-env"

Link = tuple[asyncio.StreamReader, asyncio.StreamWriter]


class LocalBackend(Backend):
    """Runs trials on this machine."""

    def __init__(self, config: dict[str, Any], experiment: Path, servers: Servers) -> None:
        self._service, self._experiment, self._servers = (
            config["trainingService"],
            experiment,
            servers,
        )
        self._config = config
        self._freezer: Freezer | None = None  # if its trials may be paused
        self._gpus = GpuScheduler(self._service, self._look_at_gpus, Claims(self._uuid_of))
        # The links to supervisors that await a trial, by their server and their GPUs.
        self._idle: dict[tuple[str, str | None], list[Link]] = {}

    async def open(self, channel_port: int) -> None:
        self._port = channel_port
        if not ("--ray" in self._servers.command or reads_the_clock(self._config)):
            self._freezer = Freezer(self._config, self._experiment, channel_port)
        await self._gpus.check()

    @functools.cached_property
    def _monitor(self) -> Any:
        from trialyard.core.gpus import Monitor

        return Monitor(self._service.get("gpuIndices"))

    async def _look_at_gpus(self) -> dict[str, bool]:
        return await asyncio.to_thread(lambda: self._monitor.activity())

    def _uuid_of(self, selector: str) -> str:
        return next(str(gpu.uuid) for gpu in self._monitor.gpus if gpu.selector == selector)

    def cancel_start(self, trial_id: str) -> None:
        self._gpus.release(trial_id)

    async def start(self, launch: Launch) -> Run | None:
        if launch.alone:
            self._gpus.run_alone(launch.trial_id)
        if (gpus := await self._gpus.take(launch.trial_id)) is None:
            return None
        folder, code = await self.files_of(launch.trial_id), self._servers.folder
        own = gpus | launch.variables(self._experiment.name, "local", code, str(folder), self._port)
        server = self._servers.find()
        cards = gpus.get("CUDA_VISIBLE_DEVICES")  # a reused worker stays on those it has opened
        idle = self._idle.setdefault((server.path, cards), []) if server else []
        for links in self._idle.values() if launch.alone else ():  # they hold GPU memory too
            while links:
                links.pop()[1].close()
        return LocalRun(
            launch.trial_id, self._servers, server, idle, folder, own, self._gpus, self._freezer
        )

    def is_short_of_memory(self) -> bool:
        lacks_memory = bool(self._freezer and self._freezer.is_short_of_memory())
        return lacks_memory or self._gpus.is_blocked_by_paused()

    async def files_of(self, trial_id: str) -> Path:
        return self._experiment / TRIALS / trial_id

    async def close(self) -> None:
        await leftovers_ended()


class LocalRun(Run):
    """One run of a trial: by the warm server or the relay if that takes it, else by a shell."""

    def __init__(
        self,
        trial_id: str,
        servers: Servers,
        server: Server | None,
        idle: list[Link],
        folder: Path,
        variables: dict[str, str],
        gpus: GpuScheduler,
        freezer: Freezer | None,
    ) -> None:
        """`variables` are the trial's own, and `idle` has the server's waiting supervisors."""
        self.place = Place(ENVIRONMENT, str(folder), describe_gpus(variables))
        self.can_pause = bool(freezer)
        self._id, self._gpus, self._freezer = trial_id, gpus, freezer
        self._servers, self._server, self._idle = servers, server, idle
        self._frozen: Frozen | None = None
        self._started = time.time()
        self._folder, self._variables = folder, variables
        self._environment = servers.environment() | variables
        self._link: Link | None = None
        self._group: ProcessGroup | None = None
        self._has_begun = self._was_signalled = False
        self._stopped_by = 0

    async def wait(self) -> Exit:
        known = Exit(threads=self._environment["OMP_NUM_THREADS"])
        try:
            code = await self._run()
            lacked_room = code and self._gpus.lacked_room(self._id, log_tail(self._folder / STDERR))
            cause = CROWDED_GPU if lacked_room else None
            return known._replace(code=code, cause=cause, last_errors=last_errors(self._folder))
        except OSError as error:
            name = errno.errorcode.get(error.errno or 0)
            cause = name if name in IO_ERRORS else None
            return known._replace(problem=f"Could not start: {error}", cause=cause)
        finally:
            self._thaw()  # what is left of it
            self._gpus.release(self._id)

    def pause(self, reporter: Reporter) -> bool:
        assert self._freezer
        if self._gpus.is_alone(self._id):  # nobody else could use its cards meanwhile
            return False
        shell = self._group.pid if self._group else None
        gpus = self._variables.get("CUDA_VISIBLE_DEVICES")
        outcome = self._freezer.freeze(reporter, shell, self._started, gpus)
        if isinstance(outcome, str):
            logging.getLogger("NNIManager").info("Trial %s is not paused: %s", self._id, outcome)
            return False
        self._frozen = outcome
        self._gpus.pause(self._id)
        return True

    def resume(self) -> bool:
        if has_gpus := self._gpus.resume(self._id):
            self._started = time.time()  # others' files have changed meanwhile
            self._thaw()
        return has_gpus

    def _thaw(self) -> None:
        if self._freezer and self._frozen:
            self._freezer.thaw(self._frozen)
        self._frozen = None

    def send_signal(self, number: int) -> None:
        self._deliver(number)
        self._thaw()  # so that a paused trial runs its `finally`

    def _deliver(self, number: int) -> None:
        if self._group:
            self._group.send_signal(number)
            return
        if number in (signal.SIGINT, signal.SIGKILL):
            self._stopped_by = self._stopped_by or number
        if self._link and self._has_begun and number != signal.SIGKILL:
            self._was_signalled = True
            self._link[1].write(bytes([number]))
        elif self._link and self._stopped_by:
            self._link[1].close()  # which kills the trial

    async def _run(self) -> int:
        self._folder.mkdir(parents=True, exist_ok=True)
        logs = [self._folder / STDOUT, self._folder / STDERR]
        for log in logs:
            log.open("ab").close()
        is_accepted = self._server and await self._offer(self._server, logs)
        if self._stopped_by:
            return -self._stopped_by
        if self._server and self._link and is_accepted:
            return await self._run_on(self._server, self._link)
        with logs[0].open("ab") as stdout, logs[1].open("ab") as stderr:
            self._group = ProcessGroup(
                ["/bin/bash", "-c", self._servers.command],
                cwd=self._servers.folder,
                env=self._environment,
                stdout=stdout,
                stderr=stderr,
            )
        return await self._group.wait()

    async def _offer(self, server: Server, logs: list[Path]) -> bool:
        """Offer the trial to a supervisor, and return whether one has taken it.

        An idle supervisor hangs up if its server has changed since. Nothing has run by then.
        """
        environment = server.request["environment"] | self._variables
        request = server.request | {"environment": environment, "logs": list(map(str, logs))}
        is_last_try = False
        while not (self._stopped_by or is_last_try):
            is_last_try = not self._idle
            with contextlib.suppress(OSError):
                idle = self._idle.pop() if self._idle else None
                self._link = idle or await asyncio.open_unix_connection(server.path)
                self._link[1].write(protocol.encoded(request))
                answer = None if self._stopped_by else await _receive(self._link[0])
                if answer is not None and "cold" not in answer and not self._stopped_by:
                    return True
                self._link[1].close()
            self._link = None
        return False

    async def _run_on(self, server: Server, link: Link) -> int:
        self._has_begun = True
        link[1].write(protocol.READY)
        end, self._link = await _receive(link[0]), None
        # A signal that came too late would be taken for the start of the next request.
        if end and end.get("reusable") and not (self._was_signalled or self._stopped_by):
            self._idle.append(link)
        else:
            link[1].close()
        if end:
            return int(end["exit"])
        if server.if_lost and not self._stopped_by:
            with (self._folder / STDERR).open("a") as stderr:
                print(f"error: {server.if_lost}", file=stderr)
            return 1
        return -signal.SIGKILL  # a trial dies with its supervisor


async def _receive(reader: asyncio.StreamReader) -> dict[str, Any] | None:
    """Return None if the connection closes first."""
    with contextlib.suppress(OSError, EOFError):
        size = int.from_bytes(await reader.readexactly(protocol.HEADER_BYTES))
        return dict(json.loads(await reader.readexactly(size)))
    return None
