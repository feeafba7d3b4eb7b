"""Prediction intervals for a regression, by conformal prediction from its out-of-fold errors.

Each error is divided by the size that a small model expects it to have, so intervals are wider
where errors are larger (Lei et al. 2018, section 5.2). The quantiles of these scaled errors are
taken apart for low and high predictions (Mondrian conformal prediction), and apart for each tail.
"""

from dataclasses import dataclass
from numbers import Real
from pathlib import Path
from typing import Self

import numpy as np
from scipy import sparse

from trialyard.core.errors import InputError
from trialyard.tables.encoder import Features
from trialyard.tables.learners import Arrays
from trialyard.tables.schema import Coverage
from trialyard.tables.scoring import GroundTruth

INTERVALS_FILE = "intervals.safetensors"
SHOWN_LEVEL = 0.9  # of the coverage that a bundle records
MAX_CALIBRATED = 20_000  # rows
FOLDS = 5
KNOTS = 7  # of the error's size, as a function of the prediction
MAX_INPUTS, ROWS_PER_INPUT = 16, 100  # the features that the size also depends on
MIN_EVIDENCE = 3  # standard errors, that a feature needs to be one of them
INPUT_KNOTS = np.array([-2, -0.8, -0.2, 0.2, 0.8, 2])  # their ranks are normal scores
PENALTY = 5  # on each ramp, which pulls the size toward one band for all
ROWS_PER_BIN = 200  # the coverage of a 90% interval then has a standard error of 2 points
# Where the errors' quantiles are stored: at every half percent, and more finely in the tails.
_TAIL = np.array([0.0005, 0.001, 0.0025])
PROBABILITIES = np.r_[_TAIL, np.arange(1, 200) / 200, 1 - _TAIL[::-1]]


@dataclass
class Intervals(Arrays):
    """What turns a prediction into an interval."""

    knots: np.ndarray  # predictions, between which the logarithm of the size is linear
    inputs: np.ndarray  # places among the dense features
    weights: np.ndarray  # of `_design`'s columns
    edges: np.ndarray  # predictions that divide the bins
    quantiles: np.ndarray  # of the scaled errors: a row for each bin, at PROBABILITIES
    rows: int  # that calibrated it
    is_nonnegative: bool  # every known target is

    @classmethod
    def load(cls, folder: Path) -> Self:
        return cls.parse((folder / INTERVALS_FILE).read_bytes())

    @property
    def highest_level(self) -> float:
        """The highest level that so many rows can vouch for: one of them lies in each tail."""
        return float(np.floor(1000 * min(1 - 2 / (self.rows + 1), 1 - 2 * _TAIL[0]) + 1e-9) / 1000)

    def check(self, level: object) -> float:
        """Return the level that a user asked for, or raise InputError."""
        if not isinstance(level, Real) or not 0 < float(level) < 1:
            raise InputError(
                f"an interval's level is a probability between 0 and 1, such as 0.9; got {level!r}"
            )
        if float(level) > self.highest_level:
            raise InputError(
                f"the {int(self.rows):,} validation rows of this model give intervals up to a "
                f"level of {self.highest_level:g}; got {level}"
            )
        return float(level)

    def bounds(self, y_pred: np.ndarray, features: Features, level: float) -> np.ndarray:
        """Return a row for each prediction, with its lower and its upper bound."""
        size = _size(self.knots, self.inputs, self.weights, y_pred, _matrix(features))
        return self._around(y_pred, size, self.check(level))

    def _around(self, y_pred: np.ndarray, size: np.ndarray, level: float) -> np.ndarray:
        tails = (1 - level) / 2, (1 + level) / 2
        ends = np.array([np.interp(tails, PROBABILITIES, one) for one in self.quantiles])
        ends = ends.clip([-np.inf, 0], [0, np.inf])  # so that each interval holds its prediction
        bounds = y_pred[:, None] + size[:, None] * ends[np.searchsorted(self.edges, y_pred)]
        if self.is_nonnegative:
            bounds[(y_pred >= 0) & (bounds[:, 0] < 0), 0] = 0
        return bounds


