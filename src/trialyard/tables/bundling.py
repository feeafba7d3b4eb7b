"""Writes an ensemble's bundle."""

import shutil
from collections import Counter
from dataclasses import dataclass
from importlib import metadata
from pathlib import Path

import numpy as np

from trialyard.models.bundles.diagnostics import write_diagnostics
from trialyard.models.bundles.folder import new_bundle
from trialyard.models.bundles.manifest import Manifest, Origin
from trialyard.results.experiment import Experiment
from trialyard.tables import encoder, trends
from trialyard.tables.blend import weights_of
from trialyard.tables.candidates import Candidate
from trialyard.tables.ensemble import Ensemble
from trialyard.tables.held_out import HeldOut
from trialyard.tables.insights import write_insights
from trialyard.tables.labels import as_labels
from trialyard.tables.predictor import Members
from trialyard.tables.prepared import PreparedTable
from trialyard.tables.schema import ENCODERS_1, VERSION, Member, Schema
from trialyard.tables.scoring import Scored

AVERAGE = "average"  # a bundle's name for an ensemble of several
LIBRARIES = ("scikit-learn", "numpy", "lightgbm", "catboost")


@dataclass
class Choice:
    candidates: list[Candidate]
    ensemble: Ensemble
    validation: Scored

    @property
    def members(self) -> list[Candidate]:
        return [self.candidates[at] for at in self.ensemble.members]

    def scored(self, table: PreparedTable) -> dict[str, Scored]:
        found = {"validation": self.validation}
        if table.plan.has_test:
            outputs = np.stack([one.outputs["test"] for one in self.candidates])
            found["test"] = self.ensemble.scored(table.plan, table.sample("test"), outputs)
        return found


def write_bundle(
    folder: Path,
    table: PreparedTable,
    choice: Choice,
    experiment: Experiment | None = None,
    warnings: tuple[str, ...] = (),
    seconds: float = 0,
) -> Manifest:
    """`seconds` are for measuring how the columns act."""
    plan, scored, members = table.plan, choice.scored(table), choice.members
    schema, is_alone = _schema(table, choice, experiment), len(members) == 1
    names = (member.file.partition(".")[0] for member in schema.members)
    parameters = dict(zip(names, (one.parameters for one in members), strict=True))
    spreads = choice.validation.spreads(table.stretches())
    manifest = Manifest(
        kind="table",
        task="classification" if plan.classes else "regression",
        classes=as_labels(plan.classes),
        network={"name": members[0].family if is_alone else AVERAGE},
        table=schema.model_dump(),
        dataset=plan.dataset,
        parameters=members[0].parameters if is_alone else parameters,
        scores={split: dict(some.scores()) for split, some in scored.items()},
        intervals={split: some.intervals(spreads) for split, some in scored.items()},
        examples={split: len(some.outputs) for split, some in scored.items()},
        weighted=[split for split, some in scored.items() if np.ptp(some.sample.weights)],
        fingerprint=plan.fingerprint,
        baselines={
            name: {split: dict(some) for split, some in scores.items()}
            for name, scores in plan.rules.items()
        },
        warnings=[*plan.warnings, *warnings],
        versions={name: metadata.version(name) for name in LIBRARIES},
    )
    if experiment and is_alone and (trial := members[0].trial):
        manifest.trial = Origin(
            experiment=experiment.id, id=trial.id, number=trial.number, score=trial.score
        )
    (actual, weights, _), outputs = choice.validation.sample, choice.validation.outputs
    with new_bundle(folder, manifest) as draft:
        encoding = ENCODERS_1 if plan.version == 1 else encoder.FILE
        for name in [encoding, *[trends.FILE] * plan.has_trend]:
            shutil.copyfile(table.encoding(schema.folds[0]) / name, draft / name)
        for one, member in zip(members, schema.members, strict=True):
            shutil.copyfile(one.models, draft / member.file)
        if plan.classes:
            write_diagnostics(
                draft, actual, np.asarray(choice.validation.chosen), len(plan.classes)
            )
        else:
            write_diagnostics(draft, *_rounded(actual, outputs), 0)
        held_out = _held_out(draft, table, schema) if seconds > 0 else None
        write_insights(draft, schema, plan.classes, held_out, actual, outputs, weights, seconds)
    return manifest


def _rounded(actual: np.ndarray, outputs: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Round to what a chart of the residuals can show, which is less than the rows' own digits."""
    error = np.median(abs(outputs[:, 0] - actual))
    step = min(actual.std() / 30, error / 5) or actual.std() / 30 or 1
    return (actual / step).round() * step, (outputs / step).round() * step


def _schema(table: PreparedTable, choice: Choice, experiment: Experiment | None) -> Schema:
    members, seen, decision = [], Counter[str](), choice.ensemble.decision
    for one, weight in zip(choice.members, weights_of(choice.ensemble.blend), strict=True):
        seen[one.family] += 1
        stem = one.family + f"-{seen[one.family]}" * (seen[one.family] > 1)
        number = one.trial.number if one.trial else None
        file = stem + one.models.suffix
        members.append(Member(file=file, family=one.family, weight=weight, trial=number))
    fields = {
        "version": VERSION,
        "members": members,
        "folds": table.plan.predicting_folds,
        "blend": choice.ensemble.blend,
        "experiment": experiment.id if experiment else None,
    }
    return table.plan.table.model_copy(update=fields | vars(decision))


def _held_out(draft: Path, table: PreparedTable, schema: Schema) -> HeldOut | None:
    if not (examples := table.examples()):
        return None
    folds = np.array(examples["folds"])
    encodings = {fold: table.encoding(fold) for fold in np.unique(folds).tolist()}
    members = Members(draft, schema, len(table.plan.classes), list(encodings), encodings)

    def predict(values: list[np.ndarray], rows: np.ndarray) -> np.ndarray:
        return members.outputs_by_fold(values, folds[rows])

    values = [
        np.array(cells, float if column.has_numbers else object)
        for column, cells in zip(schema.columns, examples["values"], strict=True)
    ]
    actual, weights = np.array(examples["actual"]), np.array(examples["weights"])
    return HeldOut(values, actual, weights, predict, examples.get("clusters"))
