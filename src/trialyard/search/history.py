"""What the search knows of each trial: its reports, its result and its length.

Every metric is signed so that higher is better. NaN stands for one that a report lacks, and minus
infinity for one that has diverged. The metrics are the goals, and then the slack of each limit.
"""

import itertools
import math
import operator
import re
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple, Protocol, TypeGuard, runtime_checkable

from trialyard.core.errors import InputError
from trialyard.core.objective import Objective, score_of
from trialyard.core.space import Keys, Numeric, distributions_of, is_number, point_key
from trialyard.core.status import Status

MOST_FACTORS = 3  # of a length, such as epochs, batch size and accumulation steps
TOLERANCE = 0.05  # of a length, beyond the one report that rounding may add or drop
_NAMES_A_LENGTH = re.compile(r"epoch|step|iter|round|batch|frac|time", re.IGNORECASE)

Settings = dict[Keys, Any]  # the parameters of one trial that may set its length
Law = tuple[tuple[Keys, int], ...]  # a length is proportional to these parameters' powers


class Progress(NamedTuple):
    """What came with a trial's latest report."""

    share: float | None = None  # of its length, if it told
    is_late: bool = False  # the trial has gone on since
    seconds: float | None = None  # that it has run, without its pauses


class Outcome(NamedTuple):
    """A trial's status and its reports, as it sent them."""

    status: Status
    curve: Sequence[Any] = ()
    final: Any = None
    seconds: float | None = None


@runtime_checkable
class MultiFidelityTuner(Protocol):
    """A tuner that learns from whole curves, which NNI's own interface does not pass on."""

    def observe_curve(
        self, key: Hashable, point: Any, curve: Sequence[Any], progress: Progress
    ) -> None: ...
    def observe_trial(self, key: Hashable, point: Any, outcome: Outcome) -> None: ...
    def observe_point(self, key: Hashable, point: Any) -> None: ...
    def may_stop_early(self, key: Hashable) -> bool: ...
    def take_over(self, assessor: Any) -> bool: ...
    def decide(self, question: dict[str, Any]) -> tuple[Hashable, list[Hashable]]: ...


@runtime_checkable
class TrialObserver(Protocol):
    """An assessor that wants what NNI's own interface does not pass on."""

    def observe_start(self, trial_job_id: str, space: Any, point: Any) -> None: ...
    def observe_progress(self, trial_job_id: str, share: float | None, is_late: bool) -> None: ...
    def observe_result(self, trial_job_id: str, final: Any) -> None: ...


@dataclass(eq=False)
class Trial:
    """One trial, or one imported result."""

    key: Hashable
    number: int
    point: Any
    curves: list[list[float]]  # one for each metric
    settings: Settings = field(default_factory=dict)
    status: Status = Status.RUNNING  # also while paused; or SUCCEEDED, EARLY_STOPPED or FAILED
    result: list[float] = field(default_factory=list)  # each metric, once it has succeeded
    peak: float = -math.inf  # its best score so far
    has_exited: bool = False  # which is some time after its final result
    last_report: Any = None
    progress: Progress = field(default_factory=Progress)  # its share only where it can be trusted
    first_share: tuple[int, float] | None = None  # with the number of that report
    first_seconds: tuple[int, float] | None = None  # likewise
    seconds: float | None = None  # at its latest report, or at its result if it has no curve
    length: int | None = None  # in reports, if it is known
    judged: int = 0  # the last report at which it was up for a pause or a stop

    @property
    def reports(self) -> int:
        """The number of its intermediate reports."""
        return len(self.curves[0])

    @property
    def final(self) -> float:
        """Its final score, or minus infinity."""
        return self.result[0] if self.result else -math.inf

    @property
    def score(self) -> float:
        """Its final score, or its last one if it was stopped early, or minus infinity."""
        has_last = self.status is Status.EARLY_STOPPED and self.reports
        return max(self.final, self.curves[0][-1]) if has_last else self.final


