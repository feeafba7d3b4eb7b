"""What each metric means, and which way is better, for networks and tables alike.

`chosen` holds a predicted class number for each example. `outputs` has a row for each: class
probabilities, or one number. Only NumPy is imported, so that no trial starts slower for it.
"""

import functools
import math
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from trialyard.core.errors import InputError, one_of
from trialyard.core.objective import Direction

OF_DECISIONS = ("accuracy", "balanced-accuracy", "f1", "mcc")
FOR_CLASSES = (*OF_DECISIONS, "roc-auc", "average-precision", "log-loss")
FOR_NUMBERS = ("rmse", "mae", "r2")

MEANINGS = {
    "accuracy": "The share of predictions that are right.",
    "balanced-accuracy": "The share of each class that is found, averaged over the classes.",
    "f1": "The harmonic mean of precision and recall; 1 is perfect.",
    "mcc": "The correlation of predicted and actual classes; 0 is chance, and 1 is perfect.",
    "roc-auc": "How often a class's own example gets a higher probability of it than another "
    "example does; 0.5 is chance, and 1 is perfect.",
    "average-precision": "The precision, averaged over all thresholds; a class's share is "
    "chance, and 1 is perfect.",
    "log-loss": "The mean of minus the logarithm of the actual class's probability, so a sure "
    "mistake costs most; 0 is perfect.",
    "mse": "The mean squared error; 0 is perfect.",
    "rmse": "The root of the mean squared error, in the target's unit; large errors count most.",
    "mae": "The mean size of an error, in the target's unit.",
    "r2": "The share of the target's variance that is explained; 0 is as good as its mean, and 1 "
    "is perfect.",
}

_LOWER_IS_BETTER = ("log-loss", "mse", "rmse", "mae")
_ALIASES = {"auc": "roc-auc", "pr-auc": "average-precision", "f1-macro": "f1", "macro-f1": "f1"}
_BOUNDS = {"mcc": (-1, 1), "r2": (-np.inf, 1)} | dict.fromkeys(_LOWER_IS_BETTER, (0, np.inf))
_BLOCKS = 20  # of the jackknife
_SHUFFLES = 4  # of the rows among the periods

Array = Any  # NumPy's or torch's. Tensors give a tensor on their device, so nothing waits for it.
Weights = np.ndarray | None  # of the rows


def direction_of(metric: str) -> Direction:
    return Direction.MINIMIZE if metric in _LOWER_IS_BETTER else Direction.MAXIMIZE


def known_metric(typed: str | None) -> str | None:
    name = one_of("--metric", typed, (*FOR_CLASSES, *FOR_NUMBERS, *_ALIASES))
    return _ALIASES.get(name or "", name)


def task_of(metric: str | None) -> str | None:
    return metric and ("classification" if metric in FOR_CLASSES else "regression")


def metric_for(task: str, metric: str | None) -> str:
    fitting = FOR_CLASSES if task == "classification" else FOR_NUMBERS
    if metric and metric not in fitting:
        raise InputError(f"--metric {metric} does not fit a {task}; use {', '.join(fitting)}")
    return metric or fitting[0]


def accuracy(actual: Array, chosen: Array, counted: Array = None) -> Array:
    """`counted` is the number of examples, where some have a label that is to be ignored.

    With a column of `actual` classes and k columns of `chosen` ones, it is the top-k accuracy.
    """
    return (chosen == actual).sum() / (len(actual) if counted is None else counted)


def mse(actual: Array, predicted: Array) -> Array:
    return ((predicted - actual) ** 2).mean()


def mae(actual: Array, predicted: Array) -> Array:
    return abs(predicted - actual).mean()


def r2(actual: np.ndarray, predicted: np.ndarray) -> float:
    """The mean over the columns. Not finite if one of them is constant."""
    with np.errstate(all="ignore"):
        return float(np.mean(1 - ((predicted - actual) ** 2).mean(0) / actual.var(0)))


def log_loss(actual: np.ndarray, log_probabilities: np.ndarray, weights: Weights = None) -> float:
    return float(-np.average(log_probabilities[np.arange(len(actual)), actual], 0, weights))


def confusion(actual: np.ndarray, chosen: np.ndarray, weights: Weights = None) -> np.ndarray:
    """A row for each actual class, and a column for each chosen one."""
    size = max(int(actual.max()), int(chosen.max()), 1) + 1
    return np.bincount(actual.astype(int) * size + chosen, weights, size**2).reshape(size, size)


def balanced_accuracy(actual: np.ndarray, chosen: np.ndarray) -> float:
    return of_confusion("balanced-accuracy", confusion(actual, chosen), ())


