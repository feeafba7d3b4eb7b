"""Spends a small budget well: short trials choose the settings, and one long trial uses them."""

from collections.abc import Mapping
from typing import Any

import nni

from trialyard.core.objective import Direction, is_diverged, score_of
from trialyard.search.encoding import Point
from trialyard.search.tuner import Tuner


class StagedTuner(Tuner):
    """Tries `short_trials` points with the values in `short`, then the best with those in `long`.

    A later point is better than an earlier one only if its error is lower by the share `margin`, or
    if it gains over twice as much on `chance`, the score of a constant guess. Generated configs
    name this class and its arguments, so they must keep working.
    """

    def __init__(
        self,
        short_trials: int,
        short: Mapping[str, Any],
        long: Mapping[str, Any],
        margin: float = 0,
        chance: float | None = None,
        **arguments: Any,
    ) -> None:
        super().__init__(**arguments)
        self._short_trials, self._short, self._long = short_trials, dict(short), dict(long)
        self._margin, self._chance = margin, chance
        self._scored: list[tuple[float, Point]] = []

    def generate_parameters(self, parameter_id: int, **_: Any) -> Point:
        # Ids count from 0, and go on counting when a search resumes.
        if parameter_id < self._short_trials:
            return self._short | super().generate_parameters(parameter_id)
        if parameter_id > self._short_trials:
            raise nni.NoMoreTrialError("the long trial is the last")
        if not self._scored:
            return super().generate_parameters(parameter_id) | self._long
        return self._best() | self._long

    def _best(self) -> Point:
        best = min((score for score, _ in self._scored), key=self._objective.losses)
        # Every maximised metric of images is 1 at best.
        error = 1 - best if self._objective.direction is Direction.MAXIMIZE else best
        noise = self._margin * abs(error)
        if self._chance is not None:  # trials that have learnt little all have much the same error
            noise = min(noise, abs(best - self._chance) / 2)
        return next(point for score, point in self._scored if abs(score - best) <= noise)

    def receive_trial_result(
        self, parameter_id: int, parameters: Point, value: Any, **_: Any
    ) -> None:
        self._note(parameters, value)
        super().receive_trial_result(parameter_id, parameters, value)

    def import_data(self, data: list[Any]) -> None:
        for result in data:
            self._note(result.get("parameter"), result.get("value"))
        super().import_data(data)

    def _note(self, point: Any, value: Any) -> None:
        if isinstance(point, dict) and (score := score_of(value)) is not None:
            self._scored += [] if is_diverged(value) else [(score, point)]
