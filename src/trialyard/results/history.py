"""Turns the rows of NNI's database, or an architecture search's JSON files, into trials.

Stored values are read as plain JSON. `nni.load` would import and unpickle whatever they name.
"""

import contextlib
import hashlib
import json
import time
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import pairwise
from pathlib import Path
from typing import Any, NamedTuple

from pydantic_core import from_json

from trialyard.core.errors import InputError
from trialyard.core.files import NAS_HISTORY, NAS_IDENTITY, NAS_TRIALS
from trialyard.core.status import Status
from trialyard.results.database import Row, Rows
from trialyard.results.records import (
    Ending,
    TrialRecord,
    ending_of,
    error_line,
    result_fields,
    score_or_nan,
    stderr_tail,
)

WITHDRAWAL = "WITHDRAW_CUSTOMIZED"  # an event of ours: a user has taken back a queued trial


class Event(NamedTuple):
    """A change of a trial's status."""

    time: int
    status: Status
    message: str
    ending: Ending

    @classmethod
    def of_row(cls, when: int | None, word: str, data: Any, message: str) -> "Event":
        """Read a row of NNI's TrialJobEvent, whose `data` is already decoded."""
        ending = ending_of(data, message)
        return cls(when or 0, Status.PAUSED if ending.paused else Status(word), message, ending)


@dataclass(slots=True, eq=False)
class Job:
    """What is stored of one trial. Times are in milliseconds."""

    id: str
    number: int
    issued: dict[str, Any]  # the tuner's `parameter_id` and `parameters`
    events: list[Event] = field(default_factory=list)
    curve: dict[int, Any] = field(default_factory=dict)
    progress: float | None = None  # the share of its length at its latest report, if it told
    finals: list[Any] = field(default_factory=list)
    report_times: list[int] = field(default_factory=list)
    proposal: dict[str, Any] = field(default_factory=dict)  # `issued`, as it was at the start
    reported_as: str | None = None  # the parameter id that its reports carry

    @property
    def parameter_id(self) -> str:
        return str(self.issued.get("parameter_id"))

    @property
    def has_ended(self) -> bool:
        return self.events[-1].status.has_ended

    @property
    def is_paused(self) -> bool:
        return self.events[-1].status is Status.PAUSED

    @property
    def reports(self) -> list[Any]:
        return [self.curve[sequence] for sequence in sorted(self.curve)]

    @property
    def result(self) -> Any:
        """Its first final report, or if it was paused or stopped early, its last report."""
        if self.finals:
            return self.finals[0]
        was_stopped = self.events[-1].status in (Status.EARLY_STOPPED, Status.PAUSED)
        return self.curve[max(self.curve)] if was_stopped and self.curve else None


