"""Turns trials of any length into what the model learns from."""

import math
from typing import NamedTuple

import numpy as np

from trialyard.core.status import Status
from trialyard.search.history import Trial
from trialyard.search.ranks import warped

MOST_OBSERVATIONS = 120  # a fit's time grows with their cube


class Observations(NamedTuple):
    trials: list[Trial]
    fidelity: np.ndarray  # 0 where trials are first stopped, and 1 at their end
    targets: np.ndarray  # the scores, warped


def _first_stop_and_length(trials: list[Trial]) -> tuple[int, int]:
    length = max((len(trial.curve) for trial in trials), default=0)
    stops = (
        len(trial.curve) for trial in trials if trial.status is Status.EARLY_STOPPED and trial.curve
    )
    return min(stops, default=length), length


def stopped_fraction(trials: list[Trial]) -> float:
    """The share of a whole training that is spent on a trial that the first rung stops."""
    first, length = _first_stop_and_length(trials)
    return first / length if length else 1


def mean_fraction(trials: list[Trial]) -> float:
    """The share of a whole training that a trial takes on average."""
    lengths = [len(trial.curve) for trial in trials if trial.curve]
    return sum(lengths) / len(lengths) / max(lengths) if lengths else 1


def observations_of(
    trials: list[Trial], rng: np.random.Generator, share: float = 1
) -> Observations:
    """Each trial's last score, and its scores at the epochs where others were stopped."""
    first, length = _first_stop_and_length(trials)
    rungs = [first * 4**power for power in range(3) if first < length]

    def fidelity_at(epoch: int) -> float:
        return math.log(epoch / first) / math.log(length / first) if epoch < length else 1

    # Flat lists: a tuple for each score would set off Python's slow full garbage collections.
    seen: list[Trial] = []
    fidelity: list[float] = []
    scores: list[float] = []

    def observe(trial: Trial, reached: float, score: float) -> None:
        seen.append(trial)
        fidelity.append(reached)
        scores.append(score)

    rung_fidelities = [(rung, fidelity_at(rung)) for rung in rungs]
    for trial in trials:
        curve = trial.curve
        if trial.status is Status.FAILED:
            observe(trial, 1, -math.inf)
            continue
        for rung, reached in rung_fidelities:
            if rung < len(curve):
                observe(trial, reached, curve[rung - 1])
        if trial.status is Status.SUCCEEDED:
            observe(trial, 1, trial.final)
        elif trial.status is Status.EARLY_STOPPED and curve:
            observe(trial, fidelity_at(len(curve)), curve[-1])
    targets = warped(np.array(scores))
    kept = np.arange(len(seen))
    if len(seen) > (most := int(share * MOST_OBSERVATIONS)):
        best_first = np.argsort(-targets, kind="stable")
        best, rest = best_first[: most // 3], best_first[most // 3 :]
        kept = np.append(best, rng.choice(rest, most - len(best), replace=False))
    return Observations([seen[index] for index in kept], np.array(fidelity)[kept], targets[kept])
