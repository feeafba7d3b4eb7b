"""Fitted models that may be exported. Only the best few trials of each family keep theirs."""

import contextlib
import json
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from trialyard.core.files import atomic_write
from trialyard.results.records import TrialRecord
from trialyard.tables.families import family_name
from trialyard.tables.fitting import Validated
from trialyard.tables.prepared import Outputs, PreparedTable

FOLDER = "contender"  # in a trial's folder
KEPT = 5  # of each family
_MODELS = ("models.zip", "estimators.skops")  # today's file, and that of version 1
_OUTPUTS = "outputs.npz"


@dataclass
class Candidate:
    models: Path
    parameters: Any
    outputs: Outputs
    trial: TrialRecord | None = None

    @property
    def family(self) -> str:
        return family_name(self.parameters["model"])


class Standing(NamedTuple):
    """Lower is better."""

    by_score: float
    by_loss: float
    number: int

    def place(self, others: Iterable["Standing"]) -> int:
        """By the score alone, and the earlier of a tie first, as `trialyard export` ranks."""
        return sum((one.by_score, one.number) < (self.by_score, self.number) for one in others)

    def is_kept(self, family: list["Standing"]) -> bool:
        return not self.place(family) or sum(one.by_loss < self.by_loss for one in family) < KEPT


def save(folder: Path, table: PreparedTable, parameters: Any, fitted: Validated) -> Candidate:
    """Each fold's model, with their outputs for the validation and the test rows."""
    outputs: dict[str, Any] = {"validation": fitted.outputs}
    if table.plan.has_test:
        tests = [table.outputs(fitted.bag, fold, "test") for fold in table.plan.testing_folds]
        outputs["test"] = np.mean(tests, 0)
    folder.mkdir(parents=True, exist_ok=True)
    fitted.bag.save(folder / _MODELS[0])
    with atomic_write(folder / _OUTPUTS) as file:
        np.savez(file, **outputs)  # before NumPy 2.2, `allow_pickle` would be saved as an array
    return Candidate(folder / _MODELS[0], parameters, outputs)


def saved_by(trials: list[TrialRecord]) -> list[Candidate]:
    found = []
    for trial in filter(lambda one: one.succeeded, trials):
        folder = trial.folder / FOLDER
        for models in filter(Path.exists, map(folder.joinpath, _MODELS)):
            with contextlib.suppress(FileNotFoundError), np.load(folder / _OUTPUTS) as stored:
                found.append(Candidate(models, trial.parameters, dict(stored), trial))
    return found


def rivals(trial: Path, family: str = "*") -> dict[Path, Standing]:
    """The other trials that have finished with a model, by the folder of that."""
    found = {}
    for path in trial.parent.glob(f"*/{FOLDER}/{family}.json"):
        with contextlib.suppress(OSError, ValueError):
            if path.parents[1] != trial:
                found[path.parent] = Standing(*json.loads(path.read_bytes()))
    return found


def mark_finished(trial: Path, family: str, standing: Standing) -> None:
    """Once the trial has reported its result, so that one that was stopped holds off no other."""
    with atomic_write(trial / FOLDER / f"{family}.json") as file:
        file.write(json.dumps(standing).encode())
    others = rivals(trial, family)
    for folder, other in others.items():
        if not other.is_kept([standing, *others.values()]):
            (folder / _MODELS[0]).unlink(missing_ok=True)
