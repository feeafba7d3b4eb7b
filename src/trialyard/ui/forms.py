"""Parameters and spaces to edit. They travel as text, since JavaScript turns 1.0 into 1."""

import json
import math
from collections.abc import Callable, Iterator
from itertools import groupby
from typing import Any

from trialyard.core.errors import InputError
from trialyard.core.space import (
    Choice,
    Distribution,
    Keys,
    Numeric,
    as_in_space,
    condition_of,
    contains,
    is_active,
    is_alike,
    is_nested,
    is_number,
    parse,
    point_key,
    without_inactive,
)
from trialyard.core.text import brief, literal
from trialyard.report.charts import describe_range, ranges_in


def fields_of(space: dict[str, Any], start: dict[str, Any]) -> list[dict[str, Any]]:
    """Return a form's field for each of the space's top names, filled in from `start`.

    A plain choice has `options`, and a group has `isNested`. A `warning` tells where `start` does
    not fit the space, which may have changed since.
    """
    fields = []
    for name, spec in space.items():
        ranges, distribution = list(ranges_in(spec)), parse(spec)
        value = as_in_space(spec, start[name]) if name in start else _example(spec)
        hint = "\n".join(_hint(*group) for group in groupby(ranges, key=lambda one: one[2]))
        field: dict[str, Any] = {"name": name, "text": _text(value), "hint": hint}
        if isinstance(distribution, Choice) and len(ranges) == 1:
            field |= _menu(distribution.options, value)
            field["hint"] = ranges[0][2] if condition_of(spec) else ""
        elif isinstance(value, dict):
            field |= {"text": as_lines(value), "isNested": True}
        if problems := list(_problems(spec, value, name)):
            field["warning"] = " ".join(problems)
        elif start and name not in start:
            field["warning"] = f"That trial had no {name}, so this is only an example."
        fields.append(field)
    return fields


def _menu(options: list[Any], value: Any) -> dict[str, Any]:
    """Return a choice's menu. A value that has left the space stays in it, to be refused."""
    menu = [[_text(option), literal(option)] for option in options]
    if same := [option for option in options if point_key(option) == point_key(value)]:
        return {"options": menu, "text": _text(same[0])}
    return {"options": [[_text(value), f"{literal(value)} (not in the space)"], *menu]}


def with_edits(
    current: dict[str, Any],
    opened: dict[str, Any],
    edited: dict[str, Any],
    title_of: Callable[[str], str] = str,
) -> dict[str, Any]:
    """Return the current values with the edits that a form has made since it was `opened`.

    What somebody else has changed meanwhile stays. If both have changed a value, it is refused.
    """
    merged = {}
    for name in dict.fromkeys([*edited, *current]):
        now, first, own = (
            point_key(one[name]) if name in one else None for one in (current, opened, edited)
        )
        if own != first and now not in (first, own):
            raise InputError(
                f"{title_of(name)} has been changed since this form was opened. "
                "Open the form again to see its new value."
            )
        if name in (source := current if own == first else edited):
            merged[name] = source[name]
    return merged


def parameters_from(texts: dict[str, str], space: dict[str, Any]) -> dict[str, Any]:
    """Read a form's texts as a point of the space, or raise InputError."""
    point = {}
    for name, text in texts.items():
        try:
            point[name] = json.loads(text)
        except (ValueError, RecursionError) as error:
            if text.lstrip().startswith("{"):
                raise InputError(f"{name} is not JSON: {error}") from None
            point[name] = _as_number(text)
    point = without_inactive(space, point)
    if problems := list(_problems(space, point, "")):
        raise InputError("\n".join(problems))
    return dict(as_in_space(space, point))


def as_lines(values: dict[str, Any]) -> str:
    """Format a dictionary as JSON, with a line for each name."""
    lines = (f"  {_text(name)}: {_text(value)}" for name, value in values.items())
    return "{\n" + ",\n".join(lines) + "\n}"


def _hint(option: str, ranges: Iterator[tuple[Keys, Distribution, str]]) -> str:
    """Describe the parameters of one option of a nested choice."""
    parts = (f"{'.'.join(keys)} ({_allowed(x)})" if keys else _allowed(x) for keys, x, _ in ranges)
    return f"{option}: " * bool(option) + ", ".join(parts)


def _allowed(distribution: Distribution) -> str:
    """Describe a range or a choice, with its step."""
    text = describe_range(distribution)
    if isinstance(distribution, Choice) or not distribution.step:
        return text
    is_counting = distribution.is_whole and distribution.step == 1
    return (
        f"{text}, {'whole numbers' if is_counting else f'in steps of {brief(distribution.step)}'}"
    )


def _text(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)


def _as_number(text: str) -> Any:
    """Read a number such as .5, which people write and JSON lacks."""
    try:
        return float(text)
    except ValueError:
        return text


def _example(spec: Any) -> Any:
    distribution = parse(spec)
    if isinstance(distribution, Choice):
        return _example(distribution.options[0])
    if distribution:
        return (distribution.step or 1) if "normal" in distribution.kind else distribution.bounds[0]
    return {key: _example(one) for key, one in spec.items()} if isinstance(spec, dict) else spec


def _problems(spec: Any, value: Any, name: str) -> Iterator[str]:
    distribution = parse(spec)
    if isinstance(distribution, Choice) and isinstance(value, dict):
        groups = [one for one in distribution.options if isinstance(one, dict)]
        groups = distribution.groups_named(value) if is_nested(value) else groups
        if groups:
            yield from min((list(_problems(group, value, name)) for group in groups), key=len)
            return
    if not distribution and isinstance(spec, dict) and isinstance(value, dict):
        prefix = f"{name}." if name else ""
        yield from (f"{prefix}{key} is not in the space." for key in value if key not in spec)
        for key, inner in spec.items():
            if key in value:
                yield from _problems(inner, value[key], f"{prefix}{key}")
            elif is_active(spec, key, value):
                yield f"{prefix}{key} is missing."
    elif isinstance(distribution, Numeric):
        yield from _number_problems(distribution, value, name)
    elif not any(
        _is_option(one, value) for one in (distribution.options if distribution else [spec])
    ):
        allowed = _allowed(distribution) if distribution else _text(spec)
        yield f"{name} = {literal(value)} is outside the space, which has {allowed}."


def _is_option(option: Any, value: Any) -> bool:
    """Return whether a value is this option. To `contains`, true is 1."""
    return contains(option, value) if parse(option) else is_alike(option, value)


def _number_problems(distribution: Numeric, value: Any, name: str) -> Iterator[str]:
    if not is_number(value) or (isinstance(value, float) and math.isnan(value)):
        typed = f"not {_text(value)}" if value != "" else "and is empty"
        has_comma = isinstance(value, str) and is_number(_as_number(value.replace(",", ".")))
        advice = " Write it with a point, and no comma." * has_comma
        yield f"{name} must be a number, {typed}.{advice}"
    elif distribution.is_whole and value % 1 > 0:
        yield f"{name} must be a whole number, not {value}."
    elif not distribution.contains(value):
        yield f"{name} = {literal(value)} is outside the space, which has {_allowed(distribution)}."
    elif not distribution.is_on_step(value):
        yield f"{name} = {value} is no multiple of its step, which is {distribution.step}."
