"""Which parameters decided how a trial ranked."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from trialyard.report.axes import Axis

FEWEST_TRIALS = 4
MOST_TRIALS = 2000
SHUFFLES = 4


@dataclass
class Importance:
    shares: dict[str, float]  # they sum to 1; the largest is first
    trials: int
    explained: float  # R² on the trials that a tree has not seen


def importance_of(axes: list[Axis], standings: list[Any]) -> Importance | None:
    """Permutation importance in a random forest. None if the trials cannot tell.

    It predicts ranks, so that one huge loss cannot outweigh all the other trials.
    """
    places = {standing: place for place, standing in enumerate(sorted(set(standings)))}
    if not axes or len(standings) < FEWEST_TRIALS or len(places) < 2:
        return None
    from sklearn.ensemble import RandomForestRegressor

    random = np.random.default_rng(0)
    picks = random.permutation(len(standings))[:MOST_TRIALS]
    inputs = np.array([axis.positions for axis in axes]).T[picks]
    ranks = np.array([places[standing] for standing in standings], float)[picks]
    leaf = 1 + len(ranks) // 200
    forest = RandomForestRegressor(64, min_samples_leaf=leaf, oob_score=True, random_state=0)
    forest.fit(inputs, ranks)

    fitted_error, harm = np.mean((forest.predict(inputs) - ranks) ** 2), {}
    for column, axis in enumerate(axes):
        shuffled = np.tile(inputs, (SHUFFLES, 1))
        random.shuffle(shuffled[:, column])
        error = np.mean((forest.predict(shuffled) - np.tile(ranks, SHUFFLES)) ** 2)
        harm[axis.name] = max(0.0, float(error - fitted_error))
    if not (total := sum(harm.values())):
        return None
    shares = {name: harm[name] / total for name in sorted(harm, key=lambda name: -harm[name])}
    return Importance(shares, len(ranks), float(forest.oob_score_))
