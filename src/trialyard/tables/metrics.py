"""The scores of class probabilities, or of predicted numbers."""

from collections.abc import Callable, Iterable

import numpy as np
from sklearn import metrics as sk

from trialyard.errors import InputError, one_of

FOR_CLASSES = (
    *("accuracy", "balanced-accuracy", "f1", "mcc"),
    *("roc-auc", "average-precision", "log-loss"),
)
FOR_NUMBERS = ("rmse", "mae", "r2")
LOWER_IS_BETTER = ("log-loss", "rmse", "mae")

_ALIASES = {"auc": "roc-auc", "pr-auc": "average-precision", "f1-macro": "f1", "macro-f1": "f1"}
# These metrics reward finding rare classes, so probabilities are divided by a power of each share.
_BALANCE = {"balanced-accuracy": 1.0, "f1": 0.5, "mcc": 0.5}


def known_metric(typed: str | None) -> str | None:
    name = one_of("--metric", typed, (*FOR_CLASSES, *FOR_NUMBERS, *_ALIASES))
    return _ALIASES.get(name or "", name)


def metric_for(task: str, metric: str | None) -> str:
    fitting = FOR_CLASSES if task == "classification" else FOR_NUMBERS
    if metric and metric not in fitting:
        raise InputError(f"--metric {metric} does not fit a {task}; use {', '.join(fitting)}")
    return metric or fitting[0]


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


def score(metric: str, actual: np.ndarray, outputs: np.ndarray, positive: int) -> float:
    """`outputs` has a column for each class, or one of numbers.

    Of two classes, `positive` is the one to find. More classes count equally.
    """
    if not np.isfinite(outputs).all():
        return np.nan
    if metric in FOR_NUMBERS:
        of_numbers = (sk.root_mean_squared_error, sk.mean_absolute_error, sk.r2_score)
        return float(of_numbers[FOR_NUMBERS.index(metric)](actual, outputs[:, 0]))
    chosen, present = outputs.argmax(1), np.unique(actual)
    sought = [positive] if outputs.shape[1] == 2 else present

    def ranking(measure: Callable[[np.ndarray, np.ndarray], float]) -> float:
        if len(present) < 2:
            return np.nan
        return _mean(measure(actual == label, outputs[:, label]) for label in sought)

    match metric:
        case "accuracy":
            return float(np.mean(chosen == actual))
        case "balanced-accuracy":
            return _mean(np.mean(chosen[actual == label] == label) for label in present)
        case "f1":
            return sk.f1_score(actual, chosen, labels=sought, average="macro", zero_division=0)
        case "mcc":
            return float(sk.matthews_corrcoef(actual, chosen)) if len(present) > 1 else 0.0
        case "roc-auc":
            return ranking(sk.roc_auc_score)
        case "average-precision":
            return ranking(sk.average_precision_score)
    return float(-np.log(outputs[np.arange(len(actual)), actual].clip(1e-15)).mean())


def _mean(values: Iterable[float]) -> float:
    return float(np.mean(list(values)))
