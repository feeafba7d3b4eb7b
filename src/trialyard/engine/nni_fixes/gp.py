"""Repairs of the GP tuner."""

from types import ModuleType
from typing import Any

import numpy as np

from trialyard.core.space import Choice, RandInt, parse
from trialyard.engine.nni_fixes.tools import Function, replace

RESTARTS = 5  # the best few do the work of NNI's hundreds of random starts


def _distributions(space: Any) -> list[Any]:
    return [parse(spec) for spec in space.bounds]


def _snap(space: Any, points: np.ndarray) -> np.ndarray:
    """Move each row to the nearest point of the space."""
    for column, distribution in zip(points.T, _distributions(space), strict=True):
        if isinstance(distribution, Choice):
            options = np.array(distribution.options, dtype=float)
            column[:] = options[np.abs(column[:, None] - options).argmin(axis=1)]
        elif distribution.step:
            column[:] = np.round(column / distribution.step) * distribution.step
        column[:] = np.clip(column, *distribution.bounds)
    return points


def _draw(space: Any, count: int) -> np.ndarray:
    random, columns = space._random_state, []
    for distribution in _distributions(space):
        low, high = distribution.bounds
        if isinstance(distribution, Choice):
            columns.append(random.choice(distribution.options, count))
        elif isinstance(distribution, RandInt):
            columns.append(random.randint(low, high + 1, count))
        elif distribution.log:
            columns.append(np.exp(random.uniform(*np.log([low, high]), count)))
        else:
            columns.append(random.uniform(low, high, count))
    return _snap(space, np.column_stack(columns).astype(float))


def suggest_within_the_space(tuner: ModuleType) -> None:
    """GP calls scipy and numpy in ways they no longer allow, and ignores ranges and steps."""

    from scipy.optimize import minimize  # which the other tuners here do not all load

    @replace(tuner.TargetSpace)
    def random_sample(self: Any) -> Any:
        return _draw(self, 1)[0]

    @replace(tuner)
    def acq_max(f_acq: Function, gp: Any, y_max: float, space: Any, **sizes: Any) -> Any:
        def acquisition(points: np.ndarray) -> np.ndarray:
            return np.nan_to_num(f_acq(points, gp=gp, y_max=y_max), nan=-1e300)

        points = _draw(space, int(sizes["num_warmup"]))
        starts = points[np.argsort(acquisition(points))[-RESTARTS:]]
        bounds = [distribution.bounds for distribution in _distributions(space)]
        optima = [minimize(lambda x: -acquisition(x[None])[0], x, bounds=bounds).x for x in starts]
        finalists = np.vstack([starts, _snap(space, np.array(optima))])
        return finalists[acquisition(finalists).argmax()]


def learn_from_every_score(tuner: ModuleType) -> None:
    """GP ignores an imported score of 0, and cannot fit a diverged one."""

    def target(self: Any) -> np.ndarray:
        finite = self._target[np.isfinite(self._target)]
        floor = finite.min() - finite.std() if finite.size else 0.0
        return np.where(np.isfinite(self._target), self._target, floor)

    tuner.TargetSpace.target = property(target)

    @replace(tuner.GPTuner)
    def import_data(self: Any, data: list[dict[str, Any]]) -> None:
        for result in data:
            point = {key: result["parameter"][key] for key in self._space.keys}
            self.receive_trial_result(None, point, result["value"])
