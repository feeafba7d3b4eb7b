"""Search spaces and their points. This is the only reader of NNI's `{_type, _value}` form."""

import contextlib
import copy
import json
import math
import sys
from collections.abc import Iterator, Mapping
from dataclasses import KW_ONLY, dataclass
from typing import Any

from trialyard.core.errors import suggest

EXAMPLE = '{"_type": "choice", "_value": [16, 32]}'
# A key of our own beside `_type`. With `{"optimizer": ["sgd"]}`, only those trials have the
# parameter whose `optimizer` is one of the listed values.
CONDITION = "_if"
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
    """Return whether a value is an int or a float, and no bool."""
    return isinstance(value, int | float) and not isinstance(value, bool)


def is_nested(option: Any) -> bool:
    """Return whether an option is a named group, which may have parameters of its own."""
    return isinstance(option, dict) and "_name" in option


@dataclass(frozen=True)
class Choice:
    """A categorical parameter."""

    options: list[Any]  # each a constant, or a search space of its own
    kind = "choice"

    @property
    def bounds(self) -> tuple[float, float]:
        """The lowest and the highest option, if all of them are numbers."""
        return min(self.options), max(self.options)

    def groups_named(self, value: Any) -> list[dict[str, Any]]:
        """Return the nested options that have the value's name."""
        groups = filter(is_nested, self.options if is_nested(value) else [])
        return [group for group in groups if group["_name"] == value["_name"]]


@dataclass(frozen=True)
class Numeric:
    """A numeric parameter.

    A draw is rounded to a multiple of the step, and then clipped to the bounds.
    """

    _: KW_ONLY
    step: float | None = None
    log: bool = False

    @property
    def kind(self) -> str:
        return "q" * (self.step is not None) + "log" * self.log + type(self).__name__.lower()

    @property
    def numbers(self) -> list[float]:
        return [getattr(self, name) for name in SHAPES[self.kind]]

    @property
    def bounds(self) -> tuple[float, float]:
        return -math.inf, math.inf

    @property
    def is_whole(self) -> bool:
        limits = filter(math.isfinite, self.bounds)
        return self.step is not None and all(number % 1 == 0 for number in [self.step, *limits])

    def is_on_scale(self, value: Any) -> bool:
        """Return whether wider bounds would contain the value."""
        if not is_number(value) or not abs(value) <= sys.float_info.max:
            return False
        if self.log and (value < 0 if self.step else value <= 0):  # rounding may give 0
            return False
        return not (self.is_whole and value % 1)

    def is_on_step(self, value: float) -> bool:
        """Return whether a value is a multiple of the step, or a bound to which one is clipped."""
        nearest = round(value / self.step, 0) * self.step if self.step else value
        return any(math.isclose(value, one) for one in (nearest, *self.bounds))

    def contains(self, value: Any) -> bool:
        """Return whether the value lies within the bounds.

        A value between two steps counts, as an initial point or one from before an edit.
        """
        low, high = self.bounds
        return self.is_on_scale(value) and (
            low <= value <= high or math.isclose(value, low) or math.isclose(value, high)
        )


@dataclass(frozen=True)
class Uniform(Numeric):
    """A parameter that is uniform between two bounds, or whose logarithm is."""

    low: float
    high: float

    @property
    def bounds(self) -> tuple[float, float]:
        return self.low, self.high


