"""From a model and labelled data to what `evaluate` shows."""

import math
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from trialyard import metrics
from trialyard.bundles.diagnostics import confusion_counts
from trialyard.bundles.manifest import Label, Manifest
from trialyard.bundles.mistakes import Mistake, worst_mistakes
from trialyard.bundles.model import Model
from trialyard.core.objective import Objective
from trialyard.evaluation.labelled import Columns, Labelled
from trialyard.tables.drift import Finding
from trialyard.tables.scoring import Scored


@dataclass
class Score:
    value: float | None  # None where the data leaves it undefined
    interval: tuple[float, float] | None  # at 95%
    recorded: dict[str, float]  # at training, by split
    is_worse: bool  # than the recorded score, by more than chance explains


@dataclass
class ClassScore:
    label: Label
    examples: int
    precision: float | None
    recall: float | None
    f1: float | None


@dataclass
class Evaluation:
    examples: int
    metric: str
    scores: dict[str, Score]
    mistakes: list[Mistake]  # the surest, or of a regression the largest
    drift: list[Finding]
    warnings: list[str]
    files: dict[str, str]  # the path of each image, by its name
    classes: list[ClassScore] = field(default_factory=list)
    confusion: list[list[int]] = field(default_factory=list)  # a row for each actual class


@dataclass
class _Problem:
    classes: list[str]
    positive: int
    metric: str


def evaluate_model(
    model: Model, source: Path, columns: Columns, threshold: float | None = None
) -> Evaluation:
    manifest, decision = Manifest.model_validate(model.manifest), model.decision(threshold)
    data, classes = _labelled(model, source, columns), model.classes
    tuned = manifest.settings if "recipe" in manifest.settings else {}  # a network from tune
    metric = metrics.metric_for(manifest.task, (manifest.table or tuned).get("metric"))
    chosen = decision(data.outputs) if classes else None
    problem = _Problem([*map(str, classes)], decision.sought, metric)
    scored = Scored(problem, data.sample, data.outputs, chosen)
    intervals, scores = scored.intervals(), {}
    for name, value in scored.scores().items():
        is_comparable = threshold is None or name not in metrics.OF_DECISIONS
        recorded = _recorded(manifest, name) if is_comparable else {}
        worse = _is_worse(name, intervals.get(name), recorded, manifest)
        scores[name] = Score(_defined(value), intervals.get(name), recorded, worse)
    places = np.asarray(data.places).tolist()
    mistakes = [*worst_mistakes(data.sample.actual, data.outputs, chosen, classes, places).values()]
    result = Evaluation(
        len(data.outputs), metric, scores, mistakes, data.drift, data.warnings, data.files
    )
    if chosen is not None:
        result.classes = _by_class(data, chosen, classes)
        result.confusion = confusion_counts(data.sample.actual, chosen, len(classes)).tolist()
    return result


def _labelled(model: Any, source: Path, columns: Columns) -> Labelled:
    """Each kind of model is spared the other's imports."""
    if model.manifest["kind"] == "table":
        from trialyard.evaluation import of_tables

        return of_tables.labelled(model, source, columns)
    from trialyard.evaluation import of_networks

    return of_networks.labelled(model, source, columns)


def _recorded(manifest: Manifest, metric: str) -> dict[str, float]:
    """A network's scores have other names. What a script calls its loss may be anything."""
    found: dict[str, float] = {}
    for split, scores in manifest.scores.items():
        value = scores.get(metric)
        if value is None and metric == "log-loss" and manifest.scored_by == "trialyard":
            value = scores.get("loss")
        if value is None and metric == "rmse" and (squared := scores.get("mse")) is not None:
            value = math.sqrt(max(squared, 0))
        found |= {} if value is None else {split: value}
    return found


def _is_worse(
    metric: str, interval: tuple[float, float] | None, recorded: dict[str, float], of: Manifest
) -> bool:
    """Whether the whole interval is worse than the whole of the recorded one."""
    split = "test" if "test" in recorded else "validation"
    if not interval or split not in recorded:
        return False
    losses = Objective.to(metrics.direction_of(metric)).losses
    before = of.intervals.get(split, {}).get(metric, [recorded[split]])
    return min(map(losses, interval)) > max(map(losses, before))


def _by_class(data: Labelled, chosen: np.ndarray, classes: list[Label]) -> list[ClassScore]:
    actual, weights, _ = data.sample
    right, given, wanted = (
        np.bincount(numbers, weights * counts, len(classes))
        for numbers, counts in ((actual, actual == chosen), (chosen, 1), (actual, 1))
    )
    with np.errstate(invalid="ignore"):
        ratios = np.column_stack([right / given, right / wanted, 2 * right / (given + wanted)])
    examples = np.bincount(actual, minlength=len(classes)).tolist()
    return [
        ClassScore(label, count, *map(_defined, some))
        for label, count, some in zip(classes, examples, ratios, strict=True)
    ]


def _defined(value: float) -> float | None:
    return float(value) if math.isfinite(value) else None
