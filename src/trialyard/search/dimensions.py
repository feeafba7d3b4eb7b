"""One parameter of a search space, laid out between 0 and 1."""

import math
from typing import Any

import numpy as np
from scipy.special import ndtr, ndtri

from trialyard.core.space import contains, is_number, point_key

Array = np.ndarray

MOST_LABELS = 32  # more numbers than this are surely sizes
NORMAL_TAIL = 1e-3  # the search likes edges, and a normal distribution has none


class Range:
    """A numeric parameter. Uniform positions give the distribution that NNI defines for it."""

    def __init__(self, kind: str, numbers: list[Any]) -> None:
        first, second, *step = map(float, numbers)
        self.is_log, self.is_normal = "log" in kind, "normal" in kind
        self.step = step[0] if step else 0.0
        self.bounds = (-math.inf, math.inf) if self.is_normal else (first, second)
        if self.is_normal:
            self.start, self.width = first, second
        elif kind == "randint":
            self.bounds, self.step = (math.ceil(first), math.ceil(second) - 1), 1.0
            self.start, self.width = self.bounds[0] - 0.5, self.bounds[1] - self.bounds[0] + 1.0
        else:
            self.start, end = np.log([first, second]) if self.is_log else (first, second)
            self.width = end - self.start
        grid = [self.step, *filter(math.isfinite, self.bounds)]
        self.is_whole = self.step > 0 and all(number % 1 == 0 for number in grid)

    def values(self, positions: Array) -> list[Any]:
        numbers = self._numbers(positions).tolist()
        if self.is_whole:
            return [int(number) for number in numbers]
        # Short enough to type again, and free of noise such as 0.30000000000000004.
        low, high = self.bounds
        return [min(max(float(f"{number:.12g}"), low), high) for number in numbers]

    def position(self, value: Any, margin: float = 0) -> float | None:
        """With a margin, a value may lie that many widths of the range beyond it."""
        if not is_number(value) or not math.isfinite(value) or (self.is_log and value < 0):
            return None
        low, high = self.bounds
        inside = low <= value <= high or math.isclose(value, low) or math.isclose(value, high)
        if self.is_whole and value % 1:
            return None
        if inside:
            return float(self._positions(np.array([value], float))[0])
        beyond = float(self._positions(np.array([value], float), math.inf)[0])
        return beyond if 0.5 < abs(beyond - 0.5) < 0.5 + margin else None

    def snap(self, positions: Array) -> Array:
        """Give all positions of one value the same position."""
        if self.is_normal:
            positions = positions.clip(NORMAL_TAIL, 1 - NORMAL_TAIL)
        if self.step or not self.width:
            return self._positions(self._numbers(positions))
        return positions

    def features(self, positions: Array) -> list[Array]:
        return [positions[:, None]]

    def _numbers(self, positions: Array) -> Array:
        if self.is_normal:
            positions = ndtri(positions.clip(NORMAL_TAIL, 1 - NORMAL_TAIL))
        numbers = self.start + self.width * positions
        if self.is_log:
            numbers = np.exp(numbers.clip(max=700))
        if self.step:
            numbers = np.round(numbers / self.step) * self.step
        return numbers.clip(*self.bounds)

    def _positions(self, numbers: Array, margin: float = 0) -> Array:
        if not self.width:
            return np.full(len(numbers), 0.5)
        if self.is_log:
            numbers = np.log(numbers.clip(1e-300))
        positions = (numbers - self.start) / self.width
        return ndtr(positions) if self.is_normal else positions.clip(-margin, 1 + margin)


class Choice:
    """A list of options, each in an equal share of the line."""

    def __init__(self, options: list[Any]) -> None:
        distinct = list({point_key(option): option for option in options}.values())
        self.is_ordered = len(distinct) > 2 and all(map(is_number, distinct))
        self.options = sorted(distinct) if self.is_ordered else distinct
        self._places = {point_key(option): index for index, option in enumerate(self.options)}

    def indices(self, positions: Array) -> Array:
        return (positions * len(self.options)).astype(int).clip(max=len(self.options) - 1)

    def values(self, positions: Array) -> list[Any]:
        return [self.options[index] for index in self.indices(positions)]

    def position(self, value: Any, margin: float = 0) -> float | None:
        if is_nested(value):
            named = [
                index
                for index, option in enumerate(self.options)
                if is_nested(option) and option["_name"] == value["_name"]
            ]
            fitting = [index for index in named if contains(self.options[index], value)]
            place = next(iter(fitting + named), None)  # a partial point fits by its name alone
        else:
            place = self._places.get(point_key(value))
        return None if place is None else (place + 0.5) / len(self.options)

    def snap(self, positions: Array) -> Array:
        return (self.indices(positions) + 0.5) / len(self.options)

    def features(self, positions: Array) -> list[Array]:
        """Numbers may be sizes or mere labels, so the model is given both readings."""
        if self.is_ordered and len(self.options) > MOST_LABELS:
            return [positions[:, None]]
        labels = self.indices(positions)[:, None] == np.arange(len(self.options))
        return [positions[:, None], labels * 0.25] if self.is_ordered else [labels * 0.5]


def is_nested(option: Any) -> bool:
    return isinstance(option, dict) and "_name" in option
