"""What each metric means, and which way is better, for networks and tables alike.

`y_true` and `y_pred` hold a class number or a value for each example. `y_score` has a row for each:
class probabilities, or one number. Only NumPy is imported, so that no trial starts slower.
"""

import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np

from trialyard.core.errors import InputError, one_of
from trialyard.core.objective import Direction

OF_DECISIONS = ("accuracy", "balanced-accuracy", "f1", "mcc")
FOR_CLASSES = (*OF_DECISIONS, "roc-auc", "average-precision", "log-loss")
FOR_NUMBERS = ("rmse", "mae", "r2")
# These suit only some targets, or need more than the target, so they are computed on request.
RELATIVE = ("rmsle", "mape")
COST, SCORER = "cost", "scorer"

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
    "rmsle": "The root of the mean squared error of log(1 + value), so an error counts by its "
    "ratio to the value; 0 is perfect.",
    "mape": "The mean size of an error as a share of the actual value; 0.1 is 10%.",
    COST: "The expected cost of a prediction, at the prices that the mistakes were given.",
    SCORER: "The scikit-learn scorer that the model was tuned for; higher is better.",
}

_LOWER_IS_BETTER = ("log-loss", "mse", "rmse", "mae", *RELATIVE, COST)
_ALIASES = {"auc": "roc-auc", "pr-auc": "average-precision", "f1-macro": "f1", "macro-f1": "f1"}
_BOUNDS = {"mcc": (-1, 1), "r2": (-np.inf, 1), SCORER: (-np.inf, np.inf)}
_BOUNDS |= dict.fromkeys(_LOWER_IS_BETTER, (0, np.inf))
_BLOCKS = 20  # of the jackknife
_SHUFFLES = 4  # of the rows among the periods
# `scipy.stats.t.ppf(0.975, degrees)` from 1 degree of freedom up to the jackknife's 19. A network's
# bundle is evaluated without SciPy.
_STUDENTS_T = (
    *(12.7062047362, 4.3026527297, 3.1824463053, 2.7764451052, 2.5705818356),
    *(2.4469118511, 2.3646242516, 2.3060041352, 2.2621571628, 2.2281388520),
    *(2.2009851601, 2.1788128297, 2.1603686565, 2.1447866879, 2.1314495456),
    *(2.1199052992, 2.1098155778, 2.1009220402, 2.0930240544),
)

Array = Any  # NumPy's or torch's. Tensors give a tensor on their device, so nothing waits for it.
Weights = np.ndarray | None  # of the rows
Costs = Sequence[Sequence[float]]  # a row for each true class, and a column for each predicted one


def direction_of(metric: str) -> Direction:
    """Return whether the metric is maximized or minimized."""
    return Direction.MINIMIZE if metric in _LOWER_IS_BETTER else Direction.MAXIMIZE


def known_metric(typed: str | None) -> str | None:
    """Return the standard name of the metric that a user typed, or raise InputError."""
    name = one_of("--metric", typed, (*FOR_CLASSES, COST, *FOR_NUMBERS, *RELATIVE, *_ALIASES))
    return _ALIASES.get(name or "", name)


def task_of(metric: str | None) -> str | None:
    """Return whether the metric is for a classification or a regression."""
    return metric and ("classification" if metric in (*FOR_CLASSES, COST) else "regression")


def metric_for(task: str, metric: str | None) -> str:
    """Return the metric, or the task's default. Raise InputError if it does not fit the task."""
    fitting = (*FOR_CLASSES, COST) if task == "classification" else (*FOR_NUMBERS, *RELATIVE)
    if metric and metric not in fitting:
        raise InputError(f"--metric {metric} does not fit a {task}; use {', '.join(fitting)}")
    return metric or fitting[0]


def accuracy(y_true: Array, y_pred: Array, counted: Array = None) -> Array:
    """Compute the share of predictions that are right.

    `counted` is the number of examples, where some have a label that is to be ignored.

    With a column of `y_true` classes and k columns of `y_pred` ones, it is the top-k accuracy.
    """
    return (y_pred == y_true).sum() / (len(y_true) if counted is None else counted)


def mse(y_true: Array, y_pred: Array) -> Array:
    """Compute the mean squared error."""
    return ((y_pred - y_true) ** 2).mean()


def mae(y_true: Array, y_pred: Array) -> Array:
    """Compute the mean absolute error."""
    return abs(y_pred - y_true).mean()


def r2(y_true: np.ndarray, y_pred: np.ndarray) -> float:
    """Compute R², averaged over the columns. It is not finite if one of them is constant."""
    with np.errstate(all="ignore"):
        return float(np.mean(1 - ((y_pred - y_true) ** 2).mean(0) / y_true.var(0)))


def log_loss(y_true: np.ndarray, log_probabilities: np.ndarray, weights: Weights = None) -> float:
    """Compute the mean negative logarithm of the true class's probability."""
    return float(-np.average(log_probabilities[np.arange(len(y_true)), y_true], 0, weights))