def f1(actual: np.ndarray, chosen: np.ndarray, classes: Iterable[int]) -> float:
    return of_confusion("f1", confusion(actual, chosen), classes)


def of_confusion(metric: str, counts: np.ndarray, classes: Iterable[int]) -> float:
    """One of OF_DECISIONS. F1 is the mean over `classes`, and 0 for one that is nowhere."""
    right, actual, chosen, total = counts.diagonal(), counts.sum(1), counts.sum(0), counts.sum()
    match metric:
        case "accuracy":
            return float(right.sum() / total)
        case "balanced-accuracy":
            return _mean(right[actual > 0] / actual[actual > 0])
        case "f1":
            return _mean(2 * right[one] / (actual[one] + chosen[one] or 1) for one in classes)
    actual, chosen = actual / total, chosen / total
    spread = (1 - actual @ actual) * (1 - chosen @ chosen)
    return float((right.sum() / total - actual @ chosen) / spread**0.5) if spread > 1e-12 else 0.0


def score(
    metric: str,
    actual: np.ndarray,
    outputs: np.ndarray,
    positive: int | None,
    weights: Weights = None,
    chosen: np.ndarray | None = None,
) -> float:
    """One of FOR_CLASSES or FOR_NUMBERS, or NaN if the model diverged.

    Of two classes, `positive` is the one to find. With None, or with more classes, all count
    equally. By default the likeliest class is the `chosen` one.
    """
    weights = np.ones(len(actual)) if weights is None else weights
    if not np.isfinite(outputs).all() or not weights.any():
        return np.nan
    if metric in FOR_NUMBERS:
        return _of_numbers(metric, actual, outputs[:, 0], weights)
    if metric == "log-loss":
        return log_loss(actual, np.log(outputs.clip(1e-15)), weights)
    present = np.flatnonzero(np.bincount(actual, weights))
    sought = [positive] if outputs.shape[1] == 2 and positive is not None else present
    if metric in OF_DECISIONS:
        chosen = outputs.argmax(1) if chosen is None else chosen
        return of_confusion(metric, confusion(actual, chosen, weights), sought)
    if len(present) < 2:
        return np.nan
    return _mean(_of_ranking(metric, actual == one, outputs[:, one], weights) for one in sought)


def chance_score(metric: str, actual: np.ndarray) -> float:
    """The score of one guess for all rows: the mean, or each class's share. f1 is macro."""
    if metric in OF_DECISIONS:
        commonest = np.full_like(actual, np.bincount(actual).argmax())
        return of_confusion(metric, confusion(actual, commonest), np.unique(actual))
    guess = [actual.mean()] if metric in FOR_NUMBERS else np.bincount(actual) / len(actual)
    return score(metric, actual, np.broadcast_to(guess, (len(actual), len(guess))), 1)


def constant_score(
    metric: str,
    actual: np.ndarray,
    classes: int,
    positive: int | None,
    weights: Weights = None,
    learnt_from: np.ndarray | None = None,
) -> float:
    """The score of one guess for all rows: each class's share, the mean, or for mae the median.

    The guess is made from the values in `learnt_from`, by default those that are scored.
    """
    known, counts = (actual, weights) if learnt_from is None else (learnt_from, None)
    if classes:
        guess = (totals := np.bincount(known, counts, classes)) / totals.sum()
    elif metric == "mae":
        order = np.argsort(known)
        mass = np.cumsum(np.ones(len(known)) if counts is None else counts[order])
        guess = known[order[np.searchsorted(mass, mass[-1] / 2)]]
    else:
        guess = np.average(known, 0, counts)
    outputs = np.broadcast_to(guess, (len(actual), classes or 1))
    return score(metric, actual, outputs, positive, weights)


def _of_ranking(
    metric: str, is_sought: np.ndarray, scores: np.ndarray, weights: np.ndarray
) -> float:
    order = np.argsort(-scores)
    last_of_ties = np.flatnonzero(np.diff(scores[order], append=-np.inf))
    found = np.r_[0, np.cumsum((weights * is_sought)[order])[last_of_ties]]
    wrong = np.r_[0, np.cumsum((weights * ~is_sought)[order])[last_of_ties]]
    if metric == "roc-auc":
        return float(np.diff(wrong) @ (found[1:] + found[:-1]) / (2 * found[-1] * wrong[-1]))
    return float(np.diff(found) @ (found / (found + wrong).clip(1e-300))[1:] / found[-1])


