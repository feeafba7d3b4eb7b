"""A search as the JSON that `assets/charts.js` draws, in the report and in the dashboard."""

import math
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, TypeVar

from trialyard.core.objective import SCORE, Direction, Objective, score_of
from trialyard.core.space import (
    Choice,
    Distribution,
    Keys,
    Normal,
    Numeric,
    RandInt,
    condition_of,
    is_number,
    parse,
)
from trialyard.core.status import Status
from trialyard.core.text import assignments, brief, literal, printable
from trialyard.results.experiment import Experiment
from trialyard.results.provenance import score_name
from trialyard.results.records import (
    TrialRecord,
    cause_of,
    dotted_names,
    flattened,
    leaves,
    score_or_nan,
)

PAUSE_SECONDS = 60  # a shorter time with no trial running counts as search


@dataclass(frozen=True)
class SearchClock:
    """A search's own time, which stands still while the search is stopped."""

    start: float
    pauses: tuple[tuple[float, float], ...]

    @classmethod
    def of(cls, experiment: Experiment) -> "SearchClock":
        """Find the experiment's start and pauses from the times at which its trials ran."""
        spans = sorted(span for trial in experiment.trials for span in trial.spans)
        start = busy_until = experiment.started or (spans[0][0] if spans else 0)
        pauses = []
        for begin, end in spans:
            if begin - busy_until > PAUSE_SECONDS:
                pauses.append((busy_until, begin))
            if end > busy_until:
                busy_until = end
        return cls(start, tuple(pauses))

    def at(self, when: float) -> float:
        """Return the seconds of search until this time.time()."""
        paused = sum(min(when, end) - begin for begin, end in self.pauses if begin < when)
        return round(max(0, when - self.start - paused), 3)


def search_clock(experiment: Experiment) -> dict[str, float]:
    """Return the seconds of search until each trial ended, by its id."""
    clock = SearchClock.of(experiment)
    return {one.id: clock.at(one.ended) for one in experiment.trials if one.ended is not None}


EDGE = 0.05  # of a range's width


def is_measurable(value: Any) -> bool:
    """Return whether a value is a number that sums and differences leave finite."""
    return is_number(value) and abs(value) < 1e300


def ranges_in(
    space: Any, keys: Keys = (), option: str = ""
) -> Iterator[tuple[Keys, Distribution, str]]:
    """Yield each parameter's place and distribution, and the nested option that has it."""
    groups = [space]
    if distribution := parse(space):
        if condition := condition_of(space):
            option = f"if {condition[0]} is {describe_range(Choice(condition[1]))}"
        yield keys, distribution, option
        groups = distribution.options if isinstance(distribution, Choice) else []
    for group in (group for group in groups if isinstance(group, dict)):
        for key, spec in group.items():
            yield from ranges_in(spec, (*keys, str(key)), str(group.get("_name", option)))


def _is_bounded(distribution: Distribution) -> bool:
    if isinstance(distribution, Choice):  # of two options, each is an end
        options = distribution.options
        return all(map(is_measurable, options)) and len(set(options)) > 2
    return not isinstance(distribution, Normal) and all(map(is_measurable, distribution.numbers))


def describe_range(distribution: Distribution) -> str:
    """Describe a parameter's range or options in a few words."""
    if isinstance(distribution, Choice):
        names = [v.get("_name", v) if isinstance(v, dict) else v for v in distribution.options]
        return ", ".join(map(literal, names[:12])) + (", ..." if len(names) > 12 else "")
    if _is_bounded(distribution):
        return " to ".join(map(brief, distribution.bounds)) + ", log scale" * distribution.log
    return f"{distribution.kind}({', '.join(map(brief, distribution.numbers))})"


