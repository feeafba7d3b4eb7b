"""Decides which trial gets a slot: one that has just reported, a paused one, or a new one.

The rule is the most knowledge gradient for its cost, among the steps that leave time to finish the
leader, which is the trial with the best expected result. A step takes a trial to its next rung.
"""

import functools
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Literal, NamedTuple

import numpy as np
import scipy

from trialyard.core.status import Status
from trialyard.search.acquisition import knowledge_gradient
from trialyard.search.arguments import Rule
from trialyard.search.constants import (
    CONTENDER,
    CONTENDER_WITHOUT_PAUSE,
    FINISH_PERIOD,
    HORIZON,
    LAST_STOP,
    LONE_REPORT,
    MOST_PAUSED,
    PATIENCE,
    RUNGS,
    SCARCE,
    SURPRISE,
    TIME_MARGIN,
)
from trialyard.search.gaussian_process import END, NEW, level_of
from trialyard.search.history import Trial
from trialyard.search.sampler import Candidates, propose
from trialyard.search.surrogate import RECENT, CostModel, Design, Surrogate, rungs

Array = np.ndarray


class Slot(NamedTuple):
    """A slot that is up for decision, and what is left of the budget."""

    trial: Trial | None = None  # the one that holds the slot, and has just reported
    paused: Sequence[Trial] = ()
    may_pause: bool = False
    may_start: bool = False
    slots: int = 1
    seconds_left: float | None = None
    trials_left: float | None = None


class Assignment(NamedTuple):
    """Who gets the slot, and which trials are stopped for good."""

    run: Trial | Literal["new"] | None
    stop: Sequence[Trial] = ()


class Forecast(NamedTuple):
    """What the models expect of some open trials, and after them of some new points."""

    gap: Array  # by how much each trails its best rival; negative for a leader
    deviation: Array  # of its result
    value: Array  # its best knowledge gradient for a unit of cost
    step: Array  # the cost of reaching its next rung
    remaining: Array  # the cost of reaching its end
    is_contender: Array  # whether it may still win


