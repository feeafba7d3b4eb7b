"""Scores predictions on a split's rows, with their weights, and gives intervals."""

from dataclasses import dataclass
from typing import NamedTuple, Protocol

import numpy as np

from trialyard import metrics
from trialyard.core.objective import SCORE
from trialyard.tables.schema import LOSS

MOST_RANKED = 12  # classes; with more, an interval of a ranking metric takes seconds


class Sample(NamedTuple):
    """What the rows of a split are scored against."""

    actual: np.ndarray
    weights: np.ndarray
    clusters: np.ndarray

    def part(self, rows: np.ndarray | slice) -> "Sample":
        return Sample(*(one[rows] for one in self))


class Problem(Protocol):
    classes: list[str]  # empty for a regression

    @property
    def positive(self) -> int | None: ...

    @property
    def metric(self) -> str: ...


@dataclass
class Scored:
    problem: Problem
    sample: Sample
    outputs: np.ndarray
    chosen: np.ndarray | None = None  # by default the likeliest class

    def score(self, metric: str = "", kept: np.ndarray | slice = slice(None)) -> float:
        actual, weights, _ = self.sample.part(kept)
        chosen = None if self.chosen is None else self.chosen[kept]
        metric, positive = metric or self.problem.metric, self.problem.positive
        return metrics.score(metric, actual, self.outputs[kept], positive, weights, chosen)

    def scores(self) -> dict[str, float]:
        return {name: self.score(name) for name in self._metrics}

    @property
    def _metrics(self) -> tuple[str, ...]:
        return metrics.FOR_CLASSES if self.problem.classes else metrics.FOR_NUMBERS

    def interval(self, metric: str = "") -> tuple[float, float] | None:
        metric = metric or self.problem.metric
        return metrics.interval(metric, lambda kept: self.score(metric, kept), self.sample.clusters)

    def intervals(self) -> dict[str, tuple[float, float]]:
        names = self._metrics
        if len(self.problem.classes) > MOST_RANKED:
            names = (*metrics.OF_DECISIONS, "log-loss", self.problem.metric)
        return {name: found for name in names if (found := self.interval(name))}

    def report(self) -> dict[str, float]:
        """What the plan's objective ranks by."""
        loss = metrics.loss(self.sample.actual, self.outputs, self.sample.weights)
        return {SCORE: self.score(), LOSS: loss}
