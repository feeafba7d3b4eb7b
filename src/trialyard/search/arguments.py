"""Reads and checks the tuner's and the assessor's arguments, alone and against a search space.

A constraint is `[left, comparison, right]`, or `{if: rule, then: rule}`, and is never evaluated as
code. One about a parameter that a point lacks, such as one of another nested option, does not apply
to that point.
"""

import math
import operator
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from trialyard.core.errors import InputError, suggest
from trialyard.core.objective import DIRECTIONS, Objective, Requirement, listed
from trialyard.core.space import is_nested, is_number
from trialyard.search.encoding import Categories, Column, Point, UnitCube, value_at

Names = str | Sequence[str] | None  # of metrics, or limits on them
Problem = tuple[str, str]  # the argument, and what is wrong with it
Term = Callable[[Point], Any]
Rule = Callable[[Point], bool]

EXAMPLE = '[min_lr, "<", lr]'
LARGEST = 1e100
TOTALS: dict[str, Callable[[list[float]], float]] = {"sum": sum, "product": math.prod}


def _is_multiple(value: float, factor: float) -> bool:
    return math.isclose(value, round(value / factor, 0) * factor) if factor else value == 0


NUMERIC = {
    "<": operator.lt,
    "<=": lambda left, right: left <= right or math.isclose(left, right),  # 0.1 + 0.2 <= 0.3
    ">": operator.gt,
    ">=": lambda left, right: left >= right or math.isclose(left, right),
    "multiple of": _is_multiple,
}
COMPARISONS = [*NUMERIC, "==", "!=", "in", "not in"]


def _is_list_of(value: Any, *kinds: type) -> bool:
    return isinstance(value, list | tuple) and all(isinstance(item, kinds) for item in value)


def problems_alone(arguments: dict[str, Any]) -> Iterator[Problem]:
    """Yield what is wrong with the arguments whatever the search space."""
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
    """Return the objective that the arguments state. Raise InputError if any is wrong."""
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
    """Return the constraints that can be read as tests of points, and the others' problems."""
    rules, problems = [], []
    for number, rule in enumerate(constraints):
        try:
            rules.append(read_rule(rule, cube, strict))
        except InputError as error:
            problems.append((f"constraints[{number}]", str(error)))
    return rules, problems


def why_outside(point: Point, cube: UnitCube) -> str | None:
    """Say why an initial point, which may omit parameters, is not in the space, if it is not."""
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


def read_rule(rule: Any, cube: UnitCube, strict: bool) -> Rule:
    """Return a test of points. Raise InputError if the rule is malformed or misfits the space.

    Unless `strict`, it may name options that the space lacks, as it will after an edit.
    """
    test = _read(rule, cube, strict)

    def holds(point: Point) -> bool:
        try:
            return test(point)
        except LookupError:
            return True

    return holds


def _read(rule: Any, cube: UnitCube, strict: bool) -> Rule:
    if isinstance(rule, dict) and rule.keys() == {"if", "then"}:
        condition, consequence = (_read(rule[part], cube, strict) for part in ("if", "then"))
        return lambda point: not condition(point) or consequence(point)
    if not isinstance(rule, list | tuple) or len(rule) != 3:
        raise InputError(
            f"must be a list like {EXAMPLE}, or have `if` and `then`, not {rule!r:.60}"
        )
    left, comparison, right = rule
    if comparison not in COMPARISONS:
        raise InputError(f"unknown comparison {comparison!r}; use one of {', '.join(COMPARISONS)}")
    if comparison in NUMERIC:
        first, second, compare = _number(left, cube), _number(right, cube), NUMERIC[comparison]
        return lambda point: compare(first(point), second(point))
    if "in" not in comparison:
        right = [right]
    elif not isinstance(right, list):
        raise InputError(f"{comparison!r} needs a list on its right, not {right!r:.60}")
    subject = _parameter(left, cube) if isinstance(left, str) else _number(left, cube)
    others = [_compared_with(left, other, cube, strict) for other in right]
    wanted = comparison in ("==", "in")
    return lambda point: any(_equal(subject(point), other(point)) for other in others) == wanted


def _equal(left: Any, right: Any) -> bool:
    return math.isclose(left, right) if is_number(left) and is_number(right) else left == right


def _columns(name: Any, cube: UnitCube) -> list[Column]:
    return [column for column in cube.columns if column.name == name]


def _options(name: Any, cube: UnitCube) -> list[Any]:
    choices = [c.dimension for c in _columns(name, cube) if isinstance(c.dimension, Categories)]
    return [_plain(option) for choice in choices for option in choice.options]


def _plain(value: Any) -> Any:
    return value["_name"] if is_nested(value) else value


def _parameter(name: str, cube: UnitCube) -> Term:
    if not (columns := _columns(name, cube)):
        hint = suggest(name, (column.name for column in cube.columns))
        raise InputError(f"the space has no parameter {name!r:.60}; {hint}")
    return lambda point: _plain(value_at(point, columns[0].path))


def _number(term: Any, cube: UnitCube) -> Term:
    if is_number(term) and abs(term) < LARGEST:
        return lambda _: float(term)
    if isinstance(term, str):
        if not all(map(is_number, _options(term, cube))):
            raise InputError(f"{term} is not always a number; compare it with ==, != or in")
        return _parameter(term, cube)
    if isinstance(term, dict) and len(term) == 1:
        [(name, parts)] = term.items()
        if name in TOTALS and isinstance(parts, list) and parts:
            terms = [_number(part, cube) for part in parts]
            return lambda point: TOTALS[name]([part(point) for part in terms])
    raise InputError(f"{term!r:.60} is no parameter, number, {{sum: [...]}} or {{product: [...]}}")


def _compared_with(left: Any, term: Any, cube: UnitCube, strict: bool) -> Term:
    """Read the right side. Text is an option of the left side, or else a parameter's name."""
    options = _options(left, cube)
    if term in options:
        return lambda _: term
    if _columns(term, cube):
        return _parameter(term, cube)
    if options and not isinstance(term, dict):
        if not strict:
            return lambda _: term
        raise InputError(f"{left} has no option {term!r:.60}; {suggest(term, map(str, options))}")
    return _number(term, cube)
