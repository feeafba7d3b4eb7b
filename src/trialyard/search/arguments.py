"""Checks the tuner's and the assessor's arguments, alone and against a search space."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from trialyard.core.objective import DIRECTIONS
from trialyard.errors import InputError, suggest
from trialyard.search.constraints import EXAMPLE, Rule, read_rule
from trialyard.search.cube import Cube, Point
from trialyard.search.dimensions import is_nested

Problem = tuple[str, str]  # the argument, and what is wrong with it


def _is_list_of(value: Any, *kinds: type) -> bool:
    return isinstance(value, list | tuple) and all(isinstance(item, kinds) for item in value)


def problems_alone(arguments: dict[str, Any]) -> Iterator[Problem]:
    for name, value in arguments.items():
        if name == "optimize_mode" and value not in DIRECTIONS:
            yield name, f"unknown {value!r:.60}; {suggest(value, DIRECTIONS)}"
        elif value is None:
            continue
        elif name == "seed" and not (isinstance(value, int | np.integer) and value >= 0):
            yield name, f"must be a whole number from 0 up, not {value!r:.60}"
        elif name == "initial_points" and not _is_list_of(value, dict):
            yield name, f"must be a list of points, as in [{{lr: 0.01}}], not {value!r:.60}"
        elif name == "constraints" and not _is_list_of(value, list, tuple, dict):
            yield name, f"must be a list of rules, as in [{EXAMPLE}], not {value!r:.60}"
        elif name == "warm_start" and not (isinstance(value, str) or hasattr(value, "__fspath__")):
            yield name, f"must be an experiment's id or folder, in quotes, not {value!r:.60}"


def require_sound(**arguments: Any) -> None:
    for name, problem in problems_alone(arguments):
        raise InputError(f"{name}: {problem}")


def read_rules(
    constraints: list[Any], cube: Cube, strict: bool
) -> tuple[list[Rule], list[Problem]]:
    rules, problems = [], []
    for number, rule in enumerate(constraints):
        try:
            rules.append(read_rule(rule, cube, strict))
        except InputError as error:
            problems.append((f"constraints[{number}]", str(error)))
    return rules, problems


def why_outside(point: Point, cube: Cube) -> str | None:
    """Why a starting point, which may leave parameters out, is not in the space."""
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
