"""The assessor, as NNI sees it."""

import math
from typing import Any

from nni.assessor import Assessor as NniAssessor
from nni.assessor import AssessResult

from trialyard.core.status import Status
from trialyard.search.arguments import checked_objective
from trialyard.search.history import Outcome
from trialyard.search.rungs import Curve, reliability_of, rungs

PROMOTED = 1 / 3  # of the trials that reach a rung that is fully reliable
MOST_PROMOTED = 0.9  # a rung that would promote more stops nothing


class Assessor(NniAssessor):
    """Asynchronous successive halving, at those rungs whose ranking has proved to last.

    It stops nothing before one trial has finished, no trial that leads, and none at its end.
    """

    def __init__(self, optimize_mode: str = "maximize") -> None:
        super().__init__()
        self.optimize_mode = optimize_mode
        self._objective = checked_objective(optimize_mode)
        self._curves: dict[str, list[float]] = {}  # signed, so that higher is better
        self._finished: list[Curve] = []
        self._rungs: list[int] = []
        self._stopped: set[str] = set()
        self._reports: dict[str, list[Any]] = {}  # of running trials
        self._last_outcome: Outcome | None = None

    def assess_trial(self, trial_job_id: str, trial_history: list[Any]) -> AssessResult:
        known = self._reports.get(trial_job_id, [])
        if trial_history[: len(known)] != known:  # the trial has started over
            self._curves.pop(trial_job_id, None)
        self._reports[trial_job_id] = list(trial_history)
        curve = self._curves.setdefault(trial_job_id, [])
        for metric in trial_history[len(curve) :]:
            score = self._objective.utility(metric)
            curve.append(-math.inf if score is None else score)
        if len(curve) in self._rungs and self._trails(curve):
            self._stopped.add(trial_job_id)
        return AssessResult.Bad if trial_job_id in self._stopped else AssessResult.Good

    def _trails(self, curve: Curve) -> bool:
        epoch, curves = len(curve), list(self._curves.values())
        rivals = [other[epoch - 1] for other in curves if len(other) >= epoch]
        ahead = sum(score > curve[-1] for score in rivals)
        if not ahead:
            return False
        share = 1 - (1 - PROMOTED) * reliability_of(epoch, curves, self._finished)
        return share < MOST_PROMOTED and ahead >= math.floor(share * len(rivals) + 1e-9)

    def trial_end(self, trial_job_id: str, success: bool) -> None:
        curve = self._curves.get(trial_job_id, [])
        if success and curve and math.isfinite(curve[-1]):
            self._finished.append(curve)
            self._rungs = rungs(max(map(len, self._finished)))
        status = Status.EARLY_STOPPED if trial_job_id in self._stopped else Status.FAILED
        reports = self._reports.pop(trial_job_id, [])
        self._last_outcome = Outcome(Status.SUCCEEDED if success else status, reports)

    def pop_last_outcome(self) -> Outcome | None:
        """How the latest trial ended, for a tuner whose dispatcher does not say."""
        outcome, self._last_outcome = self._last_outcome, None
        return outcome
