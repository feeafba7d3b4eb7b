"""The models that a search has tried, from which it resumes.

Under the manager, NNI's database has them. The sequential engine keeps them in `history.json`.
"""

import json
from pathlib import Path
from typing import Any

import nni

from trialyard.core.files import NAS_HISTORY, atomic_write
from trialyard.core.status import Status
from trialyard.results.database import Database
from trialyard.results.history import History
from trialyard.results.nas import VERSION

Record = dict[str, Any]  # sample, status, final, intermediates; from the manager also its id


def write(folder: Path, models: list[Any]) -> None:
    records = [
        {
            "sample": model.sample,
            "status": model.status.value,
            "final": model.metric,
            "intermediates": model.metrics.intermediates,
        }
        for model in models
        if model.sample is not None and model.status in ("trained", "failed")
    ]
    with atomic_write(folder / NAS_HISTORY) as file:
        file.write(nni.dump({"version": VERSION, "models": records}).encode())


def from_database(folder: Path) -> list[Record]:
    history, records = History(), []
    history.add(Database(folder).read())
    for job in sorted(history.jobs.values(), key=lambda job: job.number):
        ended = "trained" if job.events[-1][1] is Status.SUCCEEDED else "failed"
        records.append(
            {
                "id": job.issued["parameter_id"],
                "sample": job.issued["parameters"].get("sample"),
                "status": ended if job.has_ended else "training",
                "final": next(iter(job.finals), None),
                "intermediates": list(job.curve.values()),
            }
        )
    return records


def to_model(record: Record, model_space: Any) -> Any:
    """The recorded model, or None if the space no longer holds it."""
    sample = nni.load(json.dumps(record["sample"]))  # a choice may be a class or an object
    if sample is None or not model_space.contains(sample):
        return None
    model = model_space.freeze(sample)
    model.status = type(model.status)(record["status"])
    for value in record["intermediates"]:
        model.metrics.add_intermediate(value)
    if record["final"] is not None:
        model.metrics.final = record["final"]
    return model
