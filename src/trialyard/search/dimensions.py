"""One parameter of a search space, laid out between 0 and 1."""

import math
from typing import Any

import numpy as np
import scipy

from trialyard.core.errors import InputError
from trialyard.core.space import (
    Choice,
    Normal,
    Numeric,
    RandInt,
    as_in_space,
    contains,
    is_nested,
    is_number,
    point_key,
    to_nni,
)

Array = np.ndarray

MOST_LABELS = 32  # more numbers than this are surely sizes
NORMAL_TAIL = 1e-3  # the search likes edges, and a normal distribution has none


class Range:
    """A numeric parameter. Uniform positions give the distribution that NNI defines for it."""

    def __init__(self, distribution: Numeric) -> None:
        if not all(map(math.isfinite, distribution.numbers)):
            raise InputError(
                f"{distribution.kind} needs finite numbers, not {distribution.numbers}"
            )
        self.distribution, self.step = distribution, distribution.step
        self.is_log, self.is_normal = distribution.log, isinstance(distribution, Normal)
        self.bounds = low, high = tuple(map(float, distribution.bounds))
        if isinstance(distribution, Normal):
            self.start, self.width = float(distribution.mean), float(distribution.sigma)
        elif isinstance(distribution, RandInt):
            self.start, self.width = low - 0.5, high - low + 1
        else:
            self.start, end = np.log([low, high]) if self.is_log else (low, high)
            self.width = end - self.start

    def values(self, positions: Array) -> list[Any]:
        numbers = self._numbers(positions).tolist()
        if self.distribution.is_whole:
            return [int(number) for number in numbers]
        # Short enough to type again, and free of noise such as 0.30000000000000004.
        low, high = self.bounds
        return [min(max(float(f"{number:.12g}"), low), high) for number in numbers]

    def position(self, value: Any, margin: float = 0) -> float | None:
        """With a margin, a value may lie that many widths of the range beyond it."""
        if not self.distribution.is_on_scale(value):
            return None
        if self.distribution.contains(value):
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
            positions = scipy.special.ndtri(positions.clip(NORMAL_TAIL, 1 - NORMAL_TAIL))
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
        if self.is_normal:
            return scipy.special.ndtr(positions)
        return positions.clip(-margin, 1 + margin)


class Categories:
    """A list of options, each in an equal share of the line."""

    def __init__(self, choice: Choice) -> None:
        distinct = list({point_key(option): option for option in choice.options}.values())
        self.is_ordered = len(distinct) > 2 and all(map(is_number, distinct))
        self.options = sorted(distinct) if self.is_ordered else distinct
        self._places = {point_key(option): index for index, option in enumerate(self.options)}

    def indices(self, positions: Array) -> Array:
        return (positions * len(self.options)).astype(int).clip(max=len(self.options) - 1)

    def values(self, positions: Array) -> list[Any]:
        return [self.options[index] for index in self.indices(positions)]

    def position(self, value: Any, margin: float = 0) -> float | None:
        if is_nested(value):
            named = Choice(self.options).groups_named(value)
            # A partial point fits by its name alone.
            value = next(iter([group for group in named if contains(group, value)] + named), value)
        if (place := self._places.get(point_key(value))) is None:  # such as 64.0 for 64
            place = self._places.get(point_key(as_in_space(to_nni(Choice(self.options)), value)))
        return None if place is None else (place + 0.5) / len(self.options)

    def snap(self, positions: Array) -> Array:
        return (self.indices(positions) + 0.5) / len(self.options)

    def features(self, positions: Array) -> list[Array]:
        """Numbers may be sizes or mere labels, so the model is given both readings."""
        if self.is_ordered and len(self.options) > MOST_LABELS:
            return [positions[:, None]]
        labels = self.indices(positions)[:, None] == np.arange(len(self.options))
        return [positions[:, None], labels * 0.25] if self.is_ordered else [labels * 0.5]
