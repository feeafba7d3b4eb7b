"""A Gaussian process of a trial's score, over its parameters `x` and its progress `u`.

Inference follows algorithm 2.1, and the gradient equation 5.9, of Rasmussen and Williams, "Gaussian
Processes for Machine Learning" (2006). The kernel is a sum of products over `x` and `u`, as in
Swersky, Snoek and Adams, "Freeze-Thaw Bayesian Optimization" (2014):

    k = (signal * Matern52(x, x') + slope * x.x') * a(u) a(u') Matern32(u, u')    the parameters
      + residual * R(x, x')                       * a(u) a(u') Matern32(u, u')    one trial's luck
      + 1 + Matern32(u, u') + linear(u, u'), scaled                               the mean curve
      + noise

The Matérn 5/2 term has a length scale for each parameter. `R` mixes a short squared exponential
with a term for the same trial, and the amplitude `a` grows with progress. Where all scores are
final, this is the usual kernel of Bayesian optimisation. scikit-learn's process has no priors, and
starts each fit anew, which is unsteady on ten trials and slow on hundreds.
"""

import math
from typing import NamedTuple

import numpy as np
import scipy  # its parts load on first use, which is after the first trials have started

from trialyard.search.constants import (
    LEVELS,
    MEAN_CURVE,
    MEAN_PIVOT,
    MEAN_SLOPE,
    PRIOR_BOUND,
    RESIDUAL_LENGTH,
    RESIDUAL_MEMORY,
    RESIDUAL_OWN,
    RUNGS,
    SIGNAL_MEMORY,
    SPREAD,
    TIME_WARP,
    ModelSettings,
)

Array = np.ndarray

END = LEVELS - 1  # the level of a final score
NEW = -1  # the number of a trial that has not started
JITTER = 1e-7  # keeps K positive definite
# Where each hyperparameter lies in `theta`. The relevances come last.
_TIME, _SIGNAL, _SLOPE, _RESIDUAL, _NOISE, _RELEVANCE = slice(4), 4, 5, 6, 7, slice(8, None)


def level_of(share: float) -> int:
    """Return the level of a share of a trial's length: 0 at the first rung, `END` at 1."""
    return min(max(round(END * (1 - math.log(share) / math.log(RUNGS[0]))), 0), END)


def squared_distances(X: Array, Y: Array) -> Array:
    """Return the squared Euclidean distance from each row of `X` to each row of `Y`."""
    distances: Array = (X**2).sum(1)[:, None] + (Y**2).sum(1) - 2 * X @ Y.T
    return np.maximum(distances, 0, out=distances)


class Inputs(NamedTuple):
    """Where the process is observed."""

    X: Array  # the features of each observation's point
    trials: Array  # the number of its trial
    levels: Array  # its progress


class _PointKernels(NamedTuple):
    matern: Array
    matern_gradient: Array  # by the squared, scaled distance
    linear: Array
    residual: Array


