"""The acquisition function for several goals, or for limits on metrics.

It is the hypervolume that a point is expected to add to the Pareto front, times the probability
that the point meets every limit. With one goal, that is constrained expected improvement.
"""

from collections.abc import Callable

import numpy as np
import scipy

from trialyard.core.objective import Objective, score_of
from trialyard.core.status import Status
from trialyard.search.gaussian_process import GaussianProcess
from trialyard.search.history import Trial

Array = np.ndarray

MOST_OBSERVATIONS = 200  # for one metric; with more, fewer each, to keep a suggestion quick
SAMPLES = 256  # each a direction from the reference point, and a draw from the models
REFERENCE_MARGIN = 0.3  # beyond the front's worst values, as a share of its extent
LOWEST_TARGET = -4  # once warped: of an outlier, and of a metric that is not finite
EXPLORATION = 0.5  # times the models' standard deviation; all of it draws trials to the corners


class _Metric:
    """A Gaussian process of one signed metric. The worse half is compressed, as by a logarithm."""

    def __init__(self, groups: Array) -> None:
        self.model = GaussianProcess(groups)

    def fit(self, features: Array, values: Array, steps: int) -> None:
        known, finite = ~np.isnan(values), values[np.isfinite(values)]
        self._middle, best = np.median(finite), finite.max()
        self._scale = (best - self._middle) / 2 or np.ptp(finite) or 1
        self.model.fit(features[known], self._warped(values[known]).clip(LOWEST_TARGET), steps)

    def _warped(self, values: Array | float) -> Array:
        scaled = (values - self._middle) / self._scale
        return np.maximum(scaled, np.arcsinh(scaled))

    def draws(self, features: Array, normals: Array) -> Array:
        mean, std = self.model.predict(features)
        warped = mean[:, None] + EXPLORATION * std[:, None] * normals
        return self._middle + self._scale * np.minimum(warped, np.sinh(warped.clip(-50, 50)))

    def chance_above_zero(self, features: Array) -> Array:
        mean, std = self.model.predict(features)
        return scipy.special.ndtr((mean - self._warped(0).clip(LOWEST_TARGET / 2)) / std)


class HypervolumeImprovement:
    def __init__(self, objective: Objective, groups: Array) -> None:
        self._objective, self._goals = objective, len(objective.goals)
        self._metrics = [_Metric(groups) for _ in (*objective.goals, *objective.requirements)]
        self._values: dict[Trial, list[float]] = {}

    def fit(
        self, trials: list[Trial], features: Array, rng: np.random.Generator
    ) -> tuple[Callable[[Array], Array], Array] | None:
        """A function of features, and the trials to search around. None if a metric is unknown."""
        values = np.array(list(map(self._signed, trials)))
        if not np.isfinite(values).any(0).all():
            return None
        is_finished = np.array([trial.status is Status.SUCCEEDED for trial in trials])
        is_feasible = (values[:, self._goals :] >= 0).all(1) & np.isfinite(values).all(1)
        feasible = np.flatnonzero(is_finished & is_feasible)
        front = feasible[_undominated(values[feasible, : self._goals])]
        kept = self._sample(front, len(trials), rng)
        for metric, column in zip(self._metrics, values.T, strict=True):
            some = np.union1d(kept, [np.nanargmax(column)])
            metric.fit(features[some], column[some], steps=3 if len(trials) < 30 else 1)
        if not len(front):
            slack = np.nan_to_num(values[:, self._goals :], nan=-np.inf).min(1, initial=0)
            return self._chance, np.argsort(-slack)[:4]
        running = features[[trial.status is Status.RUNNING for trial in trials]]
        return self._improvement(values[:, : self._goals], front, running, rng), front

    def _signed(self, trial: Trial) -> list[float]:
        """Each goal's utility, and then each limit's slack. NaN is unknown."""
        if trial in self._values:
            return self._values[trial]
        signed = [goal.utility(trial.report) for goal in self._objective.goals]
        for limit in self._objective.requirements:
            value = score_of(trial.report, limit.metric)
            signed.append(None if value is None else limit.slack(value))
        lacking = np.nan if trial.status in (Status.RUNNING, Status.EARLY_STOPPED) else -np.inf
        values = [
            lacking if one is None else one if np.isfinite(one) else -np.inf for one in signed
        ]
        if trial.has_exited:
            self._values[trial] = values
        return values

    def _sample(self, front: Array, count: int, rng: np.random.Generator) -> Array:
        """The trials to fit: the front, the latest, and some of the rest."""
        most = max(60, int(MOST_OBSERVATIONS / len(self._metrics) ** 0.5))
        order = [rng.permutation(front)[: most // 2], np.arange(count)[-most // 4 :]]
        return np.array(
            list(dict.fromkeys(np.concatenate([*order, rng.permutation(count)])))[:most]
        )

    def _chance(self, features: Array) -> Array:
        chances = [metric.chance_above_zero(features) for metric in self._metrics[self._goals :]]
        return np.prod([np.ones(len(features)), *chances], axis=0)

    def _improvement(
        self, values: Array, front: Array, running: Array, rng: np.random.Generator
    ) -> Callable[[Array], Array]:
        """A hypervolume is the mean, over directions, of a power of how far the front reaches."""
        worst, best = values[front].min(0), values[front].max(0)
        typical = np.array([np.median(column[np.isfinite(column)]) for column in values.T])
        reference = np.minimum(worst - REFERENCE_MARGIN * (best - worst), typical)
        extent = np.where(best > reference, best - reference, 1)
        directions = np.abs(rng.normal(size=(SAMPLES, self._goals)))
        directions *= extent / np.linalg.norm(directions, axis=1, keepdims=True)
        normals = rng.normal(size=(self._goals, SAMPLES))

        def reach(points: Array) -> Array:
            return ((points - reference) / directions).min(-1).clip(0) ** self._goals

        def draws(features: Array, normals: Array) -> Array:
            pairs = zip(self._metrics, normals, strict=False)
            return np.stack([metric.draws(features, some) for metric, some in pairs], axis=-1)

        reached = reach(values[front][:, None]).max(0)
        if len(
            running
        ):  # each is taken to reach what the models expect, so the next goes elsewhere
            reached = np.maximum(reached, reach(draws(running, normals)).max(0))

        def improvement(features: Array) -> Array:
            gains = (reach(draws(features, normals)) - reached).clip(0).mean(1)
            return (gains + 1e-12) * self._chance(features)

        return improvement


def _undominated(values: Array) -> Array:
    kept: list[int] = []
    for index in np.lexsort(-values.T[::-1]):
        if not (values[kept] >= values[index]).all(1).any():
            kept.append(index)
    return np.array(kept, int)
