"""Acquisition functions, which say what it is worth to try a point or to train a trial further."""

from collections.abc import Callable, Sequence

import numpy as np
import scipy

from trialyard.search.constants import DIRECTION_SAMPLES, EXPLORATION, REFERENCE_MARGIN, TAIL
from trialyard.search.surrogate import Surrogate

Array = np.ndarray
Acquisition = Callable[[Array], Array]  # from the features of points to the log of their worth


def knowledge_gradient(gap: Array, change: Array) -> Array:
    """Return how much a report is expected to raise the best expected result.

    `gap` is the distance from a trial's expected result to its best rival's, and `change` the
    deviation of the report's effect on it. This is the knowledge gradient of Frazier, Powell and
    Dayanik (2008), up to a factor, with a polynomial tail in place of the Gaussian one, because
    learning curves surprise far more often than a Gaussian process expects.
    """
    change = change.clip(1e-12)
    return np.asarray(change / (1 + TAIL * np.abs(gap) / change) ** 2)


def log_expected_improvement(mean: Array, deviation: Array, best: float) -> Array:
    """Return the logarithm of the expected improvement of Jones, Schonlau and Welch (1998).

    The scaled error function keeps it finite far below `best`, as in Ament et al. (2023).
    """
    z = ((mean - best) / deviation).clip(-1e4, 25)
    mills_ratio = np.sqrt(np.pi / 2) * scipy.special.erfcx(-z / np.sqrt(2))
    return np.asarray(np.log(deviation / np.sqrt(2 * np.pi)) - z**2 / 2 + np.log1p(z * mills_ratio))


def log_feasibility(limits: Sequence[Surrogate], X: Array) -> Array:
    """Return the logarithm of the probability that each point meets every limit."""
    total = np.zeros(len(X))
    for limit in limits:
        mean, deviation = limit.predict(X)
        total += scipy.special.log_ndtr((mean - limit.to_warped(np.zeros(1))) / deviation)
    return total


def hypervolume_improvement(
    goals: Sequence[Surrogate],
    limits: Sequence[Surrogate],
    front: Array,
    pending: Array,
    rng: np.random.Generator,
) -> Acquisition:
    """Return the expected gain in the hypervolume of `front`, times the chance to meet the limits.

    A hypervolume is the mean, over directions, of a power of how far the front reaches (Zhang and
    Golovin 2020). With one goal this is constrained expected improvement. The `pending` points
    are taken to reach what the models expect, so that the next goes elsewhere.
    """
    worst, best = front.min(0), front.max(0)
    medians = np.concatenate([goal.from_warped(np.zeros(1)) for goal in goals])
    reference = np.minimum(worst - REFERENCE_MARGIN * (best - worst), medians)
    directions = np.abs(rng.normal(size=(len(goals), DIRECTION_SAMPLES)))
    directions /= np.linalg.norm(directions, axis=0)
    directions *= np.where(best > reference, best - reference, 1)[:, None]
    normals = EXPLORATION * rng.normal(size=directions.shape)

    def reach(values: Sequence[Array]) -> Array:
        parts = zip(values, reference, directions, strict=True)
        lengths = np.min([(value - start) / direction for value, start, direction in parts], axis=0)
        return np.asarray(lengths.clip(0) ** len(goals))

    def draws(X: Array) -> list[Array]:
        drawn = []
        for goal, normal in zip(goals, normals, strict=True):
            mean, deviation = goal.predict(X)
            drawn.append(goal.from_warped(mean[:, None] + deviation[:, None] * normal))
        return drawn

    reached = reach(list(front.T[:, :, None])).max(0)
    if len(pending):
        reached = np.maximum(reached, reach(draws(pending)).max(0))

    def acquisition(X: Array) -> Array:
        gains = (reach(draws(X)) - reached).clip(0).mean(1)
        return np.asarray(np.log(gains + 1e-12) + log_feasibility(limits, X))

    return acquisition
