"""Finds rows that are copies of each other, which no split may divide.

Rows with a few coarse columns are often equal by chance. New rows will be too, so these are no
copies, and a model may learn from one what it predicts for another.
"""

from collections.abc import Sequence

import numpy as np
import pandas as pd
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components

from trialyard.data.sheets.column import Column

MOST_DIFFERING = 10  # equal rows; more with several targets are a kind of row that keeps coming
MOST_SHARE = 0.1  # of all rows; so is one that makes up more, as a row of zeros may
BEYOND_CHANCE = 1.5  # times the repeats that independent columns would give
FINE = 30  # distinct texts or fractions, from which a column's values need not ever recur


def copy_numbers(
    columns: Sequence[Column], values: Sequence[pd.Series], targets: np.ndarray
) -> np.ndarray:
    """Give each row a number, from 0, that it shares only with its copies."""
    rows, equal = np.arange(len(targets)), _equal_rows(values)
    firsts, sizes = np.unique(equal, return_index=True, return_counts=True)[1:]
    if len(firsts) == len(rows):
        return rows
    expected = np.full(len(firsts), float(len(firsts)))  # rows that chance makes equal to each
    for column, cells in zip(columns, values, strict=True):
        expected *= _shares(column, cells.iloc[firsts])
    has_one_target = np.bincount(equal, targets != targets[firsts][equal]) == 0
    is_copied = (expected < 1) & (has_one_target | (sizes <= MOST_DIFFERING))
    is_copied &= sizes <= max(MOST_SHARE * len(rows), MOST_DIFFERING)
    if (sizes[is_copied] - 1).sum() <= BEYOND_CHANCE * expected[is_copied].sum():
        return rows
    return pd.factorize(np.where(is_copied[equal], firsts[equal], rows))[0]


def tied(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Number the rows so that those which share a number in either array share one."""
    count = len(first)
    ties = coo_array((np.ones(count), (first, count + second)), (2 * count, 2 * count))
    return pd.factorize(connected_components(ties, directed=False)[1][first])[0]


def _equal_rows(values: Sequence[pd.Series]) -> np.ndarray:
    """Number the distinct rows. Each column is read only for the rows that still have a twin."""
    numbers = np.arange(len(values[0]))
    rows, kinds = numbers.copy(), np.zeros(len(numbers), int)
    for cells in values:
        codes = pd.factorize(cells.iloc[rows], use_na_sentinel=False)[0]
        kinds = pd.factorize(kinds * len(numbers) + codes)[0]
        has_twin = np.bincount(kinds)[kinds] > 1
        rows, kinds = rows[has_twin], kinds[has_twin]
    numbers[rows] = len(numbers) + kinds
    return pd.factorize(numbers)[0]


def _shares(column: Column, cells: pd.Series) -> np.ndarray:
    """For each of the distinct rows, the chance that another row has its value in this column."""
    codes = pd.factorize(cells, use_na_sentinel=False)[0]
    is_fine = column.kind == "text" or (column.has_numbers and (cells % 1 > 0).any())
    return (np.bincount(codes)[codes] - int(is_fine and codes.max() >= FINE)) / len(codes)
