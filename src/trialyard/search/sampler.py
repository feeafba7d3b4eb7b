"""Chooses the next point, by the upper confidence bound (UCB) of a Gaussian process."""

import numpy as np

from trialyard.core.objective import ASSUMED, Objective
from trialyard.core.status import Status
from trialyard.search.candidates import Candidates
from trialyard.search.constraints import Rule
from trialyard.search.cost import cost_weights
from trialyard.search.encoding import Point, UnitCube
from trialyard.search.gaussian_process import GaussianProcess, squared_distances
from trialyard.search.history import Trial
from trialyard.search.hypervolume import HypervolumeImprovement
from trialyard.search.observations import (
    Observations,
    mean_fraction,
    observations_of,
    stopped_fraction,
)
from trialyard.search.rungs import chance_level

Array = np.ndarray

STARTUP_TRIALS = 5  # scored trials before the model is asked
KAPPA = 1.5  # standard deviations in the UCB; up to twice this if bad trials are stopped early
EXPLORING_TRIALS = 2  # for each parameter; kappa then fades
COST_PENALTY = 0.2  # the UCB that a point must add to be worth e times as long an epoch
# Where early stopping makes a bad point cheap, the search explores more, by up to these:
CHEAP = 0.2  # a bad point that costs this share of a training, or more, is not cheap
RANDOM_ODDS, STALLED_ODDS = 1.5, 10  # random points to one of the model's; more for each stall
MOST_RANDOM = 0.97
SPACING = 0.9  # that a point keeps from tried ones, as a share of a random point's distance
WARM_START_BEST = 2  # points of a warm start that run again
MARGIN = 2  # after a range is narrowed, trials up to this many widths beyond it still count
REFINING_PERIOD = 3  # whole trainings, after which one point may come as near to others as it likes
NEIGHBOURS, ROUNDS = 80, 2
MIN_DISTANCE = 0.5  # that a point keeps from tried ones, over the root of their number


