"""Reads NNI's database without writing to it or holding up its manager."""

import contextlib
import json
import shutil
import sqlite3
import tempfile
from collections.abc import Callable, Collection, Iterator
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from trialyard.core.errors import InputError, TrialyardError
from trialyard.core.files import DATABASE

# A read locks the manager out, and stock NNI's fails after waiting for a second.
ROWS_PER_READ = 10_000
LOCK_WAIT_SECONDS = 30
COLUMNS = {
    "TrialJobEvent": "timestamp, trialJobId, event, data, sequenceId, message",
    "MetricData": "timestamp, trialJobId, parameterId, type, sequence, data",
    "MetricProgress": "trialJobId, sequence, progress",  # made with its first row
}
PROFILE = """select params, id, startTime, execDuration from ExperimentProfile
             order by revision desc, rowid desc limit 1"""
# A trial's score or time may still come from its curve: if it has no result, or ran twice.
SCORES = """and (type = 'FINAL'
    or trialJobId not in (select trialJobId from MetricData where type = 'FINAL')
    or trialJobId in (select trialJobId from TrialJobEvent where event = 'RUNNING'
                      group by trialJobId having count(*) > 1))"""
WITHOUT_CURVES = {
    "MetricData": SCORES,
    "MetricProgress": "and rowid in (select max(rowid) from MetricProgress group by trialJobId)",
}
Row = tuple[Any, ...]
T = TypeVar("T")


class Rows(NamedTuple):
    """The rows that one read of the database returned."""

    profile: Row | None
    events: list[Row]  # each starts with its rowid, then has COLUMNS
    metrics: list[Row]
    progress: list[Row]


class Database:
    """A read-only view of an experiment's database.

    No rowid is used twice, so each `read` returns the rows that came since the one before.
    """

    def __init__(
        self, folder: Path, trial_ids: Collection[str] | None = None, curves: bool = True
    ) -> None:
        self._trial_ids, self.curves = trial_ids, curves
        self._path = folder / DATABASE
        self._last_rowid = dict.fromkeys(COLUMNS, 0)

    def read(self) -> Rows:
        """Return the rows that are new since the last call."""
        return self._connected(self._read)

    def ids_with_curves(self) -> set[str]:
        """Return the ids of the trials that have an intermediate result."""
        query = "select distinct trialJobId from MetricData where type = 'PERIODICAL'"
        return self._connected(lambda connection: {id_ for (id_,) in connection.execute(query)})

    def _connected(self, read: Callable[[sqlite3.Connection], T]) -> T:
        def attempt(uri: str) -> T:
            connection = sqlite3.connect(uri, uri=True, timeout=LOCK_WAIT_SECONDS)
            with contextlib.closing(connection):
                return read(connection)

        try:
            try:
                return attempt(f"{self._path.absolute().as_uri()}?mode=ro")
            except sqlite3.OperationalError as error:
                if _is_busy(error) or not self._journal.exists():
                    raise
            with self._private_copy() as copy:
                return attempt(copy.as_uri())
        except (sqlite3.Error, OSError) as error:
            if _is_busy(error):
                raise TrialyardError(f"another program keeps {self._path} locked") from None
            raise InputError(f"cannot read {self._path} as NNI's database: {error}") from None

    @property
    def _journal(self) -> Path:
        return self._path.with_name(f"{self._path.name}-journal")

    @contextlib.contextmanager
    def _private_copy(self) -> Iterator[Path]:
        """Yield a copy of the database that SQLite may write to.

        A crash in mid-write leaves a journal, and SQLite must write to roll it back.
        """
        with tempfile.TemporaryDirectory() as folder:
            for file in (self._journal, self._path):
                shutil.copyfile(file, Path(folder, file.name))
            yield Path(folder, self._path.name)

    def _read(self, connection: sqlite3.Connection) -> Rows:
        profile = next(iter(connection.execute(PROFILE).fetchall()), None)
        # Events first: a trial's end is stored after its result, so neither is seen alone.
        tables = {table: self._new_rows(connection, table) for table in COLUMNS}
        self._last_rowid |= {table: rows[-1][0] for table, rows in tables.items() if rows}
        return Rows(profile, *tables.values())

    def _new_rows(self, connection: sqlite3.Connection, table: str) -> list[Row]:
        exists = "select 1 from sqlite_master where name = ?"
        if table == "MetricProgress" and not connection.execute(exists, [table]).fetchall():
            return []
        select = f"select rowid, {COLUMNS[table]} from {table}"
        if self._trial_ids is not None:
            query = f"{select} where trialJobId in (select value from json_each(?)) order by 1"
            return connection.execute(query, [json.dumps(list(self._trial_ids))]).fetchall()
        only = "" if self.curves else WITHOUT_CURVES.get(table, "")
        query = f"{select} where rowid > ? {only} order by 1 limit ?"
        rows: list[Row] = []
        while True:
            after = rows[-1][0] if rows else self._last_rowid[table]
            rows += (page := connection.execute(query, (after, ROWS_PER_READ)).fetchall())
            if len(page) < ROWS_PER_READ:
                return rows


def _is_busy(error: Exception) -> bool:
    return getattr(error, "sqlite_errorname", "").startswith("SQLITE_BUSY")