def fit_intervals(
    truth: GroundTruth, y_pred: np.ndarray, features: Features
) -> tuple[Intervals, Coverage | None]:
    """Calibrate intervals on out-of-fold predictions, and cross-validate their coverage.

    No row's error is scaled, or its interval set, with the help of that row or of its cluster.
    """
    errors, matrix, folds = truth.y_true - y_pred, _matrix(features), _folds(truth.clusters)
    knots = np.unique(np.quantile(y_pred, np.linspace(0.01, 0.99, KNOTS)))

    def fit_size(rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        return _fit_size(knots, y_pred[rows], matrix[rows], errors[rows], truth.part(rows))

    size = np.empty(len(errors))
    for held in folds:
        size[held] = _size(knots, *fit_size(~held), y_pred[held], matrix[held])
    everything = np.ones(len(errors), bool)
    model, is_nonnegative = fit_size(everything), bool(truth.y_true.min() >= 0)

    def calibrate(rows: np.ndarray) -> Intervals:
        bins = _binned_quantiles(y_pred[rows], (errors / size)[rows], truth.part(rows))
        return Intervals(knots, *model, *bins, int(rows.sum()), is_nonnegative)

    intervals = calibrate(everything)
    if intervals.highest_level < SHOWN_LEVEL:
        return intervals, None
    bounds = np.empty((len(errors), 2))
    for held in folds:
        bounds[held] = calibrate(~held)._around(y_pred[held], size[held], SHOWN_LEVEL)
    return intervals, measure_coverage(truth, y_pred, bounds, SHOWN_LEVEL)


def measure_coverage(
    truth: GroundTruth, y_pred: np.ndarray, bounds: np.ndarray, level: float
) -> Coverage:
    """Measure how many true values lie in their intervals, in all and by fifth of prediction."""
    is_inside = (bounds[:, 0] <= truth.y_true) & (truth.y_true <= bounds[:, 1])
    widths, weights = bounds[:, 1] - bounds[:, 0], truth.weights
    fifths = np.array_split(np.argsort(y_pred, kind="stable"), 5) if len(y_pred) >= 5 else []
    return Coverage(
        level=level,
        share=np.average(is_inside, weights=weights),
        width=np.median(widths),
        fifths=[np.average(is_inside[one], weights=weights[one]) for one in fifths],
        widths=[np.median(widths[one]) for one in fifths],
    )


def _folds(clusters: np.ndarray) -> list[np.ndarray]:
    """Return a mask for each fold. None divides a cluster, unless all rows are of one."""
    distinct, places = np.unique(clusters, return_inverse=True)
    if len(distinct) < 2:
        places = np.arange(len(places))
    parts = np.random.default_rng(0).permutation(places.max() + 1)[places] % FOLDS
    return [parts == part for part in np.unique(parts)]


def _matrix(features: Features) -> np.ndarray:
    return features.dense("ranks")


def _design(knots: np.ndarray, y_pred: np.ndarray, inputs: np.ndarray) -> np.ndarray:
    """Return a constant, and for the prediction and each input a ramp from knot to knot."""

    def ramps(values: np.ndarray, ends: np.ndarray) -> np.ndarray:
        return ((values[:, None] - ends[:-1]) / np.diff(ends)).clip(0, 1)

    others = (ramps(one, INPUT_KNOTS) for one in inputs.T)
    return np.column_stack([np.ones(len(y_pred)), ramps(y_pred, knots), *others])


def _size(
    knots: np.ndarray,
    inputs: np.ndarray,
    weights: np.ndarray,
    y_pred: np.ndarray,
    matrix: np.ndarray,
) -> np.ndarray:
    """Return the expected size of each error. Beyond all known predictions, it grows with them."""
    growth = np.maximum(abs(y_pred) / (abs(knots).max() or np.inf), 1)
    # Unlike a matrix product, this sum is the same for a row alone as among others.
    return growth * np.exp((_design(knots, y_pred, matrix[:, inputs]) * weights).sum(1))


def _fit_size(
    knots: np.ndarray,
    y_pred: np.ndarray,
    matrix: np.ndarray,
    errors: np.ndarray,
    truth: GroundTruth,
) -> tuple[np.ndarray, np.ndarray]:
    """Fit the errors' size to the prediction, and then also to the features that explain more."""
    sizes, weights = abs(errors), truth.weights / truth.weights.mean()
    sizes = sizes + (0.01 * sizes.mean() or 1e-12)  # an exact prediction has no logarithm
    plain = _design(knots, y_pred, matrix[:, :0])
    left = np.minimum(sizes / np.exp(plain @ _gamma_regression(plain, sizes, weights)), 5)
    residuals = (left - left.mean()).astype(matrix.dtype)[:, None]
    evidence = np.maximum(*(_t_values(one, residuals, truth) for one in (matrix, abs(matrix))))
    best = np.argsort(-evidence)[: min(MAX_INPUTS, len(left) // ROWS_PER_INPUT)]
    inputs = best[evidence[best] > MIN_EVIDENCE]
    return inputs, _gamma_regression(_design(knots, y_pred, matrix[:, inputs]), sizes, weights)


def _t_values(matrix: np.ndarray, residuals: np.ndarray, truth: GroundTruth) -> np.ndarray:
    """Return each column's covariance with the residuals, in cluster-robust standard errors."""
    sums = _cluster_sums(truth.clusters, (matrix - matrix.mean(0)) * residuals)
    return abs(sums.sum(0)) / np.linalg.norm(sums, axis=0).clip(1e-6)


def _cluster_sums(clusters: np.ndarray, values: np.ndarray) -> np.ndarray:
    places, rows = np.unique(clusters, return_inverse=True)[1], np.arange(len(clusters))
    return sparse.csr_matrix((np.ones(len(rows), values.dtype), (places, rows))) @ values


def _gamma_regression(design: np.ndarray, sizes: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Fit log E[size] by penalized Fisher scoring. The first column is the constant."""
    penalty = np.diag(np.r_[0, np.full(design.shape[1] - 1, PENALTY)])
    weighted = design.T * weights
    inverse = np.linalg.inv(weighted @ design + penalty)
    found = inverse @ (weighted @ np.log(sizes))
    for _ in range(6):
        # The cap keeps a few wild errors from widening their neighbours' intervals.
        residuals = np.minimum(sizes / np.exp(design @ found), 5) - 1
        found += inverse @ (weighted @ residuals - penalty @ found)
    return found


def _binned_quantiles(
    y_pred: np.ndarray, scaled: np.ndarray, truth: GroundTruth
) -> tuple[np.ndarray, np.ndarray]:
    """Return the bins' edges and quantiles. A tail that a bin has no row in is that of all."""
    rows = _effective_rows(scaled, truth)
    count = 1 if rows < 5 * ROWS_PER_BIN else 5 if rows < 60 * ROWS_PER_BIN else 10
    edges = np.unique(np.quantile(y_pred, np.arange(1, count) / count))
    if np.bincount(np.searchsorted(edges, y_pred), minlength=len(edges) + 1).min() < ROWS_PER_BIN:
        edges = edges[:0]  # many predictions are equal
    pooled, places, found = _quantiles(scaled, truth), np.searchsorted(edges, y_pred), []
    for inside in (places == place for place in range(len(edges) + 1)):
        own = _quantiles(scaled[inside], truth.part(inside))
        is_beyond = np.minimum(PROBABILITIES, 1 - PROBABILITIES) < 1 / (inside.sum() + 1)
        wider = np.where(PROBABILITIES < 0.5, np.minimum(own, pooled), np.maximum(own, pooled))
        found.append(np.where(is_beyond, wider, own))
    return edges, np.array(found)


def _quantiles(scaled: np.ndarray, truth: GroundTruth) -> np.ndarray:
    """Return conformal quantiles: the k-th of n errors is at k / (n + 1), as one more comes."""
    order, rows = np.argsort(scaled), _effective_rows(scaled, truth)
    shares = truth.weights[order] / truth.weights.sum()
    positions = (rows * (shares.cumsum() - shares / 2) + 0.5) / (rows + 1)
    return np.interp(PROBABILITIES, positions, scaled[order])


def _effective_rows(scaled: np.ndarray, truth: GroundTruth) -> float:
    """Count the rows as so many independent ones: those of one group or period err alike."""
    shares = truth.weights / truth.weights.sum()
    ranks = scaled.argsort().argsort() / len(scaled)
    ranks -= shares @ ranks
    totals = _cluster_sums(truth.clusters, shares * ranks)
    variance = max(totals @ totals, (shares * ranks) @ (shares * ranks))
    return float(shares @ ranks**2 / variance) if variance else 1.0
