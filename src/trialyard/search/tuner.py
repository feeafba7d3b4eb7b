"""The tuner, as NNI sees it."""

import copy
import logging
import math
import os
import secrets
from collections.abc import Hashable, Mapping, Sequence
from pathlib import Path
from typing import Any

import nni
from nni.tuner import Tuner as NniTuner

from trialyard.core.errors import InputError, TrialyardError
from trialyard.core.objective import Objective
from trialyard.core.space import as_in_space, overlaid, point_key
from trialyard.core.status import Status
from trialyard.search.arguments import Names, checked_objective, read_rules, why_outside
from trialyard.search.assessor import Assessor
from trialyard.search.constants import WARM_START_BEST
from trialyard.search.encoding import Point, UnitCube
from trialyard.search.history import History, Outcome, Progress, Trial, earlier_trials
from trialyard.search.scheduler import Scheduler, Slot
from trialyard.search.surrogate import Design

_logger = logging.getLogger("nni.tuner")


class Tuner(NniTuner):
    """Choose parameters by Bayesian optimisation, learning from unfinished trials too.

    One Gaussian process models the score over the parameters and the progress of a trial. Beside
    `Assessor`, the tuner also decides which trials pause, go on or stop, within the search's
    limits. It works beside NNI's assessors, or none, as well. No point runs twice.

    Parameters
    ----------
    optimize_mode : {"maximize", "minimize"}, default="maximize"
        Whether higher or lower scores are better.
    seed : int, optional
        Repeats a search that runs one trial at a time and has no time limit.
    initial_points : list of dict, optional
        Points that run first, and to their end. An omitted parameter takes the middle of its range.
    warm_start : str or path, optional
        An earlier experiment's id or folder. Its two best points run again, and the ranks of its
        scores inform the model.
    constraints : list, optional
        Rules that every point keeps, such as ``["min_lr", "<", "lr"]`` or
        ``{"if": ["optimizer", "==", "adam"], "then": ["lr", "<=", 0.01]}``.
    maximize, minimize : str or list of str, optional
        The metrics that are goals, if the trials report a dictionary of several.
    require : str or list of str, optional
        Limits that the best trial must meet, such as ``"latency_ms <= 5"``.

    Raises
    ------
    ValueError
        If an argument is wrong, or `warm_start` names no experiment with a result.

    Examples
    --------
    >>> tuner = Tuner("minimize", seed=0)
    >>> tuner.update_search_space({"x": {"_type": "uniform", "_value": [-1, 3]}})
    >>> point = tuner.generate_parameters(0)
    >>> point
    {'x': 1.0}
    >>> tuner.receive_trial_result(0, point, point["x"] ** 2)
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
        self._scheduler: Scheduler | None = None
        self._is_learning = False  # its first space was empty, as for an Optuna objective
        self._starts: list[Point] = []  # the initial points that fit, and a warm start's best
        self._waiting: list[Point] = []  # those of them that may not have run yet
        self._grace: float | None = None  # the assessor's, if this tuner does its work
        self._assessor: Assessor | None = None  # under NNI's own dispatcher

    def update_search_space(self, search_space: dict[str, Any]) -> None:
        """Set the space, or replace it while the search runs.

        Earlier trials inside or near the new space still count. One that lacks a new parameter
        is taken to have had its middle value.

        Parameters
        ----------
        search_space : dict
            A search space in NNI's format.

        Raises
        ------
        ValueError
            If the space is malformed, or if the initial points or constraints misfit the first
            space. After an edit, those that no longer fit are skipped with a warning.
        """
        self._history.space = space = copy.deepcopy(search_space)
        self._is_learning |= not space
        cube = UnitCube(space)
        strict = self._scheduler is None and not _is_resuming()
        rules, problems = read_rules(self._constraints, cube, strict)
        starts = []
        for number, point in enumerate(self._initial_points):
            if self._is_learning:
                starts.append(point)
            elif problem := why_outside(point, cube):
                problems.append((f"initial_points[{number}]", problem))
            else:
                starts.append(as_in_space(search_space, point))
        for argument, problem in problems:
            if strict:
                raise InputError(f"{argument}: {problem}")
            _logger.warning("Ignoring %s: %s", argument, problem)
        design = Design(self._history, cube, self._earlier)
        self._scheduler = Scheduler(design, rules, self._seed, self._is_start)
        self._scheduler.judges, self._scheduler.grace = self._grace is not None, self._grace or 0
        best = [one for one in design.earlier[:WARM_START_BEST] if math.isfinite(one.score)]
        self._starts = starts + cube.points(design.rows_of(best))
        self._waiting = list(self._starts)

    def generate_multiple_parameters(self, parameter_id_list: list[int], **kwargs: Any) -> Any:
        """Return a point for each id, or fewer if the space runs out. See `generate_parameters`."""
        # Stock NNI never calls `observe_trial`, so `trial_end` asks the same dispatcher's assessor.
        dispatcher = getattr(kwargs.get("st_callback"), "__self__", None)
        if isinstance(assessor := getattr(dispatcher, "assessor", None), Assessor):
            self._assessor = assessor
        return super().generate_multiple_parameters(parameter_id_list, **kwargs)

    def generate_parameters(self, parameter_id: int, **_: Any) -> Point:
        """Choose the next point to try.

        Parameters
        ----------
        parameter_id : int
            A new id, by which the point's result is reported later.

        Returns
        -------
        dict
            A value for each parameter.

        Raises
        ------
        nni.NoMoreTrialError
            If every point of the space has been tried.
        """
        if (scheduler := self._scheduler) is None:
            raise TrialyardError("the tuner has no search space yet; call update_search_space")
        scheduler.is_concurrent |= bool(self._history.open)
        if (point := self._initial_point(scheduler)) is None:
            if (row := scheduler.next_row()) is None:
                raise nni.NoMoreTrialError("every point of the search space has been tried")
            point = scheduler.design.cube.points(row[None])[0]
        self._history.trial(parameter_id, point)
        return copy.deepcopy(point)

    def _initial_point(self, scheduler: Scheduler) -> Point | None:
        if self._is_learning:  # the trial itself draws what its point lacks
            left = self._initial_points[len(self._history.trials) :]
            return left[0] if left else None if self._history.space else {}
        while self._waiting:
            given = self._waiting.pop(0)
            has_run = any(_matches(trial, given) for trial in self._history.trials)
            if not has_run and len(rows := scheduler.candidates().completing(given)):
                point: Point = overlaid(scheduler.design.cube.points(rows[:1])[0], given)
                return point  # with its numbers exactly as they were typed
        return None

    def receive_trial_result(
        self, parameter_id: int, parameters: Point, value: Any, **_: Any
    ) -> None:
        """Learn a trial's final result.

        Parameters
        ----------
        parameter_id : int
            The id that its point was generated with.
        parameters : dict
            Its point.
        value : float or dict
            Its score, or its metrics with the score under ``"default"``. NaN counts as the worst.
        """
        if parameter_id in self._history.by_key:
            self._history.record(parameter_id, parameters, Outcome(Status.RUNNING, final=value))
        else:
            self._history.add_result(parameters, value)

    def trial_end(self, parameter_id: int, success: bool, **_: Any) -> None:
        """Learn that a trial has ended.

        Parameters
        ----------
        parameter_id : int
            The id that its point was generated with.
        success : bool
            Whether it ran to its end. A trial that failed without a result counts as the worst.
        """
        # NNI tells the assessor of a trial's end right before the tuner, if it reported at all.
        outcome = self._assessor._pop_last_outcome() if self._assessor else None
        outcome = outcome or Outcome(Status.SUCCEEDED if success else Status.FAILED)
        if trial := self._history.by_key.get(parameter_id):
            self._history.record(parameter_id, trial.point, outcome)

    def import_data(self, data: list[Any]) -> None:
        """Learn results from elsewhere. Their points do not run again.

        Parameters
        ----------
        data : list of dict
            Each has a point under ``"parameter"``, and its score or metrics under ``"value"``.
        """
        for result in data:
            self._history.add_result(result.get("parameter"), result.get("value"))

    # What our dispatcher tells and asks, and NNI's own does not.

    def take_over(self, assessor: Any) -> bool:
        """Agree to do an assessor's work, if it is ours and no subclass changes its verdicts."""
        if getattr(type(assessor), "assess_trial", None) is Assessor.assess_trial:
            self._grace, self._history.progress_metric = assessor._grace, assessor._progress_metric
        return self._grace is not None

    def observe_curve(
        self, key: Hashable, point: Any, curve: Sequence[Any], progress: Progress
    ) -> None:
        """Learn all of a trial's intermediate results so far."""
        self._history.add_reports(self._history.trial(key, point), curve, progress)

    def observe_point(self, key: Hashable, point: Any) -> None:
        """Learn the values that a trial has taken in place of those that it was given."""
        if self._scheduler and (trial := self._history.by_key.get(key)) and trial.point != point:
            self._scheduler.design.update()  # so that the point that it was given counts as tried
            trial.point = point
            self._scheduler.design.locate(trial)

    def observe_trial(self, key: Hashable, point: Any, outcome: Outcome) -> None:
        """Learn a trial's result, or how it ended."""
        self._history.record(key, point, outcome)

    def may_stop_early(self, key: Hashable) -> bool:
        """Return whether an assessor may stop the trial, which it may not at an initial point."""
        trial = self._history.by_key.get(key)
        return not (trial and self._is_start(trial))

    def decide(self, question: dict[str, Any]) -> tuple[Hashable, list[Hashable]]:
        """Return who gets a slot, as a trial's key, "new" or None, and the trials to stop."""
        assert self._scheduler
        trials = self._history.by_key
        given = {name: question[name] for name in Slot._fields}
        given |= {
            "trial": trials.get(given["trial"]),
            "paused": [*map(trials.get, given["paused"])],
        }
        run, stop = self._scheduler.decide(Slot(**given))
        return run.key if isinstance(run, Trial) else run, [trial.key for trial in stop]

    def _is_start(self, trial: Trial) -> bool:
        return any(_matches(trial, given) for given in self._starts)


def _matches(trial: Trial, given: Point) -> bool:
    return point_key(overlaid(trial.point, given)) == point_key(trial.point)


def _is_resuming() -> bool:
    return os.environ.get("NNI_MODE") == "resume"


def _earlier_trials(exp: str | Path, objective: Objective) -> list[Trial]:
    try:
        return earlier_trials(exp, objective)
    except TrialyardError as error:
        if not _is_resuming():
            raise
        _logger.warning("Resuming without the warm start: %s", error)
        return []
