"""An experiment's past, for its state machine and its tuner to go on from."""

import itertools
import json
from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from trialyard.core.space import point_key
from trialyard.core.status import Status
from trialyard.engine.manager.commands import Message
from trialyard.engine.manager.learning import Asked
from trialyard.engine.manager.trials import Reports, Trial
from trialyard.results.database import Database
from trialyard.results.history import History, Job

# What a resume may change in the stored config.
CHANGEABLE = (
    *("maxTrialNumber", "maxExperimentDuration", "maxTrialDuration", "trialConcurrency"),
    *("searchSpace", "trialCommand", "trialCodeDirectory", "trainingService", "assessor"),
)
ADDED_TRIAL = {"parameter_id": None, "parameter_source": "customized", "parameter_index": 0}


@dataclass
class Past:
    """What a search had done before it was stopped."""

    seconds: float = 0
    count: int = 0  # of its trials
    next_number: int = 0
    outcomes: list[tuple[str, Status, str | None]] = field(default_factory=list)
    cut_off: list[Trial] = field(default_factory=list)
    added: list[Trial] = field(default_factory=list)  # by a user, and never started
    asked: dict[str, Asked] = field(default_factory=dict)  # by the trials of an Optuna objective
    catch_up: list[tuple[Message, str]] = field(default_factory=list)  # for the tuner


def past_of(folder: Path, environments: dict[str, str]) -> Past:
    """Read the past of the experiment in `folder`. `environments` says where each trial ran."""
    history, rows = History(), Database(folder).read()
    history.add(rows)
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
    catch_up = [(Message.RECAP, recap), (Message.IMPORT_DATA, scores + history.imported)]
    added = _still_waiting(history.added, jobs)
    return Past(
        seconds=rows.profile[3] or 0 if rows.profile else 0,
        count=len(jobs),
        next_number=max([job.number for job in jobs] + [one.number for one in added], default=-1)
        + 1,
        outcomes=[(job.id, _status(job), job.events[-1].message or None) for job in jobs],
        cut_off=[_as_trial(job, environments.get(job.id)) for job in jobs if _was_cut_off(job)],
        added=added,
        asked={
            job.id: Asked(job.issued["parameters"], is_complete=bool(job.curve or job.finals))
            for job in jobs
            if job.issued.get("asked")
        },
        catch_up=[(message, json.dumps(content)) for message, content in catch_up if content],
    )


def _still_waiting(added: list[tuple[int | None, Any]], jobs: list[Job]) -> list[Trial]:
    """Return the trials that a user added and that never started. NNI gave them no number."""
    by_users = (job.issued for job in jobs if job.issued.get("parameter_id") is None)
    started = Counter(point_key(issued.get("parameters")) for issued in by_users)
    changed = {job.number for job in jobs if job.issued.get("asked")}  # by their objective
    taken = [*(job.number for job in jobs), *(number or 0 for number, _ in added)]
    free, trials = itertools.count(max(taken, default=0) + 1), []
    for number, parameters in added:
        started[key := point_key(parameters)] -= 1
        if started[key] < 0 and number not in changed:
            number = next(free) if number is None else number
            trials.append(Trial(number, json.dumps(ADDED_TRIAL | {"parameters": parameters})))
    return trials


def _was_cut_off(job: Job) -> bool:
    last = job.events[-1]
    was_lost = last.ending.was_killed_from_outside or bool(last.ending.cause and not job.finals)
    return (
        (last.status is Status.FAILED and was_lost)
        or (last.ending.interrupted and last.status is Status.EARLY_STOPPED)
        or not job.has_ended
    )


def _status(job: Job) -> Status:
    if _was_cut_off(job):
        return Status.SUCCEEDED if job.finals else Status.WAITING
    return job.events[-1].status


def _reports(job: Job) -> dict[str, Any]:
    return {
        "curve": [(step, json.dumps(report)) for step, report in job.curve.items()],
        "final": json.dumps(job.finals[0]) if job.finals else None,
    }


def _as_trial(job: Job, environment: str | None) -> Trial:
    texts = _reports(job)
    reports = Reports(dict(texts["curve"]), texts["final"])
    attempts = max(event.ending.attempts for event in job.events) + 1
    return Trial(
        job.number, json.dumps(job.proposal), job.id, reports, attempts, environment=environment
    )
