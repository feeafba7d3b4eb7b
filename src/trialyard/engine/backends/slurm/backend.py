"""Submits each trial as a job, and follows all jobs through their folders and one `squeue`."""

import asyncio
import collections
import contextlib
import json
import logging
import math
import os
import re
import secrets
import shutil
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from trialyard.core.errors import TrialyardError
from trialyard.core.files import TRIALS
from trialyard.core.listener import LOOPBACK
from trialyard.engine.backends.base import (
    GRACE_SECONDS,
    Backend,
    Exit,
    Launch,
    Place,
    Run,
    search_variables,
)
from trialyard.engine.backends.slurm import job as batch
from trialyard.engine.backends.slurm.commands import LOG, Commands, JobStatus, SlurmError
from trialyard.engine.backends.slurm.job import EVENTS, EXITED, STARTED, STOP, TERMINATED, TRIAL
from trialyard.engine.config.cluster import Slurm
from trialyard.engine.nni_fixes.reporting import reports_in
from trialyard.results.records import last_errors, log_tail

JOBS = "slurm"  # in the experiment's folder, with a folder for each job in flight
SQUEUE_SECONDS = 30  # between two calls of `squeue`, or two tries of a submission
MIN_SQUEUE_SECONDS = 5  # while the end of a failed job is awaited
READ_SECONDS, MAX_READS_PER_SECOND = 0.1, 200  # of the jobs' files
ADOPTION_SECONDS = 60  # after which a job is cancelled if no trial has claimed it
HOLE_SECONDS = 60  # the longest that NFS caches a file's attributes, by default
MAX_REPORTS = 200  # in one request to the manager
# What Slurm writes to a job's output, for a job that `squeue` has forgotten.
LAST_WORDS = {
    "TIMEOUT": "DUE TO TIME LIMIT",
    "OUT_OF_MEMORY": r"oom[-_]kill|Exceeded job memory limit",
    "PREEMPTED": "DUE TO PREEMPTION",
}

_log = logging.getLogger("NNIManager")


class Job:
    """A batch job as the manager sees it. It outlives a run if it is requeued or adopted."""

    def __init__(self, folder: Path) -> None:
        self.folder, self.trial_id = folder, folder.name.rpartition("-")[0]
        self.id = ""
        self.events: collections.deque[dict[str, Any]] = collections.deque()
        self.status: JobStatus | None = None
        self.submitted_at: float | None = None
        self.started_at = 0.0  # when its latest start was read
        self.unclaimed_since: float | None = None
        self.has_changed = asyncio.Event()
        self._offset = 0
        self._hole_since: float | None = None

    def read(self) -> list[dict[str, Any]]:
        """Return the events that are new in its file. This may block, as NFS does."""
        events = []
        with contextlib.suppress(OSError), (self.folder / EVENTS).open("rb") as file:
            file.seek(self._offset)
            whole, newline, _ = self._without_hole(file.read()).rpartition(b"\n")
            self._offset += len(whole + newline)
            for line in filter(None, whole.split(b"\n")):
                with contextlib.suppress(ValueError):  # a node crashed as it wrote this
                    events.append(json.loads(line))
        return events

    def _without_hole(self, data: bytes) -> bytes:
        """Return what precedes any zeros, which NFS shows for bytes that are still on their way."""
        if b"\0" not in data:
            self._hole_since = None
            return data
        self._hole_since = self._hole_since or time.monotonic()
        is_lasting = time.monotonic() - self._hole_since > HOLE_SECONDS  # as after a crash
        return data if is_lasting else data.partition(b"\0")[0]

    async def next_change(self) -> None:
        await self.has_changed.wait()
        self.has_changed.clear()