def edge_of(distribution: Distribution, value: Any) -> str | None:
    """Return `lower` or `upper` if the value lies on that edge of its range."""
    if not _is_bounded(distribution) or not is_measurable(value):
        return None
    low, high = distribution.bounds
    if isinstance(distribution, Choice):
        return {low: "lower", high: "upper"}.get(value)
    if (step := distribution.step or 0) > 0:  # rounded values may never reach a bound
        low, high = (min(max(round(end / step, 0) * step, low), high) for end in (low, high))
    if low >= high or (isinstance(distribution, RandInt) and high - low < 2):
        return None
    if distribution.log and min(low, value) > 0:
        low, high, value = map(math.log, (low, high, value))
    position = (value - low) / (high - low)
    return "lower" if position <= EDGE else "upper" if position >= 1 - EDGE else None


# More would make a page slow, and no clearer.
MOST_CURVES = 300
MOST_POINTS_IN_A_CURVE = 200
LONGEST_METRIC = 200  # characters
OWN_COLUMNS = (
    *("rank", "trial", "id", "status", "score", "seconds", "error"),
    *("cause", "place", "candidate"),
)
Item = TypeVar("Item")


def evenly_spaced(items: list[Item], most: int) -> list[Item]:
    """Return at most so many of the items, evenly spaced, with the first and the last."""
    if len(items) <= most:
        return items
    return [items[round(index * (len(items) - 1) / (most - 1))] for index in range(most)]


def cell(value: Any) -> Any:
    """Return a value for a table. A number stays one, unless JavaScript would round it."""
    is_exact = type(value) is int and abs(value) < 2**53
    is_exact = is_exact or (isinstance(value, float) and math.isfinite(value))
    return value if is_exact else printable(brief(value))


def parameter_cell(value: Any) -> Any:
    """Return a parameter's value for a table.

    JavaScript would show 1.0 as 1, so that goes as a pair: one value to sort by, and one to show.
    """
    if isinstance(value, float) and value.is_integer():
        return [value, literal(value)]
    return cell((literal(value) or '""') if isinstance(value, str) else value)


class Columns:
    """Gives each parameter and metric a place in a row, which it keeps as more of them come."""

    def __init__(self) -> None:
        self._places: dict[tuple[str, Keys], int] = {}

    def cells(self, trial: TrialRecord) -> list[Any]:
        """Return the trial's parameters and metrics as a row, with None for what it lacks."""
        places, found = self._places, {}
        for keys, value in leaves(trial.parameters).items():
            found[places.setdefault(("parameters", keys), len(places))] = parameter_cell(value)
        for keys, value in leaves(trial.metrics).items():
            if keys != (SCORE,):
                shown = cell(value)
                shown = shown[:LONGEST_METRIC] if isinstance(shown, str) else shown
                found[places.setdefault(("metrics", keys), len(places))] = shown
        return [found.get(place) for place in range(len(places))]

    def described(self, space: dict[str, Any]) -> list[dict[str, Any]]:
        """Describe each column.

        `name` is unique, and `own` is without the prefix that makes it so, as in the CSV.
        """
        logs = {keys: one.log for keys, one, _ in ranges_in(space) if isinstance(one, Numeric)}
        described, taken = {}, set(OWN_COLUMNS)
        for kind in ("parameters", "metrics"):
            for keys, own in dotted_names(
                keys for one, keys in self._places if one == kind
            ).items():
                name = own = printable(own)
                while name in taken:
                    name = f"{kind}.{name}"
                taken.add(name)
                log = logs.get(keys) if kind == "parameters" else None
                described[kind, keys] = {"kind": kind, "name": name, "own": own, "log": log}
        return [described[place] for place in self._places]


def rows_of(
    experiment: Experiment, trials: list[TrialRecord], columns: Columns, clock: SearchClock
) -> list[dict[str, Any]]:
    """Return what a page knows of each of the trials, without what is unset.

    A page ranks rows by their `rankKey`, and then by number.
    """
    rows = [_row(trial, experiment.objective, columns, clock) for trial in trials]
    if comparison := experiment.comparison:
        places = {trial.id: place for place, trial in enumerate(experiment.ranked())}
        for row in rows:
            row["rankKey"] = [places.get(row["id"], len(places))]
            if candidate := comparison.by_run.get(row["id"]):
                row["candidate"] = candidate.number
    return rows


