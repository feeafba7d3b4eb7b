"""The assessor, as NNI sees it."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from nni.assessor import Assessor as NniAssessor
from nni.assessor import AssessResult

from trialyard.core.objective import score_of
from trialyard.core.status import Status
from trialyard.search.arguments import Names, checked_objective
from trialyard.search.history import Outcome
from trialyard.search.lengths import Lengths, Settings, length_from_progress, settings_of
from trialyard.search.rungs import (
    LATEST,
    Curve,
    chance_level,
    projection,
    projection_margin,
    ranks_low,
    resampled,
    rungs,
)

ASSUMED_LENGTH = 50  # epochs, until a trial has finished
FIRST_BLIND_EPOCH = 3  # at which a trial may be stopped until then
UNLIKELY_LENGTHS = (7, 11, 17, 23, 37)  # which are safe to stop at before any trial has passed them


@dataclass(eq=False)
class _Trial:
    curves: list[list[float]]  # for each goal, signed so that higher is better
    reports: list[Any] = field(default_factory=list)  # kept while it runs
    settings: Settings = field(default_factory=dict)
    told: float | None = None  # the progress that came with its latest report
    share: float | None = None  # of its length, where that can be trusted
    first_share: tuple[int, float] | None = None  # with that report's number
    length: int | None = None  # in reports, if it is known
    is_late: bool = False  # it has gone on since its latest report
    judged: int = 0  # the last report at which it could have been stopped
    final: Any = None
    is_stopped: bool = False
    utilities: list[float] = field(default_factory=list)  # of its result

    def curve(self, goal: int, length: int) -> Curve:
        """Return its curve at the shares at which a trial of that length reports."""
        return resampled(self.curves[goal], self.length, length) if self.length else []


class Assessor(NniAssessor):
    """Stops a trial whose curve cannot reach the best result, ranks low, or stays at chance.

    Trials are compared at the same share of their own length, and one whose length is unknown
    runs to its end. `progress` names a metric that holds this share, from 0 to 1. No trial is
    stopped before the share `grace`. The other arguments are the tuner's, and a config hands them
    on by itself. See docs/search.md.
    """

    def __init__(
        self,
        optimize_mode: str = "maximize",
        maximize: Names = None,
        minimize: Names = None,
        require: Names = None,
        grace: float | None = None,
        progress: str | None = None,
    ) -> None:
        super().__init__()
        self._objective = checked_objective(
            optimize_mode,
            maximize=maximize,
            minimize=minimize,
            require=require,
            grace=grace,
            progress=progress,
        )
        self.optimize_mode = self._objective.direction.value
        self._grace, self._progress = grace or 0, progress
        self._trials: dict[str, _Trial] = {}
        self._finished: list[_Trial] = []
        self._best: list[_Trial] = []  # the Pareto front; with one goal, the best trial
        self._lengths = Lengths()
        self._progress_restarts = False  # as with several folds, so it is no share of the whole
        self._last_outcome: Outcome | None = None

    def _trial(self, trial_job_id: str) -> _Trial:
        return self._trials.setdefault(trial_job_id, _Trial([[] for _ in self._objective.goals]))

    def observe_start(self, trial_job_id: str, space: Any, point: Any) -> None:
        """Before a trial's first report. Its parameters may set its length."""
        self._trial(trial_job_id).settings = settings_of(space, point)

    def observe_progress(self, trial_job_id: str, share: float | None, is_late: bool) -> None:
        """Before `assess_trial`. A report `is_late` if the trial has gone on since."""
        trial = self._trial(trial_job_id)
        trial.told, trial.is_late = share, is_late

    def assess_trial(self, trial_job_id: str, trial_history: list[Any]) -> AssessResult:
        goals, trial = self._objective.goals, self._trial(trial_job_id)
        known = len(trial.reports)
        if not known or trial_history[known - 1 : known] != trial.reports[-1:]:  # or started over
            trial.curves, trial.reports = [[] for _ in goals], []
            trial.share, trial.first_share, trial.judged = None, None, 0
        trial.reports += trial_history[len(trial.reports) :]
        for goal, curve in zip(goals, trial.curves, strict=True):
            utilities = map(goal.utility, trial_history[len(curve) :])
            curve += (math.nan if utility is None else utility for utility in utilities)
        epoch = len(trial.curves[0])
        trial.length = self._length_of(trial, epoch)
        if self._may_stop(trial, epoch):
            if self._best and trial.length:
                if any(trial.judged < rung <= epoch for rung in rungs(trial.length)):
                    trial.is_stopped |= self._will_lose(trial, epoch, trial.length)
            elif not self._finished and self._objective.is_plain and epoch >= FIRST_BLIND_EPOCH:
                trial.is_stopped |= self._goes_nowhere(trial, epoch)
            trial.judged = epoch
        return AssessResult.Bad if trial.is_stopped else AssessResult.Good

    def _length_of(self, trial: _Trial, epoch: int) -> int | None:
        share = trial.told
        if self._progress and trial.reports:
            share = score_of(trial.reports[-1], self._progress)
        self._progress_restarts |= share is not None and share < (trial.share or 0)
        if share is None or not 0 <= share <= 1 or self._progress_restarts:
            trial.share = None
            return self._lengths.predict(trial.settings)
        trial.share, trial.first_share = share, trial.first_share or (epoch, share)
        return length_from_progress(trial.first_share, (epoch, share))

    def _may_stop(self, trial: _Trial, epoch: int) -> bool:
        if trial.is_late:
            return False
        if not trial.length:  # so only `_goes_nowhere` is left, which needs equal lengths
            return not (trial.settings or self._grace or trial.share is not None)
        share = epoch / trial.length if trial.share is None else trial.share
        return self._grace <= share and epoch <= LATEST * trial.length

    def _goes_nowhere(self, trial: _Trial, epoch: int) -> bool:
        """Before any result. Of the trials of its length, the one furthest along goes on."""
        length = max(ASSUMED_LENGTH, 4 * epoch)
        if epoch not in rungs(length) and epoch not in UNLIKELY_LENGTHS:
            return False
        alike = [one for one in self._trials.values() if one.length == trial.length]
        running = (one for one in alike if one.reports and not one.is_stopped)
        first = max(running, key=lambda one: len(one.curves[0]), default=trial)
        if first is trial:
            return False
        chance = chance_level(first.curves[0], (one.curves[0] for one in alike), length)
        may_be_last = len(first.curves[0]) <= epoch and epoch not in UNLIKELY_LENGTHS
        if may_be_last and chance is None:  # a result at chance would be no loss
            return False
        target = first.curves[0][-1] if chance is None else chance
        return projection(trial.curves[0], epoch, length) < target

    def _will_lose(self, trial: _Trial, epoch: int, length: int) -> bool:
        """A metric that a report lacks is NaN, with which no trial is behind another."""
        is_plain = self._objective.is_plain
        curves = (one.curves[0] for one in self._trials.values())
        leading = self._best[0].curves[0]
        chance = chance_level(leading, curves, min(length, len(leading))) if is_plain else None
        if chance is not None and projection(trial.curves[0], epoch, length) < chance:
            return True
        if not (leaders := [best for best in self._best if _leads(best, trial, epoch, length)]):
            return False
        reach = [
            projection(curve, epoch, length)
            + projection_margin(epoch, [one.curve(goal, length) for one in self._finished])
            for goal, curve in enumerate(trial.curves)
        ]
        if any(all(map(float.__ge__, best.utilities, reach)) for best in leaders):
            return True
        # A rank by the score says nothing of the front, or of the trials within the limits.
        return is_plain and ranks_low(trial.curves[0], self._score_curves(length))

    def _score_curves(self, length: int) -> Iterator[Curve]:
        return (trial.curve(0, length) for trial in self._trials.values())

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
        trial.length = len(trial.curves[0])
        self._lengths.add(trial.settings, trial.length)
        for other in self._trials.values() if len(self._finished) == 1 else ():
            other.length = other.length or self._lengths.predict(other.settings)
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


def _leads(best: _Trial, trial: _Trial, epoch: int, length: int) -> bool:
    """Whether it was better by some goal at the same share of its length, and worse by none."""
    pairs = [
        (best.curve(goal, length)[epoch - 1], curve[epoch - 1])
        for goal, curve in enumerate(trial.curves)
    ]
    return all(ours >= theirs for ours, theirs in pairs) and any(a > b for a, b in pairs)
