"""Score a model on new labelled data, and compare that with the scores of its training."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np

from trialyard.core import metrics
from trialyard.core.objective import Objective
from trialyard.data.sheets.cell_text import quoted
from trialyard.models.bundles.diagnostics import Mistake, confusion_counts, worst_mistakes
from trialyard.models.bundles.manifest import Label, Manifest
from trialyard.models.bundles.model import Model, collected_notes
from trialyard.serving.labelled import ColumnFlags, Labelled, labelled_for_table
from trialyard.tables.explain.drift import Finding
from trialyard.tables.schema import Schema
from trialyard.tables.scoring import Predictions

Interval = tuple[float, float]


@dataclass
class RecordedScores:
    """The scores that a bundle recorded at training, as far as they are comparable."""

    manifest: Manifest
    splits: Sequence[str]  # those that were scored as the new data is
    threshold: float | None  # the user's, which training's decisions did not have

    def scores(self, metric: str) -> dict[str, float]:
        """Return the recorded score of each comparable split."""
        if self.threshold is not None and metric in (*metrics.OF_DECISIONS, metrics.COST):
            return {}
        found = {split: self._score(split, metric) for split in self.splits}
        return {split: value for split, value in found.items() if value is not None}

    def intervals(self, metric: str) -> dict[str, Interval]:
        """Return the recorded interval of each comparable split."""
        stored = self.manifest.intervals
        found = {x: stored.get(x, {}).get(self._name(x, metric)) for x in self.scores(metric)}
        return {split: interval for split, interval in found.items() if interval}

    def interval(self, metric: str) -> Interval | None:
        """Return the test score's interval, or without a test score that of validation."""
        return self.intervals(metric).get("test" if "test" in self.scores(metric) else "validation")

    def is_worse(self, metric: str, interval: Interval | None) -> bool:
        """Tell whether the whole interval is worse than the whole recorded one."""
        if not interval or not (before := self.interval(metric)):
            return False
        losses = Objective.to(metrics.direction_of(metric)).losses
        return min(map(losses, interval)) > max(map(losses, before))

    def _name(self, split: str, metric: str) -> str:
        """Return a metric's name in the manifest. What a script calls its loss may be anything."""
        is_own = self.manifest.scored_by == "trialyard"
        is_renamed = metric == "log-loss" and is_own and metric not in self.manifest.scores[split]
        return "loss" if is_renamed else metric

    def _score(self, split: str, metric: str) -> float | None:
        scores = self.manifest.scores[split]
        value = scores.get(self._name(split, metric))
        if value is None and metric == "rmse" and (squared := scores.get("mse")) is not None:
            return math.sqrt(max(squared, 0))
        return value


def comparable_splits(manifest: Manifest, data: Labelled) -> tuple[list[str], list[str]]:
    """Return the splits that were weighted as `data` is, and why any other is not shown."""
    column = Schema.model_validate(manifest.table).weight if manifest.table else None
    weighted = manifest.weighted
    if weighted is None:
        weighted = [*manifest.scores] if column else []
    is_even = not np.ptp(data.truth.weights)
    alike = [
        split
        for split in manifest.scores
        if (data.is_weighted_as_trained if split in weighted else is_even)
    ]
    if not (others := [split for split in manifest.scores if split not in alike]):
        return alike, []
    then = f"weighted by {quoted(column)}" if others[0] in weighted else "unweighted"
    now = f"weighted by {quoted(data.weight)}" if data.weight else "unweighted"
    return alike, [
        f"Training's {' and '.join(others)} scores are {then} and these are {now}, so they are "
        "not compared."
        + " Name the weights with --weight."
        * (others[0] in weighted and not data.weight)
    ]


# From a model and labelled data to what `evaluate` shows.

MIN_NEW = 20  # examples, to be scored apart from those of training


@dataclass
class Score:
    """One metric on the new data, beside a constant guess and the scores of training."""

    value: float | None  # None where the data leaves it undefined
    interval: tuple[float, float] | None  # at 95%
    constant: float | None  # the best constant guess's, on the same examples
    recorded: dict[str, float]  # at training, by split
    recorded_intervals: dict[str, tuple[float, float]]
    is_worse: bool  # than the recorded score, by more than chance explains


@dataclass
class Overlap:
    """The examples that the model was trained on, and the scores without them."""

    trained: int  # about how many
    examples: int  # that are surely new: a random three quarters of the others
    scores: dict[str, Score]  # on those, if there are enough


