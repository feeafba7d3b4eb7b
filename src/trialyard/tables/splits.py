"""Which rows train, validate and test. Every split is stratified, for numbers too."""

from dataclasses import dataclass

import numpy as np

from trialyard.errors import InputError
from trialyard.tables.target import Target

FOLDS = 5
TEST_FROM = 5_000  # rows; a smaller table has none to spare, and a test score would be noise
MOST_HELD_OUT = 20_000  # rows; more would take time from training and tell little more


@dataclass
class Splits:
    folds: list[tuple[np.ndarray, np.ndarray]]  # training rows, and validation rows
    test: np.ndarray
    final: np.ndarray | None = None  # if set, a model of these rows predicts, not the folds' mean


def stratified_order(target: Target, rows: np.ndarray, seed: int) -> np.ndarray:
    """`rows` in a random order, in which any run of them has each class in its share.

    It starts with one row of each class, so that even a short start has them all.
    """
    rng = np.random.default_rng(seed)
    rows = rng.permutation(rows)
    strata = target.values[rows]
    if not target.classes:
        strata = np.searchsorted(np.quantile(strata, np.linspace(0.1, 0.9, 9)), strata)
    counts = np.bincount(strata)
    place = np.empty(len(rows))
    place[np.argsort(strata, kind="stable")] = np.concatenate([np.arange(n) for n in counts])
    return rows[np.argsort(place / counts[strata], kind="stable")]


def split(target: Target, width: int, test_share: float | None, seed: int) -> Splits:
    """Small tables are cross-validated. `width` is about how many features a row has."""
    rows = stratified_order(target, np.arange(len(target.values)), seed)
    tenth = min(len(rows) // 10, MOST_HELD_OUT)
    tested = tenth * (len(rows) >= TEST_FROM)
    if test_share is not None:
        tested = max(round(test_share * len(rows)), 2 if test_share else 0)
    rows, test = np.split(rows, [len(rows) - tested])
    if target.classes and (np.bincount(target.values[rows]) > 1).sum() < 2:
        raise InputError("--test-share leaves too few rows of the classes to learn from; lower it")
    if len(rows) > 20_000 or (len(rows) > TEST_FROM and len(rows) * width > 2_000_000):
        return Splits([(rows[:-tenth], rows[-tenth:])], test)
    # The folds take turns, in the order of the target.
    rows = rows[np.argsort(target.values[rows], kind="stable")]
    fold_of = np.arange(len(rows)) % FOLDS
    folds = [
        (stratified_order(target, rows[fold_of != n], seed), rows[fold_of == n])
        for n in range(FOLDS)
    ]
    return Splits(folds, test)
