"""Feeds the state machine its events, and carries out its commands."""

import asyncio
import contextlib
import json
import logging
import secrets
import shutil
import sqlite3
import string
import time
from collections.abc import Callable, Coroutine
from http import HTTPStatus
from pathlib import Path
from typing import Any, TypeVar

from trialyard.core.errors import TrialyardError
from trialyard.core.files import CHECKPOINTS, CHECKPOINTS_MARKER, TRIALS, WORKSPACES
from trialyard.core.status import SearchStatus
from trialyard.engine.backends.base import Backend, Exit, Launch, Reporter, Run
from trialyard.engine.backends.processes import leftovers_ended
from trialyard.engine.manager import commands
from trialyard.engine.manager.channel import Channel
from trialyard.engine.manager.machine import Search, State
from trialyard.engine.manager.past import Past
from trialyard.engine.manager.store import Store, now
from trialyard.engine.manager.trials import FINAL, PERIODICAL
from trialyard.engine.manager.tuners import SocketTuner, ThreadTuner
from trialyard.engine.nni_fixes.reporting import ASKED, LOST_RUN, PRUNED, WAITS, reports_in
from trialyard.results.folders import write_last_status

TICK_SECONDS = 0.25
SIGNAL_SECONDS = 0.1  # for a signal to reach a trial through its supervisor
RETRY_SECONDS = 1  # before a lost run starts again, or a waiting trial looks for room again
NO_ROOM = "Waiting for a free GPU or machine."

_log = logging.getLogger("NNIManager")
Result = TypeVar("Result")


class _Flight:
    """One run of a trial, from its wait for room to its exit."""

    def __init__(self) -> None:
        future = asyncio.get_running_loop().create_future
        self.stop: asyncio.Future[None] = future()  # done once the run is to stop
        self.over: asyncio.Future[None] = future()
        self.released = asyncio.Event()  # clear while the trial is held at a report
        self.run: Run | None = None
        self.reporter = Reporter()