def _of_numbers(
    metric: str, actual: np.ndarray, predicted: np.ndarray, weights: np.ndarray
) -> float:
    if metric == "mae":
        return float(np.average(abs(predicted - actual), 0, weights))
    squared = float(np.average((predicted - actual) ** 2, 0, weights))
    if metric == "rmse":
        return squared**0.5
    if np.count_nonzero(weights) < 2:
        return np.nan
    variance = np.average((actual - np.average(actual, 0, weights)) ** 2, 0, weights)
    # A constant target scores 1 if it is hit and 0 if not, as in scikit-learn.
    return float(1 - squared / variance) if variance else float(not squared)


def interval(
    metric: str, score_with: Callable[[np.ndarray], float], clusters: np.ndarray, spread: float = 0
) -> tuple[float, float] | None:
    """At 95%, by the jackknife. `score_with` scores the rows that a mask keeps.

    Rows that share a number in `clusters` are not independent, so they are left out together.
    `spread` is a further, independent margin.
    """
    distinct, places = np.unique(clusters, return_inverse=True)
    if (count := min(len(distinct), _BLOCKS)) < 2:
        return None
    blocks = np.random.default_rng(0).permutation(len(distinct))[places] % count
    whole = score_with(blocks >= 0)
    rests = np.array([score_with(blocks != block) for block in range(count)])
    if not np.isfinite(rests).all():
        return None
    margin = _students_t(count - 1) * np.sqrt((count - 1) * rests.var())
    if metric not in FOR_NUMBERS:  # the rule of three: though no row was wrong, 3 in n may be
        cost = np.log(len(clusters)) if metric == "log-loss" else 1
        margin = max(margin, 3 * cost / len(clusters))
    margin, (low, high) = math.hypot(margin, spread), _BOUNDS.get(metric, (0, 1))
    return float(max(low, whole - margin)), float(min(high, whole + margin))


def spread_of_periods(score_with: Callable[[np.ndarray], float], periods: np.ndarray) -> float:
    """The 95% margin for the true score of one more period, as in a random-effects model.

    Only what the periods' scores vary beyond those of random parts of the same sizes counts.
    """

    def scores(parts: np.ndarray) -> np.ndarray:
        found = np.array([score_with(parts == part) for part in np.unique(parts)])
        return found[np.isfinite(found)]

    rng = np.random.default_rng(0)
    own, shuffled = scores(periods), [scores(rng.permutation(periods)) for _ in range(_SHUFFLES)]
    if min(map(len, (own, *shuffled))) < 3:
        return 0
    variance = own.var(ddof=1) - np.mean([some.var(ddof=1) for some in shuffled])
    return _students_t(len(own) - 1) * math.sqrt(max(variance, 0))


@functools.cache
def _students_t(degrees: int) -> float:
    """The two-sided 95% point. For this alone, a network's small install would need SciPy."""

    def area(angle: float) -> float:
        """The integral of cos ** (degrees - 1), where t is sqrt(degrees) * tan(angle)."""
        total = angle if degrees % 2 else math.sin(angle)
        for power in range(3 - degrees % 2, degrees, 2):
            total = (math.cos(angle) ** (power - 1) * math.sin(angle) + (power - 1) * total) / power
        return total

    low, high, wanted = 0.0, math.pi / 2, 0.95 * area(math.pi / 2)
    while low < (middle := (low + high) / 2) < high:
        low, high = (middle, high) if area(middle) < wanted else (low, middle)
    return math.sqrt(degrees) * math.tan(low)


def loss(actual: np.ndarray, outputs: np.ndarray, weights: Weights = None) -> float:
    """The squared error, of probabilities too: a smooth score that breaks ties."""
    errors = ((outputs - as_outputs(actual, outputs.shape[1])) ** 2).sum(1)
    return float(np.average(errors, 0, weights))


def as_outputs(actual: np.ndarray, width: int) -> np.ndarray:
    """What a perfect model would put out."""
    return actual[:, None] if width == 1 else np.eye(width)[actual]


def _mean(values: Iterable[float]) -> float:
    return float(np.mean(list(values)))


def decide(
    outputs: np.ndarray, class_weights: list[float], positive: int | None, threshold: float | None
) -> np.ndarray:
    """A class number for each row of probabilities.

    Of two classes, `positive` is chosen from a probability of `threshold` on. Without a threshold,
    the largest probability wins, times its class's weight if there are any.
    """
    if threshold is not None and positive is not None:
        return np.where(outputs[:, positive] >= threshold, positive, 1 - positive)
    return (outputs * class_weights if class_weights else outputs).argmax(1)
