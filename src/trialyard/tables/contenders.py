"""The trials that led their family when they ended. Only those keep their estimators."""

import contextlib
import json
import shutil
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import sklearn

from trialyard import metrics
from trialyard.bundles.diagnostics import write_diagnostics
from trialyard.bundles.manifest import Label, Manifest, Origin
from trialyard.bundles.writing import new_bundle
from trialyard.files import atomic_write
from trialyard.tables import storage
from trialyard.tables.families import family_of, outputs_of
from trialyard.tables.schema import ENCODERS, Member
from trialyard.tables.work import Outputs, Work

FOLDER = "contender"  # in a trial's folder
ESTIMATORS = "estimators.skops"
_OUTPUTS = "outputs.npz"


class Standing(NamedTuple):
    """Of a trial. Lower is better."""

    rank: float
    loss: float
    number: int = 0


@dataclass
class Contender:
    folder: Path
    family: str
    parameters: Any
    outputs: Outputs
    number: int | None = None  # of its trial, if it had one


def keep(
    folder: Path, work: Work, parameters: Any, estimators: list[Any], validation: np.ndarray
) -> Contender:
    """Save each fold's estimator, with their outputs for the validation and the test rows."""
    outputs, classes = {"validation": validation}, len(work.plan.classes)
    if work.plan.has_test:
        tests = (work.inputs(fold, "test") for fold in range(work.plan.folds))
        pairs = zip(estimators, tests, strict=True)
        outputs["test"] = np.mean([outputs_of(*pair, classes) for pair in pairs], 0)
    folder.mkdir(parents=True, exist_ok=True)
    storage.save(folder / ESTIMATORS, estimators)
    with atomic_write(folder / _OUTPUTS) as file:
        np.savez(file, allow_pickle=False, **outputs)
    return Contender(folder, family_of(parameters["model"]).name, parameters, outputs)


def read_outputs(trial: Path) -> Outputs | None:
    try:
        with np.load(trial / FOLDER / _OUTPUTS) as stored:
            return dict(stored)
    except FileNotFoundError:
        return None


def leads(trial: Path, family: str, standing: Standing) -> bool:
    """Whether no finished trial of this family is as good.

    `tune` breaks a tie of the score by the loss and `export` by the number, so both can lead.
    """
    rivals = []
    for mark in trial.parent.glob(f"*/{FOLDER}/{family}.json"):
        with contextlib.suppress(OSError, ValueError):
            if mark.parents[1] != trial:
                rivals.append(Standing(*json.loads(mark.read_bytes())))
    by_loss = all((one.rank, one.loss) > (standing.rank, standing.loss) for one in rivals)
    return by_loss or all(
        (one.rank, one.number) > (standing.rank, standing.number) for one in rivals
    )


def mark(trial: Path, family: str, standing: Standing) -> None:
    """Once the trial has reported its result, so that one that was stopped holds off no other."""
    with atomic_write(trial / FOLDER / f"{family}.json") as file:
        file.write(json.dumps(standing).encode())


def blend(team: list[tuple[Contender, float]]) -> Outputs:
    splits = team[0][0].outputs
    return {split: np.sum([w * one.outputs[split] for one, w in team], 0) for split in splits}


def write_bundle(
    folder: Path, work: Work, team: list[tuple[Contender, float]], origin: Origin | None = None
) -> None:
    """A bundle that predicts the weighted mean of these contenders."""
    plan, outputs, alone = work.plan, blend(team), len(team) == 1
    members = [
        Member(file=f"{one.family}.skops", family=one.family, weight=weight, trial=one.number)
        for one, weight in team
    ]
    manifest = Manifest(
        kind="table",
        task="classification" if plan.classes else "regression",
        classes=_labels(plan.classes),
        network={"name": members[0].family if alone else "average"},
        table=plan.table.model_copy(update={"members": members}).model_dump(),
        dataset=plan.dataset,
        parameters=team[0][0].parameters if alone else {o.family: o.parameters for o, _ in team},
        scores={split: dict(scores) for split, scores in work.scores(outputs).items()},
        trial=origin,
        versions={"scikit-learn": sklearn.__version__, "numpy": np.__version__},
    )
    predicted = metrics.weighted(outputs["validation"], plan.table.class_weights)
    with new_bundle(folder, manifest) as draft:
        shutil.copyfile(work.folder / ENCODERS, draft / ENCODERS)
        for (one, _), member in zip(team, members, strict=True):
            shutil.copyfile(one.folder / ESTIMATORS, draft / member.file)
        chosen = predicted.argmax(1) if plan.classes else predicted
        write_diagnostics(draft, work.actual("validation"), chosen, len(plan.classes))


def _labels(classes: list[str]) -> list[Label]:
    """Whole numbers, if that is how every label is written."""
    with contextlib.suppress(ValueError):
        if all(str(int(label)) == label and len(label) < 16 for label in classes):
            return [int(label) for label in classes]
    return list(classes)
