"""Proposes new points: those that have not run, keep the constraints, and promise the most."""

import functools
from collections.abc import Sequence, Set

import numpy as np

from trialyard.core.status import Status
from trialyard.search.acquisition import (
    Acquisition,
    hypervolume_improvement,
    log_expected_improvement,
    log_feasibility,
)
from trialyard.search.arguments import Rule
from trialyard.search.constants import (
    CHEAP,
    CHEAP_SPACING,
    DEAR_SPACING,
    NEIGHBOURS,
    REFINING_PERIOD,
    REFINING_START,
    SHORTLIST,
    SPACED_RESULTS,
    STARTUP_TRIALS,
    STEP_SIZES,
)
from trialyard.search.encoding import Categories, Point, UnitCube
from trialyard.search.gaussian_process import squared_distances
from trialyard.search.surrogate import CostModel, Design, Surrogate

Array = np.ndarray

DRAWS = (2**7, 2**10, 2**13, 2**16, 2**17)  # a space is exhausted once these hold nothing new
MOST_TESTED = 2**15  # testing a point against the constraints is far slower than drawing it
CENTRES = 4  # of the local search
MOST_PENDING, MOST_SPACED = 32, 512  # of the latest trials count, so that a proposal stays quick


class Candidates:
    """Draws rows of the unit cube that keep the rules, and whose keys are not in `tried`."""

    def __init__(
        self, cube: UnitCube, rules: list[Rule], tried: Set[int], rng: np.random.Generator
    ) -> None:
        self._cube, self._rules, self._tried, self.rng = cube, rules, tried, rng

    def usable(self, rows: Array) -> Array:
        """Return the rows that may run, snapped, each once and in their order."""
        rows = self._cube.snap(rows)
        keys, first = np.unique(self._cube.keys(rows), return_index=True)
        is_new = np.array([key not in self._tried for key in keys.tolist()], bool)
        rows = rows[np.sort(first[is_new])[:MOST_TESTED]]
        if not self._rules:
            return rows
        return rows[[all(rule(point) for rule in self._rules) for point in self._cube.points(rows)]]

    def anywhere(self) -> Array:
        """Return uniformly random rows. There are none only if the space is exhausted."""
        for count in DRAWS:
            rows = self.usable(self.rng.random((count, len(self._cube.columns))))
            if len(rows):
                break
        return rows[: DRAWS[0]]

    def near(self, centres: Array, step_sizes: Sequence[float]) -> Array:
        """Return rows that each change a few parameters of one centre."""
        rng, columns = self.rng, self._cube.columns
        rows = centres[rng.integers(len(centres), size=NEIGHBOURS)]
        moved = rows + rng.normal(size=rows.shape) * rng.choice(step_sizes, (NEIGHBOURS, 1))
        is_choice = np.array([isinstance(column.dimension, Categories) for column in columns])
        moved = np.where(is_choice, rng.random(rows.shape), moved)
        changes = rng.random(rows.shape) < min(0.5, 3 / len(columns))
        return self.usable(np.where(changes, moved, rows))

    def completing(self, point: Point) -> Array:
        """Return rows with the point's values. The first has the space's middle for the rest."""
        width = len(self._cube.columns)
        fillings = [self._cube.middle, *self.rng.random((DRAWS[0], width))]
        rows = [row for one in fillings if (row := self._cube.row(point, one)) is not None]
        return self.usable(np.array(rows).reshape(len(rows), width))


def propose(
    design: Design,
    models: list[Surrogate] | None,
    costs: CostModel,
    candidates: Candidates,
    price: float,
) -> Array:
    """Return the most promising rows, best first, or none if the space is exhausted.

    `price` is the share of a training that it costs to try a point. There are as many rows as one
    training can try. Where a try is cheap they keep away from tried points, and where it is dear
    they are refined. `models` has one for each metric, or is None while one has no data.
    """
    if not len(rows := candidates.anywhere()):
        return rows
    if not design.trials and not design.earlier:
        return np.vstack([candidates.completing({}), rows])[:1]
    features = design.cube.features
    earlier = design.earlier[:MOST_SPACED]
    known = design.features_of(earlier + design.trials[-MOST_SPACED:])

    def distances(rows: Array, others: Array = known) -> Array:
        return np.sqrt(squared_distances(features(rows), others).min(1, initial=np.inf))

    if (
        not models
        or sum(one.status is not Status.FAILED for one in models[0].trials) < STARTUP_TRIALS
    ):
        return rows[[distances(rows[:16]).argmax()]]
    worth, centres = _acquisition(design, models, candidates.rng)

    def acquisition(rows: Array) -> Array:
        X = features(rows)
        cost = costs.startup + costs.rates(X) * costs.lengths(X)
        return np.asarray(worth(X) - models[0].settings.cost_exponent * np.log(cost))

    cheapness, spacing = max(0, 1 - price / CHEAP), 0.0
    count = len(design.trials)
    refines = not cheapness and count >= REFINING_START and count % REFINING_PERIOD == 0
    if models[0].has_curves and design.history.objective.is_plain and not refines:
        spacing = DEAR_SPACING + (CHEAP_SPACING - DEAR_SPACING) * cheapness
        spacing *= SPACED_RESULTS / max(SPACED_RESULTS, len(design.history.finished))
        spacing *= np.median(distances(rows))

    def spaced(rows: Array) -> Array:
        return rows[distances(rows, known[len(earlier) :]) >= spacing] if spacing else rows

    values = acquisition(rows := spaced(rows))
    for step_sizes in STEP_SIZES[:1] * (1 if cheapness else 2) if spacing else STEP_SIZES:
        if len(near := spaced(candidates.near(centres, step_sizes))):
            rows, values = np.vstack([rows, near]), np.append(values, acquisition(near))
        centres = rows[np.argsort(-values)[:CENTRES]]
    return rows[np.argsort(-values)[: min(int(1 / price), SHORTLIST)]]


def _acquisition(
    design: Design, models: list[Surrogate], rng: np.random.Generator
) -> tuple[Acquisition, Array]:
    """Return the acquisition function of a whole training, and the rows to search around."""
    history, count = design.history, len(design.history.objective.goals)
    goals, limits, known = models[:count], models[count:], models[0].trials
    pending = [trial for trial in history.open if trial in design.rows][-MOST_PENDING:]
    if history.objective.is_plain:
        means = goals[0].predict(design.features_of(known))[0]
        believer = goals[0].with_pending([trial for trial in pending if not trial.judged])

        def improvement(X: Array) -> Array:
            return log_expected_improvement(*believer.predict(X), best=means.max())

        return improvement, design.rows_of(known)[np.argsort(-means)[:CENTRES]]
    if front := [trial for trial in history.front if trial in design.rows]:
        results = np.array([trial.result[:count] for trial in front])
        running = design.features_of(pending)
        return hypervolume_improvement(goals, limits, results, running, rng), design.rows_of(front)
    chance = functools.partial(log_feasibility, limits)
    return chance, design.rows_of(known)[np.argsort(-chance(design.features_of(known)))[:CENTRES]]