class GaussianProcess:
    """A Gaussian process that keeps its hyperparameters `theta` from one fit to the next.

    `groups` numbers the features, and those of one number share a length scale. With no
    features, trials have nothing in common but their mean curve.
    """

    def __init__(self, groups: Array, settings: ModelSettings) -> None:
        self._groups = groups
        priors = [SIGNAL_MEMORY, RESIDUAL_MEMORY, TIME_WARP, SPREAD]
        priors += [settings.signal, settings.slope, settings.residual, settings.noise]
        priors += [settings.relevance] * (groups.max(initial=-1) + 1)
        medians, self._prior_deviation = np.array(priors, float).T
        self._prior_mean = np.log(medians)
        self.theta = self._prior_mean.copy()  # the logarithms of the hyperparameters
        self._step = 0.3 * self._prior_deviation.clip(max=1)
        self._last_sign = np.zeros(len(priors))
        self.L_inv: Array = np.empty((0, 0))

    @property
    def noise(self) -> float:
        """The variance of a report around the curve."""
        return math.exp(self.theta[_NOISE]) + JITTER

    def fit(self, inputs: Inputs, y: Array, steps: int) -> None:
        """Take steps of Rprop toward the most probable `theta`, and condition on the data."""
        self.inputs, unit = inputs, self._prior_deviation.clip(max=1)
        for _ in range(steps):
            sign = np.sign(self.log_posterior_gradient(y))
            growth = np.where(sign * self._last_sign < 0, 0.5, 1.2)
            self._step = (self._step * growth).clip(0.05 * unit, 0.5 * unit)
            reach = PRIOR_BOUND * self._prior_deviation
            offset = self.theta + sign * self._step - self._prior_mean
            self.theta = self._prior_mean + offset.clip(-reach, reach)
            self._last_sign = sign
        self._factorize()
        self.set_targets(y)

    def extend(self, new: Inputs) -> None:
        """Add observations by a block update of the Cholesky factor. `set_targets` must follow."""
        B = self.L_inv @ self._covariance(self._point_kernels(self.inputs, new), self.inputs, new)
        K_new = self._covariance(self._point_kernels(new, new), new, new)
        corner = _inverse_cholesky(K_new - B.T @ B + self.noise * np.eye(len(K_new)))
        count = len(self.L_inv)
        L_inv = np.zeros((count + len(corner),) * 2)
        L_inv[:count, :count], L_inv[count:, count:] = self.L_inv, corner
        L_inv[count:, :count] = -corner @ B.T @ self.L_inv
        self.L_inv = L_inv
        self.inputs = Inputs(*map(np.concatenate, zip(self.inputs, new, strict=True)))

    def set_targets(self, y: Array) -> None:
        """Condition on these targets, one for each input."""
        self.y, self.alpha = y, self.L_inv.T @ (self.L_inv @ y)

    def predict(self, X: Array) -> tuple[Array, Array]:
        """Return the mean and the deviation of new points' results, without noise or own luck."""
        new = Inputs(X, np.full(len(X), NEW), np.full(len(X), END))
        K_star = self._covariance(self._point_kernels(new, self.inputs), new, self.inputs)
        V = K_star @ self.L_inv.T
        variance = self._prior_covariance(X, END, END) - np.einsum("ij,ij->i", V, V)
        variance -= RESIDUAL_OWN * math.exp(self.theta[_RESIDUAL])
        return K_star @ self.alpha, np.sqrt(variance.clip(1e-12))

    def look_ahead(self, X: Array, trials: Array, levels: Array) -> tuple[Array, Array]:
        """Return each trial's expected result, and how far a report at each level would move it.

        `levels` has a row for each trial, which ends in `END`. The second array has its shape,
        and holds the deviation of that change. At `END` it is the deviation of the result.
        """
        kernels = self._point_kernels(Inputs(X, trials, levels), self.inputs)
        by_signal, by_residual, shared = self._time[:, :, self.inputs.levels]
        K_star = by_signal[levels] * (kernels.matern + kernels.linear)[:, None]
        K_star += by_residual[levels] * kernels.residual[:, None]
        K_star += shared[levels]
        V = (K_star.reshape(levels.size, -1) @ self.L_inv.T).reshape(K_star.shape)
        variance = self._prior_covariance(X, levels.T, levels.T).T - np.einsum("mrn,mrn->mr", V, V)
        covariance = self._prior_covariance(X, levels.T, END).T - (V @ V[:, -1, :, None])[..., 0]
        deviation = np.sqrt(variance.clip(0) + self.noise)
        change = np.where(levels == END, deviation, np.abs(covariance) / deviation)
        return K_star[:, -1] @ self.alpha, change

    def log_posterior_gradient(self, y: Array) -> Array:
        """Return the gradient by `theta` of the log marginal likelihood plus the log prior."""
        kernels, (X, _, levels) = self._factorize(), self.inputs
        K_inv = self.L_inv.T @ self.L_inv
        alpha = K_inv @ y
        W = (np.outer(alpha, alpha) - K_inv) / 2  # the gradient by K
        W_signal = W * _table(self._time[0], levels, levels)
        gradient = np.zeros(len(self.theta))
        gradient[_SIGNAL] = np.vdot(W_signal, kernels.matern)
        gradient[_SLOPE] = np.vdot(W_signal, kernels.linear)
        gradient[_RESIDUAL] = np.vdot(W * _table(self._time[1], levels, levels), kernels.residual)
        gradient[_NOISE] = np.trace(W) * math.exp(self.theta[_NOISE])
        G = W_signal * kernels.matern_gradient
        by_feature = 2 * (G.sum(1) @ X**2 - (X * (G @ X)).sum(0))
        gradient[_RELEVANCE] = np.bincount(self._groups, by_feature) * np.exp(
            self.theta[_RELEVANCE]
        )
        if levels.min() < END:  # the tables over time are small enough for finite differences
            S = np.eye(LEVELS)[levels]
            factors = (kernels.matern + kernels.linear, kernels.residual, 1)
            by_table = np.array([S.T @ (W * factor) @ S for factor in factors])
            for index, nudge in enumerate(1e-6 * np.eye(4)):
                change = _time_kernels(self.theta[_TIME] + nudge) - self._time
                gradient[index] = np.vdot(by_table, change) / 1e-6
        return np.asarray(gradient + (self._prior_mean - self.theta) / self._prior_deviation**2)

    def _factorize(self) -> _PointKernels:
        """Compute the inverse of `L`, where `K = L @ L.T`."""
        self._time = _time_kernels(self.theta[_TIME])
        kernels = self._point_kernels(self.inputs, self.inputs)
        K = self._covariance(kernels, self.inputs, self.inputs)
        K.flat[:: len(K) + 1] += self.noise
        self.L_inv = _inverse_cholesky(K)
        return kernels

    def _point_kernels(self, a: Inputs, b: Inputs) -> _PointKernels:
        """Return the factors of the kernel that depend on the points, each with its variance."""
        signal, slope, residual = np.exp(self.theta[_SIGNAL:_NOISE])
        is_same = a.trials[:, None] == b.trials
        if not len(self._groups):
            zeros = np.zeros(is_same.shape)
            return _PointKernels(signal * is_same, zeros, zeros, residual * is_same)
        scale = np.sqrt(5 * np.exp(self.theta[_RELEVANCE][self._groups]))
        r_squared = squared_distances(a.X * scale, b.X * scale)
        r = np.sqrt(r_squared)
        decay = signal * np.exp(-r)
        first_terms = decay * (1 + r)
        nearness = np.exp(squared_distances(a.X, b.X) / -(RESIDUAL_LENGTH**2))
        return _PointKernels(
            first_terms + decay * r_squared / 3,
            first_terms * (-5 / 6),
            slope * (a.X - 0.5) @ (b.X - 0.5).T,
            residual * (1 - RESIDUAL_OWN) * nearness + residual * RESIDUAL_OWN * is_same,
        )

    def _covariance(self, kernels: _PointKernels, a: Inputs, b: Inputs) -> Array:
        by_signal, by_residual, shared = (_table(T, a.levels, b.levels) for T in self._time)
        K = (kernels.matern + kernels.linear) * by_signal + kernels.residual * by_residual + shared
        return np.asarray(K)

    def _prior_covariance(self, X: Array, levels: Array | int, others: Array | int) -> Array:
        """Return the covariance of each trial with itself, between two levels."""
        signal, slope, residual = np.exp(self.theta[_SIGNAL:_NOISE])
        by_signal, by_residual, shared = self._time[:, levels, others]
        own = signal + slope * ((X - 0.5) ** 2).sum(1)
        return np.asarray(own * by_signal + residual * by_residual + shared)


