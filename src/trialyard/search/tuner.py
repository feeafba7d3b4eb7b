"""The tuner, as NNI sees it."""

import copy
import logging
import os
import secrets
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import nni
import numpy as np
from nni.tuner import Tuner as NniTuner

from trialyard.core.objective import Objective
from trialyard.core.space import overlaid
from trialyard.errors import InputError, TrialyardError
from trialyard.search.arguments import read_rules, require_sound, why_outside
from trialyard.search.cube import Cube, Point
from trialyard.search.journal import Entry, Journal, handover
from trialyard.search.planner import Planner

_logger = logging.getLogger("nni.tuner")


class Tuner(NniTuner):
    """Bayesian optimisation that also learns from the trials that were stopped early.

    `initial_points` run first. `warm_start` is an earlier experiment's id or folder.
    `constraints` are rules such as `["min_lr", "<", "lr"]`. See docs/search.md.
    """

    def __init__(
        self,
        optimize_mode: str = "maximize",
        seed: int | None = None,
        initial_points: Sequence[Mapping[str, Any]] | None = None,
        warm_start: str | Path | None = None,
        constraints: Sequence[Any] | None = None,
    ) -> None:
        super().__init__()
        require_sound(
            optimize_mode=optimize_mode,
            seed=seed,
            initial_points=initial_points,
            warm_start=warm_start,
            constraints=constraints,
        )
        self.optimize_mode = optimize_mode
        self._seed = secrets.randbits(31) if seed is None else seed
        self._initial_points = [dict(point) for point in initial_points or ()]
        self._constraints = list(constraints or ())
        self._earlier = _earlier_trials(warm_start, optimize_mode) if warm_start else []
        self._journal = Journal(Objective.to(optimize_mode))
        self._planner: Planner | None = None
        self._waiting: list[Point] = []  # starting points that may not have run yet

    def update_search_space(self, search_space: dict[str, Any]) -> None:
        cube = Cube(copy.deepcopy(search_space))
        # The space may be edited while the search runs, but the tuner's arguments cannot be.
        strict = self._planner is None and not _is_resuming()
        rules, problems = read_rules(self._constraints, cube, strict)
        starts = []
        for number, point in enumerate(self._initial_points):
            if problem := why_outside(point, cube):
                problems.append((f"initial_points[{number}]", problem))
            else:
                starts.append(point)
        for argument, problem in problems:
            if strict:
                raise InputError(f"{argument}: {problem}")
            _logger.warning("Ignoring %s: %s", argument, problem)
        self._planner = Planner(cube, rules, self._earlier)
        self._journal.starting_points = starts + self._planner.earlier_best()
        self._waiting = list(self._journal.starting_points)

    def generate_parameters(self, parameter_id: int, **_: Any) -> Point:
        if self._planner is None:
            raise TrialyardError("the tuner has no search space yet; call update_search_space")
        handover.ending = None
        # A stream for each suggestion, so that a resumed search does not draw the old numbers.
        rng = np.random.default_rng([self._seed, len(self._journal.entries)])
        point = self._starting_point(self._planner, rng)
        point = point or self._planner.suggest(self._journal.entries, rng)
        if point is None:
            raise nni.NoMoreTrialError("every point of the search space has been tried")
        self._journal.issue(parameter_id, point)
        return copy.deepcopy(point)

    def _starting_point(self, planner: Planner, rng: np.random.Generator) -> Point | None:
        entries = self._journal.entries
        while self._waiting:
            given = self._waiting.pop(0)
            has_run = any(overlaid(entry.point, given) == entry.point for entry in entries)
            if not has_run and (point := planner.complete(given, entries, rng)):
                return overlaid(point, given)  # its numbers exactly as they were typed
        return None

    def receive_trial_result(
        self, parameter_id: int, parameters: Point, value: Any, **_: Any
    ) -> None:
        if parameter_id in self._journal:
            self._journal.finish(parameter_id, value)
        else:
            self._journal.add_result(parameters, value)

    def trial_end(self, parameter_id: int, success: bool, **_: Any) -> None:
        curve, was_stopped = getattr(handover, "ending", None) or ([], False)
        handover.ending = None
        if parameter_id in self._journal:
            self._journal.end_signed(parameter_id, curve, failed=not (success or was_stopped))

    def import_data(self, data: list[Any]) -> None:
        for result in data:
            self._journal.add_result(result.get("parameter"), result.get("value"))


def _is_resuming() -> bool:
    return os.environ.get("NNI_MODE") == "resume"


def _earlier_trials(exp: str | Path, direction: str) -> list[Entry]:
    from trialyard.search.warm_start import earlier_trials

    try:
        return earlier_trials(exp, direction)
    except TrialyardError as error:
        if not _is_resuming():
            raise
        _logger.warning("Resuming without the warm start: %s", error)
        return []