@dataclass
class ClassScore:
    """The precision, recall and F1 of one class."""

    label: Label
    examples: int
    precision: float | None
    recall: float | None
    f1: float | None


@dataclass
class IntervalCoverage:
    """How often the prediction intervals hold the true value, with the fields of `Coverage`."""

    level: float
    share: float
    width: float
    fifths: list[float]
    widths: list[float]
    interval: Interval | None  # of `share`, at 95%
    examples: int  # only the new ones, if they are scored apart
    is_too_low: bool  # for `level`, by more than chance explains


@dataclass
class Evaluation:
    """Everything that `trialyard evaluate` shows."""

    examples: int
    target: str | None
    weight: str | None  # the column that the scores are weighted by
    metric: str
    scores: dict[str, Score]
    overlap: Overlap | None
    mistakes: list[Mistake]  # the surest, or of a regression the largest
    drift: list[Finding]
    drift_checked: bool
    not_checked: list[str]
    warnings: list[str]
    training_warnings: list[str]
    files: dict[str, str]  # the path of each image, by its name
    classes: list[ClassScore] = field(default_factory=list)
    confusion: list[list[int]] = field(default_factory=list)  # a row for each actual class
    costs: list[list[float]] = field(default_factory=list)  # the prices, laid out as `confusion`
    coverage: IntervalCoverage | None = None


@dataclass
class _Problem:
    classes: list[str]
    positive: int | None
    metric: str
    costs: metrics.Costs
    scorer: None = None  # a bundle holds no code


def evaluate_model(
    model: Model,
    source: Path,
    columns: ColumnFlags,
    threshold: float | None = None,
    level: float | None = None,
) -> Evaluation:
    """Score a model. `level` is that of its prediction intervals, by default training's."""
    manifest, decision = Manifest.model_validate(model.manifest), model.decision(threshold)
    level = _recorded_level(manifest) if level is None else model.check_level(level)
    with collected_notes() as notes:
        data, classes = _labelled(model, source, columns, level), model.classes
    tuned = manifest.tuned_metric
    metric = metrics.metric_for(manifest.task, None if tuned == metrics.SCORER else tuned)
    is_macro = manifest.kind == "network" and metric == "f1"  # as its search scored it
    positive = None if is_macro else decision.positive_index
    problem = _Problem([*map(str, classes)], positive, metric, decision.costs)
    y_pred = decision(data.outputs) if classes else None
    scored = Predictions(problem, data.truth, data.outputs, y_pred)
    splits, unlike = comparable_splits(manifest, data)
    recorded = RecordedScores(manifest, splits, threshold)
    scores, (overlap, telling) = _scores(scored, recorded), _overlap(scored, recorded, data)
    if overlap:  # only new examples can show whether the model has got worse
        for name, score in scores.items():
            score.is_worse = name in overlap.scores and overlap.scores[name].is_worse
            score.recorded, score.recorded_intervals = {}, {}
    places = np.asarray(data.places).tolist()
    mistakes = worst_mistakes(data.truth.y_true, data.outputs, y_pred, classes, places)
    result = Evaluation(
        examples=len(data.outputs),
        target=manifest.target or columns.target,
        weight=data.weight,
        metric=metric,
        scores=scores,
        overlap=overlap,
        mistakes=[*mistakes.values()],
        drift=data.drift.findings() if data.drift else [],
        drift_checked=bool(data.drift),
        not_checked=_not_checked(data, recorded, metric),
        warnings=[*_overlap_warning(overlap, data), *unlike, *notes, *data.warnings],
        training_warnings=manifest.warnings,
        files=data.files,
        costs=decision.costs,
        coverage=_coverage(data, telling, level),
    )
    if y_pred is not None:
        result.classes = _by_class(data, y_pred, classes)
        result.confusion = confusion_counts(data.truth.y_true, y_pred, len(classes)).tolist()
    return result


def _recorded_level(manifest: Manifest) -> float | None:
    coverage = Schema.model_validate(manifest.table).coverage if manifest.table else {}
    return next((one.level for one in coverage.values()), None)


def _labelled(model: Any, source: Path, columns: ColumnFlags, level: float | None) -> Labelled:
    if model.manifest["kind"] == "table":
        return labelled_for_table(model, source, columns, level)
    from trialyard.serving.network_data import labelled_for_network  # a table needs no Pillow

    return labelled_for_network(model, source, columns)


