"""Trials and their reports as NNI's REST routes give them, read from the database."""

import json
import sqlite3
from collections import Counter
from typing import Any

from trialyard.core.objective import is_diverged
from trialyard.core.status import Status
from trialyard.results.history import Event, Job, running_spans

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
    """Return a row of the table of metrics as NNI's routes give it.

    The web UI ranks an infinite score first. It leaves NaN out, so a diverged score is NaN.
    """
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
    """Return the records of all trials, or of one, from their events."""
    where = "trialJobId = ?" if trial_id else "trialJobId != ?"
    query = f"select * from TrialJobEvent where {where} order by rowid"
    found: dict[str, Record] = {}
    events: dict[str, list[Event]] = {}
    for when, id_, event, data, path, number, message, place in connection.execute(
        query, [trial_id or ""]
    ):
        job = found.setdefault(id_, {"trialJobId": id_, "status": "UNKNOWN", "hyperParameters": {}})
        if event != "ADD_HYPERPARAMETER":
            job["status"] = {"USER_TO_CANCEL": "USER_CANCELED"}.get(event, event)
        job.setdefault("startTime", when)
        if event == Status.RUNNING:
            job["startTime"] = when
        elif Status(event).has_ended:
            job["endTime"] = when
        record = record if isinstance(record := _decoded(data), dict) else {}
        if record.get("asked"):  # by an Optuna objective, in place of the tuner's proposal
            job["hyperParameters"].clear()
        if record:  # older experiments stored a trial that a user had added without an index
            job["hyperParameters"].setdefault(record.setdefault("parameter_index", 0), record)
        events.setdefault(id_, []).append(Event.of_row(when, event, record, message or ""))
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
        job["seconds"] = _seconds(connection, id_, events[id_])
    return [{name: x for name, x in job.items() if x is not None} for job in found.values()]


def _seconds(connection: sqlite3.Connection, trial_id: str, events: list[Event]) -> float | None:
    """Return how long a trial has run, unless that is simply from its start to its end."""
    last, starts = events[-1], {one.time for one in events if one.status is Status.RUNNING}
    was_cut_off = last.ending.interrupted or last.status is Status.WAITING
    if len(starts) <= 1 and not (was_cut_off or any(one.ending.paused for one in events)):
        return None
    times = [metric["timestamp"] for metric in metrics(connection, trial_id)]
    spans = running_spans(Job(trial_id, 0, {}, events, report_times=times), is_live=True)
    return sum(end - start for start, end in spans) / 1000


def numbers(connection: sqlite3.Connection) -> dict[str, int]:
    """Return each trial's number by its id."""
    query = "select trialJobId, ifnull(max(sequenceId), 0) from TrialJobEvent group by trialJobId"
    return {id_: number for id_, number in connection.execute(query) if id_}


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
