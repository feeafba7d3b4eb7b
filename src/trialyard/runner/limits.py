"""The limits with which a stopped search goes on."""

import math
from typing import Any

from nni.experiment.config.utils import parse_time

from trialyard.results.experiment import Experiment
from trialyard.text import say

TRIALS, TIME = "maxTrialNumber", "maxExperimentDuration"
WRAP_UP_SECONDS = 5  # a search that ends at a deadline has spent a little less, by its own clock


def raised_limits(
    experiment: Experiment, more: int | None, seconds: float | None
) -> dict[str, Any]:
    """Changes to its config. A limit that is raised lifts the other, where that would end it."""
    count, most = len(experiment.trials), experiment.config.get(TRIALS)
    limit = experiment.config.get(TIME)
    is_out_of_trials = bool(most) and sum(t.status.has_ended for t in experiment.trials) >= most
    is_out_of_time = bool(limit) and experiment.seconds + WRAP_UP_SECONDS >= parse_time(limit)
    changes: dict[str, Any] = {}
    if more:
        changes |= {TRIALS: count + more, TIME: None}
    if seconds:
        changes[TIME] = f"{math.ceil(experiment.seconds + seconds)}s"
        if most and count >= most and not more:
            changes[TRIALS] = None
    if not changes and (is_out_of_trials or is_out_of_time):
        say("note: this search has reached its limit; --more N or --budget TIME raises it")
    return changes
