"""Draws points that are new and that keep the constraints."""

import numpy as np

from trialyard.search.constraints import Rule
from trialyard.search.dimensions import Categories
from trialyard.search.encoding import UnitCube

Array = np.ndarray

# A space counts as exhausted once this many draws hold nothing new.
DRAWS = (2**7, 2**10, 2**13, 2**16, 2**17)
MOST_TESTED = 2**15  # testing a point against the constraints is far slower than drawing it


class Candidates:
    def __init__(
        self, cube: UnitCube, rules: list[Rule], tried: Array, rng: np.random.Generator
    ) -> None:
        self._cube, self._rules, self._rng = cube, rules, rng
        self._tried = cube.keys(tried)

    def usable(self, rows: Array) -> Array:
        """The rows that may run, snapped, each once and in their order."""
        rows = self._cube.snap(rows)
        keys, first = np.unique(self._cube.keys(rows), return_index=True)
        rows = rows[np.sort(first[~np.isin(keys, self._tried)])[:MOST_TESTED]]
        if not self._rules:
            return rows
        return rows[[all(rule(point) for rule in self._rules) for point in self._cube.points(rows)]]

    def anywhere(self) -> Array:
        """Empty only if the space is exhausted."""
        for count in DRAWS:
            rows = self.usable(self._rng.random((count, len(self._cube.columns))))
            if len(rows):
                break
        return rows[: DRAWS[0]]

    def near(self, centres: Array, count: int) -> Array:
        """Each changes a few parameters of one centre, by a step that is small or large."""
        rng, columns = self._rng, self._cube.columns
        rows = centres[rng.integers(len(centres), size=count)]
        moved = rows + rng.normal(size=rows.shape) * rng.choice([0.04, 0.15, 0.3], (count, 1))
        is_choice = np.array([isinstance(column.dimension, Categories) for column in columns])
        moved = np.where(is_choice, rng.random(rows.shape), moved)
        return self.usable(
            np.where(rng.random(rows.shape) < min(0.5, 3 / len(columns)), moved, rows)
        )

    def completing(self, point: dict[str, object]) -> Array:
        """Rows with the point's values: the first has the middle of the space for the rest."""
        width = len(self._cube.columns)
        fillings = [self._cube.middle, *self._rng.random((DRAWS[0], width))]
        rows = [self._cube.row(point, filling) for filling in fillings]
        return self.usable(np.array([row for row in rows if row is not None]).reshape(-1, width))
