"""Permutation importance: how much a model's loss rises when a column is shuffled.

The loss is one that each row has its own share of, which gives a standard error from few rows.
"""

from dataclasses import dataclass

import numpy as np
import pandas as pd

from trialyard.data.sheets.column import Column
from trialyard.models.bundles.diagnostics import ColumnImportance, Importance, Loss
from trialyard.tables.held_out import Alteration, Probe

Z = 1.96  # standard errors in half of a 95% interval
FEWEST_ROWS, MOST_SHUFFLES = 40, 5  # for each column
LEADERS = 12  # columns, which get the rest of the time once all have had a turn
FIRST_TURN, LAST_TURN = 0.45, 0.68  # each ends at this share of the time


@dataclass
class _Tally:
    """Of the columns that are shuffled together: by row, the summed rise and the shuffles."""

    places: list[int]
    rises: np.ndarray
    shuffles: np.ndarray


def permutation_importance(probe: Probe, columns: list[Column], loss: Loss) -> Importance | None:
    """None if the time allows too few rows to tell anything."""
    count = len(probe.actual)
    before = _row_losses(loss, probe.actual, probe.unaltered)

    def rise(tally: _Tally, name: str | None = None) -> ColumnImportance:
        return _rise(name, tally, before, probe, loss)

    def tally_of(places: list[int]) -> _Tally:
        return _Tally(places, np.zeros(count), np.zeros(count, int))

    singly, others = _choose(probe, columns)
    singles = [tally_of([place]) for place in singly]
    together = [tally_of(others)] if others else []
    everything = singles + together
    each = max(FEWEST_ROWS, probe.affordable(FIRST_TURN) // len(everything))
    if (each := min(each, probe.affordable(1) // len(everything))) < FEWEST_ROWS / 2:
        return None
    _shuffle(probe, everything, each, loss, before)
    leaders = sorted(singles, key=lambda tally: -rise(tally).high)[:LEADERS] + together
    if (each := probe.affordable(LAST_TURN) // len(leaders)) >= FEWEST_ROWS / 2:
        _shuffle(probe, leaders, each, loss, before)

    rises = [rise(tally, columns[tally.places[0]].name) for tally in singles]
    constant = _row_losses(loss, probe.actual, _constant_guess(probe, loss))
    return Importance(
        loss=loss,
        unshuffled=_total(loss, np.average(before, weights=probe.weights)),
        constant=_total(loss, np.average(constant, weights=probe.weights)),
        columns=sorted(rises, key=lambda one: -one.value),
        others=rise(together[0]) if together else None,
    )


def _shuffle(
    probe: Probe, tallies: list[_Tally], each: int, loss: Loss, before: np.ndarray
) -> None:
    """Give `each` more rows another row's values, for tallies that have had equally many."""
    count, done = len(before), tallies[0].shuffles.sum()
    rows = np.arange(done, min(done + each, MOST_SHUFFLES * count)) % count
    if not len(rows):
        return
    pool = len(probe.values[0])
    donors = (rows + probe.random.integers(1, pool, len(rows))) % pool
    alterations = [
        Alteration(rows, {place: probe.values[place][donors] for place in tally.places})
        for tally in tallies
    ]
    for tally, outputs in zip(tallies, probe.outputs(alterations), strict=True):
        rises = _row_losses(loss, probe.actual[rows], outputs) - before[rows]
        tally.rises += np.bincount(rows, rises, count)
        tally.shuffles += np.bincount(rows, minlength=count)


def _rise(
    name: str | None, tally: _Tally, before: np.ndarray, probe: Probe, loss: Loss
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


def _row_losses(loss: Loss, actual: np.ndarray, outputs: np.ndarray) -> np.ndarray:
    if loss == "log-loss":  # clipped, so that one row that was given no chance does not decide
        return -np.log(outputs[np.arange(len(actual)), actual].clip(1e-6))
    return np.abs(outputs[:, 0] - actual) ** (2 if loss == "rmse" else 1)


def _total(loss: Loss, mean: float) -> float:
    return float(max(mean, 0) ** 0.5 if loss == "rmse" else mean)


def _constant_guess(probe: Probe, loss: Loss) -> np.ndarray:
    actual, shares = probe.actual, probe.weights / probe.weights.sum()
    if loss == "log-loss":
        guess = np.bincount(actual, shares, probe.unaltered.shape[1])
    elif loss == "rmse":
        guess = shares @ actual
    else:
        order = np.argsort(actual)
        guess = actual[order[np.searchsorted(shares[order].cumsum(), 0.5)]]
    return np.broadcast_to(guess, probe.unaltered.shape)


def _choose(probe: Probe, columns: list[Column]) -> tuple[list[int], list[int]]:
    """The columns that there is time to shuffle singly, and the others."""
    most = max(LEADERS, probe.affordable(FIRST_TURN) // FEWEST_ROWS)
    if len(columns) <= most + 1:
        return list(range(len(columns))), []
    ranked = np.argsort(-_associations(probe, columns), kind="stable").tolist()
    return ranked[:most], ranked[most:]


def _associations(probe: Probe, columns: list[Column]) -> np.ndarray:
    """Roughly, the share of the predictions' variance that each column explains beyond chance."""
    count = len(probe.actual)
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
        found[places] = np.max([_explained(term, signal) for term in terms], 0) - 1 / count
    for at, column in enumerate(columns):
        if column.kind == "category":
            codes = pd.factorize(probe.values[at][:count])[0]
            sizes = np.bincount(codes)
            explained = sum((np.bincount(codes, one) ** 2 / sizes).sum() for one in signal.T)
            free = count - len(sizes)
            found[at] = 1 - (1 - explained) * (count - 1) / free if free else 0
    return found


def _explained(terms: np.ndarray, signal: np.ndarray) -> np.ndarray:
    spread = terms.var(1) * terms.shape[1]
    return ((terms @ signal) ** 2).sum(1) / np.where(spread > 0, spread, np.inf)
