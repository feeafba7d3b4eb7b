"""The models that predict a trial's result and its cost from the history of a search."""

import copy
import functools
import heapq
import itertools
import math
import statistics
from collections.abc import Iterable, Sequence

import numpy as np
import scipy

from trialyard.core.status import Status
from trialyard.search.constants import (
    BEST_SHARE,
    COST_RIDGE,
    EARLIER_SHARE,
    LAST_STOP,
    MARGIN,
    RUNGS,
    SHORTEST_SECONDS,
    STARTUP_TRIALS,
    WITH_CURVES,
    WITHOUT_CURVES,
    ModelSettings,
)
from trialyard.search.encoding import UnitCube
from trialyard.search.gaussian_process import (
    END,
    GaussianProcess,
    Inputs,
    level_of,
    squared_distances,
)
from trialyard.search.history import History, Trial

Array = np.ndarray
Observation = tuple[int, float]  # a level of progress, and the metric there

RECENT = 64  # the latest trials, from which costs and the meaning of a result are learnt


@functools.cache
def rungs(length: int) -> tuple[int, ...]:
    """Return the reports at which a trial of that length is judged, such as 1, 2, 3, 5 and 8."""
    reports = {max(1, round(share * length)) for share in RUNGS}
    return tuple(sorted(report for report in reports if report <= LAST_STOP * length))


def warp(scores: Array, settings: ModelSettings) -> Array:
    """Return the model's targets for some scores, which no outlier, scale or infinity distorts.

    The worse half become normal ranks. The better half count by their distance from the median
    too, since ranks alone blow up the tiny differences among the many trials near the best one.
    """
    ordered = np.sort(scores)
    places = np.searchsorted(ordered, scores) + np.searchsorted(ordered, scores, "right")
    ranks = scipy.special.ndtri(places / (2 * len(scores)))
    is_better = ranks > 0
    targets: Array = np.where(is_better, ranks, settings.worse_scale * ranks)
    median = scores[~is_better].max(initial=-np.inf)
    if is_better.any() and np.isfinite(median):
        leads = scores[is_better] / 2 - median / 2
        leads /= leads.max()  # or their squares could overflow
        leads /= np.sqrt(np.mean(leads**2))
        targets[is_better] += (1 - settings.rank_weight) * (leads - ranks[is_better])
    return settings.scale * targets


class Design:
    """Where the trials of a search, and those of a warm start, lie in its present space.

    Without a cube the parameters are unknown, and every trial has no features.
    """

    def __init__(self, history: History, cube: UnitCube | None, earlier: Iterable[Trial]) -> None:
        self.history, self.cube = history, cube or UnitCube({})
        self._is_blind = cube is None
        self.rows: dict[Trial, Array] = {}
        self.features: dict[Trial, Array] = {}
        self.trials: list[Trial] = []  # those of the history that have a row
        self.tried: set[int] = set()  # the keys of their rows
        self.earlier = [one for one in earlier if self._add(one, self.cube.row(one.point))]
        self._located = 0

    def update(self) -> None:
        """Locate the trials that are new. One from before a parameter was added gets its middle."""
        for trial in self.history.trials[self._located :]:
            self.locate(trial)
        self._located = len(self.history.trials)

    def locate(self, trial: Trial) -> None:
        """Give a trial the row of its point, in place of any earlier one."""
        names, is_new = {column.path[0] for column in self.cube.columns}, trial not in self.rows
        row = self.cube.middle if self._is_blind else self.cube.row(trial.point)
        if row is not None:
            self.tried.add(int(self.cube.keys(row[None])[0]))
        elif isinstance(trial.point, dict) and not names.isdisjoint(trial.point):
            row = self.cube.row(trial.point, self.cube.middle, MARGIN)
        if self._add(trial, row) and is_new:
            self.trials.append(trial)

    def _add(self, trial: Trial, row: Array | None) -> bool:
        if row is not None:
            self.rows[trial], self.features[trial] = row, self.cube.features(row[None])[0]
        return row is not None

    def rows_of(self, trials: Sequence[Trial]) -> Array:
        """Return the trials' rows of the unit cube."""
        rows = np.array([self.rows[trial] for trial in trials])
        return rows.reshape(len(trials), len(self.cube.columns))

    def features_of(self, trials: Sequence[Trial]) -> Array:
        """Return the trials' features."""
        features = np.array([self.features[trial] for trial in trials])
        return features.reshape(len(trials), len(self.cube.feature_groups))