class SlurmBackend(Backend):
    """Runs trials as Slurm's jobs. Until `open` it asks Slurm nothing, so a view needs none."""

    def __init__(self, config: dict[str, Any], experiment: Path, slurm: Slurm) -> None:
        self._service, self._experiment = config["trainingService"], experiment
        self._commands, self._root = Commands(slurm, os.environ), experiment / JOBS
        self._jobs: dict[str, Job] = {}  # by the name of their folder
        self._exited: set[str] = set()  # the names of jobs that end by themselves
        self._submitting, self._reading = asyncio.Lock(), asyncio.Lock()
        self._submission_problem = ""
        self._hurried_at = 0.0
        self._polling: list[asyncio.Task[None]] = []
        self._refusal: asyncio.Future[str] = asyncio.get_running_loop().create_future()

    async def open(self, channel_port: int) -> None:
        """Find the jobs of a manager that has died, so that their trials adopt them."""
        self.port = channel_port
        self._root.mkdir(exist_ok=True)
        for job in map(Job, list(self._root.iterdir())):
            if self._can_adopt(job):
                job.submitted_at, job.unclaimed_since = 0, time.monotonic()
                self._jobs[job.folder.name] = job
            else:
                self.discard(job)
        if self._jobs:
            await self._ask_squeue()
        for job in list(self._jobs.values()):
            if job.status and job.status.has_ended and not job.events:
                self.discard(job)
        self.hurry()  # to learn soon of a job that can never start
        self._polling = [asyncio.create_task(x) for x in (self._poll_files(), self._poll_squeue())]

    async def watch(self) -> None:
        either: list[asyncio.Future[Any]] = [self._refusal, *self._polling]
        done, _ = await asyncio.wait(either, return_when=asyncio.FIRST_COMPLETED)
        raise TrialyardError(f"Slurm cannot run a trial's job: {done.pop().result()}")

    async def start(self, launch: Launch) -> Run:
        folder = await self.files_of(launch.trial_id)
        folder.mkdir(parents=True, exist_ok=True)
        job = next((one for one in self._jobs.values() if one.trial_id == launch.trial_id), None)
        if job:
            job.unclaimed_since = None
        return SlurmRun(self, launch, folder, job)

    async def files_of(self, trial_id: str) -> Path:
        return self._experiment / TRIALS / trial_id

    async def close(self) -> None:
        """Cancel every job of this experiment that is left."""
        if not self._polling:
            return
        for task in self._polling:
            task.cancel()
        for job in list(self._jobs.values()):
            self.discard(job)
        try:
            await asyncio.wait_for(self._ask_squeue(), 2 * GRACE_SECONDS)
        except (SlurmError, TimeoutError) as error:
            _log.warning("Queued jobs may be left, which end as soon as they start: %r", error)
        with contextlib.suppress(OSError):
            self._root.rmdir()

    async def submit(self, launch: Launch, waits: Callable[[str], None]) -> Job:
        """Submit a trial's job, and try again for as long as Slurm is full or out of reach."""
        code, output = self._service["trialCodeDirectory"], await self.files_of(launch.trial_id)
        variables = launch.variables(self._experiment.name, "local", code, str(output), self.port)
        del variables["NNI_TRIAL_COMMAND_CHANNEL"]  # the job has one of its own
        trial = {
            "version": batch.VERSION,
            "command": self._service["trialCommand"],
            "variables": variables | search_variables(),
        }
        if self._submission_problem:
            waits(self._submission_problem)
        async with self._submitting:  # trials queue in their order, and only one tries again
            trial["parameters"] = json.loads(await _request(self.port, launch.secret))
            while True:
                try:
                    job, self._submission_problem = await self._submit(launch.trial_id, trial), ""
                    return job
                except SlurmError as error:
                    if not error.is_temporary:
                        self.fail(str(error))
                    self._submission_problem = f"Waiting until Slurm takes the job: {error}"
                waits(self._submission_problem)
                await asyncio.sleep(math.inf if self._refusal.done() else SQUEUE_SECONDS)

    def discard(self, job: Job, has_exited: bool = False) -> None:
        """Delete a job's folder. Unless the job `has_exited`, the next `squeue` cancels it."""
        self._jobs.pop(job.folder.name, None)
        log = self._experiment / TRIALS / job.trial_id / "trial.log"
        if said := log_tail(job.folder / LOG):
            with contextlib.suppress(OSError), log.open("a") as file:
                print(said, file=file)
        shutil.rmtree(job.folder, ignore_errors=True)
        if has_exited:
            self._exited.add(job.folder.name)
        elif not (job.status and job.status.has_ended):
            self.hurry()

    def fail(self, problem: str) -> None:
        """End the search, since Slurm would run none of its jobs. The trials stay waiting."""
        if not self._refusal.done():
            self._refusal.set_result(problem)

    def hurry(self) -> None:
        """Call `squeue` soon, and then less and less often, down to the usual rate."""
        self._hurried_at = time.monotonic()

    async def _submit(self, trial_id: str, trial: dict[str, Any]) -> Job:
        """Try once, in a new folder, since a call that times out may have made a job after all."""
        job = Job(self._root / f"{trial_id}-{secrets.token_hex(4)}")
        self._jobs[job.folder.name] = job
        try:
            job.folder.mkdir()
            for name, text in ((STOP, ""), (EVENTS, ""), (LOG, ""), (TRIAL, json.dumps(trial))):
                (job.folder / name).write_text(text)
            command = [sys.executable, "-P", "-m", batch.__name__, str(job.folder)]
            name = f"trialyard-{self._experiment.name}"
            job.id = await self._commands.submit(name, job.folder, command)
        except BaseException:
            self.discard(job)
            raise
        job.submitted_at = time.monotonic()
        return job

    def _can_adopt(self, job: Job) -> bool:
        with contextlib.suppress(OSError, ValueError, LookupError):
            trial = json.loads((job.folder / TRIAL).read_bytes())
            is_current = trial["version"] == batch.VERSION and not batch.is_stopped(job.folder)
            is_ours = trial["variables"]["NNI_OUTPUT_DIR"].startswith(f"{self._experiment}/")
            return is_current and is_ours and trial["command"] == self._service["trialCommand"]
        return False

    async def _poll_files(self) -> None:
        while True:
            await asyncio.sleep(max(READ_SECONDS, len(self._jobs) / MAX_READS_PER_SECOND))
            await self._read_files()
            for job in list(self._jobs.values()):
                if (
                    job.unclaimed_since
                    and time.monotonic() - job.unclaimed_since > ADOPTION_SECONDS
                ):
                    self.discard(job)

    async def _read_files(self) -> None:
        async with self._reading:
            jobs = list(self._jobs.values())
            news = await asyncio.to_thread(lambda: [job.read() for job in jobs])
        for job, events in zip(jobs, news, strict=True):
            if any(event.get("type") == STARTED for event in events):
                job.status, job.started_at = None, time.monotonic()
            if events:
                job.events += events
                job.has_changed.set()

    async def _poll_squeue(self) -> None:
        asked_at = time.monotonic()
        while True:
            await asyncio.sleep(1)
            interval = min(SQUEUE_SECONDS, max(MIN_SQUEUE_SECONDS, asked_at - self._hurried_at))
            is_needed = self._jobs or self._hurried_at > asked_at - 2 * SQUEUE_SECONDS
            if is_needed and time.monotonic() - asked_at >= interval:
                try:
                    await self._ask_squeue()
                except SlurmError as error:
                    _log.warning("Cannot ask Slurm about the jobs: %s", error)
                asked_at = time.monotonic()

    async def _ask_squeue(self) -> None:
        """Update the status of every job, and cancel those of ours that no trial has."""
        asked_at = time.monotonic()
        listed = await self._commands.jobs_in(self._root)
        await self._read_files()  # so that a job's last events come before its end
        for name, job in self._jobs.items():
            status = listed.get(name, JobStatus())
            is_stale = status.is_queued and job.started_at > asked_at
            if job.submitted_at is not None and job.submitted_at < asked_at and not is_stale:
                job.id, job.status = job.id or status.id, status
                job.has_changed.set()
        strays = listed.keys() - self._jobs.keys() - self._exited
        if ids := [listed[name].id for name in strays if not listed[name].has_ended]:
            await self._commands.cancel(ids)


