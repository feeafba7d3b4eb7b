"""The tuner, as NNI sees it."""

import copy
import logging
import os
import secrets
from collections.abc import Hashable, Mapping, Sequence
from pathlib import Path
from typing import Any

import nni
import numpy as np
from nni.tuner import Tuner as NniTuner

from trialyard.core.errors import InputError, TrialyardError
from trialyard.core.objective import Objective
from trialyard.core.space import as_in_space, overlaid, point_key
from trialyard.core.status import Status
from trialyard.search.arguments import Names, checked_objective, read_rules, why_outside
from trialyard.search.assessor import Assessor
from trialyard.search.encoding import Point, UnitCube
from trialyard.search.history import History, Outcome, Trial
from trialyard.search.sampler import Sampler

_logger = logging.getLogger("nni.tuner")


class Tuner(NniTuner):
    """Bayesian optimisation that also learns from the trials that were stopped early.

    `initial_points` run first. `warm_start` is an earlier experiment's id or folder.
    `constraints` are rules such as `["min_lr", "<", "lr"]`. `maximize` and `minimize` name
    several metrics, and `require` limits such as `"latency_ms <= 5"`. See docs/search.md.
    """

    def __init__(
        self,
        optimize_mode: str = "maximize",
        seed: int | None = None,
        initial_points: Sequence[Mapping[str, Any]] | None = None,
        warm_start: str | Path | None = None,
        constraints: Sequence[Any] | None = None,
        maximize: Names = None,
        minimize: Names = None,
        require: Names = None,
    ) -> None:
        super().__init__()
        self._objective = checked_objective(
            optimize_mode,
            seed=seed,
            initial_points=initial_points,
            warm_start=warm_start,
            constraints=constraints,
            maximize=maximize,
            minimize=minimize,
            require=require,
        )
        self.optimize_mode = self._objective.direction.value
        self._seed = secrets.randbits(31) if seed is None else seed
        self._initial_points = [dict(point) for point in initial_points or ()]
        self._constraints = list(constraints or ())
        self._earlier = _earlier_trials(warm_start, self._objective) if warm_start else []
        self._history = History(self._objective)
        self._sampler: Sampler | None = None
        self._starts: list[Point] = []  # the initial points that fit, and a warm start's best
        self._waiting: list[Point] = []  # those of them that may not have run yet
        self._assessor: Assessor | None = None

    def update_search_space(self, search_space: dict[str, Any]) -> None:
        cube = UnitCube(copy.deepcopy(search_space))
        # The space may be edited while the search runs, but the tuner's arguments cannot be.
        strict = self._sampler is None and not _is_resuming()
        rules, problems = read_rules(self._constraints, cube, strict)
        starts = []
        for number, point in enumerate(self._initial_points):
            if problem := why_outside(point, cube):
                problems.append((f"initial_points[{number}]", problem))
            else:
                starts.append(as_in_space(search_space, point))
        for argument, problem in problems:
            if strict:
                raise InputError(f"{argument}: {problem}")
            _logger.warning("Ignoring %s: %s", argument, problem)
        self._sampler = Sampler(cube, rules, self._earlier, self._objective)
        self._starts = starts + self._sampler.earlier_best()
        self._waiting = list(self._starts)

    def generate_multiple_parameters(self, parameter_id_list: list[int], **kwargs: Any) -> Any:
        # Stock NNI never calls `observe_trial`, so `trial_end` asks the same dispatcher's assessor.
        dispatcher = getattr(kwargs.get("st_callback"), "__self__", None)
        if isinstance(assessor := getattr(dispatcher, "assessor", None), Assessor):
            self._assessor = assessor
        return super().generate_multiple_parameters(parameter_id_list, **kwargs)

    def generate_parameters(self, parameter_id: int, **_: Any) -> Point:
        if self._sampler is None:
            raise TrialyardError("the tuner has no search space yet; call update_search_space")
        # A stream for each suggestion, so that a resumed search does not draw the old numbers.
        rng = np.random.default_rng([self._seed, len(self._history.trials)])
        point = self._initial_point(self._sampler, rng)
        point = point or self._sampler.suggest(self._history.trials, rng)
        if point is None:
            raise nni.NoMoreTrialError("every point of the search space has been tried")
        self._history.issue(parameter_id, point)
        return copy.deepcopy(point)

    def _initial_point(self, sampler: Sampler, rng: np.random.Generator) -> Point | None:
        trials = self._history.trials
        while self._waiting:
            given = self._waiting.pop(0)
            has_run = any(_matches(trial, given) for trial in trials)
            if not has_run and (point := sampler.complete(given, trials, rng)):
                return overlaid(point, given)  # its numbers exactly as they were typed
        return None

    def receive_trial_result(
        self, parameter_id: int, parameters: Point, value: Any, **_: Any
    ) -> None:
        if parameter_id in self._history.by_key:
            self._history.record(parameter_id, parameters, Outcome(Status.RUNNING, final=value))
        else:
            self._history.add_result(parameters, value)

    def trial_end(self, parameter_id: int, success: bool, **_: Any) -> None:
        # NNI tells the assessor of a trial's end right before the tuner, if it reported at all.
        outcome = self._assessor.pop_last_outcome() if self._assessor else None
        outcome = outcome or Outcome(Status.SUCCEEDED if success else Status.FAILED)
        if trial := self._history.by_key.get(parameter_id):
            self._history.record(parameter_id, trial.point, outcome)

    def observe_trial(self, key: Hashable, point: Any, outcome: Outcome) -> None:
        self._history.record(key, point, outcome)

    def may_stop_early(self, key: Hashable) -> bool:
        trial = self._history.by_key.get(key)
        return not (trial and any(_matches(trial, given) for given in self._starts))

    def import_data(self, data: list[Any]) -> None:
        for result in data:
            self._history.add_result(result.get("parameter"), result.get("value"))


def _matches(trial: Trial, given: Point) -> bool:
    return point_key(overlaid(trial.point, given)) == point_key(trial.point)


def _is_resuming() -> bool:
    return os.environ.get("NNI_MODE") == "resume"


def _earlier_trials(exp: str | Path, objective: Objective) -> list[Trial]:
    from trialyard.search.warm_start import earlier_trials

    try:
        return earlier_trials(exp, objective)
    except TrialyardError as error:
        if not _is_resuming():
            raise
        _logger.warning("Resuming without the warm start: %s", error)
        return []
