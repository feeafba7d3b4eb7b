"""The assessor, as NNI sees it."""

import contextlib
from typing import Any

from nni.assessor import Assessor as NniAssessor
from nni.assessor import AssessResult

from trialyard.core.status import Status
from trialyard.search.arguments import Names, checked_objective
from trialyard.search.encoding import UnitCube
from trialyard.search.history import History, Outcome, Progress
from trialyard.search.scheduler import Scheduler, Slot
from trialyard.search.surrogate import Design


class Assessor(NniAssessor):
    """Pause or stop the trials that are unlikely to win.

    A Gaussian process over the parameters and the progress of all trials predicts each trial's
    result. Beside `Tuner`, the two share that model: trials are paused, and each slot goes to the
    trial or the new point that promises the most for its cost. Beside any other tuner, a trial is
    stopped once its predicted result trails the best by two standard deviations.

    Trials are compared at the same share of their own length, and one whose length is unknown
    runs to its end. A config hands the tuner's direction, goals and limits on by itself.

    Parameters
    ----------
    optimize_mode : {"maximize", "minimize"}, default="maximize"
        Whether higher or lower scores are better.
    maximize, minimize : str or list of str, optional
        The metrics that are goals, if the trials report a dictionary of several.
    require : str or list of str, optional
        Limits that the best trial must meet, such as ``"latency_ms <= 5"``.
    grace : float, optional
        The share of its length, from 0 to 1, before which no trial is paused or stopped.
    progress : str, optional
        The name of a reported metric that holds the share of the trial that is done.

    Raises
    ------
    ValueError
        If an argument is wrong. The message names it.

    Examples
    --------
    >>> assessor = Assessor("maximize")
    >>> assessor.assess_trial("first", [0.5, 0.7, 0.8, 0.85, 0.9])
    <AssessResult.Good: True>
    >>> assessor.trial_end("first", success=True)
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
        objective = checked_objective(
            optimize_mode,
            maximize=maximize,
            minimize=minimize,
            require=require,
            grace=grace,
            progress=progress,
        )
        self.optimize_mode = objective.direction.value
        self._grace, self._progress_metric = grace or 0, progress
        self._history = History(objective, progress)
        self._use_cube(None)
        self._progress: dict[str, Progress] = {}
        self._reports: dict[str, list[Any]] = {}
        self._finals: dict[str, Any] = {}
        self._stopped: set[str] = set()
        self._last_outcome: Outcome | None = None

    def assess_trial(self, trial_job_id: str, trial_history: list[Any]) -> AssessResult:
        """Judge a trial by its reports so far.

        Parameters
        ----------
        trial_job_id : str
            The trial's id.
        trial_history : list of float or of dict
            All its intermediate results, in order.

        Returns
        -------
        nni.assessor.AssessResult
            ``Bad`` if the trial should stop, and else ``Good``.
        """
        trial = self._history.trial(trial_job_id, None)
        progress = self._progress.get(trial_job_id, Progress())
        self._history.add_reports(trial, trial_history, progress)
        self._reports[trial_job_id] = trial_history
        if trial_job_id not in self._stopped and self._scheduler.decide(Slot(trial)).stop:
            self._stopped.add(trial_job_id)
        return AssessResult.Bad if trial_job_id in self._stopped else AssessResult.Good

    def trial_end(self, trial_job_id: str, success: bool) -> None:
        """Learn that a trial has ended.

        Parameters
        ----------
        trial_job_id : str
            The trial's id.
        success : bool
            Whether it ran to its end. Only such a trial sets a standard for the others.
        """
        reports, final = self._reports.pop(trial_job_id, []), self._finals.pop(trial_job_id, None)
        status = Status.EARLY_STOPPED if trial_job_id in self._stopped else Status.FAILED
        self._last_outcome = Outcome(Status.SUCCEEDED if success else status, reports)
        self._progress.pop(trial_job_id, None)
        self._stopped.discard(trial_job_id)
        outcome = Outcome(Status.EARLY_STOPPED)
        if success and reports:
            has_final = self._history.objective.utility(final) is not None
            outcome = Outcome(Status.SUCCEEDED, final=final if has_final else reports[-1])
        self._history.record(trial_job_id, None, outcome)

    # What our dispatcher tells, and NNI's own does not.

    def observe_start(self, trial_job_id: str, space: Any, point: Any) -> None:
        """Learn a trial's parameters, before its first report."""
        self._history.trial(trial_job_id, point)
        if space is not self._history.space:
            self._history.space = space
            with contextlib.suppress(ValueError):  # another tuner's space may have its own types
                self._use_cube(UnitCube(space) if isinstance(space, dict) else None)
        if self._scheduler.design.cube.row(point) is None:  # the model then goes by curves alone
            self._use_cube(None)

    def observe_progress(self, trial_job_id: str, share: float | None, is_late: bool) -> None:
        """Learn a trial's progress, before `assess_trial`, and whether it has gone on since."""
        self._progress[trial_job_id] = Progress(share, is_late)

    def observe_result(self, trial_job_id: str, final: Any) -> None:
        """Learn a trial's result, before `trial_end`. It may hold metrics that its curve lacks."""
        self._finals[trial_job_id] = final

    def _pop_last_outcome(self) -> Outcome | None:
        """Return how the latest trial ended, for a tuner whose dispatcher does not say."""
        outcome, self._last_outcome = self._last_outcome, None
        return outcome

    def _use_cube(self, cube: UnitCube | None) -> None:
        self._scheduler = Scheduler(Design(self._history, cube, []), rules=[], seed=0)
        self._scheduler.grace = self._grace
