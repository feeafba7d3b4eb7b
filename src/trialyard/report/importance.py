"""Which parameters decided how a trial ranked."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from trialyard.core.objective import Objective
from trialyard.core.text import literal, printable
from trialyard.report.charts import is_measurable
from trialyard.report.forest import Forest
from trialyard.results.formats import spread
from trialyard.results.records import TrialRecord

FEWEST_TRIALS = 4
MOST_TRIALS = 2000
FEW_TRIALS = 500  # with more, fewer trees and shuffles are as steady


@dataclass
class Importance:
    shares: dict[str, float]  # they sum to 1; the largest is first
    trials: int
    explained: float  # R² on the trials that a tree has not seen

    @property
    def printable_shares(self) -> dict[str, float]:
        return {printable(name): share for name, share in self.shares.items()}


def _ordinals(values: list[Any]) -> list[int]:
    """A tree needs only the order of the values. A trial that lacks the parameter comes first."""
    keys = [
        (0, 0, "") if x is None else (1, x, repr(x)) if is_measurable(x) else (2, 0, literal(x))
        for x in values
    ]
    places = {key: place for place, key in enumerate(sorted(set(keys)))}
    return [places[key] for key in keys]


def importance_of(trials: list[TrialRecord], objective: Objective) -> Importance | None:
    """Permutation importance in a random forest. None if the trials cannot tell.

    It predicts ranks, so that one huge loss cannot outweigh all the other trials.
    """
    random = np.random.default_rng(0)
    judged = [trial for trial in trials if trial.was_judged]
    judged = [judged[pick] for pick in random.permutation(len(judged))[:MOST_TRIALS]]
    standings = list(map(objective.standing, judged))
    columns = spread([trial.parameters for trial in judged])
    varied = {name: one for name, values in columns.items() if max(one := _ordinals(values))}
    places = {standing: place for place, standing in enumerate(sorted(set(standings)))}
    if not varied or len(standings) < FEWEST_TRIALS or len(places) < 2:
        return None
    inputs = np.array(list(varied.values()), float).T
    ranks = np.array([places[standing] for standing in standings], float)
    trees, shuffles = (64, 4) if len(ranks) <= FEW_TRIALS else (32, 1)
    forest = Forest(inputs, ranks, trees, 1 + len(ranks) // 200, random)

    by_tree = forest.predict(inputs)
    fitted_error, harm = np.mean((by_tree.mean(0) - ranks) ** 2), {}
    for column, name in enumerate(varied):
        shuffled = np.tile(inputs, (shuffles, 1))
        random.shuffle(shuffled[:, column])
        error = np.mean((forest.predict(shuffled).mean(0) - np.tile(ranks, shuffles)) ** 2)
        harm[name] = max(0.0, float(error - fitted_error))
    if not (total := sum(harm.values())):
        return None
    shares = {name: harm[name] / total for name in sorted(harm, key=lambda name: -harm[name])}
    unseen = np.ma.masked_array(by_tree, forest.has_seen).mean(0)
    return Importance(shares, len(ranks), float(1 - np.mean((unseen - ranks) ** 2) / ranks.var()))
