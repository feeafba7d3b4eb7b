"""The one writer of an experiment's database, which has NNI's schema.

Writes keep their order, so a crash can lose only the newest rows, and never stores a trial's end
without its result. They run on a thread, where those that wait together share a transaction.
"""

import asyncio
import contextlib
import json
import queue
import sqlite3
import threading
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

from trialyard.core.status import Status
from trialyard.engine.manager.commands import StoreEvent, StoreReport

SCHEMA = """
create table TrialJobEvent (timestamp integer, trialJobId text, event text, data text,
    logPath text, sequenceId integer, message text, environmentId text);
create index TrialJobEvent_trialJobId on TrialJobEvent(trialJobId);
create index TrialJobEvent_event on TrialJobEvent(event);
create table MetricData (timestamp integer, trialJobId text, parameterId text, type text,
    sequence integer, data text);
create index MetricData_trialJobId on MetricData(trialJobId);
create index MetricData_type on MetricData(type);
create table ExperimentProfile (params text, id text, execDuration integer, startTime integer,
    endTime integer, logDir text, nextSequenceId integer, revision integer);
create index ExperimentProfile_id on ExperimentProfile(id);
"""
PROFILE_COLUMNS = (
    *("params", "id", "execDuration", "startTime"),
    *("endTime", "logDir", "nextSequenceId", "revision"),
)
# A table of its own, since NNI's MetricData must keep its columns.
PROGRESS_TABLE = """create table if not exists MetricProgress
    (trialJobId text, sequence integer, progress real)"""
# The point that replaces them is stored first. So no rowid is used twice, which readers go by.
DROP_REPLACED = """delete from MetricData where trialJobId = ?1 and type = 'PERIODICAL'
    and sequence >= ?2 and rowid < (select max(rowid) from MetricData where trialJobId = ?1)"""
READER_SECONDS = 600  # that a write waits for another program's read
LINGER_SECONDS = 0.05  # that a row which can wait does so, to share a later one's commit

T = TypeVar("T")
Statement = tuple[str, tuple[Any, ...]]
Read = Callable[[sqlite3.Connection], Any]


def now() -> int:
    return time.time_ns() // 1_000_000


def connect(path: Path, *, is_new: bool, is_read_only: bool) -> sqlite3.Connection:
    """Open an experiment's database, with a rollback journal.

    A write-ahead log would need shared memory, which NFS and a read-only folder lack.

    The journal stays between transactions, which saves making and deleting a file for each.
    """
    path.parent.mkdir(exist_ok=True)
    connection = sqlite3.connect(
        path, timeout=READER_SECONDS, isolation_level=None, check_same_thread=False
    )
    if not is_read_only:
        connection.execute("pragma journal_mode = persist")
    if is_new:
        connection.executescript(f"begin; {SCHEMA} commit;")
    return connection


def read_profile(connection: sqlite3.Connection) -> dict[str, Any]:
    query = "select * from ExperimentProfile order by revision desc, rowid desc limit 1"
    profile = dict(zip(PROFILE_COLUMNS, connection.execute(query).fetchone(), strict=True))
    return profile | {"params": json.loads(profile["params"])}


def read_environments(connection: sqlite3.Connection) -> dict[str, str]:
    query = "select trialJobId, environmentId from TrialJobEvent where environmentId is not null"
    return dict(connection.execute(f"{query} order by rowid"))


