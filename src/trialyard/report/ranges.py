"""The ranges that a search explored, and whether its best trial presses against one."""

import math
from collections.abc import Iterator
from typing import Any

from trialyard.core.space import Choice, Distribution, Keys, Normal, RandInt, is_number, parse
from trialyard.core.text import brief, literal

EDGE = 0.05  # of a range's width


def is_measurable(value: Any) -> bool:
    """A number that sums and differences leave finite."""
    return is_number(value) and abs(value) < 1e300


def ranges_in(
    space: Any, keys: Keys = (), option: str = ""
) -> Iterator[tuple[Keys, Distribution, str]]:
    """Each parameter's place and distribution, and the nested option that it belongs to."""
    groups = [space]
    if distribution := parse(space):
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
    if isinstance(distribution, Choice):
        names = [v.get("_name", v) if isinstance(v, dict) else v for v in distribution.options]
        return ", ".join(map(literal, names[:12])) + (", ..." if len(names) > 12 else "")
    if _is_bounded(distribution):
        return " to ".join(map(brief, distribution.bounds)) + ", log scale" * distribution.log
    return f"{distribution.kind}({', '.join(map(brief, distribution.numbers))})"


def edge_of(distribution: Distribution, value: Any) -> str | None:
    """`lower` or `upper` if the value lies on that edge of its range."""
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
