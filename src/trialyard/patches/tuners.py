"""Repairs of single built-in tuners and assessors."""

from types import ModuleType
from typing import Any

import numpy as np

from trialyard.patches.tools import Function, replace, wrap
from trialyard.search.scores import is_diverged, score_of


def restart_grid(grid: ModuleType) -> None:
    """After a change of space GridSearch keeps its old position, and so skips points or dies."""

    @wrap(grid.GridSearchTuner)
    def update_search_space(original: Function, self: Any, space: Any) -> None:
        self.vector = None  # its history keeps it from repeating points
        original(self, space)


def forget_old_space(tpe: ModuleType) -> None:
    """TPE remembers a choice by its position, which means another option once the space changes.
    The dispatcher tells it the results again."""

    @wrap(tpe.TpeTuner)
    def update_search_space(original: Function, self: Any, space: Any) -> None:
        self._history.clear()
        self._running_params.clear()
        original(self, space)


def refill_population(evolution: ModuleType) -> None:
    """Evolution dies when its whole population is running."""

    @wrap(evolution.EvolutionTuner)
    def generate_parameters(original: Function, self: Any, *args: Any, **kwargs: Any) -> Any:
        if not self.population:
            self._random_generate_individual()
        return original(self, *args, **kwargs)


def run_gp_on_current_scipy(gp: ModuleType) -> None:
    """GP calls scipy and numpy in ways that they no longer allow, leaves its ranges and steps,
    ignores imported scores of 0, and cannot fit a diverged one."""
    from scipy.optimize import minimize

    def sample(space: Any, count: int) -> Any:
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
        return snap(space, np.column_stack(columns).astype(float))

    def limits(spec: Any) -> tuple[float, float]:
        values = spec["_value"] if spec["_type"] == "choice" else spec["_value"][:2]
        return min(values), max(values) - (spec["_type"] == "randint")

    def snap(space: Any, points: Any) -> Any:
        for column, spec in zip(points.T, space.bounds, strict=True):
            kind, values = spec["_type"], np.array(spec["_value"], dtype=float)
            if kind == "choice":
                column[:] = values[np.abs(column[:, None] - values).argmin(axis=1)]
            elif kind == "randint" or kind.startswith("q"):
                step = 1 if kind == "randint" else values[2]
                column[:] = np.round(column / step) * step
            column[:] = np.clip(column, *limits(spec))
        return points

    @replace(gp.TargetSpace)
    def random_sample(self: Any) -> Any:
        return sample(self, 1)[0]

    def finite_target(self: Any) -> Any:
        finite = self._target[np.isfinite(self._target)]
        floor = finite.min() - finite.std() if finite.size else 0.0
        return np.where(np.isfinite(self._target), self._target, floor)

    gp.TargetSpace.target = property(finite_target)

    @replace(gp)
    def acq_max(f_acq: Function, gp: Any, y_max: float, space: Any, **sizes: Any) -> Any:
        def promise(points: Any) -> Any:
            return np.nan_to_num(f_acq(points, gp=gp, y_max=y_max), nan=-1e300)

        points = sample(space, int(sizes["num_warmup"]))
        # Polishing the best few draws does the work of NNI's hundreds of random starts.
        starts = points[np.argsort(promise(points))[-min(5, sizes["num_starting_points"]) :]]
        bounds = [limits(spec) for spec in space.bounds]
        polished = [minimize(lambda x: -promise(x[None])[0], x, bounds=bounds).x for x in starts]
        finalists = np.vstack([starts, snap(space, np.array(polished))])
        return finalists[promise(finalists).argmax()]

    @replace(gp.GPTuner)
    def import_data(self: Any, data: list[dict[str, Any]]) -> None:
        for result in data:
            point = {key: result["parameter"][key] for key in self._space.keys}
            self.receive_trial_result(None, point, result["value"])


def keep_curves_apart(curvefitting: ModuleType) -> None:
    """Curvefitting credits a finished trial with the curve that it saw last, whoever's it was, and
    dies on a diverged or complete one."""
    results = curvefitting.AssessResult

    @wrap(curvefitting.CurvefittingAssessor)
    def assess_trial(original: Function, self: Any, trial_job_id: str, history: list[Any]) -> Any:
        vars(self).setdefault("_latest", {})[trial_job_id] = score_of(history[-1])
        if any(map(is_diverged, history)):
            return results.Bad if is_diverged(history[-1]) else results.Good
        if len(history) >= self.target_pos:
            return results.Good  # nothing is left to predict
        return original(self, trial_job_id, history) or results.Good

    @wrap(curvefitting.CurvefittingAssessor)
    def trial_end(original: Function, self: Any, trial_job_id: str, success: bool) -> None:
        latest = vars(self).get("_latest", {}).pop(trial_job_id, None)
        self.trial_history = [latest]
        original(self, trial_job_id, success and latest is not None)
