"""Runs trials on the machines of `machineList`, and fails the search when none is left."""

import asyncio
import contextlib
import inspect
import logging
import math
import secrets
import signal
import time
from collections.abc import Awaitable, Callable, Coroutine, Mapping
from pathlib import Path
from typing import Any

import asyncssh

from trialyard.core.errors import TrialyardError
from trialyard.core.files import STDERR, TRIALS
from trialyard.engine.backends.base import (
    GRACE_SECONDS,
    Backend,
    Exit,
    Launch,
    Place,
    Run,
    describe_gpus,
    search_variables,
)
from trialyard.engine.backends.gpus import GpuScheduler
from trialyard.engine.backends.ssh.files import LOGS, Code, Mirror
from trialyard.engine.backends.ssh.link import KEEPALIVE_SECONDS, Link, reason
from trialyard.results.records import last_errors
from trialyard.results.retention import clean_up_trials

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


RECONNECT_SECONDS = 2  # at first; then twice as long each time, up to the time between keepalives

_log = logging.getLogger("NNIManager")


class Machine:
    """One entry of `machineList`: its connection, which is opened again when lost, and its GPUs."""

    link: Link
    folder: str  # on the machine, for this experiment
    code_folder: str
    cores: int

    def __init__(self, settings: Mapping[str, Any], number: int, experiment: str) -> None:
        """Take the training service's `settings`, merged with the machine's own."""
        self._settings, self._experiment = settings, experiment
        self.name = settings["host"] + f":{settings['port']}" * (settings["port"] != 22)
        self.environment = f"remote-worker{number}"  # as NNI names it
        self.gpus = GpuScheduler(settings, self._gpu_activity)
        self.trials: set[str] = set()  # that run on it
        self.started = 0  # runs so far
        self.problem: str | None = "it has not answered yet"

    @property
    def is_up(self) -> bool:
        return self.problem is None and not self.link.lost.done()

    async def connect(self, channel_port: int, code: Code) -> None:
        """Connect and get the machine ready for trials, or note the `problem`."""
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
        """Reconnect whenever the machine is down, once the `first` attempt has ended."""
        await first
        pause: float = RECONNECT_SECONDS
        while True:
            if self.problem is None:
                self.problem, pause = await asyncio.shield(self.link.lost), RECONNECT_SECONDS
                _log.warning("Lost %s: %s", self.name, self.problem)
            await asyncio.sleep(pause)
            pause = min(2 * pause, KEEPALIVE_SECONDS)
            await self.connect(channel_port, code)

    def disconnect(self) -> None:
        if hasattr(self, "link"):
            self.link.close()

    async def _gpu_activity(self) -> dict[str, bool]:
        from trialyard.core import gpus

        source, indices = inspect.getsource(gpus), self._settings.get("gpuIndices")
        return dict(await self.link.call("gpus", source=source, indices=indices))


OUTAGE_TIMEOUTS = 4  # how long trials wait with no machine, in multiples of a link's timeout
STRAGGLER_SECONDS = 3  # that a resume waits for the other machines, which may be dead
FETCH_SECONDS = 10  # that a page waits for a running trial's files


