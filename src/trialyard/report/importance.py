"""Which parameters decided how a trial ranked."""

from dataclasses import dataclass
from typing import Any

from trialyard.core.objective import Objective
from trialyard.report.ranges import is_measurable
from trialyard.results.formats import spread
from trialyard.results.records import TrialRecord
from trialyard.text import literal

FEWEST_TRIALS = 4
MOST_TRIALS = 2000
SHUFFLES = 4


@dataclass
class Importance:
    shares: dict[str, float]  # they sum to 1; the largest is first
    trials: int
    explained: float  # R² on the trials that a tree has not seen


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
    judged = objective.ranked(trial for trial in trials if trial.was_judged)
    standings = list(map(objective.standing, judged))
    columns = spread([trial.parameters for trial in judged])
    varied = {name: one for name, values in columns.items() if max(one := _ordinals(values))}
    places = {standing: place for place, standing in enumerate(sorted(set(standings)))}
    if not varied or len(standings) < FEWEST_TRIALS or len(places) < 2:
        return None
    import numpy as np
    from sklearn.ensemble import RandomForestRegressor

    random = np.random.default_rng(0)
    picks = random.permutation(len(standings))[:MOST_TRIALS]
    inputs = np.array(list(varied.values())).T[picks]
    ranks = np.array([places[standing] for standing in standings], float)[picks]
    leaf = 1 + len(ranks) // 200
    forest = RandomForestRegressor(64, min_samples_leaf=leaf, oob_score=True, random_state=0)
    forest.fit(inputs, ranks)

    fitted_error, harm = np.mean((forest.predict(inputs) - ranks) ** 2), {}
    for column, name in enumerate(varied):
        shuffled = np.tile(inputs, (SHUFFLES, 1))
        random.shuffle(shuffled[:, column])
        error = np.mean((forest.predict(shuffled) - np.tile(ranks, SHUFFLES)) ** 2)
        harm[name] = max(0.0, float(error - fitted_error))
    if not (total := sum(harm.values())):
        return None
    shares = {name: harm[name] / total for name in sorted(harm, key=lambda name: -harm[name])}
    return Importance(shares, len(ranks), float(forest.oob_score_))
