"""The assessor, as NNI sees it."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from nni.assessor import Assessor as NniAssessor
from nni.assessor import AssessResult

from trialyard.core.status import Status
from trialyard.search.arguments import Names, checked_objective
from trialyard.search.history import Outcome
from trialyard.search.rungs import (
    Curve,
    chance_level,
    projection,
    projection_margin,
    ranks_low,
    rungs,
)

ASSUMED_LENGTH = 50  # epochs, until a trial has finished
FIRST_BLIND_EPOCH = 3  # at which a trial may be stopped until then
UNLIKELY_LENGTHS = (7, 11, 17, 23, 37)  # which are safe to stop at before any trial has passed them


@dataclass(eq=False)
class _Trial:
    curves: list[list[float]]  # for each goal, signed so that higher is better
    reports: list[Any] = field(default_factory=list)  # kept while it runs
    final: Any = None
    is_stopped: bool = False
    utilities: list[float] = field(default_factory=list)  # of its result


class Assessor(NniAssessor):
    """Stops a trial whose curve cannot reach the best result, ranks low, or stays at chance.

    The other arguments are the tuner's, and a config hands them on by itself. See docs/search.md.
    """

    def __init__(
        self,
        optimize_mode: str = "maximize",
        maximize: Names = None,
        minimize: Names = None,
        require: Names = None,
    ) -> None:
        super().__init__()
        self._objective = checked_objective(
            optimize_mode, maximize=maximize, minimize=minimize, require=require
        )
        self.optimize_mode = self._objective.direction.value
        self._trials: dict[str, _Trial] = {}
        self._finished: list[_Trial] = []
        self._best: list[_Trial] = []  # the Pareto front; with one goal, the best trial
        self._lengths: set[int] = set()  # of the finished trials
        self._last_outcome: Outcome | None = None

    def assess_trial(self, trial_job_id: str, trial_history: list[Any]) -> AssessResult:
        goals = self._objective.goals
        trial = self._trials.setdefault(trial_job_id, _Trial([[] for _ in goals]))
        known = len(trial.reports)
        if not known or trial_history[known - 1 : known] != trial.reports[-1:]:  # or started over
            trial.curves, trial.reports = [[] for _ in goals], []
        trial.reports += trial_history[len(trial.reports) :]
        for goal, curve in zip(goals, trial.curves, strict=True):
            utilities = map(goal.utility, trial_history[len(curve) :])
            curve += (math.nan if utility is None else utility for utility in utilities)
        epoch = len(trial.curves[0])
        if self._best and epoch in rungs(max(self._lengths)):
            trial.is_stopped |= self._will_lose(trial, epoch)
        elif not self._finished and self._objective.is_plain and epoch >= FIRST_BLIND_EPOCH:
            trial.is_stopped |= self._goes_nowhere(trial, epoch)
        return AssessResult.Bad if trial.is_stopped else AssessResult.Good

    def _goes_nowhere(self, trial: _Trial, epoch: int) -> bool:
        """Before the length is known. The trial that is furthest along goes on, to find it out."""
        length = max(ASSUMED_LENGTH, 4 * epoch)
        if epoch not in rungs(length) and epoch not in UNLIKELY_LENGTHS:
            return False
        running = (one for one in self._trials.values() if one.reports and not one.is_stopped)
        first = max(running, key=lambda one: len(one.curves[0]), default=trial)
        if first is trial:
            return False
        chance = chance_level(first.curves[0], self._score_curves(), length)
        may_be_last = len(first.curves[0]) <= epoch and epoch not in UNLIKELY_LENGTHS
        if may_be_last and chance is None:  # a result at chance would be no loss
            return False
        target = first.curves[0][-1] if chance is None else chance
        return projection(trial.curves[0], epoch, length) < target

    def _will_lose(self, trial: _Trial, epoch: int) -> bool:
        """A metric that a report lacks is NaN, with which no trial is behind another."""
        length = max(self._lengths)
        is_plain = self._objective.is_plain
        leading = self._best[0].curves[0]
        chance = chance_level(leading, self._score_curves(), length) if is_plain else None
        if chance is not None and projection(trial.curves[0], epoch, length) < chance:
            return True
        if not (leaders := [best for best in self._best if _leads(best, trial, epoch)]):
            return False
        reach = [
            projection(curve, epoch, length)
            + projection_margin(epoch, [one.curves[goal] for one in self._finished])
            for goal, curve in enumerate(trial.curves)
        ]
        if any(all(map(float.__ge__, best.utilities, reach)) for best in leaders):
            return True
        # A rank by the score says nothing of the front, or of the trials within the limits. And
        # where the length is searched too, a lead at any epoch may only mean a shorter schedule.
        return (
            is_plain
            and len(self._lengths) == 1
            and ranks_low(trial.curves[0], self._score_curves())
        )

    def _score_curves(self) -> Iterator[Curve]:
        return (trial.curves[0] for trial in self._trials.values())

    def observe_result(self, trial_job_id: str, final: Any) -> None:
        """Before `trial_end`. A result may hold metrics, such as a latency, that a curve lacks."""
        if trial := self._trials.get(trial_job_id):
            trial.final = final

    def trial_end(self, trial_job_id: str, success: bool) -> None:
        trial = self._trials.get(trial_job_id) or _Trial([[]])
        if success and trial.reports and math.isfinite(trial.curves[0][-1]):
            self._add_finished(trial)
        status = Status.EARLY_STOPPED if trial.is_stopped else Status.FAILED
        self._last_outcome = Outcome(Status.SUCCEEDED if success else status, trial.reports)
        trial.reports = []

    def _add_finished(self, trial: _Trial) -> None:
        self._finished.append(trial)
        self._lengths.add(len(trial.curves[0]))
        # By its curve's end: a final result may be another number, such as the best epoch's.
        trial.utilities = [curve[-1] for curve in trial.curves]
        result = trial.reports[-1] if trial.final is None else trial.final
        if self._objective.violation(result) or any(_covers(best, trial) for best in self._best):
            return
        self._best = [*(best for best in self._best if not _covers(trial, best)), trial]

    def pop_last_outcome(self) -> Outcome | None:
        """How the latest trial ended, for a tuner whose dispatcher does not say."""
        outcome, self._last_outcome = self._last_outcome, None
        return outcome


def _covers(one: _Trial, other: _Trial) -> bool:
    return all(ours >= theirs for ours, theirs in zip(one.utilities, other.utilities, strict=True))


def _leads(best: _Trial, trial: _Trial, epoch: int) -> bool:
    """Whether it was better by some goal at that epoch, and worse by none."""
    place = min(epoch, len(best.curves[0])) - 1
    pairs = [(a[place], b[epoch - 1]) for a, b in zip(best.curves, trial.curves, strict=True)]
    return all(ours >= theirs for ours, theirs in pairs) and any(a > b for a, b in pairs)
