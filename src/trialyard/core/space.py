"""Points of an NNI search space."""

import json
from collections.abc import Iterator
from typing import Any

from trialyard.core.distributions import Choice, Distribution, is_number, parse


def contains(space: Any, point: Any) -> bool:
    """Whether the point lies in the space. Keys that the space lacks are ignored."""
    distribution = parse(space)
    if isinstance(distribution, Choice):
        return any(contains(option, point) for option in distribution.options)
    if distribution:
        return distribution.contains(point)
    if isinstance(space, dict) and isinstance(point, dict):
        return all(key in point and contains(spec, point[key]) for key, spec in space.items())
    if isinstance(space, list) and isinstance(point, list):
        return len(space) == len(point) and all(map(contains, space, point))
    return bool(space == point)


def with_whole_numbers(space: Any, point: Any) -> Any:
    """The point, with an `int` wherever the space's bounds and step are whole."""
    distribution = parse(space)
    if isinstance(distribution, Choice):
        space = next(iter(distribution.groups_named(point)), None)
    elif distribution and distribution.is_whole and is_number(point) and point % 1 == 0:
        return int(point)
    if isinstance(space, dict) and isinstance(point, dict):
        return {key: with_whole_numbers(space.get(key), value) for key, value in point.items()}
    return point


def distributions_of(space: Any, point: Any, name: str = "") -> Iterator[tuple[str, Distribution]]:
    """The dotted name and the distribution of each parameter that led to the point."""
    groups = [space]
    if distribution := parse(space):
        yield name, distribution
        groups = distribution.options if isinstance(distribution, Choice) else []
    for group in groups if isinstance(point, dict) else []:
        if isinstance(group, dict) and group.get("_name") == point.get("_name"):
            for key in (key for key in group if key in point):
                yield from distributions_of(
                    group[key], point[key], f"{name}.{key}" if name else key
                )


def point_key(point: Any) -> str:
    """Text that is the same for equal points, whether a number is written 64 or 64.0."""
    floats = json.loads(json.dumps(point, default=str), parse_int=float)
    return json.dumps(floats, sort_keys=True)


def overlaid(point: Any, given: Any) -> Any:
    """The point, with the values of a partial point in place of its own."""
    if not (isinstance(point, dict) and isinstance(given, dict)):
        return given
    return point | {key: overlaid(point.get(key), value) for key, value in given.items()}