class Store:
    """Queues rows, and writes them in their order on a thread."""

    def __init__(
        self, connection: sqlite3.Connection, on_failure: Callable[[sqlite3.Error], None]
    ) -> None:
        self._connection, self._on_failure = connection, on_failure
        self._loop = asyncio.get_running_loop()
        self._pending: list[Statement] = []
        self._timer: asyncio.TimerHandle | None = None
        self._has_progress_table = False
        self._jobs: queue.SimpleQueue[tuple[list[Statement], Read | None, Any]] = (
            queue.SimpleQueue()
        )
        threading.Thread(target=self._work, name="store", daemon=True).start()

    def add_event(self, event: StoreEvent) -> None:
        environment, path, *_ = event.place or (None, None)
        row = now(), event.trial_id, str(event.event), event.data, path, event.number
        self._add(
            "insert into TrialJobEvent values (?,?,?,?,?,?,?,?)", *row, event.message, environment
        )

        if event.event != Status.RUNNING:  # other trials read it, and a crash must find it
            self._hand_over()

    def add_report(self, report: StoreReport) -> None:
        id_, sequence = report.trial_id, report.sequence
        if report.progress is not None:
            if not self._has_progress_table:
                self._add(PROGRESS_TABLE)
                self._has_progress_table = True
            self._add("insert into MetricProgress values (?,?,?)", id_, sequence, report.progress)
        parameter_id = None if report.parameter_id is None else str(report.parameter_id)
        row = now(), id_, parameter_id, report.kind, sequence, json.dumps(report.value)
        self._add("insert into MetricData values (?,?,?,?,?,?)", *row)
        if report.replaces_rest:
            self._add(DROP_REPLACED, id_, sequence)

    def add_profile(self, profile: dict[str, Any]) -> None:
        row = map((profile | {"params": json.dumps(profile["params"])}).get, PROFILE_COLUMNS)
        self._add("insert into ExperimentProfile values (?,?,?,?,?,?,?,?)", *row)

    def _add(self, sql: str, *values: Any) -> None:
        self._pending.append((sql, values))
        self._timer = self._timer or self._loop.call_later(LINGER_SECONDS, self._hand_over)

    def _hand_over(
        self, read: Read | None = None, answer: asyncio.Future[Any] | None = None
    ) -> None:
        if self._timer:
            self._timer.cancel()
        self._jobs.put((self._pending, read, answer))
        self._pending, self._timer = [], None

    async def commit(self) -> None:
        """Return once all rows so far are on the disk. Raises sqlite3.Error if they cannot be."""
        self._hand_over(None, answer := self._loop.create_future())
        await answer

    async def read(self, read: Callable[[sqlite3.Connection], T]) -> T:
        """Read in turn with the writes, so that no row is seen that a crash would take back."""
        self._hand_over(read, answer := self._loop.create_future())
        found: T = await answer
        return found

    async def close(self) -> None:
        def close(connection: sqlite3.Connection) -> None:
            with contextlib.suppress(sqlite3.Error):
                connection.execute("pragma journal_mode = delete")  # which removes the journal
            connection.close()

        await self.read(close)

    def _work(self) -> None:
        unwritten: list[Statement] = []  # after a failure they go first, so that there is no gap
        while True:
            jobs = [self._jobs.get()]
            while not self._jobs.empty():
                jobs.append(self._jobs.get())
            unwritten += (statement for statements, _, _ in jobs for statement in statements)
            failure = self._write(unwritten) if unwritten else None
            outcomes = []
            for _, read, answer in jobs:
                try:
                    outcomes.append((answer, read(self._connection) if read else failure))
                except Exception as error:
                    outcomes.append((answer, error))
            self._loop.call_soon_threadsafe(self._answer, failure, outcomes)

    def _write(self, statements: list[Statement]) -> sqlite3.Error | None:
        try:
            self._connection.execute("begin immediate")
            for statement in statements:
                self._connection.execute(*statement)
            self._connection.execute("commit")
        except sqlite3.Error as error:
            with contextlib.suppress(sqlite3.Error):  # a full disk may have ended the transaction
                self._connection.execute("rollback")
            return error
        statements.clear()
        return None

    def _answer(self, failure: sqlite3.Error | None, outcomes: list[tuple[Any, Any]]) -> None:
        if failure:
            self._on_failure(failure)
        for answer, outcome in outcomes:
            if answer and not answer.done():
                is_error = isinstance(outcome, Exception)
                answer.set_exception(outcome) if is_error else answer.set_result(outcome)