@dataclass(frozen=True)
class RandInt(Uniform):
    """A whole number from `low` up to `high`, which is left out."""

    _: KW_ONLY
    step: float | None = 1
    kind = "randint"

    @property
    def bounds(self) -> tuple[float, float]:
        return -(-self.low // 1), -(-self.high // 1) - 1  # unlike math.ceil, this takes NaN


@dataclass(frozen=True)
class Normal(Numeric):
    """A parameter that is normally distributed, or whose logarithm is."""

    mean: float  # of the logarithm, if `log`
    sigma: float


Distribution = Choice | Numeric


def parse(spec: Any) -> Distribution | None:
    """Return a parameter's distribution, or None for a group, a constant or a custom format.

    An unusable number is read as NaN.
    """
    kind, values = (spec.get("_type"), spec.get("_value")) if isinstance(spec, dict) else ("", [])
    if kind not in list(SHAPES) or not isinstance(values, list):
        return None
    if kind == "choice":
        return Choice(values)
    first, second, step = map(_number, [*values, None, None, None][:3])
    if kind == "randint":
        return RandInt(first, second)
    family = Normal if "normal" in kind else Uniform
    return family(first, second, step=step if kind[0] == "q" else None, log="log" in kind)


def to_nni(distribution: Distribution) -> dict[str, Any]:
    """Write a distribution in NNI's form."""
    values = distribution.options if isinstance(distribution, Choice) else distribution.numbers
    return {"_type": distribution.kind, "_value": values}


def _number(value: Any) -> float:
    with contextlib.suppress(ValueError, OverflowError):
        if isinstance(value, str) or is_number(value):
            number = float(value)
            return value if is_number(value) else int(number) if number % 1 == 0 else number
    return math.nan


def has_type(spec: Any) -> bool:
    return isinstance(spec, dict) and "_type" in spec


def is_meant_as_parameter(spec: Any) -> bool:
    """Return whether a value looks like an attempt at NNI's form of a parameter."""
    keys = set(spec) if isinstance(spec, dict) else set()
    return bool(keys & {"_type", "_value"} or ("type" in keys and keys & {"value", "values"}))


def syntax_problems(spec: dict[str, Any]) -> Iterator[str]:
    """Yield the reasons why something that is meant as a parameter is not one."""
    missing = [key for key in ("_type", "_value") if key not in spec]
    for key in missing:
        typed = [str(other) for other in spec if str(other).lower().strip("_s") == key[1:]]
        hint = f"write {key} for {typed[0]}" if typed else f"write it as in {EXAMPLE}"
        yield f"has no {key}; {hint}"
    if missing:
        return
    kind, values = spec["_type"], spec["_value"]
    listed = values if isinstance(values, list) else []
    if kind not in list(SHAPES):
        yield f"unknown _type {kind!r}; {suggest(kind, SHAPES)}"
    elif kind == "choice":
        if not listed:
            yield f"a choice needs a list of options, not {values!r:.60}"
    elif len(listed) != len(SHAPES[kind]) or not all(math.isfinite(_number(v)) for v in listed):
        yield f"{kind} needs the numbers [{', '.join(SHAPES[kind])}], not {values!r:.60}"


Keys = tuple[str, ...]  # those that lead to a value in nested dictionaries


def values_of(distribution: Distribution | None, most: int) -> list[Any]:
    """List a plain choice's options or a range's whole numbers, or nothing if there are more."""
    if isinstance(distribution, Choice):
        is_plain = not any(map(is_nested, distribution.options))
        return distribution.options if is_plain and len(distribution.options) <= most else []
    if not (distribution and distribution.is_whole and distribution.step):
        return []
    (low, high), step = distribution.bounds, int(distribution.step)
    return list(range(int(low), int(high) + 1, step)) if (high - low) / step < most else []


def condition_of(spec: Any) -> tuple[str, list[Any]] | None:
    """Return the parameter on which this one depends, and its values that switch this one on."""
    condition = spec.get(CONDITION) if has_type(spec) else None
    if isinstance(condition, dict) and len(condition) == 1:
        [(name, values)] = condition.items()
        return (name, values) if isinstance(values, list) and values else None
    return None


def is_active(space: Mapping[str, Any], name: str, point: Mapping[str, Any]) -> bool:
    """Return whether the point meets the parameter's condition, and those that it rests on."""
    for _ in space:  # which ends a circle of conditions
        if not (condition := condition_of(space.get(name))):
            break
        name, values = condition
        if name not in point or not any(is_alike(point[name], value) for value in values):
            return False
    return True


def without_inactive(space: Mapping[str, Any], point: Mapping[str, Any]) -> dict[str, Any]:
    """Return the point without the parameters whose conditions it does not meet."""
    return {name: value for name, value in point.items() if is_active(space, name, point)}


def contains(space: Any, point: Any) -> bool:
    """Return whether the point lies in the space. Keys that the space lacks are ignored."""
    distribution = parse(space)
    if isinstance(distribution, Choice):
        return any(contains(option, point) for option in distribution.options)
    if distribution:
        return distribution.contains(point)
    if isinstance(space, dict) and isinstance(point, dict):
        active = (key for key in space if is_active(space, key, point))
        return all(key in point and contains(space[key], point[key]) for key in active)
    if isinstance(space, list) and isinstance(point, list):
        return len(space) == len(point) and all(map(contains, space, point))
    return bool(space == point)


def is_alike(one: Any, other: Any) -> bool:
    """Return whether two values are equal when all their numbers are floats, as in JavaScript."""
    if is_number(one) and is_number(other):
        fit_floats = max(abs(one), abs(other)) <= sys.float_info.max
        return bool(float(one) == float(other) if fit_floats else one == other)
    if isinstance(one, dict) and isinstance(other, dict):
        return one.keys() == other.keys() and all(is_alike(one[key], other[key]) for key in one)
    if isinstance(one, list) and isinstance(other, list):
        return len(one) == len(other) and all(map(is_alike, one, other))
    return type(one) is type(other) and isinstance(one, str | bool | None) and one == other


def as_in_space(space: Any, point: Any) -> Any:
    """Return the point with the types that the space gives its values.

    Each option is as the space writes it, and a range whose bounds and step are whole gives an int.
    """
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
    """Return whether the space leaves nothing to search."""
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
    """Yield the place and the distribution of each parameter that led to the point."""
    groups = [space]
    if distribution := parse(space):
        yield keys, distribution
        groups = distribution.options if isinstance(distribution, Choice) else []
    for group in groups if isinstance(point, dict) else []:
        if isinstance(group, dict) and group.get("_name") == point.get("_name"):
            for key in (key for key in group if key in point):
                yield from distributions_of(group[key], point[key], (*keys, key))


def point_key(point: Any) -> str:
    """Return text that is the same for equal points. 1, 1.0, true and "1" are four values."""
    return json.dumps(json.loads(json.dumps(point, default=str)), sort_keys=True)


def overlaid(point: Any, given: Any) -> Any:
    """Return the point, with the values of a partial point in place of its own."""
    if not (isinstance(point, dict) and isinstance(given, dict)):
        return given
    return point | {key: overlaid(point.get(key), value) for key, value in given.items()}


def choice(*options: Any) -> dict[str, Any]:
    """Return a categorical parameter in NNI's form."""
    return {"_type": "choice", "_value": list(options)}


def log_range(low: float, high: float) -> dict[str, Any]:
    """Return a log-uniform parameter in NNI's form."""
    return {"_type": "loguniform", "_value": [low, high]}