class History:
    """All trials of one search. `progress` names a metric that holds a trial's progress."""

    def __init__(self, objective: Objective, progress: str | None = None) -> None:
        self.objective, self.progress_metric = objective, progress
        self.space: Any = None
        self.trials: list[Trial] = []
        self.by_key: dict[Hashable, Trial] = {}
        self.open: dict[Trial, None] = {}  # those that run or are paused, oldest first
        self.changes: list[Trial] = []  # a trial is added whenever there is news of it
        self.front: list[Trial] = []  # the Pareto front within the limits; with one goal, the best
        self.trained_front: list[Trial] = []  # the same of the results that have a curve
        self.finished: list[Trial] = []  # with a curve, and a finite score
        self.reports_since_result = 0
        self.has_stopped_any = False
        self.varies = [False] * (len(objective.goals) + len(objective.requirements))  # in a curve
        self._by_point: dict[str, Trial] = {}
        self._lengths = Lengths()
        self._progress_restarts = False  # as with several folds, so it is no share of the whole

    def trial(self, key: Hashable, point: Any) -> Trial:
        """Return the trial of that key, which is added if it is new."""
        if key not in self.by_key:
            trial = Trial(key, len(self.trials), point, [[] for _ in self.varies])
            self.by_key[key] = self._by_point[point_key(point)] = trial
            self.trials.append(trial)
            self.open[trial] = None
        return self.by_key[key]

    def add_reports(self, trial: Trial, reports: Sequence[Any], progress: Progress) -> None:
        """Note all of a trial's reports so far. If they differ from before, it has started over."""
        if (known := trial.reports) and list(reports[known - 1 : known]) != [trial.last_report]:
            trial.curves, trial.progress = [[] for _ in self.varies], Progress()
            trial.first_share, trial.first_seconds, trial.judged = None, None, 0
        if reports and not known:
            trial.settings = settings_of(self.space, trial.point)
        for report in reports[trial.reports :]:
            for metric, value in enumerate(self._signed(report)):
                curve = trial.curves[metric]
                self.varies[metric] |= bool(curve) and abs(value - curve[-1]) > 0
                curve.append(value)
            trial.last_report, trial.peak = report, max(trial.peak, trial.curves[0][-1])
            self.reports_since_result += 1
        if trial.reports:
            self._note_progress(trial, progress)
            self.changes.append(trial)

    def _note_progress(self, trial: Trial, progress: Progress) -> None:
        share = progress.share
        if self.progress_metric:
            share = score_of(trial.last_report, self.progress_metric)
        self._progress_restarts |= share is not None and share < (trial.progress.share or 0)
        if share is None or not 0 <= share <= 1 or self._progress_restarts:
            share, trial.length = None, self._lengths.predict(trial.settings)
        else:
            trial.first_share = trial.first_share or (trial.reports, share)
            trial.length = length_from_progress(trial.first_share, (trial.reports, share))
        trial.progress = progress._replace(share=share)
        if progress.seconds is not None:
            trial.first_seconds = trial.first_seconds or (trial.reports, progress.seconds)
            trial.seconds = progress.seconds

    def record(self, key: Hashable, point: Any, outcome: Outcome) -> None:
        """Note a trial's result or its end. Only a first result counts, and none after the end."""
        trial = self.trial(key, point)
        if trial.has_exited:
            return
        if not trial.reports:
            self.add_reports(trial, outcome.curve, Progress())
        if trial.status is Status.RUNNING and self.objective.utility(outcome.final) is not None:
            self._add_final(trial, outcome)
        trial.has_exited = outcome.status is not Status.RUNNING
        if trial.has_exited and trial.status is Status.RUNNING:
            has_failed = outcome.status in (Status.FAILED, Status.DIVERGED)
            trial.status = Status.FAILED if has_failed else Status.EARLY_STOPPED
            self.has_stopped_any |= bool(trial.reports) and not has_failed
        if trial.status is Status.SUCCEEDED and trial.reports and trial.has_exited:
            self._add_finished(trial)
        if trial.status is not Status.RUNNING:
            self.open.pop(trial, None)
            self.changes.append(trial)

    def _add_final(self, trial: Trial, outcome: Outcome) -> None:
        trial.status = Status.SUCCEEDED
        trial.result = [-math.inf if math.isnan(x) else x for x in self._signed(outcome.final)]
        trial.peak = max(trial.peak, trial.final)
        if not trial.reports:
            trial.seconds = outcome.seconds
        if math.isfinite(sum(trial.result)) and not self.objective.violation(outcome.final):
            self.front = self._joined(self.front, trial)
            if trial.reports:
                self.trained_front = self._joined(self.trained_front, trial)
        trial.length, self.reports_since_result = trial.reports or None, 0

    def _add_finished(self, trial: Trial) -> None:
        trial.length = trial.reports
        if math.isfinite(trial.curves[0][-1]) and math.isfinite(trial.final):
            self.finished.append(trial)
            self._lengths.add(trial.settings, trial.reports)
            for other in self.open:
                if other.progress.share is None and other.status is Status.RUNNING:
                    other.length = self._lengths.predict(other.settings)

    def add_result(self, point: Any, metric: Any) -> None:
        """Note a result from elsewhere. A resume sends the experiment's own this way once more."""
        score, known = self.objective.utility(metric), self._by_point.get(point_key(point))
        has_ended = known and known.status is not Status.RUNNING
        is_repeat = known and has_ended and score in (known.final, *known.curves[0][-1:])
        if score is not None and not is_repeat:
            self.record(object(), point, Outcome(Status.SUCCEEDED, final=metric))

    def _signed(self, report: Any) -> list[float]:
        values = [goal.utility(report) for goal in self.objective.goals]
        for limit in self.objective.requirements:
            value = score_of(report, limit.metric)
            values.append(None if value is None else limit.slack(value))
        return [math.nan if x is None else x if math.isfinite(x) else -math.inf for x in values]

    def _joined(self, front: list[Trial], trial: Trial) -> list[Trial]:
        """Return the Pareto front of a front and one more trial."""
        goals = len(self.objective.goals)

        def covers(one: Trial, other: Trial) -> bool:
            return all(map(operator.ge, one.result[:goals], other.result[:goals]))

        if any(covers(member, trial) for member in front):
            return front
        return [*(member for member in front if not covers(trial, member)), trial]