class Surrogate:
    """The Gaussian process of one metric, kept up to date with a history.

    Its cost is bounded: a fit takes a sample of the trials, and new reports extend that fit.
    Without `has_curves` it sees one value for each trial. A warm start's scores are warped by
    themselves, and marked by one more feature, since they may come from other data.
    """

    def __init__(self, design: Design, metric: int, has_curves: bool) -> None:
        self.design, self.metric, self.has_curves = design, metric, has_curves
        self.settings = WITH_CURVES if has_curves else WITHOUT_CURVES
        self._earlier = design.earlier if metric == 0 and design.history.objective.is_plain else []
        groups = design.cube.feature_groups
        groups = np.append(groups, groups.max(initial=-1) + 1) if self._earlier else groups
        self.gp = GaussianProcess(groups, self.settings)
        self.trials: list[Trial] = []  # those that the fit has sampled
        self.fits = 0
        self._observed: dict[Trial, list[Observation]] = {}
        self._scores: list[float] = []
        self._earlier_targets = np.empty(0)
        self._read = self._fitted = 0  # changes of the history, and scores at the last fit
        self._offset, self._takes_peak, self._usual_length = 0.0, False, 1

    def update(self, seed: int) -> bool:
        """Learn what is new in the history, and return whether there is anything to go by."""
        changes = self.design.history.changes
        changed, self._read = dict.fromkeys(changes[self._read :]), len(changes)
        added: list[tuple[Trial, Observation]] = []
        must_fit = not self.fits
        for trial in filter(self.design.rows.__contains__, changed if self.fits else ()):
            before, now = self._observed.get(trial, []), self._observations(trial)
            must_fit |= now[: len(before)] != before
            must_fit |= self.has_curves and trial.status is Status.SUCCEEDED and now != before
            added += ((trial, observation) for observation in now[len(before) :])
            self._observed[trial] = now
        growth = len(self._scores) + len(added) - self._fitted
        if must_fit or growth > self.settings.refit_growth * self._fitted:
            self._fit(np.random.default_rng([seed, self._read]))
        elif added:
            self.gp.extend(self._inputs(added))
            self.trials = list(dict.fromkeys([*self.trials, *(trial for trial, _ in added)]))
            self._scores += (score for _, (_, score) in added)
            self.gp.set_targets(self._targets(self.gp.inputs))
        return self.fits > 0

    def _fit(self, rng: np.random.Generator) -> None:
        self._learn_what_results_are()
        most, trials = self.settings.most_observations, self.design.trials
        history = self.design.history
        own: list[tuple[Trial, Observation]] = []
        running = [trial for trial in history.open if trial in self.design.rows]
        front = [history.front[index] for index in rng.permutation(len(history.front))]
        best = heapq.nlargest(most, trials, key=lambda trial: trial.peak)
        others = (trials[index] for index in rng.permutation(len(trials)))
        self._observed = {}
        for trial in running:  # many workers leave room for only the latest reports of each
            self._observed[trial] = now = self._observations(trial)
            own += ((trial, one) for one in now[-max(1, most // len(running)) :])
        own += self._take([*front, *best], min(BEST_SHARE * most, most + most // 4 - len(own)))
        own += self._take(others, most - len(own))
        earlier = self._take(self._earlier, BEST_SHARE * EARLIER_SHARE * most)
        shuffled = (self._earlier[index] for index in rng.permutation(len(self._earlier)))
        earlier += self._take(shuffled, EARLIER_SHARE * most - len(earlier))
        if not (own or earlier):
            return
        self._scores = [score for _, (_, score) in own]
        self._earlier_targets = warp(np.array([x for _, (_, x) in earlier]), self.settings)
        self.trials = list(dict.fromkeys(trial for trial, _ in earlier + own))
        inputs = self._inputs(earlier + own)
        if earlier:
            inputs.X[: len(earlier), -1] += 0.5
            inputs.trials[: len(earlier)] = -2 - inputs.trials[: len(earlier)]
        # A model that starts among many trials, as after a resume, has some catching up to do.
        steps = self.settings.steps if self.fits else min(len(self.trials), 20)
        self.gp.fit(inputs, self._targets(inputs), steps)
        self.fits, self._fitted = self.fits + 1, len(own)

    def _take(self, trials: Iterable[Trial], count: float) -> list[tuple[Trial, Observation]]:
        """Return about `count` observations, of the first trials that the fit still lacks."""
        taken: list[tuple[Trial, Observation]] = []
        for trial in trials:
            if len(taken) >= count:
                break
            if trial not in self._observed and trial in self.design.rows:
                self._observed[trial] = self._observations(trial)
                taken += ((trial, observation) for observation in self._observed[trial])
        return taken

    def _learn_what_results_are(self) -> None:
        """Learn whether a result is the last report of its curve, the best, or another score."""
        recent = self.design.history.finished[-RECENT:] if self.has_curves else []
        pairs = [(trial.result[self.metric], trial.curves[self.metric]) for trial in recent]
        offsets = [final - curve[-1] for final, curve in pairs if math.isfinite(final - curve[-1])]
        self._takes_peak = any(offsets) and all(final == max(curve) for final, curve in pairs)
        self._offset = statistics.median(offsets) if offsets and not self._takes_peak else 0
        lengths = (trial.reports for trial in recent or self._earlier or self.design.trials)
        self._usual_length = max(lengths, default=1)

    def _observations(self, trial: Trial) -> list[Observation]:
        """Return a trial's metric at each rung that it has passed, and where it ended."""
        curve, observations = trial.curves[self.metric], []
        length = trial.length or max(self._usual_length, len(curve))
        if self.has_curves and (trial.length or trial.status is not Status.RUNNING):
            curve = list(itertools.accumulate(curve, max)) if self._takes_peak else curve
            reports = [report for report in rungs(length) if report <= len(curve)]
            if trial.status is Status.EARLY_STOPPED and len(curve) > max(reports, default=0):
                reports.append(len(curve))
            observations = [(level_of(report / length), curve[report - 1]) for report in reports]
        elif self.metric and curve and trial.status in (Status.RUNNING, Status.EARLY_STOPPED):
            observations = [] if self.has_curves else [(END, curve[-1])]  # such as a model's size
        if trial.status is Status.SUCCEEDED:
            observations.append((END, trial.result[self.metric] - self._offset))
        elif trial.status is Status.FAILED:  # it counts as the worst at the rung that it missed
            missed = next((report for report in rungs(length) if report > len(curve)), length)
            observations.append((level_of(missed / length) if self.has_curves else END, -math.inf))
        return [observation for observation in observations if not math.isnan(observation[1])]

    def _inputs(self, observations: list[tuple[Trial, Observation]]) -> Inputs:
        trials = [trial for trial, _ in observations]
        numbers = np.array([trial.number for trial in trials])
        levels = np.array([level for _, (level, _) in observations])
        return Inputs(self._marked(self.design.features_of(trials)), numbers, levels)

    def _marked(self, X: Array) -> Array:
        return np.column_stack([X, np.full(len(X), 0.5)]) if self._earlier else X

    def _targets(self, inputs: Inputs) -> Array:
        """Return the warped scores, after those of a warm start.

        A warm-started search tries good points first, so their ranks among themselves would make
        them look ordinary. They are moved to the level of their nearest earlier neighbours.
        """
        targets, count = warp(np.array(self._scores), self.settings), len(self._earlier_targets)
        if count and len(targets):
            X = np.column_stack([inputs.X, inputs.levels / END])
            nearest = self._earlier_targets[squared_distances(X[count:], X[:count]).argmin(1)]
            weight = len(targets) / (len(targets) + STARTUP_TRIALS)
            targets = nearest.mean() + weight * (targets - targets.mean())
        return np.append(self._earlier_targets, targets)

    def predict(self, X: Array) -> tuple[Array, Array]:
        """Return the mean and the deviation of new points' warped results."""
        return self.gp.predict(self._marked(X))

    def look_ahead(self, X: Array, numbers: Array, levels: Array) -> tuple[Array, Array]:
        """Return trials' warped results, and the deviation of their change by each level."""
        return self.gp.look_ahead(self._marked(X), numbers, levels)

    def with_pending(self, trials: list[Trial]) -> "Surrogate":
        """Return a copy that expects a little less of these trials than it predicts.

        This is the kriging believer heuristic, which sends concurrent trials to different places.
        """
        if not trials:
            return self
        believer = copy.copy(self)
        believer.gp = copy.copy(self.gp)
        mean, deviation = self.predict(self.design.features_of(trials))
        believer.gp.extend(self._inputs([(trial, (END, 0)) for trial in trials]))
        believer.gp.set_targets(np.append(self.gp.y, mean - deviation / 2))
        return believer

    def to_warped(self, results: Array) -> Array:
        """Return the targets that these results of the metric would have."""
        return _extrapolate(results - self._offset, *self._knots())

    def from_warped(self, targets: Array) -> Array:
        """Return the results of the metric that these targets stand for."""
        return _extrapolate(targets, *self._knots()[::-1]) + self._offset

    def _knots(self) -> tuple[Array, Array]:
        scores, first = np.unique(self._scores, return_index=True)
        targets = self.gp.y[len(self._earlier_targets) :][first]
        is_finite = np.isfinite(scores)
        return (scores[is_finite], targets[is_finite]) if is_finite.any() else (np.zeros(1),) * 2


def _extrapolate(x: Array, known_x: Array, known_y: Array) -> Array:
    """Interpolate linearly, and go on beyond the ends at the slope of the upper half."""
    middle = (len(known_x) - 1) // 2
    run = known_x[-1] - known_x[middle]
    slope = (known_y[-1] - known_y[middle]) / run if run else 1
    return np.asarray(np.interp(x, known_x, known_y) + slope * (x - x.clip(*known_x[[0, -1]])))


class CostModel:
    """Predicts a trial's length, and the cost of each of its reports, by log-linear regression.

    Costs are seconds if `is_timed`, and else reports, with which a search repeats from its seed.
    `startup` is the cost before the first report, and `training` that of a typical whole trial.
    """

    def __init__(self, design: Design, has_time_limit: bool, is_concurrent: bool) -> None:
        recent = list(dict.fromkeys(design.trials[-RECENT:] + design.history.finished[-RECENT:]))
        recent = [trial for trial in recent if trial in design.rows]
        sized = [trial for trial in recent if trial.length]
        self._length = _LogLinear(design, {trial: trial.length or 1 for trial in sized})
        rates = {trial: rate for trial in recent if (rate := _seconds_per_report(trial))}
        firsts = {trial: first for trial in sized if (first := trial.first_seconds)}
        startups = [firsts[one][1] - firsts[one][0] * rates[one] for one in rates if one in firsts]
        self._rate = _LogLinear(design, rates or {t: s / n for t, (n, s) in firsts.items() if s})
        is_long = self._rate.typical * self._length.typical >= SHORTEST_SECONDS
        self.is_timed = self._rate.has_data and (has_time_limit or (is_concurrent and is_long))
        if not self.is_timed:
            self._rate = _LogLinear(design, {})
        self.startup = max(statistics.median(startups), 0) if startups and self.is_timed else 0
        self.usual_length = self._length.typical
        self.training = self.startup + self._rate.typical * self.usual_length

    def lengths(self, X: Array) -> Array:
        """Return the number of reports that each new point would send."""
        return np.asarray(self._length.predict(X).round().clip(1).astype(int))

    def rates(self, X: Array, trials: Sequence[Trial] = ()) -> Array:
        """Return the cost of one report of each point. The first points are these trials'."""
        rates = self._rate.predict(X)
        for index, trial in enumerate(trials if self.is_timed else ()):
            rates[index] = _seconds_per_report(trial) or rates[index]
        return rates


def _seconds_per_report(trial: Trial) -> float | None:
    """Return a trial's measured pace, without its startup. A lone result counts as one report."""
    if not trial.first_seconds or trial.seconds is None:
        return trial.seconds
    number, seconds = trial.first_seconds
    has_pace = trial.reports > number and trial.seconds > seconds
    return (trial.seconds - seconds) / (trial.reports - number) if has_pace else None


class _LogLinear:
    """A ridge regression of the logarithm of a positive number. With no data it predicts 1."""

    def __init__(self, design: Design, values: dict[Trial, float]) -> None:
        y = np.log(list(values.values()) or [1])
        self.has_data, self.typical = bool(values), math.exp(y.mean())
        self._bounds = y.min() - y.mean(), y.max() - y.mean()
        self._centre = self._weights = np.zeros(len(design.cube.feature_groups))
        if np.ptp(y) > 1e-6:
            X = design.features_of(list(values))
            self._centre = X.mean(0)
            X -= self._centre
            self._weights = np.linalg.solve(X.T @ X + COST_RIDGE * np.eye(X.shape[1]), X.T @ y)

    def predict(self, X: Array) -> Array:
        logs = ((X - self._centre) @ self._weights).clip(*self._bounds)
        return np.asarray(self.typical * np.exp(logs))