class Manager:
    """Runs one search: its state machine, tuner, store and back end."""

    def __init__(
        self,
        folder: Path,
        profile: dict[str, Any],
        connection: sqlite3.Connection,
        backend: Backend,
        *,
        past: Past,
        retries: int,
        has_own_tuner: bool,
        only_views: bool,
    ) -> None:
        """`profile` is the row of NNI's ExperimentProfile, whose `params` are the config."""
        self.folder, self.backend, self.only_views = folder, backend, only_views
        self.store = Store(connection, self._on_store_failure)
        self._profile, config = profile, profile["params"]
        self.search = Search(
            config, self._new_id, retries=retries, past=past, tuner_echoes=has_own_tuner
        )
        self.tuner = ThreadTuner(config, self._hear) if has_own_tuner else SocketTuner(self._hear)
        self._known_ids = {id_ for id_, _, _ in past.outcomes}
        self._channel = Channel(self._answer_trial)
        self._flights: dict[str, _Flight] = {}  # by trial
        self._runs: set[asyncio.Task[None]] = set()
        self._last_tick = time.monotonic()
        self._tasks: set[asyncio.Task[None]] = set()
        self._turn = asyncio.Lock()  # trials start in their order
        self._opened: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        self._has_changed, self._state = asyncio.Event(), State.RUNNING
        self._last_status: SearchStatus | None = None
        if only_views:
            self.search.state, self.search.commands = State.VIEWED, []

    @property
    def profile(self) -> dict[str, Any]:
        if not self.only_views:
            search = self.search
            self._profile.update(
                execDuration=int(search.seconds), nextSequenceId=search.next_number
            )
            ended = self._profile.get("endTime") or now()
            self._profile["endTime"] = None if search.state.is_searching else ended
        return {name: value for name, value in self._profile.items() if value is not None}

    async def open(self) -> None:
        """Store the search's start."""
        self._has_changed.set()
        if not self.only_views:
            self._store_profile()
            self._note_last_status(SearchStatus.RUNNING)
            self._carry_out()
            await self.store.commit()

    async def start(self) -> None:
        self._publishing = asyncio.create_task(self._publish_states())
        if not self.only_views:
            if isinstance(self.tuner, ThreadTuner):
                self.tuner.start()
            await self._channel.open()
            self._spawn(self._keep_time())
            self._spawn(self._open_backend())

    async def stop(self) -> None:
        """End every trial, and store what each has reported."""
        if not self.only_views:
            self.apply(self.search.stop)
            while self._runs:
                await asyncio.gather(*self._runs)
            self._store_profile()
            await asyncio.gather(
                self.tuner.stop(), self.backend.close(), self._commit_if_possible()
            )
            shutil.rmtree(self.folder / WORKSPACES, ignore_errors=True)
        for task in self._tasks:
            task.cancel()
        self.search.state = State.STOPPED
        self._carry_out()
        await self._publishing
        await self.store.close()

    def apply(self, event: Callable[..., Result], *arguments: Any) -> Result:
        """Hand the state machine an event, and do what it then asks for."""
        try:
            return event(*arguments)
        finally:
            self._carry_out()

    async def status(self) -> dict[str, Any]:
        """Return the search's state. It has ended only once all its results are stored."""
        if not self.search.state.is_searching:
            await self._commit_if_possible()
        return {"status": self.search.state, "errors": self.search.errors}

    async def run_ended(self, trial_id: str) -> None:
        """Return once a trial that was stopped has ended, and that is stored."""
        if flight := self._flights.get(trial_id):
            await asyncio.shield(flight.over)
        await self._commit_if_possible()

    def _carry_out(self) -> None:
        search = self.search
        due, search.commands = search.commands, []
        for command in due:
            match command:
                case commands.StoreEvent():
                    self.store.add_event(command)
                case commands.StoreReport():
                    self.store.add_report(command)
                case commands.StoreProfile():
                    self._store_profile()
                case commands.TellTuner(message, content):
                    self.tuner.tell(message, content)
                case commands.StartTrial(trial_id):
                    self._flights[trial_id] = _Flight()
                    self._spawn(self._run(command), self._runs)
                case commands.StopTrial(trial_id) if not self._flights[trial_id].stop.done():
                    self._flights[trial_id].stop.set_result(None)
                    # The interrupt comes first, so that a held trial trains no further.
                    release = self._flights[trial_id].released.set
                    asyncio.get_running_loop().call_later(SIGNAL_SECONDS, release)
                case commands.ReleaseTrial(trial_id):
                    self._flights[trial_id].released.set()
                case commands.PauseTrial(trial_id):
                    self._spawn(self._pause(trial_id))
                case commands.ResumeTrial(trial_id):
                    self._spawn(self._resume(trial_id, self._flights[trial_id]))
                case commands.DropCheckpoints(trial_id):
                    checkpoints = self.folder / TRIALS / trial_id / CHECKPOINTS
                    is_ours = (checkpoints / CHECKPOINTS_MARKER).exists()  # and not the script's
                    if is_ours:
                        self._spawn(asyncio.to_thread(shutil.rmtree, checkpoints, True), self._runs)
        if search.state is not self._state:
            _log.info("Change NNIManager status from: %s to: %s", self._state, search.state)
            if search.state is State.ERROR:
                _log.error(search.errors[-1])
            if search.state.is_live or search.state is State.ERROR:
                self._note_last_status(SearchStatus(search.state))
            self._state = search.state
            self._has_changed.set()

    def _note_last_status(self, status: SearchStatus) -> None:
        """Write the status that later tells whether a stopped search was done or had failed."""
        if status is not self._last_status:
            write_last_status(self.folder, status)
        self._last_status = status

    def _spawn(self, work: Coroutine[Any, Any, Any], among: set[Any] | None = None) -> None:
        async def watched() -> None:
            try:
                await work
            except Exception as error:
                is_expected = isinstance(error, TrialyardError)
                _log.info("A task of the manager has failed", exc_info=not is_expected)
                self.apply(self.search.fail, str(error) if is_expected else repr(error))

        tasks = self._tasks if among is None else among
        tasks.add(task := asyncio.create_task(watched()))
        task.add_done_callback(tasks.discard)

    def _hear(self, message: str, content: str) -> None:
        try:
            self.apply(self.search.hear_tuner, message, content)
        except (ValueError, TypeError) as error:
            self.apply(self.search.fail, f"The tuner or assessor failed: it sent no JSON ({error})")

    def _new_id(self) -> str:
        while True:
            id_ = "".join(secrets.choice(string.ascii_letters + string.digits) for _ in range(5))
            if id_[0].isalpha() and id_ not in self._known_ids:
                self._known_ids.add(id_)
                return id_

    def _store_profile(self) -> None:
        self._profile["revision"] += 1
        self.store.add_profile(self.profile)

    async def _commit_if_possible(self) -> None:
        with contextlib.suppress(sqlite3.Error):  # `_on_store_failure` has heard of it
            await self.store.commit()

    def _on_store_failure(self, error: sqlite3.Error) -> None:
        """Fail the search, and end its trials, since nothing that they report could be kept."""
        is_full = getattr(error, "sqlite_errorname", "") == "SQLITE_FULL"
        cause, remedy = ("the disk is full", "Free some space") if is_full else (error, "Mend that")
        self.search.fail(
            f"Cannot store results in {self.folder}: {cause}.\n"
            f"{remedy}, and resume the stopped search with:\n  trialyard resume {self.folder.name}"
        )
        self.apply(self.search.interrupt)

    async def _keep_time(self) -> None:
        self._last_tick = time.monotonic()
        while True:
            await asyncio.sleep(TICK_SECONDS)
            self._tick()
            if self.backend.is_short_of_memory():
                self.apply(self.search.memory_ran_short)

    def _tick(self) -> None:
        passed, self._last_tick = time.monotonic() - self._last_tick, time.monotonic()
        self.apply(self.search.tick, min(passed, 4 * TICK_SECONDS))  # a longer gap was a suspend

    async def _publish_states(self) -> None:
        while await self._has_changed.wait():
            self._has_changed.clear()
            state, end_time = self.search.state, self.profile.get("endTime")
            if not state.is_searching:
                await self._commit_if_possible()
            await asyncio.to_thread(_update_nnis_list, self.folder, state, end_time)
            if state is State.STOPPED:
                return

    async def _open_backend(self) -> None:
        await self.backend.open(self._channel.port)
        self._opened.set_result(None)
        await self.backend.watch()

    async def _run(self, start: commands.StartTrial) -> None:
        """Run a trial once, from its wait for room to its exit."""
        trial_id, flight = start.trial_id, self._flights[start.trial_id]
        stop = flight.stop
        secret = self._channel.admit(trial_id)
        launch = Launch(trial_id, start.number, secret, start.environment, start.alone)
        exit_ = Exit(problem="Stopped before it started")
        try:
            if start.is_retry:  # the trouble may pass, and what is left of the lost run ends
                await asyncio.wait([stop], timeout=RETRY_SECONDS)
                await leftovers_ended()
            if run := await self._start_when_there_is_room(launch, stop):
                flight.run = run
                ended = asyncio.ensure_future(self._follow(trial_id, run))
                either: list[asyncio.Future[Any]] = [ended, stop]
                await asyncio.wait(either, return_when=asyncio.FIRST_COMPLETED)
                if not ended.done():
                    await run.stop(ended)
                exit_ = await ended
        except Exception as error:
            exit_ = Exit(problem=f"Could not start: {error}")
            raise
        finally:
            self._channel.dismiss(launch.secret)
            del self._flights[trial_id]
            flight.released.set()
            flight.over.set_result(None)
            self.apply(self.search.trial_exited, trial_id, exit_)

    async def _follow(self, trial_id: str, run: Run) -> Exit:
        if await run.wait_in_queue(lambda why: self.apply(self.search.trial_waits, trial_id, why)):
            self.apply(self.search.trial_started, trial_id, run.place, run.can_pause)
        return await run.wait()

    async def _start_when_there_is_room(
        self, launch: Launch, stop: asyncio.Future[None]
    ) -> Run | None:
        has_waited = False
        while not stop.done():
            if not self._opened.done():
                await asyncio.wait([stop, self._opened], return_when=asyncio.FIRST_COMPLETED)
                continue
            async with self._turn:
                if run := await self.backend.start(launch):
                    return run
            if not has_waited:
                self.apply(self.search.trial_waits, launch.trial_id, NO_ROOM)
            has_waited = True
            await asyncio.wait([stop], timeout=RETRY_SECONDS)
        self.backend.cancel_start(launch.trial_id)
        return None

    async def _pause(self, trial_id: str) -> None:
        flight = self._flights[trial_id] if self.search.is_to_pause(trial_id) else None
        is_paused = flight and flight.run and flight.run.pause(flight.reporter)
        self.apply(
            self.search.trial_paused if is_paused else self.search.trial_cannot_pause, trial_id
        )

    async def _resume(self, trial_id: str, flight: _Flight) -> None:
        while flight.run and not (flight.stop.done() or flight.over.done()):
            if flight.run.resume():
                self.apply(self.search.trial_resumed, trial_id)
                flight.released.set()
                return
            await asyncio.wait([flight.stop], timeout=TICK_SECONDS)  # for its GPU

    async def _take_reports(self, trial_id: str, command: dict[str, Any]) -> None:
        """Return once the reports are stored, and the scheduler lets the trial go on."""
        flight = self._flights[trial_id]
        reports = [_checked(json.loads(text)) for text in reports_in(command)]
        if self.search.schedules:
            self._tick()  # it weighs a trial's gain against its seconds
        for report in reports:
            self.apply(self.search.trial_reported, trial_id, report)
        if is_held := self.apply(self.search.trial_awaits_answer, trial_id):
            flight.reporter = Reporter(*map(command.get, Reporter._fields))
            flight.released.clear()
        await self.store.commit()
        if is_held:
            await flight.released.wait()

    async def _answer_trial(self, trial_id: str, command: Any) -> tuple[HTTPStatus, str]:
        search = self.search
        if command is None:
            record = search.open[trial_id].record
            return HTTPStatus.OK, json.dumps({"type": "parameter", "parameter": record})
        if command["type"] == "request_parameter" and not command.get("isPrefetch"):
            self.apply(search.trial_asked, trial_id)
        elif command["type"] == ASKED:
            self.apply(search.trial_chose, trial_id, command["parameters"], command["space"])
        elif command["type"] == PRUNED:
            self.apply(search.trial_pruned, trial_id, str(command["reason"]))
        elif command["type"] == LOST_RUN:
            if reason := command.get("endsSearch"):
                self.apply(search.fail, reason)
            self.apply(search.trial_lost_run, trial_id, str(command["cause"]))
        elif command["type"] == WAITS and command["reason"]:
            self.apply(search.trial_waits, trial_id, str(command["reason"]))
        elif command["type"] == WAITS:
            self.apply(search.trial_resumed, trial_id)
        elif command["type"] == "metric":
            try:
                await self._take_reports(trial_id, command)
            except sqlite3.Error:
                return HTTPStatus.INSUFFICIENT_STORAGE, ""
        return HTTPStatus.OK, ""


def _update_nnis_list(folder: Path, state: State, end_time: int | None) -> None:
    """Update the entry in NNI's list of experiments. A failure to do so never stops a search."""
    from nni.tools.nnictl.config_utils import Experiments

    with contextlib.suppress(Exception):
        listing = Experiments()
        with listing.lock:
            listing.experiments = listing.read_file()
            entry = listing.experiments[folder.name]
            entry.update(status=state.value, endTime=end_time or entry.get("endTime"))
            listing.write_file()


def _checked(report: dict[str, Any]) -> dict[str, Any]:
    sequence, share = report["sequence"], report.get("progress", 0)
    is_sound = type(sequence) is int and abs(sequence) < 2**62 and isinstance(report["value"], str)
    if report["type"] not in (FINAL, PERIODICAL) or not is_sound or not 0 <= share <= 1:
        raise ValueError("a malformed report")
    return report