class History:
    """Every trial so far, built up from the database's rows as they come."""

    def __init__(self) -> None:
        self.jobs: dict[str, Job] = {}
        self.imported: list[Any] = []  # by `nnictl experiment import`
        self.added: list[tuple[int | None, Any]] = []  # by a user: the number and the parameters
        self._early_metrics: list[Row] = []  # read before their trial's first event
        self._is_following = False

    @property
    def queued(self) -> dict[int, Any]:
        """The parameters of the trials that a user has added and that wait, by their numbers."""
        started = {job.number for job in self.jobs.values()} if self.added else set()
        return {n: one for n, one in self.added if n is not None and n not in started}

    def add(self, rows: Rows) -> None:
        """Take in the rows of one read."""
        for _, when, id_, event, data, number, message in rows.events:
            data, message = _decoded(data), message or ""
            if event == "IMPORT_DATA" and isinstance(data, list):
                self.imported += data
            if event == "ADD_CUSTOMIZED" and not id_:
                self.added.append((number, data))
            if event == WITHDRAWAL:
                self.added = [one for one in self.added if one[0] != number]
            if id_ and id_ not in self.jobs:
                self.jobs[id_] = Job(id_, len(self.jobs) if number is None else number, {})
            if job := self.jobs.get(id_):
                # An Optuna objective's values take the place of those that the tuner proposed.
                if isinstance(data, dict) and (not job.issued or data.get("asked")):
                    job.issued, job.proposal = data, job.proposal or data
                if event != "ADD_HYPERPARAMETER" or not job.events:
                    job.events.append(Event.of_row(when, event, data, message))
        self._add_metrics(self._early_metrics + rows.metrics)
        for _, id_, _, share in rows.progress:
            if job := self.jobs.get(id_):
                job.progress = share
        self._is_following = True

    def _add_metrics(self, rows: list[Row]) -> None:
        self._early_metrics = []
        values = _all_decoded(_all_decoded([row[-1] for row in rows]))  # NNI encodes them twice
        for row, value in zip(rows, values, strict=True):
            _, when, id_, parameter_id, kind, sequence, _ = row
            if not (job := self.jobs.get(id_)):
                self._early_metrics.append(row)
                continue
            job.report_times.append(when or 0)
            if parameter_id != job.reported_as and not job.finals:
                job.reported_as, job.curve = parameter_id, {}  # stock NNI reran it with others
            if kind == "FINAL":
                job.finals.append(value)
            elif kind == "PERIODICAL":
                if self._is_following and sequence in job.curve:  # the manager deleted the rest
                    job.curve = {step: x for step, x in job.curve.items() if step < sequence}
                job.curve[sequence or 0] = value  # after a resume, the later one counts

    def swaps(self) -> dict[Job, Job]:
        """Map each trial that stock NNI gave another's parameters to that other trial."""
        by_parameter_id: dict[str | None, list[Job]] = defaultdict(list)
        for job in self.jobs.values():
            by_parameter_id[job.parameter_id].append(job)
        owners = {}
        for job in self.jobs.values():
            if job.reported_as != job.parameter_id and job.reported_as in by_parameter_id:
                # Ids repeat after a stock resume, so take the last one issued before the report.
                named = by_parameter_id[job.reported_as]
                earlier = [other for other in named if other.events[0].time <= job.report_times[-1]]
                owners[job] = earlier[-1] if earlier else named[0]
        # A trial that never reported, and lost its parameters, ran with the ones left over.
        takers = {owner: job for job, owner in owners.items()}
        for job in [job for job in takers if not job.report_times]:
            spare = job
            while spare in takers:
                spare = takers.pop(spare)
            owners[job] = spare
        return owners


def record_of(job: Job, owner: Job, trials: Path, is_live: bool, curve: bool = True) -> TrialRecord:
    """Return the record of the trial `job`, which ran with the parameters issued to `owner`."""
    _, status, message, ending = job.events[-1]
    if not job.has_ended and not is_live:
        # As if the search had been stopped.
        status = Status.SUCCEEDED if job.finals else Status.INTERRUPTED
        status = Status.EARLY_STOPPED if job.is_paused else status
    result = result_fields(status, job.result)
    folder = trials / job.id
    if status == Status.FAILED:
        message = message or stderr_tail(folder)
        result["error"] = error_line(message, ending)
    sent = owner.issued.get("parameters")
    spans = running_spans(job, is_live)
    starts = (event for event in reversed(job.events) if event.status is Status.RUNNING)
    place = next((event.message for event in starts), "")
    return TrialRecord(
        id=job.id,
        number=job.number,
        parameters=_shown_parameters(sent),
        curve=[score_or_nan(report) for report in job.reports] if curve else [],
        seconds=sum(end - start for start, end in spans) / 1000 if spans else None,
        folder=folder,
        message="" if job.events[-1].status is Status.RUNNING else message,
        place=place,
        parameter_id=owner.issued.get("parameter_id"),
        ended=spans[-1][1] / 1000 if spans else None,
        sent=sent,
        progress=job.progress,
        ending=ending,
        spans=[(start / 1000, end / 1000) for start, end in spans],
        **result,
    )


def imported_records(entries: list[Any], experiment: Path) -> list[TrialRecord]:
    """Return imported results as records, numbered from -1 downwards, unlike any trial."""
    results = (entry for entry in entries if isinstance(entry, dict) and "value" in entry)
    return [
        TrialRecord(
            id=f"imported-{count}",
            number=-count,
            parameters=_shown_parameters(result.get("parameter")),
            curve=[],
            seconds=None,
            folder=experiment,
            **result_fields(Status.IMPORTED, _decoded(result["value"])),
        )
        for count, result in enumerate(results, 1)
    ]


def _shown_parameters(sent: Any) -> dict[str, Any]:
    if not isinstance(sent, dict):
        return {} if sent is None else {"value": sent}
    is_nas_model = "model_symbol" in sent and isinstance(sent.get("sample"), dict)
    return sent["sample"] if is_nas_model else sent