def _time_kernels(theta: Array) -> Array:
    """Return the factors over progress of the three terms, each as a table over the levels."""
    signal_memory, residual_memory = np.exp(theta[:2])
    log_ratios = np.linspace(0, -math.log(RUNGS[0]), LEVELS)  # of progress to the first rung
    u = log_ratios * scipy.special.exprel(theta[2] * log_ratios)  # the Box-Cox transform
    u /= u[-1]
    amplitude = np.exp(theta[3] * (u - 1))
    r = 3**0.5 * np.abs(u[:, None] - u) / np.array([[[signal_memory]], [[residual_memory]], [[1]]])
    tables: Array = (1 + r) * np.exp(-r)
    tables[:2] *= np.outer(amplitude, amplitude)
    tables[2] = MEAN_CURVE * (1 + tables[2] + MEAN_SLOPE * np.outer(u - MEAN_PIVOT, u - MEAN_PIVOT))
    return tables


def _table(T: Array, rows: Array, columns: Array) -> Array:
    """Look a kernel over progress up for each pair of levels. One number stands for all alike."""
    if rows.min() == END == columns.min():
        return np.asarray(T[END, END])
    return np.asarray(T[:, columns][rows])


def _inverse_cholesky(K: Array) -> Array:
    """Return the inverse of the lower Cholesky factor. Rounding may call for more jitter."""
    jitter = JITTER
    L, failed = scipy.linalg.lapack.dpotrf(K, lower=True)
    while failed and jitter < 1:
        jitter *= 10
        L, failed = scipy.linalg.lapack.dpotrf(K + jitter * np.eye(len(K)), lower=True)
    return np.asarray(scipy.linalg.lapack.dtrtri(L, lower=True)[0])