class SlurmRun(Run):
    """One execution of a trial's job, from its wait in the queue to its end or its requeuing."""

    def __init__(
        self, backend: SlurmBackend, launch: Launch, folder: Path, job: Job | None
    ) -> None:
        """Follow the `job` that the trial has already, or else submit one."""
        self.place = Place("slurm", str(folder))
        self._backend, self._launch, self._folder, self._job = backend, launch, folder, job
        self._submission: asyncio.Task[Job] | None = None
        self._threads = ""
        self._code: int | None = None
        self._has_started = self._has_final = self._was_terminated = False
        self._is_stopped = self._is_abandoned = False

    async def wait_in_queue(self, waits: Callable[[str], None]) -> bool:
        if not (self._job or self._is_stopped):
            self._submission = asyncio.create_task(self._backend.submit(self._launch, waits))
            await asyncio.wait([self._submission])
            self._job = None if self._submission.cancelled() else self._submission.result()
        job, shown = self._job, ""
        while job and not self._is_stopped:
            while job.events and not self._has_started:  # those before are an earlier execution's
                event = job.events.popleft()
                self._has_started, self._threads = (
                    event["type"] == STARTED,
                    event.get("threads", ""),
                )
            if self._has_started or (job.status and job.status.has_ended):
                break
            if job.status and job.status.can_never_start:
                self._backend.fail(f"it would stay in the queue for ever ({job.status.reason})")
            reason = job.status.reason if job.status and job.status.reason != "None" else ""
            message = f"Waiting in Slurm's queue as job {job.id}{f' ({reason})' * bool(reason)}."
            if message != shown:
                waits(shown := message)
            await job.next_change()
        if job and job.id:
            self.place = self.place._replace(description=f"Slurm's job {job.id}")
        return self._has_started

    async def wait(self) -> Exit:
        if not (job := self._job):
            return Exit(problem="Stopped before it started")
        is_requeued = self._has_started and await self._follow(job)
        exit_ = self._exit(job, is_requeued)._replace(threads=self._threads)
        if is_requeued and not (self._has_final or self._is_stopped):
            job.unclaimed_since = time.monotonic()  # the trial's next run takes it
        else:
            self._backend.discard(job, has_exited=self._code is not None and not is_requeued)
        return exit_

    def send_signal(self, number: int) -> None:
        """Stop the trial, whatever the signal. Its job interrupts it, and later kills it."""
        self._is_stopped = True
        if self._submission:
            self._submission.cancel()
        if self._job:
            with contextlib.suppress(OSError):
                (self._job.folder / STOP).write_text("stop")
            self._job.has_changed.set()

    async def stop(self, ended: asyncio.Future[Exit]) -> None:
        """Stop the trial, and leave a job that does not confirm that to `scancel`."""
        self.send_signal(0)
        await asyncio.wait([ended], timeout=2 * GRACE_SECONDS)
        self._is_abandoned = True
        if self._job:
            self._job.has_changed.set()

    async def _follow(self, job: Job) -> bool:
        """Pass the trial's commands on until its execution ends. Return whether it is requeued."""
        while not self._is_abandoned:
            kind = job.events[0].get("type") if job.events else None
            if kind == STARTED:
                return True
            if kind in (EXITED, TERMINATED):
                self._code = job.events.popleft().get("code", self._code)
                self._was_terminated |= kind == TERMINATED
                if self._code != 0 and not self._is_stopped:
                    self._backend.hurry()  # only Slurm knows why
            elif job.events:
                await _request(self._backend.port, self._launch.secret, self._next_command(job))
            elif job.status and (job.status.is_queued or job.status.has_ended):
                return job.status.is_queued
            elif (self._code is not None and self._is_stopped) or (
                self._code == 0 and not self._was_terminated
            ):
                break
            else:
                await job.next_change()
        return False

    def _next_command(self, job: Job) -> dict[str, Any]:
        """Take the next command. Reports that wait together are stored together."""
        if job.events[0].get("type") != "metric":
            return job.events.popleft()
        reports: list[dict[str, Any]] = []
        while job.events and job.events[0].get("type") == "metric" and len(reports) < MAX_REPORTS:
            reports += map(json.loads, reports_in(job.events.popleft()))
        for report in reports if job.events else reports[:-1]:
            report["is_late"] = True  # the trial has not waited for an answer
        self._has_final |= any(report.get("type") == "FINAL" for report in reports)
        return {"type": "metric", "metric": list(map(json.dumps, reports))}

    def _exit(self, job: Job, is_requeued: bool) -> Exit:
        """Return how the execution ended, by the trial's exit code and by Slurm's word."""
        status, said = job.status or JobStatus(), log_tail(job.folder / LOG)
        name, errors = f"job {job.id}".strip(), last_errors(self._folder)
        is_own_exit = self._code is not None and not self._was_terminated
        if self._is_stopped:
            problem = "Cancelled" if self._has_started else "Stopped before it started"
            return Exit(self._code, problem * (self._code is None), last_errors=errors)
        if is_own_exit and self._code == 0:
            return Exit(0, last_errors=errors)
        state = status.state
        if state not in LAST_WORDS and not is_requeued:
            found = (one for one, words in LAST_WORDS.items() if re.search(words, said))
            state = next(found, state)
        if is_requeued or state == "PREEMPTED":
            cause = f"Slurm {'requeued' if is_requeued else 'preempted'} {name}"
            return Exit(problem=cause, cause=cause, was_preempted=True)
        if state == "TIMEOUT":
            limit = f" of {status.time_limit}" * bool(status.time_limit)
            return Exit(problem=f"Stopped at Slurm's time limit{limit}", timed_out=True)
        if state == "OUT_OF_MEMORY":  # it would run out again, so it counts as lost only if done
            limit = f" with {status.memory}" * (status.memory not in ("", "0"))
            problem = f"Slurm killed it: out of memory{limit}; raise --mem in --slurm"
            return Exit(problem=problem, cause="out of memory" if self._has_final else None)
        if is_own_exit:
            return Exit(self._code, last_errors=errors)
        cause = f"Slurm's {name} ended as {state}" + f" on {status.nodes}" * bool(status.nodes)
        if self._has_started or state == "CANCELLED":
            return Exit(problem=cause, cause=cause)
        needs = f"every node needs {job.folder.parents[1]} and {sys.prefix} at these paths"
        why = said.rpartition("\n")[2] or needs
        return Exit(problem=f"{cause} before the trial started: {why}", cause=cause)


async def _request(port: int, secret: str, command: dict[str, Any] | None = None) -> bytes:
    """Send a trial's command to the manager's channel, or with none, get its parameters."""
    body = b"" if command is None else json.dumps(command).encode()
    head = f"{'PUT' if body else 'GET'} /{secret} HTTP/1.1\r\nContent-Length: {len(body)}\r\n\r\n"
    reader, writer = await asyncio.open_connection(LOOPBACK, port)
    with contextlib.closing(writer):
        writer.write(head.encode() + body)
        writer.write_eof()  # the channel then closes after its answer
        return (await reader.read()).partition(b"\r\n\r\n")[2]
