"""A linear model of training time, so that of two equally promising points the quicker runs."""

import numpy as np

from trialyard.search.history import Trial

FEWEST_TIMED = 4
SHORTEST_SECONDS = 1  # the times of quicker trials are mostly noise
RIDGE = 0.2


def cost_weights(trials: list[Trial], features: np.ndarray) -> np.ndarray:
    """How the log of an epoch's time grows with each feature. Zeros where time must not count.

    It counts only once trials have run side by side. The clock then decides the order of their
    results anyway, while a search of one trial at a time repeats from its seed.
    """
    timed = [index for index, trial in enumerate(trials) if trial.seconds and trial.has_score]
    seconds = np.array([trials[index].seconds for index in timed], float)
    if (
        len(timed) < FEWEST_TIMED
        or np.median(seconds) < SHORTEST_SECONDS
        or not any(trial.was_concurrent for trial in trials)
    ):
        return np.zeros(features.shape[1])
    logs = np.log(seconds / [max(len(trials[index].curve), 1) for index in timed])
    centred = features[timed] - features[timed].mean(0)
    spread = centred.T @ centred + RIDGE * np.eye(features.shape[1])
    return np.linalg.solve(spread, centred.T @ logs)
