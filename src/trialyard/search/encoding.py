"""A search space as a unit cube: each point is a row, and each parameter a column."""

import copy
import math
from dataclasses import dataclass, replace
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
    condition_of,
    contains,
    is_nested,
    is_number,
    parse,
    point_key,
    to_nni,
)

Array = np.ndarray
Point = dict[str, Any]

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
        self.size = (high - low) / self.step + 1 if self.step else math.inf if self.width else 1

    def values(self, positions: Array) -> list[Any]:
        """Return the parameter's value at each position."""
        numbers = self._numbers(positions).tolist()
        if self.distribution.is_whole:
            return [int(number) for number in numbers]
        # Short enough to type again, and free of noise such as 0.30000000000000004.
        low, high = self.bounds
        return [min(max(float(f"{number:.12g}"), low), high) for number in numbers]

    def position(self, value: Any, margin: float = 0) -> float | None:
        """Return a value's position, or None if it lies over `margin` widths beyond the range."""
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
        """Return the blocks of features that the model sees, each with one length scale."""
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
        self.size = len(self.options)
        self._places = {point_key(option): index for index, option in enumerate(self.options)}

    def indices(self, positions: Array) -> Array:
        """Return the index of the option at each position."""
        return (positions * len(self.options)).astype(int).clip(max=len(self.options) - 1)

    def values(self, positions: Array) -> list[Any]:
        """Return the option at each position."""
        return [self.options[index] for index in self.indices(positions)]

    def position(self, value: Any, margin: float = 0) -> float | None:
        """Return the middle of an option's share, or None if it is no option."""
        if is_nested(value):
            named = Choice(self.options).groups_named(value)
            # A partial point fits by its name alone.
            value = next(iter([group for group in named if contains(group, value)] + named), value)
        if (place := self._places.get(point_key(value))) is None:  # such as 64.0 for 64
            place = self._places.get(point_key(as_in_space(to_nni(Choice(self.options)), value)))
        return None if place is None else (place + 0.5) / len(self.options)

    def snap(self, positions: Array) -> Array:
        """Give all positions of one option the same position."""
        return (self.indices(positions) + 0.5) / len(self.options)

    def features(self, positions: Array) -> list[Array]:
        """Return the blocks of features. Numbers may be sizes or labels, so they get both."""
        if self.is_ordered and len(self.options) > MOST_LABELS:
            return [positions[:, None]]
        labels = self.indices(positions)[:, None] == np.arange(len(self.options))
        return [positions[:, None], labels * 0.25] if self.is_ordered else [labels * 0.5]


@dataclass(frozen=True)
class Column:
    """One parameter of the space, which may belong to an option of a nested choice."""

    path: tuple[str, ...]  # the keys that lead to its value in a point
    dimension: Range | Categories
    parent: int | None  # the nested choice that it belongs to
    option: int  # and the option of that choice
    switch: int | None = None  # the parameter that its condition names
    on: tuple[float, ...] = ()  # and the positions of that parameter's values that meet it

    @property
    def name(self) -> str:
        """The parameter's name, with dots between nested names."""
        return ".".join(map(str, self.path))


