"""An architecture search's JSON files: its strategy and, if it had no manager, its trials."""

import contextlib
import hashlib
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from trialyard.core.errors import InputError
from trialyard.core.files import NAS_HISTORY, NAS_IDENTITY, NAS_TRIALS
from trialyard.core.status import Status
from trialyard.results.records import TrialRecord, number_in, outcome

NAS_VERSION = 1  # of both files, which `nni_fixes.nas` writes


def read_identity(folder: Path) -> dict[str, Any]:
    """Its direction, evaluator, data, strategy and seed. Stock NNI stores none of them."""
    with _reading(folder):
        return _read(folder / NAS_IDENTITY) if (folder / NAS_IDENTITY).exists() else {}


def with_strategy(config: dict[str, Any], folder: Path) -> dict[str, Any]:
    """The config, with an architecture search's strategy as its `tuner`."""
    if not (stored := read_identity(folder)):
        return config
    arguments = {"optimize_mode": stored.get("direction"), "seed": stored.get("seed")}
    tuner = {"name": stored.get("strategy"), **(config.get("tuner") or {}), "classArgs": arguments}
    return config | {"experimentType": "nas", "tuner": tuner}


def read_models(folder: Path) -> list[dict[str, Any]]:
    """What a search without a manager has tried, as stored. A one-shot search stores none."""
    with _reading(folder):
        return _read(folder / NAS_HISTORY)["models"] if (folder / NAS_HISTORY).exists() else []


def read_trials_in_process(folder: Path) -> list[TrialRecord]:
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
    ending = outcome(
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
        curve=[number_in(report) for report in model["intermediates"]],
        seconds=None,
        folder=folder / NAS_TRIALS / hashlib.sha256(identity.encode()).hexdigest()[:12],
        **ending,
    )
