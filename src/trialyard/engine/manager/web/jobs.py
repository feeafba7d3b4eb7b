"""Trials and their reports as NNI's REST routes give them, read from the database."""

import json
import sqlite3
from collections import Counter
from typing import Any

from trialyard.core.objective import is_diverged
from trialyard.core.status import Status
from trialyard.engine.manager.store import now

Record = dict[str, Any]
METRIC_FIELDS = ("timestamp", "trialJobId", "parameterId", "type", "sequence", "data")


def metrics(
    connection: sqlite3.Connection, trial_id: str | None = None, kind: str | None = None
) -> list[Record]:
    query = """select * from MetricData where (?1 is null or trialJobId = ?1)
        and (?2 is null or type = ?2) order by rowid"""
    if trial_id:  # which lets SQLite use its index
        query = query.replace("?1 is null or ", "")
    return list(map(_metric, connection.execute(query, (trial_id, kind))))


def _metric(row: tuple[Any, ...]) -> Record:
    """The web UI ranks an infinite score first. It leaves NaN out, so a diverged score is NaN."""
    record = dict(zip(METRIC_FIELDS, row, strict=True))
    if "Infinity" in (text := record["data"] or "") and is_diverged(_decoded(_decoded(text))):
        record["data"] = text.replace("-Infinity", "NaN").replace("Infinity", "NaN")
    return record


def metrics_in_range(connection: sqlite3.Connection, first: int, last: int) -> list[Record]:
    query = """select * from MetricData where trialJobId in
        (select trialJobId from TrialJobEvent where sequenceId between ? and ?) order by rowid"""
    return list(map(_metric, connection.execute(query, (first, last))))


def latest_metrics(connection: sqlite3.Connection) -> list[Record]:
    """Return every final result, and then each trial's last intermediate one."""
    query = """select timestamp, trialJobId, parameterId, type, max(sequence), data from MetricData
        where type = 'PERIODICAL' group by trialJobId order by timestamp, rowid"""
    return metrics(connection, kind="FINAL") + list(map(_metric, connection.execute(query)))


def jobs(connection: sqlite3.Connection, trial_id: str | None = None) -> list[Record]:
    """Replay the events of all trials, or of one."""
    where = "trialJobId = ?" if trial_id else "trialJobId != ?"
    query = f"select * from TrialJobEvent where {where} order by rowid"
    found: dict[str, Record] = {}
    starts: dict[str, set[int]] = {}
    is_cut_off: dict[str, bool] = {}
    for when, id_, event, data, path, number, message, place in connection.execute(
        query, [trial_id or ""]
    ):
        job = found.setdefault(id_, {"trialJobId": id_, "status": "UNKNOWN", "hyperParameters": {}})
        if event != "ADD_HYPERPARAMETER":
            job["status"] = {"USER_TO_CANCEL": "USER_CANCELED"}.get(event, event)
        job.setdefault("startTime", when)
        if event == Status.RUNNING:
            job["startTime"] = when
            starts.setdefault(id_, set()).add(when)
        elif Status(event).has_ended:
            job["endTime"] = when
        record = record if isinstance(record := _decoded(data), dict) else {}
        if record:  # older experiments stored a trial that a user had added without an index
            job["hyperParameters"].setdefault(record.setdefault("parameter_index", 0), record)
        is_cut_off[id_] = bool(record.get("ending", {}).get("interrupted"))
        job.setdefault("sequenceId", number)
        job |= {"logPath": path or job.get("logPath"), "envId": place or job.get("envId")}
        job["message"] = message
    finals: dict[str, Record] = {}
    for metric in metrics(connection, trial_id, "FINAL"):
        finals.setdefault(metric["trialJobId"], metric)
    for id_, job in found.items():
        job["hyperParameters"] = list(map(json.dumps, job["hyperParameters"].values()))
        if job["status"] == Status.SUCCEEDED and id_ in finals:
            job["finalMetricData"] = [finals[id_]]
        if job["status"] == Status.FAILED and job["logPath"]:
            job["stderrPath"] = f"{job['logPath']}/stderr"
        was_cut_off = is_cut_off[id_] or job["status"] == Status.WAITING
        if len(runs := sorted(starts.get(id_, ()))) > 1 or was_cut_off:
            end = now() if job["status"] == Status.RUNNING else job.get("endTime")
            reports = [metric["timestamp"] for metric in metrics(connection, id_)]
            job["seconds"] = _seconds(runs, reports, None if was_cut_off else end)
    return [{name: x for name, x in job.items() if x is not None} for job in found.values()]


def _seconds(starts: list[int], reports: list[int], last_end: int | None) -> float:
    """Return the sum of a trial's runs, of which one that was cut off ends at its last report."""
    total = 0
    for start, limit in zip(starts, [*starts[1:], None], strict=False):
        reached = max(
            (t for t in reports if start <= t and (not limit or t < limit)), default=start
        )
        total += (last_end if last_end and not limit else reached) - start
    return total / 1000


def statistics(connection: sqlite3.Connection) -> list[Record]:
    counts = Counter(job["status"] for job in jobs(connection))
    return [{"trialJobStatus": status, "trialJobNumber": n} for status, n in counts.items()]


def results(connection: sqlite3.Connection) -> list[Record]:
    """Return the finished trials in the form that `nnictl experiment import` takes."""
    query = "select trialJobId, data from MetricData where type = 'FINAL' order by rowid desc"
    finals = dict(connection.execute(query))
    return [
        {
            "parameter": json.loads(job["hyperParameters"][0]).get("parameters"),
            "value": _decoded(finals[job["trialJobId"]]),
            "trialJobId": job["trialJobId"],
        }
        for job in jobs(connection)
        if job["hyperParameters"] and "finalMetricData" in job
    ]


def imported(connection: sqlite3.Connection) -> list[str]:
    query = (
        "select data from TrialJobEvent where event = 'IMPORT_DATA' and data != '' order by rowid"
    )
    return [text for (text,) in connection.execute(query)]


def _decoded(text: Any) -> Any:
    try:
        return json.loads(text)
    except (ValueError, TypeError):
        return None