class Scheduler:
    """Chooses points, and trials to advance, from one model of each metric.

    `is_protected` tells the trials that must run to their end. No trial is paused or stopped
    before the share `grace` of its length. With `judges`, this scheduler stops trials itself.
    """

    def __init__(
        self,
        design: Design,
        rules: list[Rule],
        seed: int,
        is_protected: Callable[[Trial], bool] = lambda _: False,
    ) -> None:
        self.design, self._history = design, design.history
        self._rules, self._seed, self._is_protected = rules, seed, is_protected
        self.grace, self.judges, self.is_concurrent = 0.0, False, False
        self._budget = Slot()  # the latest
        self._models: dict[int, Surrogate] = {}
        self._next: Array | None = None  # the row that a new trial would get, or none if exhausted
        self._cost_model: CostModel | None = None
        self._next_made_at: tuple[int, ...] = ()
        self._costs_made_at: tuple[int, ...] = ()

    def candidates(self) -> Candidates:
        """Return a source of untried points, with new random numbers for each trial."""
        self.design.update()
        rng = np.random.default_rng([self._seed, len(self._history.trials)])
        return Candidates(self.design.cube, self._rules, self.design.tried, rng)

    def next_row(self) -> Array | None:
        """Return the row that a new trial should get, or None if the space is exhausted."""
        models = self._updated_models()
        rows = self._next_rows(models, self._costs())
        return rows[0] if len(rows) else None

    def decide(self, question: Slot) -> Assignment:
        """Answer for one slot."""
        self._budget, asking = question, question.trial
        self.design.update()
        if asking and not self._reaches_rung(asking):
            return Assignment(asking)
        waiting = [*([asking] if asking else []), *question.paused]
        owed = next(filter(self._must_finish, waiting), None)
        if owed and (owed is asking or not asking or question.may_pause):
            return Assignment(owed)
        if not waiting or not (models := self._updated_models()):
            return Assignment(waiting[0] if waiting else "new" if question.may_start else None)
        waiting = [trial for trial in waiting if not self._must_finish(trial)]
        return self._choose(waiting, models)

    def _reaches_rung(self, trial: Trial) -> bool:
        """Return whether a trial is to be judged at its latest report, and note it if so."""
        length, reports, share = trial.length, trial.reports, trial.progress.share
        if not length or trial.progress.is_late or reports > LAST_STOP * length:
            return False
        if (reports / length if share is None else share) < self.grace:
            return False
        if any(trial.judged < rung <= reports for rung in rungs(length)):
            trial.judged = reports
        return trial.judged == reports  # it is asked about twice if a pause fails

    def _must_finish(self, trial: Trial) -> bool:
        """Return whether a trial runs to its end. Until one has, the oldest shows a whole curve."""
        is_first = not self._history.finished and trial is next(iter(self._history.open), None)
        return is_first or not self._is_predictable(trial) or self._is_protected(trial)

    def _is_predictable(self, trial: Trial) -> bool:
        """Return whether a trial's length and point are known, and its report has each goal."""
        goals = trial.curves[: len(self._history.objective.goals)]
        is_underway = 0 < trial.reports < (trial.length or 0) and trial in self.design.rows
        return is_underway and not any(math.isnan(curve[-1]) for curve in goals)

    def _choose(self, waiting: list[Trial], models: list[Surrogate]) -> Assignment:
        question, costs = self._budget, self._costs()
        rows = self._next_rows(models, costs) if question.may_start else self.design.rows_of([])
        trials = waiting + [trial for trial in self._underway() if trial not in waiting]
        forecast = self._forecast(trials, rows, models, costs)
        options: dict[int, Trial | Literal["new"]] = dict(enumerate(waiting))
        if len(rows):
            options[len(trials)] = "new"
        is_thorough = self._is_thorough(costs) or not len(rows)
        chosen = self._best_option(list(options), len(trials), forecast, costs, is_thorough)
        time_left = self._time_left(costs)

        def is_dispensable(index: int) -> bool:
            if not forecast.is_contender[index] or (time_left <= 0 and chosen != index):
                return True
            if is_thorough or chosen is None or forecast.gap[index] <= 0:
                return False
            is_too_long = forecast.remaining[index] > time_left
            return bool(is_too_long or forecast.value[index] < PATIENCE * forecast.value[chosen])

        stop = []
        if question.trial and not question.may_pause:
            if chosen == 0 or not is_dispensable(0):
                return Assignment(question.trial)
            stop = [0]
        paused = [index for index in range(len(waiting)) if index != chosen and index not in stop]
        if len(paused) > MOST_PAUSED:
            optimism = (forecast.deviation - forecast.gap) - 1e6 * (forecast.remaining > time_left)
            worst = min(paused, key=lambda index: (forecast.is_contender[index], optimism[index]))
            if not is_thorough or is_dispensable(worst):
                stop.append(worst)
            elif chosen is None or options[chosen] == "new":  # no room, so settle one of them
                chosen = max(paused, key=lambda index: forecast.value[index])
        return Assignment(None if chosen is None else options[chosen], [waiting[i] for i in stop])

    def _best_option(
        self, options: list[int], new: int, forecast: Forecast, costs: CostModel, is_thorough: bool
    ) -> int | None:
        """Return the index in the forecast of the option that runs. `new` is a new point's."""
        time_left, gap = self._time_left(costs), forecast.gap
        in_time = [index for index in options if forecast.remaining[index] <= time_left]
        leaders = [index for index in in_time or options if index != new and gap[index] <= 0]
        leader = min(leaders, key=lambda index: gap[index], default=None)
        if time_left <= 0:
            return 0 if self._budget.trial and gap[0] <= 0 else None
        if leader is not None and (not in_time or self._is_result_due(costs)):
            return leader
        spare = time_left - (0 if leader is None else TIME_MARGIN * forecast.remaining[leader])
        allowed = [i for i in in_time if i == leader or forecast.step[i] <= spare] or options
        if is_thorough or not in_time:
            allowed = [index for index in allowed if index == new or forecast.is_contender[index]]
        return max(allowed, key=lambda index: forecast.value[index], default=None)

    def _is_result_due(self, costs: CostModel) -> bool:
        """Return whether the leader should run now. With several goals, the front needs each."""
        if len(self._history.objective.goals) > 1:
            return True
        is_overdue = self._history.reports_since_result >= FINISH_PERIOD * costs.usual_length
        return is_overdue and self._budget.seconds_left is None

    def _underway(self) -> list[Trial]:
        return list(filter(self._is_predictable, self._history.open))

    def _time_left(self, costs: CostModel) -> float:
        seconds = self._budget.seconds_left
        return math.inf if seconds is None or (seconds > 0 and not costs.is_timed) else seconds

    def _trial_price(self, costs: CostModel) -> float:
        """Return what it costs to use up one of the trials that are left, in trainings."""
        trials_left = self.design.cube.size - len(self.design.tried)
        if self._budget.trials_left is not None:
            trials_left = min(trials_left, self._budget.trials_left)
        time_left = self._time_left(costs)
        trainings = time_left * self._budget.slots / costs.training
        return min(1, max(0, HORIZON if time_left == math.inf else trainings) / max(trials_left, 1))

    def _is_thorough(self, costs: CostModel) -> bool:
        """Return whether every contender is trained until it wins or falls behind."""
        return self._trial_price(costs) >= SCARCE or not self._history.objective.is_plain

    def _price_of_a_try(self, costs: CostModel) -> float:
        """Return the share of a training that a new point costs if it turns out to be bad."""
        recent = [trial for trial in self._history.trials[-RECENT:] if trial.reports]
        if not self.judges:
            shares = [trial.reports / max(costs.usual_length, trial.reports) for trial in recent]
            return float(np.mean(shares)) if self._history.has_stopped_any and shares else 1
        if not recent or not recent[-1].length or recent[-1].progress.is_late:
            return 1
        length = round(costs.usual_length)
        share = max(self.grace, _steps_ahead(length, 0)[0][0] / length)
        first_step = (costs.startup + share * (costs.training - costs.startup)) / costs.training
        return min(1, first_step + self._trial_price(costs))

    def _costs(self) -> CostModel:
        is_concurrent = self._budget.slots > 1 or (self.is_concurrent and not self.judges)
        history, has_time_limit = self._history, self._budget.seconds_left is not None
        now = len(history.trials), len(history.finished), has_time_limit, is_concurrent
        if not self._cost_model or now != self._costs_made_at or not history.finished:
            self._cost_model = CostModel(self.design, has_time_limit, is_concurrent)
            self._costs_made_at = now
        return self._cost_model

    def _updated_models(self) -> list[Surrogate] | None:
        """Return the model of each metric, or None while one has no data."""
        self.design.update()
        history = self._history
        is_judged = history.has_stopped_any or any(trial.judged for trial in history.open)
        is_judged |= any(trial.status is Status.EARLY_STOPPED for trial in self.design.earlier)
        for metric, varies in enumerate(history.varies):
            model = self._models.get(metric)
            has_curves = (is_judged and (varies or not metric)) or bool(model and model.has_curves)
            if not model or model.has_curves != has_curves:
                self._models[metric] = Surrogate(self.design, metric, has_curves)
        models = list(self._models.values())
        return models if all([model.update(self._seed) for model in models]) else None  # noqa: C419

    def _next_rows(self, models: list[Surrogate] | None, costs: CostModel) -> Array:
        """Return the best new point as one row, or no row. It lasts until it starts or a refit."""
        now = len(self._history.trials), models[0].fits if models else 0
        if self._next is None or now != self._next_made_at:
            price = self._price_of_a_try(costs)
            rows = propose(self.design, models, costs, self.candidates(), price)
            if models and len(rows) > 1 and self.judges and self._history.objective.is_plain:
                trials = self._underway()
                forecast = self._forecast(trials, rows, models, costs)
                in_time = forecast.remaining <= self._time_left(costs)
                # By the share of its own cost, or the smallest models would take every turn.
                value = forecast.value * forecast.remaining * in_time
                rows = rows[[value[len(trials) :].argmax()]]
            self._next, self._next_made_at = rows[:1], now
        return self._next

    def _forecast(
        self, trials: list[Trial], rows: Array, models: list[Surrogate], costs: CostModel
    ) -> Forecast:
        X_new = self.design.cube.features(rows)
        X = np.vstack([self.design.features_of(trials), X_new])
        numbers = np.array([trial.number for trial in trials] + [NEW] * len(rows))
        steps = [_steps_ahead(trial.length, trial.reports) for trial in trials]
        steps += [_steps_ahead(length, 0) for length in costs.lengths(X_new).tolist()]
        reports, levels = np.array(steps).transpose(1, 0, 2)
        is_new = numbers == NEW
        cost = reports * costs.rates(X, trials)[:, None] + costs.startup * is_new[:, None]

        predictions = [model.look_ahead(X, numbers, levels) for model in models]
        means = np.array([mean for mean, _ in predictions]).T
        deviations = np.array([change[:, -1] for _, change in predictions]).T
        goals, front = len(self._history.objective.goals), self._history.trained_front
        safety = np.full(len(X), np.inf)  # by how many deviations each meets its nearest limit
        for metric, limit in enumerate(models[goals:], goals):
            slack = means[:, metric] - limit.to_warped(np.zeros(1))
            safety = np.minimum(safety, slack / deviations[:, metric])
        is_sound = np.array([one.curves[0][-1] > -math.inf for one in trials] + [True] * len(rows))
        is_rival = ~is_new & is_sound & (safety > 1) & (cost[:, -1] <= self._time_left(costs))

        results = np.array([trial.result for trial in front]).reshape(-1, len(models))
        finished = np.array([models[goal].to_warped(results[:, goal]) for goal in range(goals)]).T
        leads = np.vstack([means[is_rival, :goals], finished]) - means[:, None, :goals]
        leads[np.flatnonzero(is_rival), np.arange(is_rival.sum())] = -np.inf  # over itself
        # A trial must pass each rival by one goal: it trails by the nearest goal of the farthest.
        z = (leads / deviations[:, None, :goals]).min(2).max(1, initial=-CONTENDER)
        is_out = ~is_sound | (bool(front) & (safety < -CONTENDER))
        gap = np.where(is_out, 1e3, z) * deviations[:, 0]
        gains = knowledge_gradient(gap[:, None], predictions[0][1])
        value = (gains / cost).max(1) * scipy.special.ndtr(safety)
        rivals = [*itertools.compress(trials, is_rival), *front]
        for index, trial in enumerate(trials):
            is_last_chance = trial is self._budget.trial and not self._budget.may_pause
            bar = CONTENDER_WITHOUT_PAUSE if is_last_chance else CONTENDER
            is_out[index] |= _is_beaten(
                trial, rivals, leads[index] / bar, deviations[index, :goals]
            )
        return Forecast(gap, deviations[:, 0], value, cost[:, 0], cost[:, -1], ~is_out)


