"""Which parameters decided how a trial ranked."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from trialyard.core.objective import Objective
from trialyard.core.text import literal, printable
from trialyard.report.charts import is_measurable
from trialyard.results.formats import as_columns
from trialyard.results.records import TrialRecord

FEWEST_TRIALS = 4
MOST_TRIALS = 2000
FEW_TRIALS = 500  # with more, one shuffle of each parameter is as steady as four
TREES = 64


@dataclass
class Importance:
    """The share that each parameter had in the ranking."""

    shares: dict[str, float]  # they sum to 1; the largest is first
    trials: int
    explained: float  # R² on the trials that a tree has not seen

    @property
    def printable_shares(self) -> dict[str, float]:
        return {printable(name): share for name, share in self.shares.items()}


def _ordinals(values: list[Any]) -> list[int]:
    """Number the values in their order, which is all that a tree needs. None comes first."""
    keys = [
        (0, 0, "") if x is None else (1, x, repr(x)) if is_measurable(x) else (2, 0, literal(x))
        for x in values
    ]
    places = {key: place for place, key in enumerate(sorted(set(keys)))}
    return [places[key] for key in keys]


def importance_of(trials: list[TrialRecord], objective: Objective) -> Importance | None:
    """Compute permutation importance in extra trees, or None if the trials cannot tell.

    It predicts ranks, so that one huge loss cannot outweigh all the other trials.
    """
    random = np.random.default_rng(0)
    judged = [trial for trial in trials if trial.was_evaluated]
    judged = [judged[pick] for pick in random.permutation(len(judged))[:MOST_TRIALS]]
    rank_keys = list(map(objective.rank_key, judged))
    columns = as_columns([trial.parameters for trial in judged])
    varied = {name: one for name, values in columns.items() if max(one := _ordinals(values))}
    places = {key: place for place, key in enumerate(sorted(set(rank_keys)))}
    if not varied or len(rank_keys) < FEWEST_TRIALS or len(places) < 2:
        return None
    inputs = np.array(list(varied.values()), float).T
    ranks = np.array([places[key] for key in rank_keys], float)
    from sklearn.ensemble import ExtraTreesRegressor  # it takes a second, so only when needed

    forest = ExtraTreesRegressor(
        TREES,
        min_samples_leaf=1 + len(ranks) // 200,
        bootstrap=True,
        oob_score=True,
        random_state=0,
    ).fit(inputs, ranks)
    shuffles = 4 if len(ranks) <= FEW_TRIALS else 1
    fitted_error, increases = np.mean((forest.predict(inputs) - ranks) ** 2), {}
    for column, name in enumerate(varied):
        shuffled = np.tile(inputs, (shuffles, 1))
        random.shuffle(shuffled[:, column])
        error = np.mean((forest.predict(shuffled) - np.tile(ranks, shuffles)) ** 2)
        increases[name] = max(0.0, float(error - fitted_error))
    if not (total := sum(increases.values())):
        return None
    shares = {
        name: increases[name] / total
        for name in sorted(increases, key=lambda name: -increases[name])
    }
    return Importance(shares, len(ranks), float(forest.oob_score_))
