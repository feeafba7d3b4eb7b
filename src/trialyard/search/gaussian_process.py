"""A Gaussian process that keeps its hyperparameters from one fit to the next.

scikit-learn's fits them anew each time, without priors, which is slow on hundreds of trials and
unsteady on ten.
"""

import numpy as np
import scipy  # its parts load on first use, which is after the first trials have started

Array = np.ndarray

# Log-normal priors, as (median, deviation of the log), for features that span 0 to 1.
RELEVANCE = (1.0, 1.5)  # one over a squared length scale
SIGNAL, TREND, NOISE = (1.0, 1.0), (2.0, 1.0), (0.03, 1.5)


def squared_distances(rows: Array, others: Array) -> Array:
    return ((rows**2).sum(1)[:, None] + (others**2).sum(1) - 2 * rows @ others.T).clip(0)


class GaussianProcess:
    """A Matérn 5/2 kernel, a linear trend and noise. Columns of one group share a length scale."""

    def __init__(self, groups: Array) -> None:
        self._groups = groups
        priors = np.array([RELEVANCE] * (groups.max() + 1) + [SIGNAL, TREND, NOISE])
        self._prior_mean, self._prior_deviation = np.log(priors[:, 0]), priors[:, 1]
        self._logs = self._prior_mean.copy()
        self._step = np.full(len(priors), 0.3)
        self._last_sign = np.zeros(len(priors))

    def fit(self, features: Array, targets: Array, steps: int) -> None:
        """Take some steps toward the likeliest hyperparameters, and condition on the data."""
        self._features, self._targets = features - 0.5, targets
        self._condition()
        for _ in range(steps):
            sign = np.sign(self._gradient())
            # Rprop: a step grows while its slope keeps its sign.
            self._step = (self._step * np.where(sign * self._last_sign < 0, 0.5, 1.2)).clip(
                0.05, 0.5
            )
            self._logs += sign * self._step
            self._last_sign = sign
            self._condition()

    def predict(self, features: Array) -> tuple[Array, Array]:
        """The mean and deviation of the noiseless target."""
        features = features - 0.5
        signal, trend, _ = np.exp(self._logs[-3:])
        cross = self._kernel(features)[0]
        prior = signal + 1 + trend * (features**2).sum(1)
        variance = prior - ((cross @ self._inverse) * cross).sum(1)
        return cross @ self._weights, np.sqrt(variance.clip(1e-9))

    def _kernel(self, features: Array) -> tuple[Array, Array, Array]:
        """The covariance with the data, its Matérn part, and that part's slope by distance."""
        signal, trend, _ = np.exp(self._logs[-3:])
        scale = np.sqrt(5 * np.exp(self._logs[self._groups]))
        squared = squared_distances(features * scale, self._features * scale)
        distance = np.sqrt(squared)
        decay = signal * np.exp(-distance)
        near = decay * (1 + distance)
        matern = near + decay * squared / 3
        return matern + 1 + trend * features @ self._features.T, matern, near * (-5 / 6)

    def _condition(self) -> None:
        covariance, self._matern, self._slope = self._kernel(self._features)
        covariance[np.diag_indices_from(covariance)] += np.exp(self._logs[-1]) + 1e-6
        factor, _ = scipy.linalg.lapack.dpotrf(covariance, lower=True)
        lower, _ = scipy.linalg.lapack.dpotri(factor, lower=True)
        self._inverse = lower + np.tril(lower, -1).T
        self._weights = self._inverse @ self._targets

    def _gradient(self) -> Array:
        """Of the log posterior, by the log of each hyperparameter."""
        x, values = self._features, np.exp(self._logs)
        surprise = np.outer(self._weights, self._weights) - self._inverse
        pull = surprise * self._slope
        by_column = 2 * (pull.sum(1) @ x**2 - (x * (pull @ x)).sum(0))
        by_group = np.bincount(self._groups, by_column) * values[:-3]
        signal = (surprise * self._matern).sum()
        trend = (x * (surprise @ x)).sum() * values[-2]
        noise = np.trace(surprise) * values[-1]
        prior = (self._prior_mean - self._logs) / self._prior_deviation**2
        return np.append(by_group, [signal, trend, noise]) / 2 + prior
