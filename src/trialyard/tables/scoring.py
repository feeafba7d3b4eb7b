"""Score predictions on a split's rows, with their weights, and give confidence intervals."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple, Protocol

import numpy as np

from trialyard.core import metrics
from trialyard.core.objective import SCORE
from trialyard.tables.measures import load_scorer
from trialyard.tables.schema import LOSS

MAX_RANKED = 12  # classes; with more, an interval of a ranking metric takes seconds


class GroundTruth(NamedTuple):
    """What the rows of a split are scored against."""

    y_true: np.ndarray
    weights: np.ndarray
    clusters: np.ndarray

    def part(self, rows: np.ndarray | slice) -> "GroundTruth":
        return GroundTruth(*(one[rows] for one in self))


class Problem(Protocol):
    """What scoring needs to know of a task."""

    classes: list[str]  # empty for a regression

    @property
    def positive(self) -> int | None: ...

    @property
    def metric(self) -> str: ...

    @property
    def costs(self) -> metrics.Costs: ...

    @property
    def scorer(self) -> str | None: ...


@dataclass
class Predictions:
    """A model's outputs for some rows, beside their ground truth."""

    problem: Problem
    truth: GroundTruth
    outputs: np.ndarray
    y_pred: np.ndarray | None = None  # by default the likeliest class, or the cheapest

    def score(self, metric: str = "", kept: np.ndarray | slice = slice(None)) -> float:
        y_true, weights, _ = self.truth.part(kept)
        y_pred = None if self.y_pred is None else self.y_pred[kept]
        problem, outputs = self.problem, self.outputs[kept]
        if (metric := metric or problem.metric) == metrics.SCORER and problem.scorer:
            try:
                return load_scorer(problem.scorer)(
                    problem.classes, y_true, weights, outputs, y_pred
                )
            except ValueError:  # as scikit-learn says that these rows leave a score undefined
                return np.nan
        return metrics.score(
            metric, y_true, outputs, problem.positive, weights, y_pred, problem.costs
        )

    def scores(self) -> dict[str, float]:
        return {name: self.score(name) for name in self._metrics}

    @property
    def _metrics(self) -> tuple[str, ...]:
        usual = metrics.FOR_CLASSES if self.problem.classes else metrics.FOR_NUMBERS
        return tuple(dict.fromkeys([*usual, *self._asked_for]))

    @property
    def _asked_for(self) -> list[str]:
        return [self.problem.metric, *[metrics.COST] * bool(self.problem.costs)]

    def interval(self, metric: str = "", spread: float = 0) -> tuple[float, float] | None:
        metric = metric or self.problem.metric
        return metrics.interval(metric, partial(self.score, metric), self.truth.clusters, spread)

    def intervals(self, spreads: Mapping[str, float] = {}) -> dict[str, tuple[float, float]]:
        found = {name: self.interval(name, spreads.get(name, 0)) for name in self._quick_metrics}
        return {name: bounds for name, bounds in found.items() if bounds}

    def spreads(self, stretches: np.ndarray | None) -> dict[str, float]:
        """Estimate for each metric how much its score varies from period to period."""
        if stretches is None:
            return {}
        return {
            name: metrics.spread_of_periods(partial(self.score, name), stretches)
            for name in self._quick_metrics
        }

    @property
    def _quick_metrics(self) -> tuple[str, ...]:
        if len(self.problem.classes) > MAX_RANKED:
            return (*metrics.OF_DECISIONS, "log-loss", *self._asked_for)
        return self._metrics

    def report(self) -> dict[str, float]:
        """Return what the plan's objective ranks by."""
        score = self.score()
        if self.problem.metric in metrics.RELATIVE:  # the squared error would favour other models
            return {SCORE: score, LOSS: score}
        loss = metrics.loss(self.truth.y_true, self.outputs, self.truth.weights)
        return {SCORE: score, LOSS: loss}


def format_score(metric: str, score: float | None) -> str:
    if score is None or np.isnan(score):
        return "-"
    is_tiny = metric in ("rmse", "mae", metrics.COST) and 0 < score < 0.01  # in the user's unit
    return f"{score:.5g}" if is_tiny or abs(score) >= 1000 else f"{score:z.4f}"