def earlier_trials(exp: str | Path, objective: Objective) -> list[Trial]:
    """Return an earlier experiment's trials, best first by its own direction."""
    from trialyard.results.experiment import open_experiment  # slow to import

    experiment = open_experiment(exp)
    history = History(Objective.to((Objective.of_config(experiment.config) or objective).direction))
    for trial in experiment.trials:
        if trial.was_evaluated:
            known = history.trial(trial.id, trial.parameters)
            history.add_reports(known, trial.curve, Progress(trial.progress))
            final = trial.score if trial.succeeded else None
            history.record(trial.id, trial.parameters, Outcome(trial.status, final=final))
    if not any(trial.succeeded for trial in experiment.trials):
        raise InputError(str(experiment.why_no_best()))
    return best_first(history.trials)


def best_first(trials: list[Trial]) -> list[Trial]:
    """Sort the best finished trial first, and the rest by their scores, finished or not.

    Which other trials finish is partly a matter of timing, so a poor one among them is no better
    than a good one that was stopped.
    """
    best = max(trials, key=lambda trial: trial.final)
    return sorted(trials, key=lambda trial: (trial is not best, -trial.score))


def settings_of(space: Any, point: Any) -> Settings:
    """Return all parameters but the continuous ones, such as a rate, which count nothing."""
    settings = {}
    for keys, distribution in distributions_of(space, point):
        is_continuous = isinstance(distribution, Numeric) and distribution.step is None
        if not is_continuous or _NAMES_A_LENGTH.search(".".join(map(str, keys))):
            value = point
            for key in keys:
                value = value[key]
            settings[keys] = value.get("_name", value) if isinstance(value, dict) else value
    return settings


