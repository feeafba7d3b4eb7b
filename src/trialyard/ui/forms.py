"""Parameters and spaces to edit. They travel as text, since JavaScript turns 1.0 into 1."""

import json
from collections.abc import Iterator
from itertools import groupby
from typing import Any

from trialyard.core.errors import InputError
from trialyard.core.space import (
    Choice,
    Distribution,
    Keys,
    Numeric,
    as_in_space,
    contains,
    is_active,
    is_nested,
    parse,
    without_inactive,
)
from trialyard.core.text import literal
from trialyard.report.charts import describe_range, ranges_in


def fields_of(space: dict[str, Any], start: dict[str, Any]) -> list[dict[str, Any]]:
    """Return a form's field for each of the space's top names, filled in from `start`.

    A plain choice has `options`, and a group has `isNested`.
    """
    fields = []
    for name, spec in space.items():
        ranges, distribution = list(ranges_in(spec)), parse(spec)
        value = start[name] if name in start else _example(spec)
        hint = "\n".join(_hint(*group) for group in groupby(ranges, key=lambda one: one[2]))
        field: dict[str, Any] = {"name": name, "text": _text(value), "hint": hint}
        if isinstance(distribution, Choice) and len(ranges) == 1:
            field["options"] = [[_text(option), literal(option)] for option in distribution.options]
        elif isinstance(value, dict):
            field |= {"text": as_lines(value), "isNested": True}
        fields.append(field)
    return fields


def parameters_from(texts: dict[str, str], space: dict[str, Any]) -> dict[str, Any]:
    """Read a form's texts as a point of the space, or raise InputError."""
    point = {}
    for name, text in texts.items():
        try:
            point[name] = json.loads(text)
        except (ValueError, RecursionError):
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
    parts = (
        f"{'.'.join(keys)} ({describe_range(x)})" if keys else describe_range(x)
        for keys, x, _ in ranges
    )
    return f"{option}: " * bool(option) + ", ".join(parts)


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
        return 1 if "normal" in distribution.kind else distribution.bounds[0]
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
    elif not contains(spec, value):
        allowed = describe_range(distribution) if distribution else _text(spec)
        whole = ", whole numbers" * (isinstance(distribution, Numeric) and distribution.is_whole)
        yield f"{name} = {literal(value)} is outside the space, which has {allowed}{whole}."