class Sampler:
    def __init__(
        self,
        cube: UnitCube,
        rules: list[Rule],
        earlier: list[Trial],
        objective: Objective = ASSUMED,
    ) -> None:
        self._cube, self._rules = cube, rules
        self._rows: dict[Trial, Array | None] = {}
        self._partial: set[Trial] = set()
        self._earlier = self._inside(earlier, margin=0)
        # Two more features: the fidelity, and whether in an earlier experiment.
        groups = cube.feature_groups
        self._model = GaussianProcess(np.append(groups, groups[-1] + np.array([1, 2])))
        self._hypervolume = (
            None if objective.is_plain else HypervolumeImprovement(objective, groups)
        )
        self._fitted = 0  # trials at the last fit

    def earlier_best(self) -> list[Point]:
        best = [trial for trial in self._earlier[:WARM_START_BEST] if np.isfinite(trial.final)]
        return self._cube.points(self._stack(best))

    def complete(self, given: Point, trials: list[Trial], rng: np.random.Generator) -> Point | None:
        """A new point with the given values, if there is one."""
        rows = self._candidates(trials, rng).completing(given)
        return self._cube.points(rows[:1])[0] if len(rows) else None

    def suggest(self, trials: list[Trial], rng: np.random.Generator) -> Point | None:
        """None if the space is exhausted."""
        trials = self._inside(trials)
        candidates = self._candidates(trials, rng)
        if not len(rows := candidates.anywhere()):
            return None
        scored = sum(trial.has_score for trial in trials + self._earlier)
        if not trials and not self._earlier:
            row = [*candidates.completing({}), *rows][0]
        elif scored < STARTUP_TRIALS:
            tried = self._cube.features(self._stack(trials + self._earlier))
            row = rows[self._distances(rows[:16], tried).argmax()]
        elif self._hypervolume and trials:
            row = self._maximize_improvement(self._hypervolume, rows, candidates, trials, rng)
        elif trials and rng.random() < _random_share(trials):
            row = rows[0]
        else:
            row = self._maximize_acquisition(rows, candidates, trials, rng)
        return self._cube.points(row[None])[0]

    def _distances(self, rows: Array, tried: Array) -> Array:
        """From each row to the nearest of `tried`, the features of the points that ran."""
        return squared_distances(self._cube.features(rows), tried).min(1) ** 0.5

    def _maximize_improvement(
        self,
        model: HypervolumeImprovement,
        rows: Array,
        candidates: Candidates,
        trials: list[Trial],
        rng: np.random.Generator,
    ) -> Array:
        tried = self._stack(trials)
        if not (fitted := model.fit(trials, self._cube.features(tried), rng)):
            return rows[0]
        improvement, best = fitted[0], tried[fitted[1]]
        values = improvement(self._cube.features(rows))
        for _ in range(ROUNDS):
            near = candidates.near(best, NEIGHBOURS)
            rows = np.vstack([rows, near])
            values = np.append(values, improvement(self._cube.features(near)))
            best = rows[np.argsort(-values)[:4]]
        return best[0]

    def _maximize_acquisition(
        self, rows: Array, candidates: Candidates, trials: list[Trial], rng: np.random.Generator
    ) -> Array:
        known = self._fit(trials, rng)
        best = known[np.argsort(-self._model.predict(self._features(known))[0])[:4]]
        kappa = KAPPA * (2 - stopped_fraction(trials))
        seen = len(trials) + len(self._earlier)  # a warm start has done some of the exploring
        kappa *= min(1, EXPLORING_TRIALS * rows.shape[1] / seen) ** 0.5
        tried = self._cube.features(self._stack(trials))
        costs = cost_weights(trials, tried)

        def acquisition(rows: Array) -> Array:
            return self._ucb(rows, kappa) - COST_PENALTY * self._cube.features(rows) @ costs

        values, spacing = acquisition(rows), np.median(self._distances(rows, tried))
        for _ in range(ROUNDS):
            near = candidates.near(best, NEIGHBOURS)
            rows, values = np.vstack([rows, near]), np.append(values, acquisition(near))
            best = rows[np.argsort(-values)[:4]]
        if len(trials) % round(REFINING_PERIOD / mean_fraction(trials)) == 0:
            return best[0]
        # A model that is too sure would only polish its best point, so most points must keep away.
        room = max(MIN_DISTANCE / seen**0.5, SPACING * _cheapness(trials) * spacing)
        is_apart = self._distances(rows, tried) >= room
        return rows[np.lexsort((values, is_apart))[-1]]

    def _ucb(self, rows: Array, kappa: float) -> Array:
        mean, std = self._model.predict(self._features(rows))
        # Variance that only the last fidelity settles would draw trials that are always stopped.
        _, early_std = self._model.predict(self._features(rows, fidelity=0))
        return mean + kappa * np.minimum(std, early_std)

    def _fit(self, trials: list[Trial], rng: np.random.Generator) -> Array:
        """Returns the rows that the model has learnt from."""
        parts: list[tuple[Observations, int]] = [(observations_of(trials, rng), 0)]
        if self._earlier:
            parts.append((observations_of(self._earlier, rng, share=0.4), 1))
        rows = self._stack([trial for part, _ in parts for trial in part.trials])
        fidelity = np.concatenate([part.fidelity for part, _ in parts])
        is_earlier = np.concatenate([np.full(len(part.targets), flag) for part, flag in parts])
        features = self._features(rows, fidelity, is_earlier)
        targets = np.concatenate([part.targets for part, _ in parts])
        steps = min(
            max(len(trials) - self._fitted, 1) + (len(targets) < 60), 1 + 1000 // len(targets), 12
        )
        self._model.fit(features, targets, steps)
        self._fitted = len(trials)
        if running := [trial for trial in trials if trial.status is Status.RUNNING]:
            # Expect a little less than the model does of each, so that the next goes elsewhere.
            pending = self._features(self._stack(running[-32:]))
            mean, std = self._model.predict(pending)
            fantasies = np.append(targets, mean - std / 2)
            self._model.fit(np.vstack([features, pending]), fantasies, steps=0)
        return np.unique(rows, axis=0)

    def _features(
        self, rows: Array, fidelity: Array | int = 1, is_earlier: Array | int = 0
    ) -> Array:
        ones = np.ones(len(rows))
        return np.column_stack([self._cube.features(rows), ones * fidelity, ones * is_earlier])

    def _candidates(self, trials: list[Trial], rng: np.random.Generator) -> Candidates:
        tried = [trial for trial in self._inside(trials) if trial not in self._partial]
        return Candidates(self._cube, self._rules, self._stack(tried), rng)

    def _inside(self, trials: list[Trial], margin: float = MARGIN) -> list[Trial]:
        for trial in trials:
            if trial not in self._rows:
                self._rows[trial] = self._locate(trial, margin)
        return [trial for trial in trials if self._rows[trial] is not None]

    def _locate(self, trial: Trial, margin: float) -> Array | None:
        """A trial from before a parameter was added is taken to have had its middle value."""
        if (row := self._cube.row(trial.point)) is not None:
            return row
        names = {column.path[0] for column in self._cube.columns}
        if not isinstance(trial.point, dict) or names.isdisjoint(trial.point):
            return None
        self._partial.add(trial)
        return self._cube.row(trial.point, self._cube.middle, margin)

    def _stack(self, trials: list[Trial]) -> Array:
        rows = [self._rows[trial] for trial in trials]
        return np.array(rows).reshape(-1, len(self._cube.columns))


def _cheapness(trials: list[Trial]) -> float:
    """From 0, where no trial is stopped very early, to 1, where a bad one costs nothing."""
    return max(0, 1 - stopped_fraction(trials) / CHEAP)


def _random_share(trials: list[Trial]) -> float:
    """It grows with each whole training that has brought nothing since the best trial."""
    place, best = max(enumerate(trials), key=lambda pair: pair[1].final)
    if trials[0].status is Status.RUNNING and best.status is not Status.SUCCEEDED:
        return 1  # the first is still running, so only hopeless ones can have ended
    if chance_level(best.curve, (trial.curve for trial in trials), len(best.curve)) is not None:
        return float(_cheapness(trials) > 0)  # the scores are noise, which would mislead the model
    in_vain = sum(trial.status is Status.SUCCEEDED for trial in trials[place + 1 :])
    odds = _cheapness(trials) * (RANDOM_ODDS + STALLED_ODDS * in_vain)
    return min(odds / (1 + odds), MOST_RANDOM)
