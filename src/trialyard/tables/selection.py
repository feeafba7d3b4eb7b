"""Keep each family's best trials, select an ensemble of them, and write its bundle."""

import contextlib
import json
import shutil
import tempfile
import time
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from functools import partial
from importlib import metadata
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from threadpoolctl import threadpool_limits

from trialyard.core.errors import TrialyardError
from trialyard.core.files import atomic_write
from trialyard.core.text import counted
from trialyard.models.bundles.diagnostics import write_diagnostics
from trialyard.models.bundles.folder import new_bundle
from trialyard.models.bundles.manifest import CONSTANT, Manifest, Origin
from trialyard.results.experiment import Experiment
from trialyard.results.records import TrialRecord
from trialyard.tables.encoder import ENCODER_FILE, Features
from trialyard.tables.ensemble import (
    Ensemble,
    calibrate_single,
    cross_validate_ensemble,
    fit_ensemble,
    member_weights,
)
from trialyard.tables.explain.importance import HeldOut
from trialyard.tables.explain.insights import write_insights
from trialyard.tables.families import FAMILIES, family_name, family_of
from trialyard.tables.families.portfolio import starting_points
from trialyard.tables.intervals import (
    INTERVALS_FILE,
    MAX_CALIBRATED,
    Intervals,
    fit_intervals,
    measure_coverage,
)
from trialyard.tables.model import Members
from trialyard.tables.prepare.target import as_labels
from trialyard.tables.prepared import CrossValidated, Outputs, PreparedTable, cross_validate
from trialyard.tables.schema import ENCODERS_1, VERSION, Member, Plan, Schema
from trialyard.tables.scoring import GroundTruth, Predictions, format_score
from trialyard.tables.timeseries import TREND_FILE

CANDIDATE_FOLDER = "contender"  # in a trial's folder
KEPT_PER_FAMILY = 5  # of each family
_MODELS = ("models.zip", "estimators.skops")  # today's file, and that of version 1
_OUTPUTS = "outputs.npz"


@dataclass
class Candidate:
    """A fitted model that may be exported. Only the best few trials of each family keep theirs."""

    models: Path
    parameters: Any
    outputs: Outputs
    trial: TrialRecord | None = None

    @property
    def family(self) -> str:
        return family_name(self.parameters["model"])


class TrialRank(NamedTuple):
    """What trials are ranked by. Lower is better."""

    by_score: float
    by_loss: float
    number: int

    def place(self, others: Iterable["TrialRank"]) -> int:
        """Count the better trials, by score and then by number, as `trialyard export` ranks."""
        return sum((one.by_score, one.number) < (self.by_score, self.number) for one in others)

    def is_kept(self, family: list["TrialRank"]) -> bool:
        return (
            not self.place(family)
            or sum(one.by_loss < self.by_loss for one in family) < KEPT_PER_FAMILY
        )


def save_candidate(
    folder: Path, table: PreparedTable, parameters: Any, fitted: CrossValidated
) -> Candidate:
    """Save each fold's model, with their outputs for the validation and the test rows."""
    outputs: dict[str, Any] = {"validation": fitted.outputs}
    if table.plan.has_test:
        tests = [table.outputs(fitted.bag, fold, "test") for fold in table.plan.testing_folds]
        outputs["test"] = np.mean(tests, 0)
    folder.mkdir(parents=True, exist_ok=True)
    fitted.bag.save(folder / _MODELS[0])
    with atomic_write(folder / _OUTPUTS) as file:
        np.savez(file, **outputs)  # before NumPy 2.2, `allow_pickle` would be saved as an array
    return Candidate(folder / _MODELS[0], parameters, outputs)


def load_candidates(trials: list[TrialRecord]) -> list[Candidate]:
    found = []
    for trial in filter(lambda one: one.succeeded, trials):
        folder = trial.folder / CANDIDATE_FOLDER
        for models in filter(Path.exists, map(folder.joinpath, _MODELS)):
            with contextlib.suppress(FileNotFoundError), np.load(folder / _OUTPUTS) as stored:
                found.append(Candidate(models, trial.parameters, dict(stored), trial))
    return found


