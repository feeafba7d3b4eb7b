"""Kernel ridge regression that learns its distance, as a recursive feature machine does.

Each round stretches the directions along which the last fit changes most. The model that is kept
has centres that are no rows, and is fitted by the subset of regressors (Rasmussen and Williams
2006, section 8.3.1).
"""

import hashlib
import math
from typing import Annotated, NamedTuple

import numpy as np
from pydantic import Field
from scipy import linalg

from trialyard.tables.encoder import Scaling
from trialyard.tables.families.base import (
    Family,
    FitJob,
    Fitted,
    Rows,
    affordable_rows,
    fit_temperature,
)
from trialyard.tables.learners import SCALINGS, KernelModel, kernel, squared_distances

MAX_ROWS = 12_000  # a fit's memory grows with their square
ROUND_ROWS, TUNING_ROWS, SLOPE_ROWS, FIRST_ROWS = 1200, 500, 400, 800
MAX_ROTATED = 150  # features; more are only stretched one by one
BANDWIDTHS = (0.5, 1.2, 3, 8)  # times the typical distance
PENALTIES = np.geomspace(1e-3, 10, 13)
RIDGE = 1e-4  # on the centres' own kernel matrix, for rounding's sake


class Setting(NamedTuple):
    """The hyperparameters that each round tunes."""

    bandwidth: float
    penalty: float


class Kernel(Family):
    """Kernel ridge regression with a learnt distance."""

    time_share = 0.5

    power: Annotated[float, Field(gt=0, le=2)] = 1.0  # 1 is Laplace's kernel, and 2 the Gaussian
    rounds: Annotated[int, Field(ge=0)] = 2
    rotates: bool = False  # whether it learns directions, or only a scale for each feature
    scaling: Scaling = "squashed"

    def fit(self, job: FitJob) -> Fitted:
        settings: list[Setting] = []  # for each round; the first fold finds them for all
        projections = [self._projection(fold.train, job, settings) for fold in job.folds]

        def fit(rows: Rows, fold: int = 0) -> KernelModel:
            return self._solve_on_centres(rows, job, projections[fold], settings[-1])

        rows = min(affordable_rows(job, fit, FIRST_ROWS, power=2), MAX_ROWS)
        learners = [fit(fold.train[:rows], at) for at, fold in enumerate(job.folds)]
        if job.classes:
            fit_temperature(learners, job)
        return Fitted(learners, rows, len(settings) - 1)

    def _projection(self, train: Rows, job: FitJob, settings: list[Setting]) -> np.ndarray:
        """Learn a projection of the features, under which the typical distance is 1."""
        rows, is_first = train[: max(ROUND_ROWS, 2 * job.classes)], not settings
        inputs, room = rows.features.dense(self.scaling), job.left
        projection = np.eye(inputs.shape[1], dtype=np.float32)
        for round_ in range(self.rounds + 1):
            projection /= np.sqrt(2 * (inputs @ projection).var(0).sum()) or 1
            if is_first:
                settings.append(
                    self._tune(inputs @ projection, job.target_matrix(rows), rows.weights)
                )
            is_late = (room - job.left) * len(job.folds) > room / 2
            if round_ == self.rounds or (is_late if is_first else round_ == len(settings) - 1):
                break
            projection = self._stretched(self._solve(rows, job, projection, settings[round_]))
        return projection

    def _tune(self, points: np.ndarray, y: np.ndarray, weights: np.ndarray) -> Setting:
        """Choose a setting by the leave-one-out error on a few rows, which has a closed form."""
        roots = np.sqrt(weights[:TUNING_ROWS, None], dtype=np.float32)
        y = (y - np.average(y, 0, weights))[:TUNING_ROWS] * roots
        squared, errors = squared_distances(points[:TUNING_ROWS], points[:TUNING_ROWS]), {}
        for bandwidth in BANDWIDTHS:
            matrix = kernel(squared / bandwidth**2, self.power) * roots * roots.T
            values, vectors = linalg.eigh(matrix, driver="evd")
            along, squares = vectors.T @ y, vectors**2
            for penalty in PENALTIES:
                inverse = 1 / (values.clip(0) + penalty)
                missed = vectors @ (along * inverse[:, None]) / (squares @ inverse)[:, None]
                errors[Setting(bandwidth, float(penalty))] = (missed**2).sum()
        return min(errors, key=errors.__getitem__)

    def _solve(
        self, rows: Rows, job: FitJob, projection: np.ndarray, setting: Setting
    ) -> KernelModel:
        """Fit exactly, with the rows as centres. Such a model is for a round, and never stored."""
        projection = projection / np.float32(setting.bandwidth)
        centres, y = rows.features.dense(self.scaling) @ projection, job.target_matrix(rows)
        bias = np.average(y, 0, rows.weights).astype(np.float32)
        factor = _cholesky(self._gram(centres), setting.penalty / rows.weights.clip(1e-6))
        weights, _ = linalg.lapack.spotrs(factor, y - bias, lower=1)
        scaling = SCALINGS.index(self.scaling)
        return KernelModel(scaling, projection, centres, self.power, weights, bias)

    def _solve_on_centres(
        self, rows: Rows, job: FitJob, projection: np.ndarray, setting: Setting
    ) -> KernelModel:
        """Fit a ridge regression on the Nystrom features of drawn centres."""
        projection = projection / np.float32(setting.bandwidth)
        points, y = rows.features.dense(self.scaling) @ projection, job.target_matrix(rows)
        bias = np.average(y, 0, rows.weights).astype(np.float32)
        centres, roots = draw_centres(points), np.sqrt(rows.weights[:, None], dtype=np.float32)
        whitening = _cholesky(self._gram(centres), RIDGE)
        features = kernel(squared_distances(points, centres), self.power) * roots
        features = linalg.blas.strsm(1, whitening, features.T, lower=1, overwrite_b=1)
        factor = _cholesky(features @ features.T, setting.penalty)
        along = features @ ((y - bias) * roots).astype(np.float32)
        whitened, _ = linalg.lapack.spotrs(factor, along, lower=1)
        weights = linalg.blas.strsm(1, whitening, whitened, lower=1, trans_a=1)
        scaling = SCALINGS.index(self.scaling)
        return KernelModel(scaling, projection, centres, self.power, weights, bias)

    def _gram(self, points: np.ndarray) -> np.ndarray:
        squared = squared_distances(points, points)
        np.fill_diagonal(squared, 0)
        return kernel(squared, self.power)

    def _stretched(self, model: KernelModel) -> np.ndarray:
        """Return the root of the mean outer product of the model's gradients."""
        centres, points = model.centres, model.centres[:SLOPE_ROWS]
        squared = squared_distances(points, centres)
        coefficients = np.where(squared > 1e-5, squared.clip(1e-5) ** (self.power / 2 - 1), 0)
        coefficients *= kernel(squared, self.power)
        products = np.zeros((centres.shape[1],) * 2, np.float32)
        for weights in model.weights.T[: 1 if model.weights.shape[1] == 2 else 30]:
            gradients = (
                coefficients @ (centres * weights[:, None])
                - (coefficients @ weights)[:, None] * points
            )
            gradients = gradients @ model.projection.T
            products += gradients.T @ gradients
        if not products.any():
            return model.projection.copy()
        products /= products.max()
        if not self.rotates or len(products) > MAX_ROTATED:
            return np.diag(np.sqrt(products.diagonal()))
        values, vectors = linalg.eigh(products)
        return vectors * np.sqrt(values.clip(0))