class SshBackend(Backend):
    """Runs trials over SSH. Until `open` it connects to nothing, so a view needs no machine."""

    def __init__(self, config: dict[str, Any], experiment: Path) -> None:
        self._config, self._service, self._experiment = (
            config,
            config["trainingService"],
            experiment,
        )
        self._machines: list[Machine] = []
        self._runs: dict[str, SshRun] = {}  # by trial
        self._tasks: set[asyncio.Task[None]] = set()
        self._connecting: list[asyncio.Task[None]] = []
        self._outage_began: float | None = None
        self._has_given_up = asyncio.Event()
        self._tidying = asyncio.Lock()

    async def open(self, channel_port: int) -> None:
        """Connect to the machines. A new search needs them all, so that a typo is noticed."""
        entries, name = self._service["machineList"], self._experiment.name
        self._machines = machines = [
            Machine(self._service | entry, number, name) for number, entry in enumerate(entries, 1)
        ]
        code = await asyncio.to_thread(Code, Path(self._service["trialCodeDirectory"]), entries)
        attempts = self._connecting = [
            asyncio.create_task(m.connect(channel_port, code)) for m in machines
        ]
        needed = 1 if (self._experiment / TRIALS).exists() else len(machines)
        while True:
            _, pending = await asyncio.wait(attempts, timeout=STRAGGLER_SECONDS)
            ready = [one for one in machines if one.problem is None]
            if len(ready) >= needed:
                break
            if not pending:
                self._disconnect()
                raise TrialyardError(self._problems())
        self._outage_seconds = OUTAGE_TIMEOUTS * max(one.link.timeout for one in ready)
        self._connecting = [
            asyncio.create_task(machine.keep_connected(connect, channel_port, code))
            for machine, connect in zip(machines, attempts, strict=True)
        ]

    async def watch(self) -> None:
        await self._has_given_up.wait()
        raise TrialyardError(
            f"No machine has answered for {self._outage_seconds:g} s.\n{self._problems()}\n"
            f"Once one is back, resume the stopped search with:\n"
            f"  trialyard resume {self._experiment.name}"
        )

    async def start(self, launch: Launch) -> Run | None:
        """Start a trial on the machine that has its files, or else on the least busy one."""
        machines = [one for one in self._machines if one.is_up]
        self._note_outage(not machines)
        machines.sort(key=lambda m: (m.environment != launch.environment, len(m.trials), m.started))
        for machine in machines:
            with contextlib.suppress(*FAILURES):  # it was lost just now
                if (gpus := await machine.gpus.take(launch.trial_id)) is not None:
                    return self._run_on(machine, launch, gpus)
        return None

    async def files_of(self, trial_id: str) -> Path:
        if run := self._runs.get(trial_id):
            await asyncio.wait([self._spawn(run.mirror.fetch())], timeout=FETCH_SECONDS)
        return self._experiment / TRIALS / trial_id

    async def close(self) -> None:
        self._disconnect()
        await asyncio.gather(*self._tasks)

    def _run_on(self, machine: Machine, launch: Launch, gpus: dict[str, str]) -> SshRun:
        trial_id, link = launch.trial_id, machine.link
        here, there = self._experiment / TRIALS / trial_id, f"{machine.folder}/trials/{trial_id}"
        variables = search_variables()
        variables |= gpus | launch.variables(
            self._experiment.name, "remote", machine.code_folder, there, link.port
        )
        together = math.ceil(self._config["trialConcurrency"] / len(self._machines))
        request = {
            "run": secrets.token_hex(8),
            "command": self._service["trialCommand"],
            "variables": variables,
            "threads": max(1, machine.cores // together),
        }

        def release() -> None:
            machine.gpus.release(trial_id)
            machine.trials.remove(trial_id)
            del self._runs[trial_id]
            self._spawn(self._tidy())

        cards = describe_gpus(gpus)
        machine.trials.add(trial_id)
        machine.started += 1
        self._runs[trial_id] = run = SshRun(
            link,
            machine.name,
            Mirror(link, here, there),
            Place(machine.environment, str(here), cards and f"{cards} of {machine.name}"),
            request,
            ran_there_last=launch.environment == machine.environment,
            release=release,
        )
        return run

    async def _tidy(self) -> None:
        """Delete the beaten trials' models, which a remote trial cannot see."""
        async with self._tidying:
            await asyncio.to_thread(clean_up_trials, self._experiment)

    def _note_outage(self, is_out: bool) -> None:
        """Give up once a trial has waited too long with no machine."""
        if not is_out:
            self._outage_began = None
        elif self._outage_began is None:
            self._outage_began = time.monotonic()
        elif time.monotonic() - self._outage_began > self._outage_seconds:
            self._disconnect()
            self._has_given_up.set()

    def _problems(self) -> str:
        return "\n".join(f"Cannot use {m.name}: {m.problem}" for m in self._machines if m.problem)

    def _disconnect(self) -> None:
        for task in self._connecting:
            task.cancel()
        for machine in self._machines:
            machine.disconnect()

    def _spawn(self, work: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
        async def quietly() -> None:
            with contextlib.suppress(*FAILURES):  # the run itself tells of a lost machine
                await work

        self._tasks.add(task := asyncio.create_task(quietly()))
        task.add_done_callback(self._tasks.discard)
        return task
