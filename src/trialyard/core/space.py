"""Points of an NNI search space."""

import copy
import json
import sys
from collections.abc import Iterator
from typing import Any

from trialyard.core.distributions import Choice, Distribution, Numeric, is_number, parse

Keys = tuple[str, ...]  # those that lead to a value in nested dictionaries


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


def is_alike(one: Any, other: Any) -> bool:
    """Whether two values are equal when all their numbers are floats, as in JavaScript."""
    if is_number(one) and is_number(other):
        fit_floats = max(abs(one), abs(other)) <= sys.float_info.max
        return bool(float(one) == float(other) if fit_floats else one == other)
    if isinstance(one, dict) and isinstance(other, dict):
        return one.keys() == other.keys() and all(is_alike(one[key], other[key]) for key in one)
    if isinstance(one, list) and isinstance(other, list):
        return len(one) == len(other) and all(map(is_alike, one, other))
    return type(one) is type(other) and isinstance(one, str | bool | None) and one == other


def as_in_space(space: Any, point: Any) -> Any:
    """The point, with each option as the space writes it, and an `int` wherever a range's bounds
    and step are whole."""
    distribution = parse(space)
    if isinstance(distribution, Numeric):
        is_whole = distribution.is_whole and is_number(point) and point % 1 == 0
        return int(point) if is_whole else point
    options = distribution.options if distribution else [space]
    if alike := [option for option in options if is_alike(option, point)]:
        return point if point_key(point) in map(point_key, alike) else copy.deepcopy(alike[0])
    if distribution:
        space = next(iter(distribution.groups_named(point)), None)
    if isinstance(space, dict) and isinstance(point, dict):
        return {key: as_in_space(space.get(key), value) for key, value in point.items()}
    return point


def has_one_point(space: Any) -> bool:
    distribution = parse(space)
    if isinstance(distribution, Numeric):
        return distribution.bounds[0] == distribution.bounds[1]
    if distribution:
        options = distribution.options
        return len(set(map(point_key, options))) == 1 and has_one_point(options[0])
    return not isinstance(space, dict) or all(map(has_one_point, space.values()))


def distributions_of(
    space: Any, point: Any, keys: Keys = ()
) -> Iterator[tuple[Keys, Distribution]]:
    """The place and the distribution of each parameter that led to the point."""
    groups = [space]
    if distribution := parse(space):
        yield keys, distribution
        groups = distribution.options if isinstance(distribution, Choice) else []
    for group in groups if isinstance(point, dict) else []:
        if isinstance(group, dict) and group.get("_name") == point.get("_name"):
            for key in (key for key in group if key in point):
                yield from distributions_of(group[key], point[key], (*keys, key))


def point_key(point: Any) -> str:
    """Text that is the same for equal points. 1, 1.0, true and "1" are four values."""
    return json.dumps(json.loads(json.dumps(point, default=str)), sort_keys=True)


def overlaid(point: Any, given: Any) -> Any:
    """The point, with the values of a partial point in place of its own."""
    if not (isinstance(point, dict) and isinstance(given, dict)):
        return given
    return point | {key: overlaid(point.get(key), value) for key, value in given.items()}


def choice(*options: Any) -> dict[str, Any]:
    return {"_type": "choice", "_value": list(options)}


def log_range(low: float, high: float) -> dict[str, Any]:
    return {"_type": "loguniform", "_value": [low, high]}