def length_from_progress(earlier: tuple[int, float], later: tuple[int, float]) -> int | None:
    """Extrapolate two pairs of a report's number, from 1, and the share that was done by then."""
    (first, start), (latest, share) = earlier, later
    step = share / latest if latest == first else (share - start) / (latest - first)
    return latest + math.floor((1 - share) / step + 0.5) if step > 0 else None


class _Finished(NamedTuple):
    settings: Settings
    length: int


class Lengths:
    """Predicts the length of a trial that does not tell its progress."""

    def __init__(self) -> None:
        self._finished: list[_Finished] = []
        self._longest = _Finished({}, 0)
        self._varied: set[Keys] = set()  # the parameters whose effect could have shown
        self._are_equal = True
        self._laws: list[Law] | None = None  # that fit every finished trial

    def add(self, settings: Settings, length: int) -> None:
        """Learn from a trial that ran to its end."""
        if self._finished:
            self._varied |= self._differences(settings, least_change=1 / length)
            self._are_equal &= length == self._finished[0].length
        self._finished.append(_Finished(settings, length))
        self._longest = max(self._longest, self._finished[-1], key=lambda one: one.length)
        self._laws = None

    def predict(self, settings: Settings) -> int | None:
        """Return the length, or None if the finished trials do not settle it."""
        if not self._finished or self._differences(settings) - self._varied:
            return None
        if self._laws is None:
            self._laws = self._fitting_laws()
        lengths = [_scaled(self._longest, settings, law) for law in self._laws]
        agree = lengths and all(_is_near(length, lengths[0]) for length in lengths)
        return max(1, round(lengths[0])) if agree else None

    def _differences(self, settings: Settings, least_change: float = 0) -> set[Keys]:
        """Return the parameters that differ from the first finished trial's."""
        first, names = self._finished[0].settings, set()
        for name in first.keys() | settings.keys():
            one, other = first.get(name), settings.get(name)
            if _is_factor(one) and _is_factor(other):
                if one != other and max(one, other) / min(one, other) - 1 >= least_change:
                    names.add(name)
            elif point_key(one) != point_key(other):
                names.add(name)
        return names

    def _fitting_laws(self) -> list[Law]:
        """Return the laws that fit, the simplest first. Each of its factors needs one more trial.

        The others count too: twice the epochs at twice the batch size give an equal length.
        """
        finished = self._finished
        longest = self._longest
        names = sorted(self._varied, key=str)
        names = [name for name in names if all(_is_factor(t.settings.get(name)) for t in finished)]
        laws: list[Law] = [()] if self._are_equal else []
        for count in range(1 + self._are_equal, MOST_FACTORS + 1):
            laws += (
                law
                for chosen in itertools.combinations(names, count)
                for law in itertools.product(*(((name, 1), (name, -1)) for name in chosen))
                if all(_is_near(_scaled(longest, t.settings, law), t.length) for t in finished)
            )
        is_settled = self._are_equal or (laws and len(laws[0]) <= len(finished) - 2)
        return laws if is_settled else []


def _is_factor(value: Any) -> TypeGuard[float]:
    return is_number(value) and 0 < value < 2**53


def _scaled(known: _Finished, settings: Settings, law: Law) -> float:
    if not all(_is_factor(settings.get(name)) for name, _ in law):
        return math.nan
    ratios = ((settings[name] / known.settings[name]) ** power for name, power in law)
    return float(known.length * math.prod(ratios))


def _is_near(length: float, other: float) -> bool:
    return abs(length - other) <= 1 + TOLERANCE * other
