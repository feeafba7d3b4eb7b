"""Which parameters decided how a trial ranked."""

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
FEW_TRIALS = 500  # with more, one shuffle of each parameter is as steady as four
TREES = 64

Branch = tuple[str, ...]  # the options of the nested choices above a parameter
Values = dict[Branch, dict[int, Any]]  # of one parameter, by its branch and the trial's row


@dataclass
class Importance:
    """The share that each parameter had in the ranking. Its names are printable."""

    shares: dict[str, float]  # they sum to 1; the largest is first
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
    ranks = np.array([places[key] for key in rank_keys], float)
    columns = [_column(values, len(ranks), random) for values in varied.values()]
    forest = _Forest(np.array(columns, np.float32).T, ranks)
    increases = {
        name: forest.error_increase(column, [list(rows) for rows in values.values()], random)
        for column, (name, values) in enumerate(varied.items())
    }
    if not (total := sum(increases.values())):
        return None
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

    Or else it would take over its parent's effect. So a value becomes its quantile within its
    branch, and a trial that lacks the parameter gets that of a random other trial.
    """
    column = np.full(rows, np.nan)
    for some in values.values():
        keys = list(map(_sort_key, some.values()))
        places = {key: place for place, key in enumerate(sorted(set(keys)))}
        ordinals = np.array([places[key] for key in keys], float)
        if len(values) > 1:  # ties get a random order, or a branch would show by its few values
            ordinals = np.argsort(np.argsort(ordinals + random.random(len(keys)))) + 0.5
        column[list(some)] = ordinals / len(keys)
    is_absent = np.isnan(column)
    column[is_absent] = random.choice(column[~is_absent], is_absent.sum())
    return column


class _Forest:
    """Extra trees that predict each trial's rank from the trees that have not seen that trial."""

    def __init__(self, inputs: np.ndarray, ranks: np.ndarray) -> None:
        from sklearn.ensemble import ExtraTreesRegressor  # it takes a second, so only when needed

        forest = ExtraTreesRegressor(
            TREES, min_samples_leaf=1 + len(ranks) // 200, bootstrap=True, random_state=0
        ).fit(inputs, ranks)
        self._inputs, self._ranks, self._trees = inputs, ranks, forest.estimators_
        self._is_unseen = np.ones((TREES, len(ranks)), bool)
        for tree, seen in enumerate(forest.estimators_samples_):
            self._is_unseen[tree, seen] = False
        self._errors = self._squared_errors(inputs, np.arange(len(ranks)))
        self.error = float(self._errors.mean())

    def error_increase(
        self, column: int, branches: list[list[int]], random: np.random.Generator
    ) -> float:
        """Return how much the error grows when a parameter is shuffled within each of its branches.

        The trials that lack the parameter add nothing.
        """
        shuffles = 4 if len(self._ranks) <= FEW_TRIALS else 1
        rounds = branches * shuffles
        rows = np.concatenate(rounds)
        donors = np.concatenate([random.permutation(some) for some in rounds])
        shuffled = self._inputs[rows]
        shuffled[:, column] = self._inputs[donors, column]
        increase = np.sum(self._squared_errors(shuffled, rows) - self._errors[rows])
        return max(0.0, float(increase) / shuffles)

    def _squared_errors(self, inputs: np.ndarray, rows: np.ndarray) -> np.ndarray:
        votes = np.array([tree.predict(inputs) for tree in self._trees])
        predicted = np.average(votes, axis=0, weights=self._is_unseen[:, rows])
        return np.asarray((predicted - self._ranks[rows]) ** 2)