def confusion(y_true: np.ndarray, y_pred: np.ndarray, weights: Weights = None) -> np.ndarray:
    """Count the examples, with a row for each true class and a column for each predicted one."""
    size = max(int(y_true.max()), int(y_pred.max()), 1) + 1
    return np.bincount(y_true.astype(int) * size + y_pred, weights, size**2).reshape(size, size)


def balanced_accuracy(y_true: np.ndarray, y_pred: np.ndarray) -> float:
    """Compute the mean recall over the classes that occur."""
    return score_from_confusion("balanced-accuracy", confusion(y_true, y_pred), ())


def f1(y_true: np.ndarray, y_pred: np.ndarray, classes: Iterable[int]) -> float:
    """Compute the F1 score, averaged over `classes`."""
    return score_from_confusion("f1", confusion(y_true, y_pred), classes)


def score_from_confusion(metric: str, counts: np.ndarray, classes: Iterable[int]) -> float:
    """Compute one of OF_DECISIONS from a confusion matrix.

    F1 is the mean over `classes`, and 0 for one that occurs nowhere.
    """
    right, total = counts.diagonal(), counts.sum()
    true_counts, predicted_counts = counts.sum(1), counts.sum(0)
    match metric:
        case "accuracy":
            return float(right.sum() / total)
        case "balanced-accuracy":
            return _mean(right[true_counts > 0] / true_counts[true_counts > 0])
        case "f1":
            return _mean(
                2 * right[one] / (true_counts[one] + predicted_counts[one] or 1) for one in classes
            )
    true_shares, predicted_shares = true_counts / total, predicted_counts / total
    variances = (1 - true_shares @ true_shares) * (1 - predicted_shares @ predicted_shares)
    covariance = right.sum() / total - true_shares @ predicted_shares
    return float(covariance / variances**0.5) if variances > 1e-12 else 0.0


def score(
    metric: str,
    y_true: np.ndarray,
    y_score: np.ndarray,
    positive: int | None,
    weights: Weights = None,
    y_pred: np.ndarray | None = None,
    costs: Costs = (),
) -> float:
    """Compute a metric, or NaN if the model diverged or the true values leave it undefined.

    Of two classes, `positive` is the one to find. With None, or with more classes, all count
    equally. By default `y_pred` is the likeliest class, or with `costs` the cheapest.
    """
    weights = np.ones(len(y_true)) if weights is None else weights
    if not np.isfinite(y_score).all() or not weights.any():
        return np.nan
    if metric in (*FOR_NUMBERS, *RELATIVE):
        return _regression_score(metric, y_true, y_score[:, 0], weights)
    if metric == "log-loss":
        return log_loss(y_true, np.log(y_score.clip(1e-15)), weights)
    present = np.flatnonzero(np.bincount(y_true, weights))
    sought = [positive] if y_score.shape[1] == 2 and positive is not None else present
    if metric in (*OF_DECISIONS, COST):
        y_pred = decide(y_score, costs=costs) if y_pred is None else y_pred
        if metric == COST:
            return float(np.average(np.asarray(costs)[y_true, y_pred], 0, weights))
        return score_from_confusion(metric, confusion(y_true, y_pred, weights), sought)
    if len(present) < 2:
        return np.nan
    return _mean(_ranking_score(metric, y_true == one, y_score[:, one], weights) for one in sought)


def chance_score(metric: str, y_true: np.ndarray) -> float:
    """Score one guess for all rows: the mean, or each class's share. F1 is the macro average."""
    if metric in OF_DECISIONS:
        commonest = np.full_like(y_true, np.bincount(y_true).argmax())
        return score_from_confusion(metric, confusion(y_true, commonest), np.unique(y_true))
    guess = [y_true.mean()] if metric in FOR_NUMBERS else np.bincount(y_true) / len(y_true)
    return score(metric, y_true, np.broadcast_to(guess, (len(y_true), len(guess))), 1)


def constant_score(
    metric: str,
    y_true: np.ndarray,
    classes: int,
    positive: int | None,
    weights: Weights = None,
    learnt_from: np.ndarray | None = None,
    costs: Costs = (),
) -> float:
    """Score the best constant guess, made from `learnt_from` or else from the scored values."""
    known, counts = (y_true, weights) if learnt_from is None else (learnt_from, None)
    guess = constant_guess(metric, known, classes, counts)
    y_score = np.broadcast_to(guess, (len(y_true), classes or 1))
    return score(metric, y_true, y_score, positive, weights, costs=costs)


def constant_guess(metric: str, y_true: np.ndarray, classes: int, weights: Weights) -> np.ndarray:
    """Return the one row of `y_score` that serves a metric best, such as the median for mae."""
    weights = np.ones(len(y_true)) if weights is None else weights
    if classes:
        return np.bincount(y_true, weights, classes) / weights.sum()
    if metric == "rmsle":
        return np.expm1([np.average(np.log1p(y_true.clip(0)), 0, weights)])
    if metric in ("mae", "mape"):
        order = np.argsort(y_true)
        mass = np.cumsum(error_weights(metric, y_true, weights)[order])
        return y_true[order[[np.searchsorted(mass, mass[-1] / 2)]]]
    return np.array([np.average(y_true, 0, weights)])


