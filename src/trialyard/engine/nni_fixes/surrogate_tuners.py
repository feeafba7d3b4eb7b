"""Repairs of GP, Metis, DNGO and hyperopt's tuners, which were written for older libraries."""

import math
from types import ModuleType
from typing import Any

import numpy as np

from trialyard.core.objective import score_of
from trialyard.core.space import Choice, RandInt, contains, parse
from trialyard.engine.nni_fixes.hook import Function, replace, wrap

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
    """Make GP suggest only points of the space.

    GP calls scipy and numpy in ways they no longer allow, and ignores ranges and steps.
    """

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
    """Make GP learn from every score.

    GP ignores an imported score of 0, and cannot fit a diverged one.
    """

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


KERNEL_RESTARTS = 5  # NNI's 250 take many seconds, five times or more for each trial


def give_hyperopt_plain_numbers(hyperopt: ModuleType) -> None:
    """Give hyperopt's tuners Python numbers.

    Anneal and TPE_legacy compare a NumPy number with `[]`, which NumPy no longer allows.
    """

    @wrap(hyperopt)
    def json2parameter(original: Function, *args: Any, **kwargs: Any) -> Any:
        value = original(*args, **kwargs)
        return value.item() if isinstance(value, np.generic) else value


def _with_indices(space: Any, point: Any) -> Any:
    """Return the point as these tuners keep it: each choice with its option's position."""
    if isinstance(distribution := parse(space), Choice):
        index = next(i for i, option in enumerate(distribution.options) if contains(option, point))
        return {"_index": index, "_value": _with_indices(distribution.options[index], point)}
    if isinstance(space, dict) and not distribution:
        return {key: _with_indices(spec, point[key]) for key, spec in space.items()}
    return list(map(_with_indices, space, point)) if isinstance(space, list) else point


def import_into_hyperopt(hyperopt: ModuleType) -> None:
    """Make Anneal and TPE_legacy import every earlier result.

    On resume they die on a nested choice, and ignore a score of 0, or with `parallel_optimize`
    every score.
    """

    @replace(hyperopt.HyperoptTuner)
    def import_data(self: Any, data: list[dict[str, Any]]) -> None:
        for result in data:
            self.supplement_data_num += 1
            id_ = f"ImportData_{self.supplement_data_num}"
            self.total_data[id_] = _with_indices(self.json, result["parameter"])
            if self.parallel:
                self.running_data.append(id_)
            self.receive_trial_result(id_, result["parameter"], result["value"])

    @wrap(hyperopt.HyperoptTuner)
    def update_search_space(original: Function, self: Any, space: Any) -> None:
        self.total_data, self.running_data = {}, []  # the dispatcher tells it the results again
        original(self, space)


def call_scipy_for_metis(acquisition: ModuleType) -> None:
    """Mend the arguments that Metis gives SciPy's optimizer.

    Metis gives scipy a 2-D start, and a choice's first and last option as its bounds.
    """

    @wrap(acquisition)
    def minimize(original: Function, x0: Any, bounds: Any, **options: Any) -> Any:
        return original(x0=np.ravel(x0), bounds=np.sort(bounds), **options)


def fit_metis_sooner(create_model: ModuleType) -> None:
    """Fit Metis's kernel from a few starts."""

    @wrap(create_model, "create_model")
    def fit(original: Function, *samples: Any, **options: Any) -> Any:
        return original(*samples, **{"n_restarts_optimizer": KERNEL_RESTARTS} | options)


def keep_metis_in_the_space(metis: ModuleType) -> None:
    """Make Metis suggest only points of the space.

    Metis dies on whole `quniform` bounds and on a new space, and can issue the upper bound of a
    `randint`.
    """

    @wrap(metis.MetisTuner)
    def update_search_space(original: Function, self: Any, space: Any) -> None:
        self.key_order, self.samples_x, self.samples_y, self.samples_y_aggregation = [], [], [], []
        self.space = space
        original(self, {key: _for_metis(spec) for key, spec in space.items()})

    @wrap(metis.MetisTuner)
    def _pack_output(original: Function, self: Any, values: list[Any]) -> Any:
        point = original(self, [x.item() if isinstance(x, np.generic) else x for x in values])
        for key, bounds, kind in zip(self.key_order, self.x_bounds, self.x_types, strict=True):
            if kind == "range_int":
                point[key] = min(point[key], bounds[1] - 1)
        return point

    _learn_from_every_score(metis.MetisTuner, "space")


def _for_metis(spec: dict[str, Any]) -> dict[str, Any]:
    kind, values = spec["_type"], spec["_value"]
    if kind == "quniform" and values[2] == 1 and not (values[0] % 1 or values[1] % 1):
        return {"_type": "randint", "_value": [int(values[0]), int(values[1]) + 1]}
    if kind == "quniform":
        return {"_type": kind, "_value": list(map(float, values))}
    return {"_type": kind, "_value": sorted(values)} if kind == "choice" else spec


def order_dngo_columns(dngo: ModuleType) -> None:
    """Give DNGO its parameters in one order.

    DNGO trains on parameters in the order of their names, but predicts in that of the space.
    """

    @wrap(dngo.DNGOTuner)
    def update_search_space(original: Function, self: Any, space: Any) -> None:
        self.x, self.y, self._model_initialized = [], [], False
        original(self, dict(sorted(space.items())))

    _learn_from_every_score(dngo.DNGOTuner, "searchspace_json")


def _learn_from_every_score(tuner: Any, space_attribute: str) -> None:
    """Make Metis or DNGO learn from every score.

    Neither can fit a diverged score. DNGO dies on a whole one, and Metis imports no 0.
    """

    @wrap(tuner)
    def receive_trial_result(
        original: Function, self: Any, parameter_id: Any, parameters: Any, value: Any, **_: Any
    ) -> None:
        scores, score = vars(self).setdefault("_finite_scores", []), score_of(value)
        if score is not None and math.isfinite(score):
            scores.append(score)
        elif score is not None and scores:
            score = max(scores) if score > 0 else min(scores)  # the worst so far
        else:
            return
        point = {key: parameters[key] for key in getattr(self, space_attribute)}
        original(self, parameter_id, point, float(score))

    @replace(tuner)
    def import_data(self: Any, data: list[dict[str, Any]]) -> None:
        for result in data:
            self.receive_trial_result(None, result["parameter"], result["value"])
