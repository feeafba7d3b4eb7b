"""Fitted models that may be exported. A trial saves its own only if it is its family's best."""

import contextlib
import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from trialyard.files import atomic_write
from trialyard.results.records import TrialRecord
from trialyard.tables import storage
from trialyard.tables.families import family_of, outputs_of
from trialyard.tables.fitting import Fitted
from trialyard.tables.prepared import Outputs, PreparedTable

FOLDER = "contender"  # in a trial's folder
ESTIMATORS = "estimators.skops"
_OUTPUTS = "outputs.npz"


@dataclass
class Candidate:
    folder: Path
    parameters: Any
    outputs: Outputs
    trial: TrialRecord | None = None

    @property
    def family(self) -> str:
        return family_of(self.parameters["model"]).name


def save(folder: Path, table: PreparedTable, parameters: Any, fitted: Fitted) -> Candidate:
    """Each fold's estimator, with their outputs for the validation and the test rows."""
    outputs, classes = {"validation": fitted.outputs}, len(table.plan.classes)
    if table.plan.has_test:
        folds = enumerate(fitted.estimators)
        tests = [outputs_of(one, table.inputs(fold, "test"), classes) for fold, one in folds]
        outputs["test"] = np.mean(tests, 0)
    folder.mkdir(parents=True, exist_ok=True)
    storage.save(folder / ESTIMATORS, fitted.estimators)
    with atomic_write(folder / _OUTPUTS) as file:
        arrays: dict[str, Any] = outputs
        np.savez(file, **arrays)  # before NumPy 2.2, `allow_pickle` would be saved as an array
    return Candidate(folder, parameters, outputs)


def saved_by(trials: list[TrialRecord]) -> list[Candidate]:
    found = []
    for trial in trials:
        if trial.succeeded and (trial.folder / FOLDER / _OUTPUTS).exists():
            with np.load(trial.folder / FOLDER / _OUTPUTS) as stored:
                found.append(
                    Candidate(trial.folder / FOLDER, trial.parameters, dict(stored), trial)
                )
    return found


def is_best(trial: Path, family: str, losses: tuple[float, ...], number: int) -> bool:
    """Whether it beats the family's finished trials, by the `losses` of the plan's objective.

    `trialyard export` knows only the score and takes the earlier of a tie, so that one counts too.
    """
    rivals = []
    for path in trial.parent.glob(f"*/{FOLDER}/{family}.json"):
        with contextlib.suppress(OSError, ValueError):
            if path.parents[1] != trial:
                rivals.append(json.loads(path.read_bytes()))
    is_first = all((losses[0], number) < (rival[0], rival[-1]) for rival in rivals)
    return is_first or all(losses < tuple(rival[:-1]) for rival in rivals)


def mark_finished(trial: Path, family: str, losses: tuple[float, ...], number: int) -> None:
    """Once the trial has reported its result, so that one that was stopped holds off no other."""
    with atomic_write(trial / FOLDER / f"{family}.json") as file:
        file.write(json.dumps([*losses, number]).encode())