def other_ranks(trial: Path, family: str = "*") -> dict[Path, TrialRank]:
    """Return the other trials that have finished with a model, by the folder of that."""
    found = {}
    for path in trial.parent.glob(f"*/{CANDIDATE_FOLDER}/{family}.json"):
        with contextlib.suppress(OSError, ValueError):
            if path.parents[1] != trial:
                found[path.parent] = TrialRank(*json.loads(path.read_bytes()))
    return found


def mark_finished(trial: Path, family: str, rank: TrialRank) -> None:
    """Record a trial's rank, and delete the models that are no longer among the best.

    A trial calls this once it has reported its result, so that a stopped one displaces no other.
    """
    with atomic_write(trial / CANDIDATE_FOLDER / f"{family}.json") as file:
        file.write(json.dumps(rank).encode())
    others = other_ranks(trial, family)
    for folder, other in others.items():
        if not other.is_kept([rank, *others.values()]):
            (folder / _MODELS[0]).unlink(missing_ok=True)


# Writes an ensemble's bundle.

AVERAGE = "average"  # a bundle's name for an ensemble of several
LIBRARIES = ("scikit-learn", "numpy", "lightgbm", "catboost")


@dataclass
class Selection:
    """An ensemble of some candidates, with its validation predictions."""

    candidates: list[Candidate]
    ensemble: Ensemble
    validation: Predictions

    @property
    def members(self) -> list[Candidate]:
        return [self.candidates[at] for at in self.ensemble.members]

    def scored(self, table: PreparedTable) -> dict[str, Predictions]:
        found = {"validation": self.validation}
        if table.plan.has_test:
            outputs = np.stack([one.outputs["test"] for one in self.candidates])
            found["test"] = self.ensemble.scored(table.plan, table.truth("test"), outputs)
        return found


def write_bundle(
    folder: Path,
    table: PreparedTable,
    selection: Selection,
    experiment: Experiment | None = None,
    warnings: tuple[str, ...] = (),
    seconds: float = 0,
) -> Manifest:
    """Write an ensemble's bundle. `seconds` are for measuring how the columns act."""
    plan, scored, members = table.plan, selection.scored(table), selection.members
    schema, is_alone = _bundle_schema(table, selection, experiment), len(members) == 1
    intervals = _calibrated_intervals(table, scored, schema)
    names = (member.file.partition(".")[0] for member in schema.members)
    parameters = dict(zip(names, (one.parameters for one in members), strict=True))
    spreads = selection.validation.spreads(table.stretches())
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
        weighted=[split for split, some in scored.items() if np.ptp(some.truth.weights)],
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
    (y_true, weights, _), outputs = selection.validation.truth, selection.validation.outputs
    with new_bundle(folder, manifest) as draft:
        encoding = ENCODERS_1 if plan.version == 1 else ENCODER_FILE
        for name in [encoding, *[TREND_FILE] * plan.has_trend]:
            shutil.copyfile(table.encoding(schema.folds[0]) / name, draft / name)
        for one, member in zip(members, schema.members, strict=True):
            shutil.copyfile(one.models, draft / member.file)
        if intervals:
            (draft / INTERVALS_FILE).write_bytes(intervals.dump())
        if plan.classes:
            write_diagnostics(
                draft, y_true, np.asarray(selection.validation.y_pred), len(plan.classes)
            )
        else:
            write_diagnostics(draft, *_round_for_chart(y_true, outputs), 0)
        held_out = _held_out(draft, table, schema) if seconds > 0 else None
        write_insights(draft, schema, plan.classes, held_out, y_true, outputs, weights, seconds)
    return manifest


