"""The limits with which a stopped search goes on."""

import math
from typing import Any

from trialyard.core.text import say
from trialyard.results.experiment import Experiment

TRIALS, TIME = "maxTrialNumber", "maxExperimentDuration"


def raised_limits(
    experiment: Experiment, more: int | None, seconds: float | None
) -> dict[str, Any]:
    """Changes to its config. A limit that is raised lifts the other, where that would end it."""
    count, most = len(experiment.trials), experiment.config.get(TRIALS)
    changes: dict[str, Any] = {}
    if more:
        changes |= {TRIALS: count + more, TIME: None}
    if seconds:
        changes[TIME] = f"{math.ceil(experiment.seconds + seconds)}s"
        if most and count >= most and not more:
            changes[TRIALS] = None
    if not changes and experiment.has_reached_a_limit():
        say("note: this search has reached its limit; --more N or --budget TIME raises it")
    return changes