def _is_beaten(trial: Trial, rivals: list[Trial], leads: Array, deviations: Array) -> bool:
    """Return whether a rival leads by a deviation in the model, and also at the same progress.

    A model may be sure and wrong, above all about trials that it has always stopped. So its
    deviations are widened while much of the training is left, and the curves must agree with it.
    """
    share = trial.reports / (trial.length or 1)
    if trial.reports < 2 and share < LONE_REPORT:
        return False
    widened = np.hypot(deviations, SURPRISE * (1 - level_of(share) / END))
    for rival in itertools.compress(rivals, (leads >= widened).all(1)):
        place = share * (rival.length or 0) - 1  # in its curves
        before, after = math.floor(place + 1e-9), math.ceil(place - 1e-9)
        if before >= 0 and after < rival.reports:
            margins = [
                theirs[before] + (place - before) * (theirs[after] - theirs[before]) - ours[-1]
                for theirs, ours, _ in zip(rival.curves, trial.curves, deviations, strict=False)
            ]
            if min(margins) >= 0 and max(margins) > 0:
                return True
    return False


@functools.lru_cache(4096)
def _steps_ahead(length: int, done: int) -> Array:
    """Return how many reports away each later rung and the end are, and their levels.

    The end is repeated, so that the arrays of all trials have one shape.
    """
    ahead = [rung for rung in rungs(length) if rung > done]
    ahead += [length] * (len(RUNGS) + 1 - len(ahead))
    return np.array([[rung - done for rung in ahead], [level_of(rung / length) for rung in ahead]])
