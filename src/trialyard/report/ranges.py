"""The ranges that a search explored, and whether its best trial presses against one."""

import math
from collections.abc import Iterator
from typing import Any

from trialyard.core.space import SHAPES
from trialyard.report.axes import is_measurable
from trialyard.text import brief

EDGE = 0.05  # of a range's width


def specs_of(space: Any, point: Any, prefix: str = "") -> Iterator[tuple[str, str, list[Any]]]:
    """The dotted name, `_type` and `_value` of each parameter that led to `point`."""
    if not isinstance(space, dict) or not isinstance(point, dict):
        return
    for key, spec in space.items():
        if not isinstance(spec, dict) or key not in point:
            continue
        kind, values = spec.get("_type"), spec.get("_value")
        if kind not in list(SHAPES) or not isinstance(values, list):
            yield from specs_of(spec, point[key], f"{prefix}{key}.")
            continue
        yield f"{prefix}{key}", kind, values
        if isinstance(chosen := point[key], dict):
            for option in values:
                if isinstance(option, dict) and option.get("_name") == chosen.get("_name"):
                    yield from specs_of(option, chosen, f"{prefix}{key}.")


def bounds_of(kind: str, values: list[Any]) -> tuple[float, float] | None:
    """The least and the greatest value that a numeric parameter can take."""
    if "normal" in kind or len(values) < 2 or not all(map(is_measurable, values)):
        return None
    if kind == "choice":
        return min(values), max(values)
    return values[0], values[1] - (kind == "randint")


def describe(kind: str, values: list[Any]) -> str:
    if kind == "choice":
        names = [v.get("_name", v) if isinstance(v, dict) else v for v in values]
        return ", ".join(map(brief, names[:12])) + (", ..." if len(names) > 12 else "")
    if bounds := bounds_of(kind, values):
        return f"{brief(bounds[0])} to {brief(bounds[1])}{', log scale' if 'log' in kind else ''}"
    return f"{kind}({', '.join(map(brief, values))})"


def edge_of(kind: str, values: list[Any], value: Any) -> str | None:
    """`lower` or `upper` if the value lies on that edge of its range."""
    bounds = bounds_of(kind, values)
    if not bounds or not is_measurable(value) or bounds[0] >= bounds[1]:
        return None
    low, high = bounds
    if kind == "choice":  # of two options, each is an end
        return {low: "lower", high: "upper"}.get(value) if len(set(values)) > 2 else None
    if kind.startswith("q") and len(values) == 3 and values[2] > 0:
        # Values are rounded to the step and then clipped, so they may never reach a bound.
        step = values[2]
        low, high = (min(max(round(end / step, 0) * step, low), high) for end in bounds)
    if low >= high or (kind == "randint" and high - low < 2):
        return None
    if "log" in kind and min(low, value) > 0:
        low, high, value = map(math.log, (low, high, value))
    position = (value - low) / (high - low)
    return "lower" if position <= EDGE else "upper" if position >= 1 - EDGE else None
