"""How much each column adds to a row's prediction: Shapley values, sampled from a black box.

A walk starts at a made-up background row and takes over the row's own cells one at a time. A column
is credited with the change in the output at its step, and its effect is the mean over the walks.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd

from trialyard.data.sheets.column import Column
from trialyard.tables.profile import BACKGROUND
from trialyard.tables.schema import ColumnProfile

CANDIDATES = 10  # of more columns than this, two walks pick those that the other walks measure
CELLS_AT_ONCE = 1_000_000

Outputs = Callable[[Sequence[Any]], np.ndarray]


class Explainer:
    def __init__(
        self, outputs: Outputs, columns: Sequence[Column], profiles: Mapping[str, ColumnProfile]
    ) -> None:
        """A column without a profile has a background of blanks."""
        self._outputs = outputs
        rng = np.random.default_rng(0)  # so that a row's reasons never depend on the other rows
        self._background = [_background(one, profiles.get(one.name), rng) for one in columns]
        # Each second walk takes the columns in the reverse order, which cancels much of the noise.
        turns = rng.random((BACKGROUND // 2, 1, len(columns)))
        self._turns = np.concatenate([turns, -turns], 1).reshape(BACKGROUND, -1)

    def effects(self, values: Sequence[Any], explained: np.ndarray) -> np.ndarray:
        """A row for each row and a column for each column. `explained` is each row's output."""
        width = len(values)
        steps = 2 * width + BACKGROUND * (min(width, CANDIDATES) + 1)
        size = max(1, CELLS_AT_ONCE // (steps * (width + 10)))
        parts = (slice(start, start + size) for start in range(0, len(explained), size))
        return np.concatenate(
            [self._effects([cells[part] for cells in values], explained[part]) for part in parts]
        )

    def _effects(self, values: Sequence[Any], explained: np.ndarray) -> np.ndarray:
        cells = [
            pd.concat([background, pd.Series(own)], ignore_index=True)
            for background, own in zip(self._background, values, strict=True)
        ]
        chosen = np.ones((len(explained), len(values)), bool)
        if len(values) <= CANDIDATES + 2:
            return self._walk(cells, explained, chosen, BACKGROUND).mean(1)
        sizes = abs(self._walk(cells, explained, chosen, 2)).sum(1)
        chosen = (-sizes).argsort(1, kind="stable").argsort(1) < CANDIDATES
        return self._walk(cells, explained, chosen, BACKGROUND).mean(1)

    def _walk(
        self, cells: list[pd.Series], explained: np.ndarray, chosen: np.ndarray, walks: int
    ) -> np.ndarray:
        """The credits by row, walk and column. A column that is not `chosen` keeps the row's cell.

        `cells` has each column's background, and then its rows.
        """
        codes = np.column_stack([pd.factorize(column)[0] for column in cells])
        moves = (codes[BACKGROUND:, None] != codes[None, :walks]) & chosen[:, None]
        # One evaluation before each step, in the order of the steps, and then one of each row.
        row, walk, column = np.nonzero(moves)
        order = np.lexsort((self._turns[walk, column], walk, row))
        row, walk, column = row[order], walk[order], column[order]
        own, turn = np.arange(len(explained)), self._turns[walk, column]
        inputs = []
        for at, series in enumerate(cells):
            waits = chosen[row, at] & (self._turns[walk, at] >= turn)
            places = np.concatenate([np.where(waits, walk, BACKGROUND + row), BACKGROUND + own])
            taken = series.take(places)
            inputs.append(taken.to_numpy() if taken.dtype == float else taken.array)
        rows = np.concatenate([row, own])
        outputs = self._outputs(inputs)[np.arange(len(rows)), explained[rows]]
        before, final = outputs[: len(row)], outputs[len(row) :]
        is_last = np.diff(row * walks + walk, append=-1) != 0
        credits = np.zeros(moves.shape)
        credits[row, walk, column] = np.where(is_last, final[row], np.roll(before, -1)) - before
        return credits


def _background(column: Column, known: ColumnProfile | None, rng: np.random.Generator) -> pd.Series:
    """In pairs of a low and a high value, or a common and a rare one, and shuffled."""
    blank, dtype = (np.nan, float) if column.has_numbers else ("", "str")
    given = known.background if known else []
    ordered = [*given, *[blank] * BACKGROUND][:BACKGROUND]
    lows = rng.permutation(BACKGROUND // 2)
    lows = np.roll(lows, -int(np.argmax(lows == 1)))  # the first two walks start far apart
    pairs = rng.permuted(np.column_stack([lows, BACKGROUND - 1 - lows]), axis=1)
    return pd.Series([ordered[at] for at in pairs.ravel()], dtype=dtype)
