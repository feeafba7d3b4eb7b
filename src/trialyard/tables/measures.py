"""A user's own measure of a table's model: the prices of mistakes, or a scikit-learn scorer."""

import math
import pickle
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any, NoReturn

import numpy as np

from trialyard.core import metrics
from trialyard.core.errors import InputError
from trialyard.data.sheets.cell_text import listed, quoted


def cost_matrix(given: Sequence[str], classes: list[str]) -> list[list[float]]:
    """Read the values of `--cost`. A mistake that none of them names costs 1."""
    if not classes:
        raise InputError(
            "--cost gives a price to mistaking one class for another, and the target is an amount; "
            "if its numbers are labels, give --task classification"
        )
    prices: dict[tuple[int, ...], float] = {}
    for text in given:
        names, _, number = text.rpartition("=")
        mistake = _mistake(text, names, classes)
        try:
            price = float(number)
        except ValueError:
            price = math.nan
        if not 0 <= price < math.inf:
            raise InputError(f"--cost {quoted(text)} needs a price of 0 or more, such as 2.5")
        if prices.setdefault(mistake, price) != price:
            raise InputError(f"--cost gives {quoted(names)} two prices")
    costs = 1 - np.eye(len(classes))
    for mistake in sorted(prices, key=len):  # a pair's own price outranks its class's
        costs[mistake] = prices[mistake]
    np.fill_diagonal(costs, 0)
    if not (totals := costs.sum(0)).all():
        raise InputError(
            f"with these costs, always predicting {quoted(classes[totals.argmin()])} is free, so "
            "there is nothing to learn; give a price to predicting it wrongly"
        )
    return [[*map(float, row)] for row in costs]


def _mistake(text: str, names: str, classes: list[str]) -> tuple[int, ...]:
    """Find the actual class, and the predicted one if it is named. A label may hold a colon."""
    cuts = [(names[:at], names[at + 1 :]) for at, mark in enumerate(names) if mark == ":"]
    for simplify in (str.strip, lambda label: label.strip().casefold()):
        keys = [simplify(label) for label in classes]
        places = {key: at for at, key in enumerate(keys) if keys.count(key) == 1}
        readings = [[*map(simplify, reading)] for reading in [(names,), *cuts]]
        found = [tuple(map(places.__getitem__, x)) for x in readings if places.keys() >= {*x}]
        if len(found) > 1:
            raise InputError(f"--cost {quoted(text)} has two readings, since a label holds a colon")
        if found and len({*found[0]}) < len(found[0]):
            raise InputError(f"--cost {quoted(text)} names a right answer, which costs nothing")
        if found:
            return found[0]
    raise InputError(
        "--cost takes ACTUAL=PRICE for missing a class, or ACTUAL:PREDICTED=PRICE for one kind of "
        f"mistake; got {quoted(text)}, and the classes are {listed(classes)}"
    )


def describe_costs(costs: metrics.Costs, classes: list[str]) -> str:
    """Say what each kind of mistake costs."""
    parts = []
    for actual, row in enumerate(costs):
        prices = {at: price for at, price in enumerate(row) if at != actual}
        if len({*prices.values()}) > 1 or len(classes) == 2:
            pair = f"an actual {quoted(classes[actual])} predicted as"
            shown = {at: x for at, x in prices.items() if x != 1 or len(classes) == 2}
            parts += [f"{pair} {quoted(classes[at])} costs {x:g}" for at, x in shown.items()]
        elif (price := max(prices.values())) != 1:
            parts.append(f"missing {quoted(classes[actual])} costs {price:g}")
    if len(classes) > 2 and any(1 in row for row in costs):
        parts.append("any other mistake costs 1" if parts else "every mistake costs 1")
    return f"Costs: {'; '.join(parts)}."


def metric_with_costs(metric: str | None) -> str:
    """Return the metric of a search that has costs. Only the costs may set its decisions."""
    if metric in metrics.OF_DECISIONS:
        raise InputError(
            f"--cost and --metric {metric} both say which class to predict; give one of them"
        )
    return metric or metrics.COST


@dataclass
class Scorer:
    """A scikit-learn scorer, applied to predictions that have already been made.

    `labels` gives the user's own label for each of the table's classes, in scikit-learn's order.
    """

    scorer: Callable[..., float]
    labels: Mapping[str, Any]

    def __call__(
        self,
        classes: list[str],
        y_true: np.ndarray,
        weights: np.ndarray,
        outputs: np.ndarray,
        y_pred: np.ndarray | None,
    ) -> float:
        if classes:
            order = [classes.index(text) for text in self.labels if text in classes]
            labels = np.array([self.labels[text] for text in classes])
            chosen = outputs.argmax(1) if y_pred is None else y_pred
            model, y_true = _fixed(labels[chosen], labels[order], outputs[:, order]), labels[y_true]
        else:
            model = _fixed(outputs[:, 0])
        weighted = {"sample_weight": weights} if np.ptp(weights) else {}
        return float(self.scorer(model, _Rows(len(y_true)), y_true, **weighted))


@cache
def load_scorer(path: str) -> Scorer:
    """Load the scorer that an estimator has pickled for its own search."""
    scorer: Scorer = pickle.loads(Path(path).read_bytes())
    return scorer


def check_scorer(path: str, classes: list[str], y_true: np.ndarray, weights: np.ndarray) -> None:
    """Try a scorer on perfect predictions, so that one that cannot work is refused at once."""
    outputs = metrics.as_outputs(y_true, len(classes) or 1)
    try:
        load_scorer(path)(classes, y_true, weights, outputs, None)
    except Exception as error:  # it is the user's code
        raise InputError(f"the scorer cannot score this target: {error}") from None


@dataclass
class _Rows:
    """Stands for `X`, which a search has only in encoded form."""

    count: int

    def __len__(self) -> int:
        return self.count

    def _refuse(self, *_: Any, **__: Any) -> NoReturn:
        raise InputError("it reads X, and a search gives a scorer only predictions and targets")

    __getitem__ = __getattr__ = __array__ = _refuse


def _fixed(
    y_pred: np.ndarray, classes: np.ndarray | None = None, probabilities: np.ndarray | None = None
) -> Any:
    """Return an estimator that gives these answers."""
    from sklearn.base import BaseEstimator, ClassifierMixin, RegressorMixin  # only for a scorer

    class Regressor(RegressorMixin, BaseEstimator):
        def predict(self, X: Any) -> np.ndarray:
            return y_pred

    class Classifier(ClassifierMixin, BaseEstimator):
        classes_ = classes

        def predict(self, X: Any) -> np.ndarray:
            return y_pred

        def predict_proba(self, X: Any) -> np.ndarray | None:
            return probabilities

    return Regressor() if classes is None else Classifier()
