"""Checks the tuner's and the assessor's arguments, alone and against a search space."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from trialyard.core.errors import InputError, suggest
from trialyard.core.objective import DIRECTIONS, Objective, Requirement, listed
from trialyard.core.space import is_nested, is_number
from trialyard.search.constraints import EXAMPLE, Rule, read_rule
from trialyard.search.encoding import Point, UnitCube

Names = str | Sequence[str] | None  # of metrics, or limits on them
Problem = tuple[str, str]  # the argument, and what is wrong with it


def _is_list_of(value: Any, *kinds: type) -> bool:
    return isinstance(value, list | tuple) and all(isinstance(item, kinds) for item in value)


def problems_alone(arguments: dict[str, Any]) -> Iterator[Problem]:
    for name, value in arguments.items():
        if value is None:
            continue
        if name == "seed" and not (isinstance(value, int | np.integer) and value >= 0):
            yield name, f"must be a whole number from 0 up, not {value!r:.60}"
        elif name == "initial_points" and not _is_list_of(value, dict):
            yield name, f"must be a list of points, as in [{{lr: 0.01}}], not {value!r:.60}"
        elif name == "constraints" and not _is_list_of(value, list, tuple, dict):
            yield name, f"must be a list of rules, as in [{EXAMPLE}], not {value!r:.60}"
        elif name == "warm_start" and not (isinstance(value, str) or hasattr(value, "__fspath__")):
            yield name, f"must be an experiment's id or folder, in quotes, not {value!r:.60}"
        elif name in DIRECTIONS and not all(
            isinstance(x, str) and x.strip() for x in listed(value)
        ):
            yield name, f"must be a metric's name, or a list of them, not {value!r:.60}"
        elif name in DIRECTIONS and (twice := _named_twice(listed(value), arguments)):
            yield name, f"{twice!r} is a goal twice"
        elif name == "grace" and not (is_number(value) and 0 <= value <= 1):
            yield name, f"must be a share of a trial's length, from 0 to 1, not {value!r:.60}"
        elif name == "progress" and not (isinstance(value, str) and value.strip()):
            yield name, f"must be the name of a metric, not {value!r:.60}"
        elif name == "require":
            for text in listed(value):
                try:
                    Requirement.parse(text)
                except InputError as error:
                    yield name, str(error)


def _named_twice(names: list[str], arguments: dict[str, Any]) -> str | None:
    every = [name for direction in DIRECTIONS for name in listed(arguments.get(direction))]
    return next((name for name in names if every.count(name) > 1), None)


def checked_objective(optimize_mode: Any, **arguments: Any) -> Objective:
    """Raises InputError if any argument is wrong."""
    if Objective.if_stated(optimize_mode) is None:
        hint = suggest(optimize_mode, DIRECTIONS)
        raise InputError(f"optimize_mode: unknown {optimize_mode!r:.60}; {hint}")
    for name, problem in problems_alone(arguments):
        raise InputError(f"{name}: {problem}")
    objective = Objective.of_arguments({"optimize_mode": optimize_mode, **arguments})
    assert objective
    return objective


def read_rules(
    constraints: list[Any], cube: UnitCube, strict: bool
) -> tuple[list[Rule], list[Problem]]:
    rules, problems = [], []
    for number, rule in enumerate(constraints):
        try:
            rules.append(read_rule(rule, cube, strict))
        except InputError as error:
            problems.append((f"constraints[{number}]", str(error)))
    return rules, problems


def why_outside(point: Point, cube: UnitCube) -> str | None:
    """Why an initial point, which may leave parameters out, is not in the space."""
    for name, value in point.items():
        if (row := cube.row({name: value}, cube.middle)) is None:
            return f"{name}: {value!r:.60} is outside the space"
        if problem := _unknown_name({name: value}, cube.points(row[None])[0]):
            return problem
    return None


def _unknown_name(given: Point, whole: Point) -> str | None:
    for name, value in given.items():
        if name not in whole:
            return f"the space has no parameter {name!r:.60}; {suggest(name, map(str, whole))}"
        if is_nested(value) and (problem := _unknown_name(value, whole[name])):
            return problem
    return None