def _calibrated_intervals(
    table: PreparedTable, scored: dict[str, Predictions], schema: Schema
) -> Intervals | None:
    """Calibrate a regression's prediction intervals, and record their coverage in `schema`."""
    if table.plan.classes or table.plan.version == 1:
        return None

    def sample(split: str) -> tuple[GroundTruth, np.ndarray, Features]:
        truth, outputs = scored[split].truth, scored[split].outputs
        rows = np.random.default_rng(0).permutation(len(outputs))[:MAX_CALIBRATED]
        return truth.part(rows), outputs[rows, 0], table.lasting_features(split, rows)

    intervals, coverage = fit_intervals(*sample("validation"))
    schema.coverage = {"validation": coverage} if coverage else {}
    if coverage and "test" in scored:
        truth, y_pred, features = sample("test")
        bounds = intervals.bounds(y_pred, features, coverage.level)
        schema.coverage["test"] = measure_coverage(truth, y_pred, bounds, coverage.level)
    return intervals


def _round_for_chart(y_true: np.ndarray, outputs: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Round to what a chart of the residuals can show, which is less than the rows' own digits."""
    error = np.median(abs(outputs[:, 0] - y_true))
    step = min(y_true.std() / 30, error / 5) or y_true.std() / 30 or 1
    return (y_true / step).round() * step, (outputs / step).round() * step


def _bundle_schema(
    table: PreparedTable, selection: Selection, experiment: Experiment | None
) -> Schema:
    members, seen, decision = [], Counter[str](), selection.ensemble.decision
    for one, weight in zip(
        selection.members, member_weights(selection.ensemble.blend), strict=True
    ):
        seen[one.family] += 1
        stem = one.family + f"-{seen[one.family]}" * (seen[one.family] > 1)
        number = one.trial.number if one.trial else None
        file = stem + one.models.suffix
        members.append(Member(file=file, family=one.family, weight=weight, trial=number))
    fields = {
        "version": VERSION,
        "members": members,
        "folds": table.plan.predicting_folds,
        "has_refit": table.plan.has_refit,
        "blend": selection.ensemble.blend,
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
    y_true, weights = np.array(examples["actual"]), np.array(examples["weights"])
    return HeldOut(values, y_true, weights, predict, examples.get("clusters"))


# After a table's search: select an ensemble of its trials, export it, and compare it.

QUICK = ("linear", "words", "boosted", "kernel", "forest")  # these need no further library
SELECTION_BIAS_NOTE = (
    "A single model leads on validation, but it was picked by that score. The ensemble's is "
    "from rows that did not pick it."
)


def export_best(
    table: PreparedTable, spare: float, experiment: Experiment, folder: Path
) -> list[str]:
    """Write the bundle to `folder`, and return the lines that compare it with its members.

    `spare` seconds go to measuring how the columns act, or if few trials have finished, to fits.
    """
    plan, truth, end = table.plan, table.truth("validation"), time.monotonic() + spare
    found = load_candidates(experiment.trials)
    with tempfile.TemporaryDirectory() as temporary, threadpool_limits(1):
        if len(found) < 2:
            _add_quick_fits(found, table, Path(temporary), time.monotonic() + spare * 0.7)
        if not found:
            raise TrialyardError("no model gives finite predictions for this table")
        best = _best_of_families(table, found)
        outputs, family_best = (
            np.stack([one.outputs["validation"] for one in found]),
            [*best.values()],
        )
        ensemble = fit_ensemble(plan, truth, outputs, family_best)
        selection = Selection(found, ensemble, cross_validate_ensemble(table, outputs, family_best))
        score = selection.validation.score()
        warnings = _baseline_warnings(plan, score)
        seconds = max(end - time.monotonic(), spare / 4)
        manifest = write_bundle(folder, table, selection, experiment, warnings, seconds)
    singles = [_single_model(table, found[at]) for at in family_best]
    lines = _comparison(table, singles, selection, manifest)
    if any(_is_visibly_better(plan, one.validation.score(), score) for one in singles):
        lines.append(SELECTION_BIAS_NOTE)
    lines += _threshold_note(plan, selection) + _coverage_note(manifest)
    return lines + [f"warning: {one}" for one in warnings]


def _baseline_warnings(plan: Plan, score: float) -> tuple[str, ...]:
    """Warn of the first baseline that does as well as the model."""
    for name, scores in plan.rules.items():
        if plan.objective.losses(score) >= plan.objective.losses(scores["validation"][plan.metric]):
            return (f"No model beats {'a' if name == CONSTANT else 'the'} {name}.",)
    return ()


def _add_quick_fits(found: list[Candidate], table: PreparedTable, folder: Path, end: float) -> None:
    """Train families here until `end`, but at least until there is a model."""
    for point in starting_points(table.plan):
        name, left = family_name(point["model"]), end - time.monotonic()
        if found and left <= 0:
            return
        if name in QUICK and name not in {one.family for one in found}:
            fitted = cross_validate(family_of(point["model"]), table, 0.6 * left)
            if np.isfinite(fitted.outputs).all():
                found.append(save_candidate(folder / name, table, point, fitted))


def _best_of_families(table: PreparedTable, found: list[Candidate]) -> dict[str, int]:
    def losses(at: int) -> tuple[float, ...]:
        trial = found[at].trial
        report = trial.metrics if trial else _single_model(table, found[at]).validation.report()
        return table.plan.objective.losses(report)

    worst_first = sorted(range(len(found)), key=losses)[::-1]
    best = {found[at].family: at for at in worst_first}
    return {family: best[family] for family in FAMILIES if family in best}


def _single_model(table: PreparedTable, candidate: Candidate) -> Selection:
    return Selection([candidate], *calibrate_single(table, candidate.outputs["validation"]))


def _is_visibly_better(plan: Plan, score: float, other: float) -> bool:
    is_better = plan.objective.losses(score) < plan.objective.losses(other)
    return is_better and format_score(plan.metric, score) != format_score(plan.metric, other)


def _comparison(
    table: PreparedTable, singles: list[Selection], selection: Selection, manifest: Manifest
) -> list[str]:
    metric, splits = table.plan.metric, list(table.plan.constant)
    shown = partial(format_score, metric)
    rows = [[f"Model, by {metric}", *splits, ""]]
    for name, rule in table.plan.rules.items():
        rows.append([name, *(shown(rule[split][metric]) for split in splits), ""])
    for single in singles:
        [one] = single.members
        scores = (shown(some.score()) for some in single.scored(table).values())
        source = f"trial {one.trial.number}" if one.trial else "a quick fit, for lack of trials"
        rows.append([one.family, *scores, source])
    families = dict.fromkeys(one.family for one in selection.members)
    mix = f"{counted(len(selection.members), 'model')}: {', '.join(families)}  <- exported"
    rows.append(["ensemble", *(shown(manifest.scores[s][metric]) for s in splits), mix])
    ranges = (" to ".join(map(shown, manifest.intervals[s].get(metric, ()))) for s in splits)
    rows.append(["  its 95% interval", *(one or "-" for one in ranges), ""])
    first, *widths, _ = (max(map(len, column)) for column in zip(*rows, strict=True))
    return [
        "   ".join([name.ljust(first), *map(str.rjust, scores, widths), note]).rstrip()
        for name, *scores, note in rows
    ]


def _threshold_note(plan: Plan, selection: Selection) -> list[str]:
    if (threshold := selection.ensemble.decision.threshold) in (None, 0.5):
        return []
    purpose = "these costs" if plan.costs else plan.metric
    return [
        f"For {purpose}, it predicts {plan.classes[plan.positive]!r} from a probability of "
        f"{threshold:.3g} on; predict --threshold sets another."
    ]


def _coverage_note(manifest: Manifest) -> list[str]:
    if not (coverage := Schema.model_validate(manifest.table).coverage):
        return []
    shares = " and ".join(f"{one.share:.1%} of the {split} rows" for split, one in coverage.items())
    return [f"The intervals of predict --interval {coverage['validation'].level} hold {shares}."]
