"""The models that a search has tried, from which it resumes.

Under the manager, NNI's database has them. The sequential engine keeps them in `history.json`.
"""

import json
from pathlib import Path
from typing import Any

from trialyard.core.status import Status
from trialyard.errors import TrialyardError
from trialyard.files import atomic_write
from trialyard.patches.nas.engine import ENDED, ask

VERSION = 1
Record = dict[str, Any]  # sample, status, final, intermediates; from the manager also its id


def write(path: Path, models: list[Any]) -> None:
    import nni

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
    with atomic_write(path) as file:
        file.write(nni.dump({"version": VERSION, "models": records}).encode())


def read(path: Path) -> list[Record]:
    import nni

    if not path.exists():
        return []
    stored = nni.load(path.read_text())
    if stored["version"] != VERSION:
        raise TrialyardError(
            f"{path} has version {stored['version']}; upgrade trialyard to read it"
        )
    return stored["models"]


def from_manager(experiment: Any) -> list[Record]:
    import nni

    records = {}
    for trial in sorted(ask(experiment, "/trial-jobs"), key=lambda trial: trial["sequenceId"]):
        sent = json.loads(trial["hyperParameters"][0])  # not nni.load, which would load the data
        ended = "trained" if trial["status"] == Status.SUCCEEDED else "failed"
        records[trial["trialJobId"]] = {
            "id": sent["parameter_id"],
            "sample": nni.load(json.dumps(sent["parameters"].get("sample"))),
            "status": ended if trial["status"] in ENDED else "training",
            "final": None,
            "intermediates": [],
        }
    for metric in ask(experiment, "/metric-data"):
        if record := records.get(metric["trialJobId"]):
            value = json.loads(json.loads(metric["data"]))
            if metric["type"] == "PERIODICAL":
                record["intermediates"].append(value)
            elif record["final"] is None:
                record["final"] = value
    return list(records.values())


def to_model(record: Record, model_space: Any) -> Any:
    """The recorded model, or None if the space no longer holds it."""
    if record["sample"] is None or not model_space.contains(record["sample"]):
        return None
    model = model_space.freeze(record["sample"])
    model.status = type(model.status)(record["status"])
    for value in record["intermediates"]:
        model.metrics.add_intermediate(value)
    if record["final"] is not None:
        model.metrics.final = record["final"]
    return model
