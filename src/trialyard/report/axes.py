"""A parameter's values as positions from 0 to 1, to draw them and to weigh them."""

import math
from dataclasses import dataclass
from typing import Any

from trialyard.core.distributions import is_number
from trialyard.text import literal

MOST_TICKS = 9
ABSENT = -0.12  # where a trial lies that lacks the parameter, as under a nested choice


@dataclass
class Axis:
    name: str
    positions: list[float]  # one for each trial
    ticks: list[tuple[float, str]]


def is_measurable(value: Any) -> bool:
    """A number that sums and differences leave finite."""
    return is_number(value) and abs(value) < 1e300


def spans_magnitudes(numbers: list[float]) -> bool:
    return bool(numbers) and min(numbers) > 0 and max(numbers) / min(numbers) >= 100


def axis_of(name: str, values: list[Any], is_log: bool | None = None) -> Axis:
    """With no word on `is_log`, the values decide."""
    present = [value for value in values if value is not None]
    are_numbers = present and all(map(is_measurable, present))
    if are_numbers and len(set(present)) == len(set(map(repr, present))):  # not both 1 and 1.0
        axis = _numeric(name, values, sorted(set(present)), is_log)
    else:
        labels = sorted({literal(value) for value in present})
        places = _evenly(labels)
        ticks = [(places[label], label) for label in labels[:: len(labels) // MOST_TICKS + 1]]
        axis = Axis(name, [ABSENT if v is None else places[literal(v)] for v in values], ticks)
    if len(present) < len(values):
        axis.ticks.append((ABSENT, "none"))
    return axis


def _evenly(options: list[Any]) -> dict[Any, float]:
    last = len(options) - 1
    return {option: index / last if last else 0.5 for index, option in enumerate(options)}


def _numeric(name: str, values: list[Any], distinct: list[float], is_log: bool | None) -> Axis:
    is_log = spans_magnitudes(distinct) if is_log is None else is_log and distinct[0] > 0
    scale, unscale = (math.log, math.exp) if is_log else (float, float)
    low, high = scale(distinct[0]), scale(distinct[-1])
    is_choice = len(distinct) <= MOST_TICKS and len(distinct) < len(values)
    if is_choice or low == high:
        places = _evenly(distinct)
        ticks = [(place, _tick(value)) for value, place in places.items()]
    else:
        places = {value: (scale(value) - low) / (high - low) for value in distinct}
        ticks = [(i / 4, _tick(unscale(low + i / 4 * (high - low)))) for i in range(5)]
    return Axis(name, [ABSENT if value is None else places[value] for value in values], ticks)


def _tick(value: float) -> str:
    return f"{value:.0f}" if 1e4 <= abs(value) < 1e7 else f"{value:.4g}"