def _row(
    trial: TrialRecord, objective: Objective, columns: Columns, clock: SearchClock
) -> dict[str, Any]:
    row = {
        "id": trial.id,
        "number": trial.number,
        "status": trial.status_word,
        "rankKey": [min(part, sys.float_info.max) for part in objective.rank_key(trial)],
        "cells": columns.cells(trial),
        "spans": [[clock.at(start), clock.at(end)] for start, end in trial.spans],
        "score": trial.score,
        "seconds": trial.seconds,
        "succeeded": trial.succeeded,
        "feasible": objective.is_feasible(trial),
        "broken": _broken_limits(trial, objective) or None,
        "evaluated": trial.was_evaluated,
        "progress": None if trial.succeeded else trial.progress,
        "place": printable(trial.place) or None,
        "waitsFor": printable(trial.message) or None if trial.status is Status.WAITING else None,
        "error": trial.error and printable(trial.error),
        "cause": cause_of(trial),
    }
    return {key: value for key, value in row.items() if value is not None and value is not False}


def _broken_limits(trial: TrialRecord, objective: Objective) -> list[str]:
    limits = objective.requirements if trial.succeeded else ()
    broken = (one for one in limits if one.violation(score_of(trial.metrics, one.metric)))
    return [printable(str(limit)) for limit in broken]


def objective_data(experiment: Experiment, front: list[TrialRecord]) -> dict[str, Any]:
    """Return the search's goals and limits, and the ids of its front, the best first.

    A rerun has no front, since none of its runs is the best.
    """
    objective, name = experiment.objective, score_name(experiment)
    lower = {one.metric: "<" in one.comparison for one in objective.requirements}
    lower |= {one.metric: one.direction is Direction.MINIMIZE for one in objective.goals}
    return {
        "direction": objective.direction,
        "goals": len(objective.goals),
        "scoreName": name and printable(name),
        "metrics": list(map(printable, objective.metrics)),
        "lowerIsBetter": [lower[metric] for metric in objective.metrics],
        "limits": [[printable(limit.metric), limit.bound] for limit in objective.requirements],
        "front": [] if experiment.comparison else [trial.id for trial in front],
    }


def comparison_data(experiment: Experiment) -> dict[str, Any] | None:
    """Return a rerun's candidates, the leader first, or None for any other experiment."""
    if not (comparison := experiment.comparison):
        return None
    candidates = [
        {
            "name": one.name,
            "number": one.number,
            "searchScore": one.search_score,
            "mean": one.mean,
            "bounds": one.interval.bounds,
            "interval": str(one.interval),
            "seeds": one.seeds,
            "verdict": verdict.words,
            "parameters": printable(assignments(flattened(one.parameters))),
            "typical": one.ranked_runs()[0].number if one.scores else None,
        }
        for one, verdict in comparison.verdicts.items()
    ]
    sentences = comparison.sentences()
    return {"search": comparison.search, "candidates": candidates, "sentences": sentences}


def points_of(reports: list[Any], skipped: int = 0) -> list[tuple[int, float]]:
    """Return the points of a learning curve, without its first `skipped` reports."""
    steps = evenly_spaced(list(range(skipped, len(reports))), MOST_POINTS_IN_A_CURVE)
    return [(step + 1, score_or_nan(reports[step])) for step in steps]


def search_data(experiment: Experiment, ranked: list[TrialRecord]) -> dict[str, Any]:
    """Return the whole search at once. The dashboard sends the same parts as they change."""
    columns, clock = Columns(), SearchClock.of(experiment)
    ids = experiment.ids_with_curves()
    having = [trial for trial in ranked if trial.id in ids]
    curves = experiment.curves_of(evenly_spaced(having, MOST_CURVES))
    return {
        "trials": rows_of(experiment, ranked, columns, clock),
        "columns": columns.described(experiment.space),
        "objectiveData": objective_data(experiment, experiment.front()),
        "comparison": comparison_data(experiment),
        "curves": {id_: points_of(ys) for id_, ys in curves.items() if any(map(math.isfinite, ys))},
        "withCurves": len(having),
    }
