"""Measure how much each column matters, by predicting altered copies of rows.

Permutation importance tells it for the model's loss, and Shapley values for one row's prediction.
"""

import math
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from trialyard.data.sheets.arrays import TEXT
from trialyard.data.sheets.column import Column
from trialyard.models.bundles.diagnostics import ColumnImportance, Importance, Loss
from trialyard.tables.explain.drift import BACKGROUND
from trialyard.tables.schema import ColumnProfile

FIRST_ROWS = 128  # of the first call, which shows what a call costs
BATCH_CELLS = 4_000_000
UNALTERED_SHARE = 0.25  # of the time, at most


@dataclass
class HeldOut:
    """Rows that a model never saw, and a function that predicts altered copies of them.

    `predict` takes the values of altered rows, and the held-out row that each came from. It returns
    calibrated probabilities, or one column of numbers.
    """

    values: list[np.ndarray]  # of each of the schema's columns, as `Table.values` gives them
    y_true: np.ndarray
    weights: np.ndarray
    predict: Callable[[list[np.ndarray], np.ndarray], np.ndarray]
    clusters: Sequence[int] | None = None  # rows that share a number are not independent


@dataclass
class Alteration:
    """Some held-out rows, with other values in some of their columns."""

    rows: np.ndarray
    values: dict[int, np.ndarray]  # by a column's place, what the rows get in it


class Probe:
    """Predicts altered rows within a time limit.

    Its rows are those that there was time to predict unaltered, in a random order.
    """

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
        self.y_true = np.asarray(held_out.y_true)[self._order[:done]]
        self.weights = np.asarray(held_out.weights, float)[self._order[:done]]
        clusters = range(len(held_out.y_true)) if held_out.clusters is None else held_out.clusters
        self.clusters = np.asarray(clusters)[self._order[:done]]

    def affordable(self, share: float) -> int:
        """Return how many rows can be predicted before this share of the time is over."""
        left = share * self._seconds - (time.monotonic() - self._started)
        return int(np.clip(left / self._seconds_a_row, 0, 1e9))

    def outputs(self, alterations: Sequence[Alteration]) -> list[np.ndarray]:
        """Predict each alteration, in as few calls as memory allows."""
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


# Permutation importance: how much a model's loss rises when a column is shuffled.
#
# The loss is one that each row has its own share of, which gives a standard error from few

Z = 1.96  # standard errors in half of a 95% interval
MIN_ROWS, MAX_SHUFFLES = 40, 5  # for each column
LEADERS = 12  # columns, which get the rest of the time once all have had a turn
FIRST_TURN, LAST_TURN = 0.45, 0.68  # each ends at this share of the time


@dataclass
class _Permuted:
    """Columns that are shuffled together, with each row's summed rise in loss and its shuffles."""

    places: list[int]
    rises: np.ndarray
    shuffles: np.ndarray


