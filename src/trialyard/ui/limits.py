"""Reads the forms that change a search's limits, and says what they would do."""

import math
from dataclasses import dataclass, field
from typing import Any

from trialyard.core.errors import InputError
from trialyard.core.text import parse_duration
from trialyard.engine.config import JOBS, TIME, TRIALS
from trialyard.engine.runner.limits import (
    NAMES,
    Limits,
    describe_changes,
    in_words,
    limits_for_resume,
    limits_of,
)
from trialyard.results.experiment import Experiment
from trialyard.ui.forms import with_edits

TITLES = {TRIALS: "Trial limit", TIME: "Time limit", JOBS: "Trials at once"}

Texts = tuple[str, str, str]


@dataclass
class Plan:
    """What a form would do to the limits."""

    before: Limits
    changes: Limits
    notes: list[str]
    flags: list[str] = field(default_factory=list)  # with which `trialyard resume` does that

    def preview(self) -> dict[str, Any]:
        """Return each limit's title with its value before and after, and the notes."""
        after = self.before | self.changes
        rows = [
            [title, in_words(key, self.before[key]), in_words(key, after[key])]
            for key, title in TITLES.items()
        ]
        return {"rows": rows, "notes": self.notes}

    def sentences(self) -> list[str]:
        return describe_changes(self.before, self.changes) + self.notes


def plan_change(experiment: Experiment, texts: Texts, opened: Texts | None) -> Plan:
    """Read the trial limit, the time limit and the trials at once. An empty limit is lifted.

    `opened` has the form's texts at first, since only what the user has edited may change.
    """
    before, after = limits_of(experiment.config), _limits(*texts)
    if opened is not None:
        after = with_edits(before, _limits(*opened), after, lambda key: f"The {NAMES[key]}")
    changes = {key: value for key, value in after.items() if value != before[key]}
    is_used_up = {
        TRIALS: len(experiment.trials) >= (after[TRIALS] or math.inf),
        TIME: experiment.seconds >= (after[TIME] or math.inf),
    }
    notes = [
        f"No new trial starts, since the {NAMES[key]} is reached."
        for key, is_reached in is_used_up.items()
        if is_reached and changes
    ]
    return Plan(before, changes, notes)


def plan_resume(experiment: Experiment, more: str, time_: str, jobs: str) -> Plan:
    """Read the trials and the time to add, and the trials at once. Each may be empty."""
    count, seconds = _count("More trials", more), _seconds("More time", time_)
    before, notes = limits_of(experiment.config), []
    if seconds and (limit := before[TIME]):
        seconds += max(0, limit - math.ceil(experiment.seconds))  # --budget counts from now
    elif seconds and before[TRIALS] and not experiment.has_reached_a_limit():
        seconds, notes = None, ["It has no time limit to raise, and goes on to its trial limit."]
    changes, others = limits_for_resume(experiment, count, seconds)
    if at_once := _count("Trials at once", jobs):
        changes[JOBS] = at_once
    flags = {"--more": count, "--budget": seconds, "--jobs": at_once}
    return Plan(before, changes, notes + others, [f"{f}={x}" for f, x in flags.items() if x])


def _limits(trials: str, time_: str, jobs: str) -> Limits:
    if not jobs.strip():
        raise InputError("Trials at once needs a whole number from 1 up.")
    return {
        TRIALS: _count("The trial limit", trials),
        TIME: _seconds("The time limit", time_),
        JOBS: _count("Trials at once", jobs),
    }


def _count(name: str, text: str) -> int | None:
    if not (text := text.strip()):
        return None
    if not (text.isdecimal() and len(text) < 10 and int(text) > 0):
        raise InputError(f"{name} must be a whole number from 1 up, not {text!r}.")
    return int(text)


def _seconds(name: str, text: str) -> int | None:
    return math.ceil(parse_duration(name, text)) if text.strip() else None
