"""A search space as a unit cube: each point is a row, and each parameter a column."""

import copy
from dataclasses import dataclass
from typing import Any

import numpy as np

from trialyard.core.space import Choice, is_nested, parse
from trialyard.search.dimensions import Categories, Range

Array = np.ndarray
Point = dict[str, Any]


@dataclass(frozen=True)
class Column:
    path: tuple[str, ...]  # the keys that lead to its value in a point
    dimension: Range | Categories
    parent: int | None  # the nested choice that it belongs to
    option: int  # and the option of that choice

    @property
    def name(self) -> str:
        return ".".join(map(str, self.path))


class UnitCube:
    def __init__(self, space: dict[str, Any]) -> None:
        self._space = space
        self.columns: list[Column] = []
        self._add_group(space, (), None, 0)
        self.middle = np.full(len(self.columns), 0.5)
        blocks = self._feature_blocks(self.middle[None])
        self.feature_groups = np.repeat(range(len(blocks)), [block.shape[1] for block in blocks])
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

    def _in_use(self, rows: Array) -> Array:
        used = np.ones(rows.shape, bool)
        for index, column in enumerate(self.columns):
            if column.parent is not None:
                choice = self.columns[column.parent].dimension
                assert isinstance(choice, Categories)
                chosen = choice.indices(rows[:, column.parent]) == column.option
                used[:, index] = used[:, column.parent] & chosen
        return used

    def snap(self, rows: Array) -> Array:
        """Give all rows of one point the same numbers."""
        rows = rows.clip(0, 1)
        for index, column in enumerate(self.columns):
            rows[:, index] = column.dimension.snap(rows[:, index])
        return np.where(self._in_use(rows), rows, 0.5)

    def keys(self, rows: Array) -> Array:
        """A number for each snapped row, equal for equal points."""
        return (np.round(rows * 2**30).astype(np.int64) * self._hash_factors).sum(1)

    def features(self, rows: Array) -> Array:
        """What the model sees of each row. `feature_groups` says which columns belong together."""
        return np.hstack(self._feature_blocks(rows))

    def _feature_blocks(self, rows: Array) -> list[Array]:
        pairs = zip(self.columns, rows.T, strict=True)
        return [block for column, line in pairs for block in column.dimension.features(line)]

    def points(self, rows: Array) -> list[Point]:
        """The rows as NNI's parameters. Values that are lists are shared with the space."""
        points = [dict(self._space) for _ in rows]
        for column, line, used in zip(self.columns, rows.T, self._in_use(rows).T, strict=True):
            for index, value in zip(
                np.flatnonzero(used), column.dimension.values(line[used]), strict=True
            ):
                group = points[index]
                for key in column.path[:-1]:
                    group = group[key]
                group[column.path[-1]] = copy.copy(value)
        return points

    def row(self, point: Any, defaults: Array | None = None, margin: float = 0) -> Array | None:
        """The point's row, or None if it is outside. `defaults` fill in what it leaves out."""
        row = (self.middle if defaults is None else defaults).copy()
        chosen: dict[int, int] = {}
        for index, column in enumerate(self.columns):
            if column.parent is not None and chosen.get(column.parent) != column.option:
                row[index] = 0.5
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
    for key in path:
        if not isinstance(point, dict):
            raise KeyError(key)
        point = point[key]
    return point
