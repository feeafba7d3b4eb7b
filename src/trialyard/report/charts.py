"""A search as the JSON that `assets/charts.js` draws, in the report and in the dashboard."""

import math
import sys
from typing import Any, TypeVar

from trialyard.core.objective import SCORE, Objective
from trialyard.core.space import Keys, Numeric
from trialyard.core.text import brief, literal, printable
from trialyard.report.clock import Clock
from trialyard.report.ranges import ranges_in
from trialyard.results.experiment import Experiment
from trialyard.results.failures import cause_of
from trialyard.results.records import TrialRecord, dotted_names, leaves, number_in

# More would make a page slow, and no clearer.
MOST_CURVES = 300
MOST_POINTS_IN_A_CURVE = 200
LONGEST_METRIC = 200  # characters
OWN_COLUMNS = ("rank", "trial", "id", "status", "score", "seconds", "error", "cause")
Item = TypeVar("Item")


def thinned(items: list[Item], most: int) -> list[Item]:
    """Evenly spaced, with the first and the last."""
    if len(items) <= most:
        return items
    return [items[round(index * (len(items) - 1) / (most - 1))] for index in range(most)]


def cell(value: Any) -> Any:
    """A number stays one, to sort as one, unless JavaScript would round it."""
    is_exact = type(value) is int and abs(value) < 2**53
    is_exact = is_exact or (isinstance(value, float) and math.isfinite(value))
    return value if is_exact else printable(brief(value))


def parameter_cell(value: Any) -> Any:
    """JavaScript would show 1.0 as 1, so that goes as a pair: to sort by, and to show."""
    if isinstance(value, float) and value.is_integer():
        return [value, literal(value)]
    return cell((literal(value) or '""') if isinstance(value, str) else value)


class Columns:
    """Gives each parameter and metric a place in a row, which it keeps as more of them come."""

    def __init__(self) -> None:
        self._places: dict[tuple[str, Keys], int] = {}

    def cells(self, trial: TrialRecord) -> list[Any]:
        """None stands for what the trial lacks."""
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
        """`name` is unique, and `own` is without the prefix that makes it so, as in the CSV."""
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


def row_of(
    trial: TrialRecord, objective: Objective, columns: Columns, clock: Clock
) -> dict[str, Any]:
    """A page ranks rows by their `standing`, and then by number. What is unset is left out."""
    row = {
        "id": trial.id,
        "number": trial.number,
        "status": trial.status_word,
        "standing": [min(part, sys.float_info.max) for part in objective.standing(trial)],
        "cells": columns.cells(trial),
        "spans": [[clock.at(start), clock.at(end)] for start, end in trial.spans],
        "score": trial.score,
        "seconds": trial.seconds,
        "succeeded": trial.succeeded,
        "admitted": objective.admits(trial),
        "judged": trial.was_judged,
        "error": trial.error and printable(trial.error),
        "cause": cause_of(trial),
    }
    return {key: value for key, value in row.items() if value is not None and value is not False}


def aims_of(objective: Objective, front: list[TrialRecord]) -> dict[str, Any]:
    """What the search wants, and which trials give it. The first of the front is the best."""
    return {
        "direction": objective.direction,
        "goals": len(objective.goals),
        "metrics": list(map(printable, objective.metrics)),
        "limits": [[printable(limit.metric), limit.bound] for limit in objective.requirements],
        "front": [trial.id for trial in front],
    }


def points_of(reports: list[Any], skipped: int = 0) -> list[tuple[int, float]]:
    """A learning curve, without its first `skipped` reports."""
    steps = thinned(list(range(skipped, len(reports))), MOST_POINTS_IN_A_CURVE)
    return [(step + 1, number_in(reports[step])) for step in steps]


def search_data(experiment: Experiment, ranked: list[TrialRecord]) -> dict[str, Any]:
    """All of it at once. The dashboard sends the same parts as they change."""
    objective, columns, clock = experiment.objective, Columns(), Clock.of(experiment)
    ids = experiment.ids_with_curves()
    having = [trial for trial in ranked if trial.id in ids]
    curves = experiment.curves_of(thinned(having, MOST_CURVES))
    return {
        "trials": [row_of(trial, objective, columns, clock) for trial in ranked],
        "columns": columns.described(experiment.space),
        "aims": aims_of(objective, experiment.front()),
        "curves": {id_: points_of(ys) for id_, ys in curves.items() if any(map(math.isfinite, ys))},
        "withCurves": len(having),
    }
