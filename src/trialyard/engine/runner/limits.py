"""A search's limits, what a resume makes of them, and their changes in words."""

import math
from collections.abc import Mapping
from typing import Any

from trialyard.core.status import SearchStatus
from trialyard.core.text import duration, stored_seconds
from trialyard.engine.config import JOBS, TIME, TRIALS
from trialyard.results.experiment import WRAP_UP_SECONDS, Experiment
from trialyard.results.folders import read_last_status

NAMES = {TRIALS: "trial limit", TIME: "time limit", JOBS: "number of trials at once"}

Limits = dict[str, int | None]  # by a config's key, with the time in seconds. None is no limit.


def limits_of(config: Mapping[str, Any]) -> Limits:
    """Return the limits of a config."""
    return {key: math.ceil(stored_seconds(x)) if (x := config.get(key)) else None for key in NAMES}


def as_settings(limits: Limits) -> dict[str, Any]:
    """Return limits as a config writes them."""
    return {key: f"{value}s" if key == TIME and value else value for key, value in limits.items()}


def in_words(key: str, value: int | None) -> str:
    """Return the value of a limit for a person to read."""
    return "none" if value is None else duration(value) if key == TIME else f"{value:,}"


def describe_changes(before: Limits, changes: Limits) -> list[str]:
    """Return a sentence for each limit that changes."""
    return [
        f"The {name} goes from {in_words(key, before[key])} to {in_words(key, changes[key])}."
        for key, name in NAMES.items()
        if key in changes and changes[key] != before[key]
    ]


def is_out_of_time(experiment: Experiment) -> bool:
    """Return whether a search has used up its time limit."""
    limits = limits_of(experiment.config)
    if (seconds := limits[TIME]) is None:
        return False
    # A command's budget includes its start, which the search's own clock does not count.
    has_ended = limits[TRIALS] is None and read_last_status(experiment.folder) is SearchStatus.DONE
    return has_ended or experiment.seconds + WRAP_UP_SECONDS >= seconds


def limits_for_resume(
    experiment: Experiment, more: int | None, seconds: float | None
) -> tuple[Limits, list[str]]:
    """Return the limits that allow `more` trials, or `seconds` from now, and notes on them.

    The trials come on top of those that the search could still run. The other limit stays, unless
    it is used up and would end the search at once.
    """
    before, count = limits_of(experiment.config), len(experiment.trials)
    most, has_no_time = before[TRIALS], is_out_of_time(experiment)
    changes: Limits = {TIME: math.ceil(experiment.seconds + seconds)} if seconds else {}
    if not more:
        if seconds and most and count >= most:
            return changes | {TRIALS: None}, ["Its trials are used up, so their limit is lifted."]
        return changes, []
    if has_no_time and not seconds:
        note = "Its time is used up, so that limit is lifted, and only the added trials run."
        return {TRIALS: count + more, TIME: None}, [note]
    if most is None and before[TIME] and not has_no_time:
        return changes, ["It has no trial limit to raise, and goes on to its time limit."]
    return changes | {TRIALS: max(most or 0, count) + more}, []
