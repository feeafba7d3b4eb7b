"""Rules between parameters, read from plain lists and dictionaries. Nothing is evaluated as code.

A rule is `[left, comparison, right]`, or `{if: rule, then: rule}`. A rule about a parameter that a
point lacks, such as one of another nested option, does not apply to that point.
"""

import math
import operator
from collections.abc import Callable
from typing import Any

from trialyard.core.errors import InputError, suggest
from trialyard.core.space import is_nested, is_number
from trialyard.search.dimensions import Categories
from trialyard.search.encoding import Column, Point, UnitCube, value_at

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


def read_rule(rule: Any, cube: UnitCube, strict: bool) -> Rule:
    """A test of points. Raises InputError if the rule is malformed or does not fit the space.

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
    """Text is one of the left side's options if it can be, and else a parameter's name."""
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
