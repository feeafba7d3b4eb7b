"""An architecture search that ran in its own process keeps its models in JSON files."""

import json
from pathlib import Path
from typing import Any

from trialyard.errors import InputError
from trialyard.results.locate import NAS_MARK
from trialyard.results.records import TrialRecord, number_in, outcome

VERSION = 1  # of both files, which `patches.nas` writes


def read_search_in_process(folder: Path) -> tuple[dict[str, Any], list[TrialRecord]]:
    """Its config, as far as one is known, and its trials. A one-shot search has none."""
    history = folder / NAS_MARK.with_name("history.json")
    try:
        direction = _read(folder / NAS_MARK)["direction"]
        models = _read(history)["models"] if history.exists() else []
        trials = [_trial(number, model, folder) for number, model in enumerate(models)]
    except InputError:
        raise
    except (OSError, ValueError, LookupError, TypeError) as error:
        raise InputError(f"the search in {folder} is damaged: {error!r}") from None
    return {"experimentType": "nas", "tuner": {"classArgs": {"optimize_mode": direction}}}, trials


def _read(path: Path) -> Any:
    stored = json.loads(path.read_bytes())
    if stored["version"] > VERSION:
        raise InputError(f"{path} has version {stored['version']}; upgrade trialyard to read it")
    return stored


def _trial(number: int, model: dict[str, Any], folder: Path) -> TrialRecord:
    ending = outcome("SUCCEEDED" if model["status"] == "trained" else "FAILED", model["final"])
    if ending["status"] == "FAILED":
        ending["error"] = "Failed; the search's log/experiment.log says why."
    return TrialRecord(
        id=str(number),
        number=number,
        parameters=dict(model["sample"]),
        curve=[number_in(report) for report in model["intermediates"]],
        seconds=None,
        folder=folder / "trials" / str(number),
        **ending,
    )
