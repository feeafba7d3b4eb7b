"""A weighted mean of candidates: how to weight them, and their bundle."""

import contextlib
import shutil
from pathlib import Path

import numpy as np
import sklearn
from scipy.optimize import nnls

from trialyard import metrics
from trialyard.bundles.diagnostics import write_diagnostics
from trialyard.bundles.manifest import Label, Manifest, Origin
from trialyard.bundles.writing import new_bundle
from trialyard.tables.candidates import ESTIMATORS, Candidate
from trialyard.tables.prepared import Outputs, PreparedTable
from trialyard.tables.schema import ENCODERS, Member

Ensemble = list[tuple[Candidate, float]]  # each with its weight

AVERAGE = "average"  # a bundle's name for an ensemble of several
LEAST_WEIGHT = 0.05  # a smaller share is not worth its time in every prediction


def blend(ensemble: Ensemble) -> Outputs:
    splits = ensemble[0][0].outputs
    return {split: np.sum([w * one.outputs[split] for one, w in ensemble], 0) for split in splits}


def ensembles_of(table: PreparedTable, ranked: list[Candidate]) -> list[Ensemble]:
    """Only a few, weighted by a smooth loss: the best of many would be the luckiest."""
    outputs = np.stack([one.outputs["validation"] for one in ranked], axis=-1)
    perfect = metrics.as_outputs(table.actual("validation"), outputs.shape[1])
    errors = (outputs - perfect[..., None]).reshape(-1, len(ranked))
    errors /= np.linalg.norm(errors, axis=0).min() or 1
    # Rescaled to sum to one, this is the mix with the least squared error.
    fitted, _ = nnls(np.vstack([errors, np.ones(len(ranked))]), np.r_[np.zeros(len(errors)), 1])
    fitted /= fitted.sum()
    places = np.arange(len(ranked))
    ensembles = []
    for weights in (fitted, (fitted + (places == 0)) / 2, (places < 2) / 2, (places < 3) / 3):
        weights = np.where(weights < LEAST_WEIGHT, 0, weights)
        pairs = zip(ranked, (weights / weights.sum()).tolist(), strict=True)
        ensembles.append([(one, weight) for one, weight in pairs if weight])
    return [ensemble for ensemble in ensembles if len(ensemble) > 1]


def write_bundle(
    folder: Path, table: PreparedTable, ensemble: Ensemble, origin: Origin | None = None
) -> None:
    plan, outputs, alone = table.plan, blend(ensemble), len(ensemble) == 1
    members = [
        Member(
            file=f"{one.family}.skops",
            family=one.family,
            weight=weight,
            trial=one.trial.number if one.trial else None,
        )
        for one, weight in ensemble
    ]
    parameters = {one.family: one.parameters for one, _ in ensemble}
    manifest = Manifest(
        kind="table",
        task="classification" if plan.classes else "regression",
        classes=_labels(plan.classes),
        network={"name": members[0].family if alone else AVERAGE},
        table=plan.table.model_copy(update={"members": members}).model_dump(),
        dataset=plan.dataset,
        parameters=parameters[members[0].family] if alone else parameters,
        scores={split: dict(scores) for split, scores in table.scores(outputs).items()},
        trial=origin,
        versions={"scikit-learn": sklearn.__version__, "numpy": np.__version__},
    )
    predicted = metrics.weighted(outputs["validation"], plan.table.class_weights)
    with new_bundle(folder, manifest) as draft:
        shutil.copyfile(table.folder / ENCODERS, draft / ENCODERS)
        for (one, _), member in zip(ensemble, members, strict=True):
            shutil.copyfile(one.folder / ESTIMATORS, draft / member.file)
        chosen = predicted.argmax(1) if plan.classes else predicted
        write_diagnostics(draft, table.actual("validation"), chosen, len(plan.classes))


def _labels(classes: list[str]) -> list[Label]:
    """Whole numbers, if that is how every label is written."""
    with contextlib.suppress(ValueError):
        if all(str(int(label)) == label and len(label) < 16 for label in classes):
            return [int(label) for label in classes]
    return list(classes)
