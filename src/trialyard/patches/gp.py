"""Repairs of the GP tuner."""

from types import ModuleType
from typing import Any

import numpy as np
from scipy.optimize import minimize

from trialyard.patches.tools import Function, replace

POLISHED_DRAWS = 5  # the best few do the work of NNI's hundreds of random starts


def _limits(spec: dict[str, Any]) -> tuple[float, float]:
    values = spec["_value"] if spec["_type"] == "choice" else spec["_value"][:2]
    return min(values), max(values) - (spec["_type"] == "randint")


def _snap(space: Any, points: np.ndarray) -> np.ndarray:
    """Move each row to the nearest point of the space."""
    for column, spec in zip(points.T, space.bounds, strict=True):
        kind, values = spec["_type"], np.array(spec["_value"], dtype=float)
        if kind == "choice":
            column[:] = values[np.abs(column[:, None] - values).argmin(axis=1)]
        elif kind == "randint" or kind.startswith("q"):
            step = 1 if kind == "randint" else values[2]
            column[:] = np.round(column / step) * step
        column[:] = np.clip(column, *_limits(spec))
    return points


def _draw(space: Any, count: int) -> np.ndarray:
    random, columns = space._random_state, []
    for spec in space.bounds:
        kind, values = spec["_type"], spec["_value"]
        if kind == "choice":
            columns.append(random.choice(values, count))
        elif kind == "randint":
            columns.append(random.randint(*values, count))
        elif "log" in kind:
            columns.append(np.exp(random.uniform(*np.log(values[:2]), count)))
        else:
            columns.append(random.uniform(*values[:2], count))
    return _snap(space, np.column_stack(columns).astype(float))


def suggest_within_the_space(tuner: ModuleType) -> None:
    """GP calls scipy and numpy in ways they no longer allow, and ignores ranges and steps."""

    @replace(tuner.TargetSpace)
    def random_sample(self: Any) -> Any:
        return _draw(self, 1)[0]

    @replace(tuner)
    def acq_max(f_acq: Function, gp: Any, y_max: float, space: Any, **sizes: Any) -> Any:
        def promise(points: np.ndarray) -> np.ndarray:
            return np.nan_to_num(f_acq(points, gp=gp, y_max=y_max), nan=-1e300)

        points = _draw(space, int(sizes["num_warmup"]))
        starts = points[np.argsort(promise(points))[-POLISHED_DRAWS:]]
        bounds = [_limits(spec) for spec in space.bounds]
        polished = [minimize(lambda x: -promise(x[None])[0], x, bounds=bounds).x for x in starts]
        finalists = np.vstack([starts, _snap(space, np.array(polished))])
        return finalists[promise(finalists).argmax()]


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
