"""What puts a network's scores in proportion: their intervals, and a constant guess's scores."""

import math
from collections.abc import Callable
from functools import partial

import numpy as np

from trialyard.core import metrics
from trialyard.models.bundles.manifest import CONSTANT, Manifest

Scorer = Callable[[np.ndarray], float]  # from a mask of the examples to their score


def add_context(
    manifest: Manifest,
    split: str,
    values: np.ndarray,
    actual: np.ndarray,
    trained: np.ndarray,
    clusters: np.ndarray | None,
) -> None:
    """Complete the manifest's scores of a split.

    `values` are the model's probabilities or numbers, `actual` the split's targets, and `trained`
    those of training. Examples that share a number in `clusters` are not independent.
    """
    manifest.examples[split], classes = len(values), len(manifest.classes)
    if actual.size != len(values) or not np.isfinite(values).all():
        return  # several numbers for each example, or a model that diverged
    actual, trained = (x.ravel().astype(int if classes else float) for x in (actual, trained))
    clusters = np.arange(len(actual)) if clusters is None else clusters
    scores, intervals, constant = manifest.scores[split], {}, dict[str, float | None]()
    for name, (metric, scorer) in _scorers(manifest, values, actual).items():
        scores.setdefault(name, scorer(clusters >= 0))
        if interval := metrics.interval(metric, scorer, clusters):
            intervals[name] = interval
        guessed = metrics.constant_score(metric, actual, classes, None, learnt_from=trained)
        constant[name] = guessed if math.isfinite(guessed) else None
    manifest.intervals[split] = intervals
    manifest.baselines.setdefault(CONSTANT, {})[split] = constant


def _scorers(
    manifest: Manifest, values: np.ndarray, actual: np.ndarray
) -> dict[str, tuple[str, Scorer]]:
    """By each score's name in the manifest: the metric, and how to compute it."""
    if not manifest.classes:

        def of_numbers(metric: str, kept: np.ndarray) -> float:
            return metrics.score(metric, actual[kept], values[kept].astype(float), None)

        return {name: (name, partial(of_numbers, name)) for name in metrics.FOR_NUMBERS}
    # With many classes, going through all probabilities for each part would take seconds.
    chosen, losses = values.argmax(1), -np.log(values[np.arange(len(actual)), actual].clip(1e-15))

    def of_decisions(metric: str, kept: np.ndarray) -> float:
        counts = metrics.confusion(actual[kept], chosen[kept])
        return metrics.of_confusion(metric, counts, np.unique(actual[kept]))

    scorers: dict[str, tuple[str, Scorer]] = {
        "accuracy": ("accuracy", lambda kept: float((chosen == actual)[kept].mean())),
        "loss": ("log-loss", lambda kept: float(losses[kept].mean())),
    }
    if (tuned := manifest.tuned_metric) in metrics.OF_DECISIONS:
        scorers.setdefault(tuned, (tuned, partial(of_decisions, tuned)))
    return scorers