def _cholesky(matrix: np.ndarray, ridge: np.ndarray | float) -> np.ndarray:
    """Factor `matrix` plus a diagonal. Only the result's lower triangle counts."""
    diagonal = matrix.diagonal().copy()
    for retry in range(6):
        np.fill_diagonal(matrix, diagonal + ridge * 10**retry)
        factor, failed = linalg.lapack.spotrf(matrix.T, lower=1, clean=0)
        if not failed:  # as it may from rounding, where the ridge is tiny
            break
    return factor


# The centres of a kernel model. A bundle stores them, so they lie among the rows but are no

NEIGHBOURS = 5  # distinct rows that each centre is drawn from
JITTER = 0.3  # of their deviation in each feature
PLENTY = 1500  # centres: two for each row up to this many, and then more by the root of the rows


def draw_centres(points: np.ndarray) -> np.ndarray:
    """Draw each centre from a normal distribution fitted to a point's nearest neighbours."""
    # The points are the seed, since whoever could repeat the draws could undo them.
    rng = np.random.default_rng(list(hashlib.sha256(points.tobytes()).digest()))
    points = np.unique(points, axis=0)
    count = min(2 * len(points), round(math.sqrt(PLENTY * max(len(points), PLENTY))))
    size = min(NEIGHBOURS, len(points))
    starts = points[np.resize(rng.permutation(len(points)), count)]
    near = points[np.argpartition(squared_distances(starts, points), size - 1)[:, :size]]
    mean = near.mean(1)
    mixed = (rng.normal(size=(count, size, 1)) * (near - mean[:, None])).sum(1) / math.sqrt(size)
    # Without this, centres would lie on planes through the points, and those meet in the points.
    jitter = JITTER * near.std(1) * rng.normal(size=mean.shape)
    return (mean + mixed + jitter).astype(np.float32)
