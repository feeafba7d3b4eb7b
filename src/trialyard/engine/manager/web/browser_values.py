"""Gives a rerun's parameters, or an edited space, the types and digits that a browser has lost."""

from typing import Any

from trialyard.core.space import Numeric, as_in_space, distributions_of, is_alike


def restored(value: Any, originals: list[Any], space: Any) -> Any:
    """Return `value` with the types of the original that it was edited from.

    The web UI does not say which trial it reruns, so that is the last one most like it.
    """
    if not isinstance(value, dict):
        return value

    def likeness(other: dict[str, Any]) -> int:
        return sum(key in other and is_alike(item, other[key]) for key, item in value.items())

    candidates = [one for one in reversed(originals) if isinstance(one, dict)]
    original = max(candidates, key=likeness, default={})
    point = as_in_space(space, value)
    for (*groups, name), distribution in distributions_of(space, point):
        holder = point
        for group in groups:
            holder = holder[group]
        is_fractional = isinstance(distribution, Numeric) and not distribution.is_whole
        if is_fractional and type(holder[name]) is int:
            holder[name] = float(holder[name])
    return _as_in_original(point, original)


def _as_in_original(value: Any, original: Any) -> Any:
    if is_alike(value, original):
        return original
    if isinstance(value, dict) and isinstance(original, dict):
        return {key: _as_in_original(item, original.get(key)) for key, item in value.items()}
    if isinstance(value, list) and isinstance(original, list):
        unused, items = list(original), []
        for item in value:
            place = next((i for i, other in enumerate(unused) if is_alike(item, other)), None)
            items.append(item if place is None else unused.pop(place))
        return items
    return value
