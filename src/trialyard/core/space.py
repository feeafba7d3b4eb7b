"""Points of an NNI search space."""

import json
import math
from typing import Any

# What each `_type` expects as its `_value`.
SHAPES = {
    "choice": ("option", "..."),
    "randint": ("low", "high"),
    "uniform": ("low", "high"),
    "quniform": ("low", "high", "step"),
    "loguniform": ("low", "high"),
    "qloguniform": ("low", "high", "step"),
    "normal": ("mean", "sigma"),
    "qnormal": ("mean", "sigma", "step"),
    "lognormal": ("mean", "sigma"),
    "qlognormal": ("mean", "sigma", "step"),
}


def is_number(value: Any) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool)


def kind_of(spec: Any) -> str | None:
    """The `_type` of a well-formed parameter; None for a group, a constant or a custom format."""
    if isinstance(spec, dict) and isinstance(spec.get("_value"), list):
        return spec["_type"] if spec.get("_type") in list(SHAPES) else None
    return None


def contains(space: Any, point: Any) -> bool:
    """Whether the space could have produced the point. Keys that it lacks are ignored."""
    kind = kind_of(space)
    if kind is None:
        if isinstance(space, dict) and isinstance(point, dict):
            return all(key in point and contains(spec, point[key]) for key, spec in space.items())
        if isinstance(space, list) and isinstance(point, list):
            return len(space) == len(point) and all(map(contains, space, point))
        return bool(space == point)
    if kind == "choice":
        return any(contains(option, point) for option in space["_value"])
    if not is_number(point) or not math.isfinite(point) or ("log" in kind and point <= 0):
        return False
    if "normal" in kind:
        return True
    low, high = map(float, space["_value"][:2])
    if kind == "randint":
        return low <= point < high and point == int(point)
    return low <= point <= high or math.isclose(point, low) or math.isclose(point, high)


def with_whole_numbers(space: Any, point: Any) -> Any:
    """The point, with an `int` wherever the space's bounds and step are whole."""
    kind = kind_of(space)
    if kind == "choice" and isinstance(point, dict):
        named = (o for o in space["_value"] if isinstance(o, dict) and "_name" in o)
        space = next((option for option in named if option["_name"] == point.get("_name")), None)
    elif kind and kind.startswith("q") and is_number(point):
        grid = space["_value"][2:] if "normal" in kind else space["_value"]
        whole = all(is_number(number) and number % 1 == 0 for number in [*grid, point])
        return int(point) if whole else point
    if isinstance(space, dict) and isinstance(point, dict):
        return {key: with_whole_numbers(space.get(key), value) for key, value in point.items()}
    return point


def point_key(point: Any) -> str:
    """Text that is the same for equal points, whether a number is written 64 or 64.0."""
    floats = json.loads(json.dumps(point, default=str), parse_int=float)
    return json.dumps(floats, sort_keys=True)


def overlaid(point: Any, given: Any) -> Any:
    """The point, with the values of a partial point in place of its own."""
    if not (isinstance(point, dict) and isinstance(given, dict)):
        return given
    return point | {key: overlaid(point.get(key), value) for key, value in given.items()}
