"""What ties the parameters of a space together: conditions, followers and starting points."""

import graphlib
import math
import operator
import re
from collections.abc import Iterable, Mapping
from decimal import Decimal
from typing import Any, NamedTuple

from trialyard.core.errors import InputError, suggest
from trialyard.core.space import (
    CONDITION,
    Choice,
    condition_of,
    is_number,
    parse,
    point_key,
    values_of,
    without_inactive,
)
from trialyard.sweep.distributions import NUMBER, Condition, Parameter, read_option

PLACEHOLDERS = ("seed", "trial_dir", "config")  # which are filled in, and follow no parameter
MOST_VALUES = 1000  # of a parameter that a condition names

_FOLLOWER = re.compile(rf"\{{([A-Za-z_][\w.@/-]*)\}}(?: *(\*|//|/) *({NUMBER}))?", re.ASCII)
_ORDERS = {"<": operator.lt, "<=": operator.le, ">": operator.gt, ">=": operator.ge}
_ARITHMETIC = {"*": operator.mul, "/": operator.truediv, "//": operator.floordiv}


class Follower(NamedTuple):
    """A value that follows a parameter, as in `{lr}`, `{lr}/10` or `{max-iters}//20`."""

    name: str
    operation: str | None
    operand: str | None

    @classmethod
    def read(cls, text: object) -> "Follower | None":
        """Return the follower that a whole text is, if it is one."""
        found = _FOLLOWER.fullmatch(text) if isinstance(text, str) else None
        return cls(found[1], found[2], found[3]) if found and found[1] not in PLACEHOLDERS else None

    def check(self, specs: Mapping[str, Any]) -> None:
        """Raise InputError unless every trial of this space can compute the value."""
        if self.name not in specs:
            raise _unknown(self.name, specs)
        if not self.operation:
            return
        followed = parse(specs[self.name])
        if isinstance(followed, Choice) and not all(map(is_number, followed.options)):
            raise InputError(f"{self.name} is not always a number")
        if self.operation != "*" and not Decimal(self.operand or 0):
            raise InputError("it divides by zero")

    def value(self, followed: Any) -> Any:
        """Compute the value. Its type is as in Python, except that `//` always gives an int."""
        if not self.operation:
            return followed
        operand = read_option(self.operand or "")[0]
        # In decimals, so that 0.3 / 3 is 0.1.
        one, other = Decimal(repr(followed)), Decimal(repr(operand))
        if self.operation == "//":
            return math.floor(one / other)
        is_whole = self.operation == "*" and type(followed) is type(operand) is int
        return (int if is_whole else float)(_ARITHMETIC[self.operation](one, other))


def _unknown(name: str, known: Iterable[str]) -> InputError:
    return InputError(f"no tuned parameter is named {name}; {suggest(name, known)}")


def space_of(parameters: Mapping[str, Parameter]) -> dict[str, Any]:
    """Return the space in NNI's form, with each parameter after the one that it depends on."""
    space = {name: dict(parameter.spec) for name, parameter in parameters.items()}
    parents: dict[str, list[str]] = {}
    for name, parameter in parameters.items():
        if condition := parameter.condition:
            try:
                space[name][CONDITION] = {condition.name: _values_meeting(condition, parameters)}
            except InputError as error:
                raise InputError(f"{name}, `if {condition}`: {error}") from None
            parents[name] = [condition.name]
    try:
        dependent = list(graphlib.TopologicalSorter(parents).static_order())
    except graphlib.CycleError as error:
        raise InputError(f"the conditions form a circle: {' needs '.join(error.args[1])}") from None
    return {name: space[name] for name in [*(n for n in space if n not in parents), *dependent]}


def _values_meeting(condition: Condition, parameters: Mapping[str, Parameter]) -> list[Any]:
    """Return the values of the condition's parameter for which it holds."""
    if not (parent := parameters.get(condition.name)):
        raise _unknown(condition.name, parameters)
    values = _all_values(condition.name, parent)
    if compare := _ORDERS.get(condition.comparison):
        bound = read_option(",".join(condition.values))[0]
        if not all(map(is_number, [bound, *values])):
            raise InputError(f"{condition.comparison} compares only numbers")
        meeting = [value for value in values if compare(value, bound)]
    else:
        named = {point_key(_value_named(text, condition.name, parent)) for text in condition.values}
        is_wanted = condition.comparison != "!="
        meeting = [value for value in values if (point_key(value) in named) == is_wanted]
    if not meeting:
        raise InputError(f"no value of {condition.name} meets that")
    return meeting


def _all_values(name: str, parameter: Parameter) -> list[Any]:
    if values := values_of(parse(parameter.spec), MOST_VALUES):
        return values
    raise InputError(f"{name} must be a plain choice, or up to {MOST_VALUES:,} whole numbers")


def _value_named(text: str, name: str, parameter: Parameter) -> Any:
    """Return the value of a parameter that a text names, as it was typed or else by its value."""
    value, bare = read_option(text)
    values = _all_values(name, parameter)
    typed = [one for one in values if parameter.text_of(one) == bare]
    if found := typed or [one for one in values if one == value]:
        return found[0]
    raise InputError(f"{name} is never {bare}; {suggest(bare, map(parameter.text_of, values))}")


def starting_points(
    parameters: Mapping[str, Parameter], space: Mapping[str, Any]
) -> list[dict[str, Any]]:
    """Return the points to try first. Lists of `start=` go together, and one value joins all."""
    starts = {name: parameter.start for name, parameter in parameters.items() if parameter.start}
    counts = {name: len(values) for name, values in starts.items() if len(values) > 1}
    if len(set(counts.values())) > 1:
        listed = ", ".join(f"{count} for {name}" for name, count in counts.items())
        raise InputError(f"the lists of start= must be equally long, and there are {listed}")
    points = [
        in_context({name: values[place % len(values)] for name, values in starts.items()}, space)
        for place in range(max(map(len, starts.values()), default=0))
    ]
    if unused := [name for name in starts if not any(name in point for point in points)]:
        raise InputError(f"start= of {unused[0]} would never run, as no start meets its condition")
    return points


def in_context(point: Mapping[str, Any], space: Mapping[str, Any]) -> dict[str, Any]:
    """Return a partial point with the options that its values need, and without inactive values."""
    whole = dict(point)
    for name in reversed(list(space)):
        if name in whole and (condition := condition_of(space[name])):
            whole.setdefault(condition[0], condition[1][0])
    return without_inactive(space, whole)