def error_weights(metric: str, y_true: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Return what each row's error counts in a fit: mape is mae, weighted by 1 / |y_true|."""
    if metric != "mape" or not y_true.all():
        return weights
    return (relative := weights / abs(y_true)) / relative.mean()


def _ranking_score(
    metric: str, is_positive: np.ndarray, scores: np.ndarray, weights: np.ndarray
) -> float:
    order = np.argsort(-scores)
    last_of_ties = np.flatnonzero(np.diff(scores[order], append=-np.inf))
    tp = np.r_[0, np.cumsum((weights * is_positive)[order])[last_of_ties]]
    fp = np.r_[0, np.cumsum((weights * ~is_positive)[order])[last_of_ties]]
    if metric == "roc-auc":
        return float(np.diff(fp) @ (tp[1:] + tp[:-1]) / (2 * tp[-1] * fp[-1]))
    return float(np.diff(tp) @ (tp / (tp + fp).clip(1e-300))[1:] / tp[-1])


def _regression_score(
    metric: str, y_true: np.ndarray, y_pred: np.ndarray, weights: np.ndarray
) -> float:
    if metric == "mae":
        return float(np.average(abs(y_pred - y_true), 0, weights))
    if metric == "mape":
        return float(np.average(abs(y_pred / y_true - 1), 0, weights)) if y_true.all() else np.nan
    if metric == "rmsle":
        if y_true.min() < 0:
            return np.nan
        return _regression_score("rmse", np.log1p(y_true), np.log1p(y_pred.clip(0)), weights)
    squared = float(np.average((y_pred - y_true) ** 2, 0, weights))
    if metric == "rmse":
        return squared**0.5
    if np.count_nonzero(weights) < 2:
        return np.nan
    variance = np.average((y_true - np.average(y_true, 0, weights)) ** 2, 0, weights)
    # A constant target scores 1 if it is hit and 0 if not, as in scikit-learn.
    return float(1 - squared / variance) if variance else float(not squared)


def interval(
    metric: str, score_with: Callable[[np.ndarray], float], clusters: np.ndarray, spread: float = 0
) -> tuple[float, float] | None:
    """Compute a 95% interval by the jackknife. `score_with` scores the rows that a mask keeps.

    Rows that share a number in `clusters` are not independent, so they are left out together.
    `spread` is a further, independent margin.
    """
    distinct, places = np.unique(clusters, return_inverse=True)
    if (count := min(len(distinct), _BLOCKS)) < 2:
        return None
    blocks = np.random.default_rng(0).permutation(len(distinct))[places] % count
    whole = score_with(blocks >= 0)
    partial_scores = np.array([score_with(blocks != block) for block in range(count)])
    if not np.isfinite(partial_scores).all():
        return None
    margin = _students_t(count - 1) * np.sqrt((count - 1) * partial_scores.var())
    if metric in FOR_CLASSES:  # the rule of three: though no row was wrong, 3 in n may be
        cost = np.log(len(clusters)) if metric == "log-loss" else 1
        margin = max(margin, 3 * cost / len(clusters))
    margin, (low, high) = math.hypot(margin, spread), _BOUNDS.get(metric, (0, 1))
    return float(max(low, whole - margin)), float(min(high, whole + margin))


def spread_of_periods(score_with: Callable[[np.ndarray], float], periods: np.ndarray) -> float:
    """Compute the 95% margin for one more period's score, as in a random-effects model.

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


def _students_t(degrees: int) -> float:
    """Return the two-sided 95% point. Beyond the table, its last entry is a little too wide."""
    return _STUDENTS_T[min(degrees, len(_STUDENTS_T)) - 1]


def loss(y_true: np.ndarray, y_score: np.ndarray, weights: Weights = None) -> float:
    """Compute the squared error, or the Brier score: a smooth score that breaks ties."""
    errors = ((y_score - as_outputs(y_true, y_score.shape[1])) ** 2).sum(1)
    return float(np.average(errors, 0, weights))


def as_outputs(y_true: np.ndarray, width: int) -> np.ndarray:
    """Return the `y_score` of a perfect model."""
    return y_true[:, None] if width == 1 else np.eye(width)[y_true]


def _mean(values: Iterable[float]) -> float:
    return float(np.mean(list(values)))


def decide(
    y_score: np.ndarray,
    class_weights: Sequence[float] = (),
    positive: int | None = None,
    threshold: float | None = None,
    costs: Costs = (),
) -> np.ndarray:
    """Return the predicted class number for each row of probabilities.

    Of two classes, `positive` is predicted from a probability of `threshold` on. Without one,
    the class with the lowest expected cost wins, or without `costs` that with the largest
    probability, times its weight if there are any.
    """
    if threshold is not None and positive is not None:
        return np.where(y_score[:, positive] >= threshold, positive, 1 - positive)
    if costs:
        return (y_score @ np.asarray(costs)).argmin(1)
    return (y_score * class_weights if class_weights else y_score).argmax(1)