def permutation_importance(probe: Probe, columns: list[Column], loss: Loss) -> Importance | None:
    """Measure each column's importance. Return None if the time allows too few rows."""
    count = len(probe.y_true)
    before = _row_losses(loss, probe.y_true, probe.unaltered)

    def rise(tally: _Permuted, name: str | None = None) -> ColumnImportance:
        return _loss_increase(name, tally, before, probe, loss)

    def tally_of(places: list[int]) -> _Permuted:
        return _Permuted(places, np.zeros(count), np.zeros(count, int))

    singly, others = _choose(probe, columns)
    singles = [tally_of([place]) for place in singly]
    together = [tally_of(others)] if others else []
    everything = singles + together
    each = max(MIN_ROWS, probe.affordable(FIRST_TURN) // len(everything))
    if (each := min(each, probe.affordable(1) // len(everything))) < MIN_ROWS / 2:
        return None
    _shuffle(probe, everything, each, loss, before)
    leaders = sorted(singles, key=lambda tally: -rise(tally).high)[:LEADERS] + together
    if (each := probe.affordable(LAST_TURN) // len(leaders)) >= MIN_ROWS / 2:
        _shuffle(probe, leaders, each, loss, before)

    rises = [rise(tally, columns[tally.places[0]].name) for tally in singles]
    constant = _row_losses(loss, probe.y_true, _constant_guess(probe, loss))
    return Importance(
        loss=loss,
        unshuffled=_total(loss, np.average(before, weights=probe.weights)),
        constant=_total(loss, np.average(constant, weights=probe.weights)),
        columns=sorted(rises, key=lambda one: -one.value),
        others=rise(together[0]) if together else None,
    )


def _shuffle(
    probe: Probe, tallies: list[_Permuted], each: int, loss: Loss, before: np.ndarray
) -> None:
    """Give `each` more rows another row's values, for tallies that have had equally many."""
    count, done = len(before), tallies[0].shuffles.sum()
    rows = np.arange(done, min(done + each, MAX_SHUFFLES * count)) % count
    if not len(rows):
        return
    pool = len(probe.values[0])
    donors = (rows + probe.random.integers(1, pool, len(rows))) % pool
    alterations = [
        Alteration(rows, {place: probe.values[place][donors] for place in tally.places})
        for tally in tallies
    ]
    for tally, outputs in zip(tallies, probe.outputs(alterations), strict=True):
        rises = _row_losses(loss, probe.y_true[rows], outputs) - before[rows]
        tally.rises += np.bincount(rows, rises, count)
        tally.shuffles += np.bincount(rows, minlength=count)


def _loss_increase(
    name: str | None, tally: _Permuted, before: np.ndarray, probe: Probe, loss: Loss
) -> ColumnImportance:
    weights = probe.weights
    base, used = np.average(before, weights=weights), tally.shuffles > 0
    rises, shares = tally.rises[used] / tally.shuffles[used], weights[used] / weights[used].sum()
    mean = shares @ rises
    # The cluster-robust standard error. Of a single cluster, only its rows can tell anything.
    deviations = shares * (rises - mean)
    sums = np.bincount(pd.factorize(probe.clusters[used])[0], deviations)
    sums = sums if len(sums) > 1 else deviations
    margin = Z * np.linalg.norm(sums) * np.sqrt(len(sums) / (len(sums) - 1))
    value, low, high = (
        _total(loss, base + mean + step) - _total(loss, base) for step in (0, -margin, margin)
    )
    shuffles = round(tally.shuffles[used].mean())
    return ColumnImportance(
        column=name, value=value, low=low, high=high, rows=len(rises), shuffles=shuffles
    )


def _row_losses(loss: Loss, y_true: np.ndarray, outputs: np.ndarray) -> np.ndarray:
    if loss == "log-loss":  # clipped, so that one row that was given no chance does not decide
        return -np.log(outputs[np.arange(len(y_true)), y_true].clip(1e-6))
    return np.abs(outputs[:, 0] - y_true) ** (2 if loss == "rmse" else 1)


def _total(loss: Loss, mean: float) -> float:
    return float(max(mean, 0) ** 0.5 if loss == "rmse" else mean)


def _constant_guess(probe: Probe, loss: Loss) -> np.ndarray:
    y_true, shares = probe.y_true, probe.weights / probe.weights.sum()
    if loss == "log-loss":
        guess = np.bincount(y_true, shares, probe.unaltered.shape[1])
    elif loss == "rmse":
        guess = shares @ y_true
    else:
        order = np.argsort(y_true)
        guess = y_true[order[np.searchsorted(shares[order].cumsum(), 0.5)]]
    return np.broadcast_to(guess, probe.unaltered.shape)


def _choose(probe: Probe, columns: list[Column]) -> tuple[list[int], list[int]]:
    """Return the columns that there is time to shuffle singly, and the others."""
    most = max(LEADERS, probe.affordable(FIRST_TURN) // MIN_ROWS)
    if len(columns) <= most + 1:
        return list(range(len(columns))), []
    ranked = np.argsort(-_associations(probe, columns), kind="stable").tolist()
    return ranked[:most], ranked[most:]


def _associations(probe: Probe, columns: list[Column]) -> np.ndarray:
    """Estimate the share of the predictions' variance that each column explains beyond chance."""
    count = len(probe.y_true)
    signal = probe.unaltered - probe.unaltered.mean(0)
    signal = signal[:, np.argsort(-signal.var(0))[:10]]
    signal /= np.linalg.norm(signal) or 1
    found = np.ones(len(columns))  # a text cannot be judged so cheaply, so it comes first
    numeric = [at for at, column in enumerate(columns) if column.has_numbers]
    for start in range(0, len(numeric), 100):
        places = numeric[start : start + 100]
        cells = np.array([probe.values[at][:count] for at in places], float)
        blank = ~np.isfinite(cells)
        cells[blank] = 0
        cells -= cells.sum(1, keepdims=True) / (~blank).sum(1, keepdims=True).clip(1)
        cells[blank] = 0
        terms = (cells, np.abs(cells), blank.astype(float))  # a slope, a bend, and blankness
        found[places] = np.max([_explained_variance(term, signal) for term in terms], 0) - 1 / count
    for at, column in enumerate(columns):
        if column.kind == "category":
            codes = pd.factorize(probe.values[at][:count])[0]
            sizes = np.bincount(codes)
            explained = sum((np.bincount(codes, one) ** 2 / sizes).sum() for one in signal.T)
            free = count - len(sizes)
            found[at] = 1 - (1 - explained) * (count - 1) / free if free else 0
    return found


def _explained_variance(terms: np.ndarray, signal: np.ndarray) -> np.ndarray:
    spread = terms.var(1) * terms.shape[1]
    return ((terms @ signal) ** 2).sum(1) / np.where(spread > 0, spread, np.inf)


# How much each column adds to a row's prediction: Shapley values, sampled from a black box.
#
# A walk starts at a made-up background row and takes over the row's own cells one at a time
# is credited with the change in the output at its step, and its effect is the mean over the

CANDIDATES = 10  # of more columns than this, two walks pick those that the other walks measure
CELLS_AT_ONCE = 1_000_000

Outputs = Callable[[Sequence[Any]], np.ndarray]


class ShapleyExplainer:
    """Samples Shapley values. A column without a profile has a background of blanks."""

    def __init__(
        self, outputs: Outputs, columns: Sequence[Column], profiles: Mapping[str, ColumnProfile]
    ) -> None:
        self._outputs = outputs
        rng = np.random.default_rng(0)  # so that a row's reasons never depend on the other rows
        self._background = [_background(one, profiles.get(one.name), rng) for one in columns]
        # Each second walk takes the columns in the reverse order, which cancels much of the noise.
        turns = rng.random((BACKGROUND // 2, 1, len(columns)))
        self._turns = np.concatenate([turns, -turns], 1).reshape(BACKGROUND, -1)

    def effects(self, values: Sequence[Any], explained: np.ndarray) -> np.ndarray:
        """Return a Shapley value for each row and column. `explained` picks each row's output."""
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
        """Return the credits by row, walk and column.

        A column that is not `chosen` keeps the row's cell.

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
    """Return a column's background values, in shuffled pairs of a low and a high one."""
    blank, dtype = (np.nan, float) if column.has_numbers else ("", TEXT)
    given = known.background if known else []
    ordered = [*given, *[blank] * BACKGROUND][:BACKGROUND]
    lows = rng.permutation(BACKGROUND // 2)
    lows = np.roll(lows, -int(np.argmax(lows == 1)))  # the first two walks start far apart
    pairs = rng.permuted(np.column_stack([lows, BACKGROUND - 1 - lows]), axis=1)
    return pd.Series([ordered[at] for at in pairs.ravel()], dtype=dtype)
