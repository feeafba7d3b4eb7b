"""What each metric means, and which way is better, for networks and tables alike.

`chosen` holds a predicted class number for each example. `outputs` has a row for each: class
probabilities, or one number. Only NumPy is imported, so that no trial starts slower for it.
"""

from collections.abc import Iterable
from typing import Any

import numpy as np

from trialyard.core.objective import Direction
from trialyard.errors import InputError, one_of

FOR_CLASSES = (
    *("accuracy", "balanced-accuracy", "f1", "mcc"),
    *("roc-auc", "average-precision", "log-loss"),
)
FOR_NUMBERS = ("rmse", "mae", "r2")

_LOWER_IS_BETTER = ("log-loss", "mse", "rmse", "mae")
_ALIASES = {"auc": "roc-auc", "pr-auc": "average-precision", "f1-macro": "f1", "macro-f1": "f1"}
# These metrics reward finding rare classes, so probabilities are divided by a power of each share.
_BALANCE = {"balanced-accuracy": 1.0, "f1": 0.5, "mcc": 0.5}

Array = Any  # NumPy's or torch's. Tensors give a tensor on their device, so nothing waits for it.


def direction_of(metric: str) -> Direction:
    return Direction.MINIMIZE if metric in _LOWER_IS_BETTER else Direction.MAXIMIZE


def known_metric(typed: str | None) -> str | None:
    name = one_of("--metric", typed, (*FOR_CLASSES, *FOR_NUMBERS, *_ALIASES))
    return _ALIASES.get(name or "", name)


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


def log_loss(actual: np.ndarray, log_probabilities: np.ndarray) -> float:
    return float(-log_probabilities[np.arange(len(actual)), actual].mean())


def balanced_accuracy(actual: np.ndarray, chosen: np.ndarray) -> float:
    return _mean(np.mean(chosen[actual == label] == label) for label in np.unique(actual))


def f1(actual: np.ndarray, chosen: np.ndarray, classes: Iterable[int]) -> float:
    """The mean over `classes`. One that is neither present nor chosen scores 0."""
    pairs = ((actual == label, chosen == label) for label in classes)
    return _mean(2 * (a & c).sum() / max(1, a.sum() + c.sum()) for a, c in pairs)


def score(metric: str, actual: np.ndarray, outputs: np.ndarray, positive: int) -> float:
    """One of FOR_CLASSES or FOR_NUMBERS, or NaN if the model diverged.

    Of two classes, `positive` is the one to find. More classes count equally.
    """
    if not np.isfinite(outputs).all():
        return np.nan
    if metric in FOR_NUMBERS:
        return _of_numbers(metric, actual, outputs[:, 0])
    chosen, present = outputs.argmax(1), np.unique(actual)
    sought = [positive] if outputs.shape[1] == 2 else present
    match metric:
        case "accuracy":
            return float(accuracy(actual, chosen))
        case "balanced-accuracy":
            return balanced_accuracy(actual, chosen)
        case "f1":
            return f1(actual, chosen, sought)
        case "log-loss":
            return log_loss(
                actual, np.log(outputs.clip(1e-15))
            )  # a tree may give a class no chance
    from sklearn import metrics as sk  # slow to import, and only tables ask for the rest

    if metric == "mcc":
        return float(sk.matthews_corrcoef(actual, chosen)) if len(present) > 1 else 0.0
    if len(present) < 2:
        return np.nan
    measure = sk.roc_auc_score if metric == "roc-auc" else sk.average_precision_score
    return _mean(measure(actual == label, outputs[:, label]) for label in sought)


def _of_numbers(metric: str, actual: np.ndarray, predicted: np.ndarray) -> float:
    if metric != "r2":
        return float(
            np.sqrt(mse(actual, predicted)) if metric == "rmse" else mae(actual, predicted)
        )
    if len(actual) < 2:
        return np.nan
    # A constant target scores 1 if it is hit and 0 if not, as in scikit-learn.
    return float(np.nan_to_num(r2(actual, predicted), nan=1, neginf=0))


def class_weights(metric: str, counts: np.ndarray) -> list[float]:
    if metric not in _BALANCE:
        return []
    return ((counts.max() / counts) ** _BALANCE[metric]).tolist()


def weighted(outputs: np.ndarray, weights: list[float]) -> np.ndarray:
    if not weights:
        return outputs
    outputs = outputs * weights
    return outputs / outputs.sum(1, keepdims=True)


def loss(actual: np.ndarray, outputs: np.ndarray) -> float:
    """The squared error, of probabilities too: a smooth score that breaks ties."""
    return float(((outputs - as_outputs(actual, outputs.shape[1])) ** 2).sum(1).mean())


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
