"""An experiment's past, for its manager and its tuner to go on from.

NNI forgets the assessor's history and the ids in use, and fails the trials that were running.
Parameters and reports go as text, which the manager's JavaScript passes on unchanged.
"""

import itertools
import json
from collections import Counter
from pathlib import Path
from typing import Any

from trialyard.core.space import point_key
from trialyard.core.status import Status
from trialyard.results.database import Database
from trialyard.results.history import History, Job

# What a resume may change. NNI ignores the config that it is given, and takes the stored one.
CHANGEABLE = (
    *("maxTrialNumber", "maxExperimentDuration", "maxTrialDuration", "trialConcurrency"),
    *("searchSpace", "trialCommand", "trialCodeDirectory", "trainingService", "assessor"),
)
ADDED_TRIAL = {"parameter_id": None, "parameter_source": "customized", "parameter_index": 0}


def past_of(folder: Path, config: dict[str, Any]) -> dict[str, Any]:
    history = History()
    history.add(Database(folder).read())
    jobs, owners = [job for job in history.jobs.values() if job.issued], history.swaps()
    scores = [
        {
            "parameter": owners.get(job, job).issued.get("parameters"),
            "value": json.dumps(job.result),
            "trialJobId": job.id,
        }
        for job in jobs
        if job.result is not None
    ]
    recap = [
        {**job.issued, "parameter_source": "resumed", "trial_job_id": job.id}
        | {"progress": job.progress}
        | {"event": status if (status := _status(job)).has_ended else None, **_reports(job)}
        for job in jobs
    ]
    results = scores + history.imported
    changeable = () if config.get("experimentType") == "nas" else CHANGEABLE  # its script does it
    return {
        "settings": {key: config.get(key) for key in changeable},
        "trials": list(map(_for_manager, jobs)),
        "added": _still_waiting(history.added, jobs),
        "recap": json.dumps(recap) if recap else None,  # for the dispatcher
        "results": json.dumps(results) if results else None,  # as `nnictl experiment import` has it
    }


def _still_waiting(added: list[tuple[int | None, Any]], jobs: list[Job]) -> list[dict[str, Any]]:
    """The trials that a user added and that never started. NNI stored them without a number."""
    by_users = (job.issued for job in jobs if job.issued.get("parameter_id") is None)
    started = Counter(point_key(issued.get("parameters")) for issued in by_users)
    taken = [*(job.number for job in jobs), *(number or 0 for number, _ in added)]
    free, forms = itertools.count(max(taken, default=0) + 1), []
    for number, parameters in added:
        started[key := point_key(parameters)] -= 1
        if started[key] < 0:
            number = next(free) if number is None else number
            forms.append(_form(number, ADDED_TRIAL | {"parameters": parameters}))
    return forms


def _form(number: int, issued: dict[str, Any]) -> dict[str, Any]:
    return {"sequenceId": number, "hyperParameters": {"value": json.dumps(issued), "index": 0}}


def _was_cut_off(job: Job) -> bool:
    last = job.events[-1]
    was_lost = last.ending.was_killed_from_outside or bool(last.ending.cause and not job.finals)
    return (last.status is Status.FAILED and was_lost) or not job.has_ended


def _status(job: Job) -> Status:
    if _was_cut_off(job):
        return Status.SUCCEEDED if job.finals else Status.WAITING
    return job.events[-1].status


def _reports(job: Job) -> dict[str, Any]:
    return {
        "curve": [(step, json.dumps(report)) for step, report in job.curve.items()],
        "final": json.dumps(job.finals[0]) if job.finals else None,
    }


def _for_manager(job: Job) -> dict[str, Any]:
    return {
        "form": {"id": job.id, **_form(job.number, job.issued)},
        "status": _status(job),
        "message": job.events[-1].message or None,
        "attempts": max(event.ending.attempts for event in job.events),
        "cutOff": _reports(job) if _was_cut_off(job) else None,
    }