def _scores(scored: Predictions, recorded: RecordedScores) -> dict[str, Score]:
    (y_true, weights, _), problem = scored.truth, scored.problem
    intervals, scores = scored.intervals(), {}
    for name, value in scored.scores().items():
        guess = metrics.constant_score(
            name, y_true, len(problem.classes), problem.positive, weights, costs=problem.costs
        )
        interval = intervals.get(name)
        is_worse = recorded.is_worse(name, interval)
        scores[name] = Score(
            _defined(value),
            interval,
            _defined(guess),
            recorded.scores(name),
            recorded.intervals(name),
            is_worse,
        )
    return scores


def _overlap(
    scored: Predictions, recorded: RecordedScores, data: Labelled
) -> tuple[Overlap | None, np.ndarray | slice]:
    """Return any overlap with training, and the examples that say most about new data."""
    fingerprint = recorded.manifest.fingerprint
    if not fingerprint or data.hashes is None or not (found := fingerprint.overlap(data.hashes)):
        return None, slice(None)
    share, is_new = found
    overlap = Overlap(round(share * len(is_new)), int(is_new.sum()), {})
    if overlap.examples >= MIN_NEW:
        y_pred = None if scored.y_pred is None else scored.y_pred[is_new]
        truth, outputs = scored.truth.part(is_new), scored.outputs[is_new]
        new = replace(scored, truth=truth, outputs=outputs, y_pred=y_pred)
        overlap.scores = _scores(new, recorded)
    return overlap, is_new if overlap.scores else slice(None)


def _coverage(
    data: Labelled, rows: np.ndarray | slice, level: float | None
) -> IntervalCoverage | None:
    if level is None or data.bounds is None:
        return None
    from trialyard.tables.intervals import measure_coverage  # a network's install lacks SciPy

    truth, bounds = data.truth.part(rows), data.bounds[rows]
    is_inside = (bounds[:, 0] <= truth.y_true) & (truth.y_true <= bounds[:, 1])

    def share(kept: Any) -> float:
        return float(np.average(is_inside[kept], weights=truth.weights[kept]))

    interval = metrics.interval("accuracy", share, truth.clusters)  # which is such a share too
    return IntervalCoverage(
        **measure_coverage(truth, data.outputs[rows, 0], bounds, level).model_dump(),
        interval=interval,
        examples=len(bounds),
        is_too_low=bool(interval and interval[1] < level),
    )


def _overlap_warning(overlap: Overlap | None, data: Labelled) -> list[str]:
    if not overlap:
        return []
    count = f"About {overlap.trained:,} of the" if overlap.examples else "All"
    found = (
        f"{count} {len(data.outputs):,} examples were in the model's training data, so the scores "
        "on all of them are too good and say little about new data."
    )
    if not overlap.scores:
        return [f"{found} Too few are new to score them apart."]
    return [f"{found} {overlap.examples:,} others, which are surely new, are scored apart."]


def _not_checked(data: Labelled, recorded: RecordedScores, metric: str) -> list[str]:
    """List what a reader might otherwise take the lack of a finding to rule out."""
    manifest = recorded.manifest
    gaps = [f"Drift in {one}." for one in data.drift.unchecked()] if data.drift else []
    if not data.drift:
        why = "only a table's model has" if manifest.kind == "network" else "this bundle lacks"
        gaps.append(f"Drift, since {why} a profile of its training data.")
    if not manifest.fingerprint or data.hashes is None:
        gaps.append("Whether the model was trained on some of these examples.")
    if manifest.tuned_metric == metrics.SCORER:
        gaps.append("The scorer that the model was tuned for, since a bundle holds no code.")
    if recorded.scores(metric) and not recorded.interval(metric):
        gaps.append("Whether the scores are worse than training's, which have no interval.")
    return gaps


def _by_class(data: Labelled, y_pred: np.ndarray, classes: list[Label]) -> list[ClassScore]:
    y_true, weights, _ = data.truth
    right, given, wanted = (
        np.bincount(numbers, weights * counts, len(classes))
        for numbers, counts in ((y_true, y_true == y_pred), (y_pred, 1), (y_true, 1))
    )
    with np.errstate(invalid="ignore"):
        ratios = np.column_stack([right / given, right / wanted, 2 * right / (given + wanted)])
    examples = np.bincount(y_true, minlength=len(classes)).tolist()
    return [
        ClassScore(label, count, *map(_defined, some))
        for label, count, some in zip(classes, examples, ratios, strict=True)
    ]


def _defined(value: float) -> float | None:
    return float(value) if math.isfinite(value) else None