class UnitCube:
    """A search space whose points are rows of numbers from 0 to 1."""

    def __init__(self, space: dict[str, Any]) -> None:
        self._space = space
        self.columns: list[Column] = []
        self._add_group(space, (), None, 0)
        self.size = math.prod(float(column.dimension.size) for column in self.columns)  # at most
        self.middle = np.full(len(self.columns), 0.5)
        blocks = self._feature_blocks(self.middle[None])
        widths = np.array([block.shape[1] for block in blocks], int)
        self.feature_groups = np.repeat(np.arange(len(blocks)), widths)
        self._hash_factors = np.random.default_rng(0).integers(2**62, size=len(self.columns)) | 1

    def _add_group(self, group: Point, path: tuple[str, ...], parent: int | None, at: int) -> None:
        for name, spec in group.items():
            distribution, index = parse(spec), len(self.columns)
            if isinstance(distribution, Choice):
                choice = Categories(distribution)
                self.columns.append(Column((*path, name), choice, parent, at))
                for number, option in enumerate(choice.options):
                    if is_nested(option):
                        self._add_group(option, (*path, name), index, number)
            elif distribution:
                self.columns.append(Column((*path, name), Range(distribution), parent, at))
            if distribution and not path and (condition := condition_of(spec)):
                self._add_condition(index, *condition)

    def _add_condition(self, index: int, name: str, values: list[Any]) -> None:
        paths = [column.path for column in self.columns[:index]]
        if (name,) not in paths:
            raise InputError(f"the condition of {self.columns[index].name} needs {name} before it")
        switch = paths.index((name,))
        positions = map(self.columns[switch].dimension.position, values)
        on = tuple(position for position in positions if position is not None)
        self.columns[index] = replace(self.columns[index], switch=switch, on=on)

    def _is_on(self, column: Column, switch: int, rows: Array) -> Array:
        """Return which rows meet a column's condition."""
        positions = self.columns[switch].dimension.snap(rows[:, switch])
        return np.asarray((abs(positions[:, None] - np.array(column.on)) < 1e-9).any(1))

    def _in_use(self, rows: Array) -> Array:
        used = np.ones(rows.shape, bool)
        for index, column in enumerate(self.columns):
            if column.parent is not None:
                choice = self.columns[column.parent].dimension
                assert isinstance(choice, Categories)
                chosen = choice.indices(rows[:, column.parent]) == column.option
                used[:, index] = used[:, column.parent] & chosen
            if (switch := column.switch) is not None:
                used[:, index] = used[:, switch] & self._is_on(column, switch, rows)
        return used

    def snap(self, rows: Array) -> Array:
        """Give all rows of one point the same numbers."""
        rows = rows.clip(0, 1)
        for index, column in enumerate(self.columns):
            rows[:, index] = column.dimension.snap(rows[:, index])
        return np.where(self._in_use(rows), rows, 0.5)

    def keys(self, rows: Array) -> Array:
        """Return a hash of each snapped row, which is equal for equal points."""
        return (np.round(rows * 2**30).astype(np.int64) * self._hash_factors).sum(1)

    def features(self, rows: Array) -> Array:
        """Return what the model sees of each row. `feature_groups` numbers its length scales."""
        return np.hstack([np.empty((len(rows), 0)), *self._feature_blocks(rows)])

    def _feature_blocks(self, rows: Array) -> list[Array]:
        pairs = zip(self.columns, rows.T, strict=True)
        return [block for column, line in pairs for block in column.dimension.features(line)]

    def points(self, rows: Array) -> list[Point]:
        """Return the rows as NNI's parameters. Values that are lists are shared with the space."""
        points = [dict(self._space) for _ in rows]
        for column, line, used in zip(self.columns, rows.T, self._in_use(rows).T, strict=True):
            for index, value in zip(
                np.flatnonzero(used), column.dimension.values(line[used]), strict=True
            ):
                group = points[index]
                for key in column.path[:-1]:
                    group = group[key]
                group[column.path[-1]] = copy.copy(value)
            for index in np.flatnonzero(~used) if column.switch is not None else ():
                del points[index][column.path[0]]
        return points

    def row(self, point: Any, defaults: Array | None = None, margin: float = 0) -> Array | None:
        """Return a point's row, or None if it is outside. `defaults` fill in what it omits."""
        row = (self.middle if defaults is None else defaults).copy()
        chosen: dict[int, int] = {}
        unused: set[int] = set()
        for index, column in enumerate(self.columns):
            is_unused = column.parent is not None and chosen.get(column.parent) != column.option
            if (switch := column.switch) is not None:
                is_unused = switch in unused or not self._is_on(column, switch, row[None])[0]
            if is_unused:
                row[index] = 0.5
                unused.add(index)
                continue
            try:
                position = column.dimension.position(value_at(point, column.path), margin)
            except LookupError:
                position = None if defaults is None else column.dimension.snap(row[[index]])[0]
            if position is None:
                return None
            row[index] = position
            if isinstance(column.dimension, Categories):
                chosen[index] = int(column.dimension.indices(row[[index]])[0])
        return row


def value_at(point: Any, path: tuple[str, ...]) -> Any:
    """Return the value that the keys lead to. Raise KeyError if the point lacks it."""
    for key in path:
        if not isinstance(point, dict):
            raise KeyError(key)
        point = point[key]
    return point