def running_spans(job: Job, is_live: bool) -> list[tuple[float, float]]:
    """Return when the trial ran, without its pauses.

    A run that was cut off ends at its last report, not at the resume.
    """
    starts = sorted({event.time for event in job.events if event.status is Status.RUNNING})
    if not starts and (job.has_ended or job.report_times):
        starts = [job.events[0].time]
    last, status, _, ending = job.events[-1]
    pauses = {
        run.time: end.time for run, end in pairwise(job.events) if end.status is Status.PAUSED
    }
    spans: list[tuple[float, float]] = []
    for start, limit in zip(starts, [*starts[1:], None], strict=False):
        if start in pauses:
            end: float = pauses[start]
        elif limit is None and job.has_ended and not ending.interrupted:
            end = last
        elif limit is None and is_live and status == Status.RUNNING:
            end = round(time.time() * 1000)
        else:
            end = max((t for t in job.report_times if limit is None or t < limit), default=start)
        spans.append((start, max(start, end)))
    return spans


def _decoded(text: Any) -> Any:
    try:
        return json.loads(text) if isinstance(text, str) else text
    except (ValueError, RecursionError):
        return None


def _all_decoded(texts: list[Any]) -> list[Any]:
    """Decode JSON texts, as one list where that works, which is several times faster."""
    with contextlib.suppress(TypeError, ValueError):
        values: list[Any] = from_json(f"[{','.join(texts)}]", cache_strings="keys")
        if len(values) == len(texts):
            return values
    return [_decoded(text) for text in texts]


NAS_VERSION = 1  # of both files, which `nni_fixes.nas` writes


def read_identity(folder: Path) -> dict[str, Any]:
    """Read an architecture search's direction, evaluator, data, strategy and seed.

    Stock NNI stores none of them.
    """
    with _reading(folder):
        return _read(folder / NAS_IDENTITY) if (folder / NAS_IDENTITY).exists() else {}


def with_strategy(config: dict[str, Any], folder: Path) -> dict[str, Any]:
    """Return the config, with an architecture search's strategy as its `tuner`."""
    if not (stored := read_identity(folder)):
        return config
    arguments = {"optimize_mode": stored.get("direction"), "seed": stored.get("seed")}
    tuner = {"name": stored.get("strategy"), **(config.get("tuner") or {}), "classArgs": arguments}
    return config | {"experimentType": "nas", "tuner": tuner}


def read_models(folder: Path) -> list[dict[str, Any]]:
    """Read the models that a search without a manager has tried. One-shot ones store none."""
    with _reading(folder):
        return _read(folder / NAS_HISTORY)["models"] if (folder / NAS_HISTORY).exists() else []


def read_trials_in_process(folder: Path) -> list[TrialRecord]:
    """Read the trials of an architecture search that had no manager."""
    with _reading(folder):
        return [_trial(number, model, folder) for number, model in enumerate(read_models(folder))]


@contextlib.contextmanager
def _reading(folder: Path) -> Iterator[None]:
    try:
        yield
    except InputError:
        raise
    except (OSError, ValueError, LookupError, TypeError) as error:
        raise InputError(f"the search in {folder} is damaged: {error!r}") from None


def _read(path: Path) -> Any:
    stored = json.loads(path.read_bytes())
    if stored["version"] > NAS_VERSION:
        raise InputError(f"{path} has version {stored['version']}; upgrade trialyard to read it")
    return stored


def _trial(number: int, model: dict[str, Any], folder: Path) -> TrialRecord:
    ending = result_fields(
        Status.SUCCEEDED if model["status"] == "trained" else Status.FAILED, model["final"]
    )
    if ending["status"] == Status.FAILED:
        ending["error"] = "Failed; the search's log/experiment.log says why."
    # Not by its number, which changes when a resume skips models that have left the space.
    identity = json.dumps([model["sample"], model["final"]], sort_keys=True)
    return TrialRecord(
        id=str(number),
        number=number,
        parameters=dict(model["sample"]),
        curve=[score_or_nan(report) for report in model["intermediates"]],
        seconds=None,
        folder=folder / NAS_TRIALS / hashlib.sha256(identity.encode()).hexdigest()[:12],
        **ending,
    )
