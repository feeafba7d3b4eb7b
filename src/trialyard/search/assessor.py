"""The assessor, as NNI sees it."""

import math
from typing import Any

from nni.assessor import Assessor as NniAssessor
from nni.assessor import AssessResult

from trialyard.core.objective import Objective
from trialyard.search.arguments import require_sound
from trialyard.search.journal import handover
from trialyard.search.trust import Curve, checkpoints, trust_in

KEPT = 1 / 3  # of the trials that reach a checkpoint that is fully trusted
MOST_KEPT = 0.9  # a checkpoint that is trusted even less stops nothing


class Assessor(NniAssessor):
    """Stops the trials that trail, at those epochs whose order has proved to last.

    It stops nothing before one trial has finished, no trial that leads, and none at its end.
    """

    def __init__(self, optimize_mode: str = "maximize") -> None:
        super().__init__()
        require_sound(optimize_mode=optimize_mode)
        self.optimize_mode = optimize_mode
        self._objective = Objective.to(optimize_mode)
        self._curves: dict[str, list[float]] = {}  # signed, so that higher is better
        self._finished: list[Curve] = []
        self._checkpoints: list[int] = []
        self._stopped: set[str] = set()

    def assess_trial(self, trial_job_id: str, trial_history: list[Any]) -> AssessResult:
        curve = self._curves.setdefault(trial_job_id, [])
        for metric in trial_history[len(curve) :]:
            score = self._objective.utility(metric)
            curve.append(-math.inf if score is None else score)
        if len(curve) in self._checkpoints and self._trails(curve):
            self._stopped.add(trial_job_id)
        return AssessResult.Bad if trial_job_id in self._stopped else AssessResult.Good

    def _trails(self, curve: Curve) -> bool:
        epoch, curves = len(curve), list(self._curves.values())
        rivals = [other[epoch - 1] for other in curves if len(other) >= epoch]
        ahead = sum(score > curve[-1] for score in rivals)
        if not ahead:
            return False
        share = 1 - (1 - KEPT) * trust_in(epoch, curves, self._finished)
        return share < MOST_KEPT and ahead >= math.floor(share * len(rivals) + 1e-9)

    def trial_end(self, trial_job_id: str, success: bool) -> None:
        curve = self._curves.get(trial_job_id, [])
        if success and curve and math.isfinite(curve[-1]):
            self._finished.append(curve)
            self._checkpoints = checkpoints(max(map(len, self._finished)))
        handover.ending = (curve, trial_job_id in self._stopped)
