"""Which parameters decided how a trial ranked."""

import math
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from trialyard.core.objective import Objective
from trialyard.core.space import Keys, is_nested
from trialyard.core.text import literal, printable
from trialyard.report.charts import is_measurable
from trialyard.results.records import TrialRecord, dotted_names

FEWEST_TRIALS = 4
MOST_TRIALS = 2000
FEW_VALUES = 9  # up to this many are options, whose order is all that counts
FEW_TRIALS = 100  # up to this many need more trees for steady shares
TREES, TREES_FOR_FEW = 64, 256
SHUFFLED_ROWS = 500  # the trials are shuffled as often as it takes to have this many

Branch = tuple[str, ...]  # the options of the nested choices above a parameter
Values = dict[Branch, dict[int, Any]]  # of one parameter, by its branch and the trial's row


@dataclass
class Importance:
    """The share that each parameter had in the ranking. Its names are printable."""

    shares: dict[str, float]  # the largest is first; they sum to 1, unless none has any
    among: dict[str, int]  # the number of trials that have a parameter, where not all do
    trials: int
    explained: float  # R² on the trials that a tree has not seen


def importance_of(trials: list[TrialRecord], objective: Objective) -> Importance | None:
    """Compute permutation importance in extra trees, or None if the trials cannot tell.

    It predicts ranks, so that one huge loss cannot outweigh all the other trials. Each tree is
    judged on the trials that it has not seen, so that fitting their noise earns no share.
    """
    random = np.random.default_rng(0)
    judged = [trial for trial in trials if trial.was_evaluated]
    judged = [judged[pick] for pick in random.permutation(len(judged))[:MOST_TRIALS]]
    rank_keys = list(map(objective.rank_key, judged))
    places = {key: place for place, key in enumerate(sorted(set(rank_keys)))}
    varied = _varied_parameters(judged)
    if not varied or len(rank_keys) < FEWEST_TRIALS or len(places) < 2:
        return None
    dense = np.array([places[key] for key in rank_keys])
    ties = np.bincount(dense)
    ranks = (ties.cumsum() - ties / 2)[dense]  # many equally bad trials lie far behind the rest
    columns = [_column(values, len(ranks), random) for values in varied.values()]
    forest = _Forest(np.column_stack(columns).astype(np.float32), ranks)
    increases = {
        name: forest.error_increase(column, [list(rows) for rows in values.values()], random)
        for column, (name, values) in enumerate(varied.items())
    }
    total = sum(increases.values()) or 1
    order = sorted(increases, key=lambda name: -increases[name])
    counts = {name: sum(map(len, values.values())) for name, values in varied.items()}
    return Importance(
        shares={name: increases[name] / total for name in order},
        among={name: count for name, count in counts.items() if count < len(ranks)},
        trials=len(ranks),
        explained=1 - forest.error / float(np.var(ranks)),
    )


def _varied_parameters(trials: list[TrialRecord]) -> dict[str, Values]:
    """Return the values of each parameter that differs between two trials of one branch."""
    found: dict[Keys, Values] = defaultdict(lambda: defaultdict(dict))
    for row, trial in enumerate(trials):
        for keys, branch, value in _parameters(trial.parameters, (), ()):
            found[keys][branch][row] = value
    names = dotted_names(found)
    return {
        printable(names[keys]): values
        for keys, values in found.items()
        if any(len(set(map(_sort_key, some.values()))) > 1 for some in values.values())
    }


def _parameters(
    group: dict[str, Any], keys: Keys, branch: Branch
) -> Iterator[tuple[Keys, Branch, Any]]:
    """Yield each parameter's place, branch and value. An option without a name is its keys."""
    for name, value in group.items():
        place = (*keys, str(name))
        if isinstance(value, dict) and value:
            option = literal(value["_name"] if is_nested(value) else sorted(value))
            yield place, branch, option
            yield from _parameters(value, place, (*branch, option))
        elif name != "_name" or not keys:
            yield place, branch, value


def _sort_key(value: Any) -> tuple[int, float, str]:
    return (0, value, repr(value)) if is_measurable(value) else (1, 0, literal(value))


def _column(values: Values, rows: int, random: np.random.Generator) -> np.ndarray:
    """Return a parameter as a tree's input that does not give away a trial's branch.

    Or else it would take over its parent's effect. So in several branches a value becomes its
    quantile within its own, and a trial that lacks the parameter gets a random other trial's.
    """
    column = np.full(rows, np.nan)
    for some in values.values():
        places = _positions(list(some.values()))
        if len(values) > 1:  # ties get a random order, or a branch would show by its few values
            places = (np.argsort(np.lexsort([random.random(len(some)), places])) + 0.5) / len(some)
        column[list(some)] = places
    is_absent = np.isnan(column)
    column[is_absent] = random.choice(column[~is_absent], is_absent.sum())
    return column


def _positions(values: list[Any]) -> np.ndarray:
    """Return where the values lie from 0 to 1, on the scale that puts their median most central.

    Ranks would hide a range's far ends, where a tuner leaves only a few bad trials.
    """
    keys = list(map(_sort_key, values))
    order = {key: place for place, key in enumerate(sorted(set(keys)))}
    if len(order) <= FEW_VALUES or not all(map(is_measurable, values)):
        return np.array([order[key] for key in keys]) / len(order)
    numbers = np.array(values, float)
    scales = [numbers, np.log(numbers)] if numbers.min() > 0 else [numbers]
    spread = ((one - one.min()) / (np.ptp(one) or 1) for one in scales)
    return min(spread, key=lambda one: abs(float(np.median(one)) - 0.5))


class _Forest:
    """Extra trees, each of which is judged on the trials that it has not seen."""

    def __init__(self, inputs: np.ndarray, ranks: np.ndarray) -> None:
        from sklearn.ensemble import ExtraTreesRegressor  # it takes a second, so only when needed

        trees = TREES_FOR_FEW if len(ranks) <= FEW_TRIALS else TREES
        forest = ExtraTreesRegressor(
            trees, min_samples_leaf=1 + len(ranks) // 200, bootstrap=True, random_state=0
        ).fit(inputs, ranks)
        self._inputs, self._ranks, self._trees = inputs, ranks, forest.estimators_
        self._is_unseen = np.ones((trees, len(ranks)), bool)
        for tree, seen in enumerate(forest.estimators_samples_):
            self._is_unseen[tree, seen] = False
        votes = self._votes(inputs)
        self._errors = (votes - ranks) ** 2
        predicted = np.average(votes, axis=0, weights=self._is_unseen)
        self.error = float(np.mean((predicted - ranks) ** 2))

    def error_increase(
        self, column: int, branches: list[list[int]], random: np.random.Generator
    ) -> float:
        """Return how much the trees' error grows when a parameter is shuffled within each branch.

        The trials that lack the parameter add nothing.
        """
        rounds = branches * math.ceil(SHUFFLED_ROWS / len(self._ranks))
        rows = np.concatenate(rounds)
        donors = np.concatenate([random.permutation(some) for some in rounds])
        shuffled = self._inputs[rows]
        shuffled[:, column] = self._inputs[donors, column]
        increases = (self._votes(shuffled) - self._ranks[rows]) ** 2 - self._errors[:, rows]
        return max(0.0, float(increases[self._is_unseen[:, rows]].sum()))

    def _votes(self, inputs: np.ndarray) -> np.ndarray:
        return np.array([tree.predict(inputs, check_input=False) for tree in self._trees])
