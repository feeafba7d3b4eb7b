"""Asks a model about altered copies of rows that it never saw, within a time limit."""

import math
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

FIRST_ROWS = 128  # of the first call, which shows what a call costs
BATCH_CELLS = 4_000_000
UNALTERED_SHARE = 0.25  # of the time, at most


@dataclass
class HeldOut:
    """`predict` takes the values of altered rows, and the held-out row that each came from.

    It returns calibrated probabilities, or one column of numbers.
    """

    values: list[np.ndarray]  # of each of the schema's columns, as `Table.values` gives them
    actual: np.ndarray
    weights: np.ndarray
    predict: Callable[[list[np.ndarray], np.ndarray], np.ndarray]
    clusters: Sequence[int] | None = None  # rows that share a number are not independent


@dataclass
class Alteration:
    rows: np.ndarray
    values: dict[int, np.ndarray]  # by a column's place, what the rows get in it


class Probe:
    """Its rows are those that there was time to predict unaltered, in a random order."""

    def __init__(self, held_out: HeldOut, seconds: float) -> None:
        self._started, self._seconds = time.monotonic(), seconds
        self._predict, self._seconds_a_row = held_out.predict, math.inf
        self.random = np.random.default_rng(0)
        self._order = self.random.permutation(np.flatnonzero(held_out.weights))
        self.values = [np.asarray(cells)[self._order] for cells in held_out.values]
        parts: list[np.ndarray] = []
        done, more = 0, FIRST_ROWS
        while done < len(self._order) and more >= FIRST_ROWS:
            rows = np.arange(done, min(done + more, len(self._order)))
            parts += self.outputs([Alteration(rows, {})])
            done, more = done + len(rows), self.affordable(UNALTERED_SHARE)
        self.unaltered = np.concatenate(parts)
        self.actual = np.asarray(held_out.actual)[self._order[:done]]
        self.weights = np.asarray(held_out.weights, float)[self._order[:done]]
        clusters = range(len(held_out.actual)) if held_out.clusters is None else held_out.clusters
        self.clusters = np.asarray(clusters)[self._order[:done]]

    def affordable(self, share: float) -> int:
        """How many rows can be predicted before this share of the time is over."""
        left = share * self._seconds - (time.monotonic() - self._started)
        return int(np.clip(left / self._seconds_a_row, 0, 1e9))

    def outputs(self, alterations: Sequence[Alteration]) -> list[np.ndarray]:
        """Those of each alteration, from as few calls as memory allows."""
        started, sizes = time.monotonic(), [len(one.rows) for one in alterations]
        places = np.cumsum(sizes) * len(self.values) // BATCH_CELLS
        batches = (np.flatnonzero(places == place).tolist() for place in np.unique(places))
        outputs = [self._call([alterations[at] for at in batch]) for batch in batches]
        # This counts a call's fixed cost too, so larger calls will be no slower by the row.
        pace = max(time.monotonic() - started, 1e-6) / sum(sizes)
        self._seconds_a_row = min(self._seconds_a_row, pace)
        return np.split(np.concatenate(outputs), np.cumsum(sizes)[:-1])

    def _call(self, alterations: list[Alteration]) -> np.ndarray:
        rows = np.concatenate([one.rows for one in alterations])
        values, start = [cells[rows] for cells in self.values], 0
        for one in alterations:
            for place, cells in one.values.items():
                values[place][start : start + len(one.rows)] = cells
            start += len(one.rows)
        return np.asarray(self._predict(values, self._order[rows]), float).reshape(len(rows), -1)
