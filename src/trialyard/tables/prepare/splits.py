"""Choose the rows that train, validate and test: stratified, by groups, or forward in time.

No split divides a row from its copies.
"""

import heapq
import math
import zlib
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pandas as pd
from scipy.sparse import coo_matrix
from scipy.sparse.csgraph import connected_components

from trialyard.data.sheets.column import Column
from trialyard.models.bundles.manifest import Fingerprint, splitmix64
from trialyard.tables.prepare.target import Target

TEST_FROM = 5_000  # rows; a smaller table has none to spare, and a test score would be noise
TEST_FROM_GROUPS, TEST_FROM_TIMES = 10, 5  # of fewer, one would be far over a tenth
MAX_HELD_OUT = 20_000  # rows; more would take time from training and tell little more
FORWARD_FOLDS, FORWARD_SHARE = 3, 0.15  # the share of the rows that each of them validates on
BLOCKS = 20  # of consecutive rows in a split, which are taken to be independent of each other
PERIODS = 10  # of the validation rows, whose scores show how one period differs from another

Pair = tuple[np.ndarray, np.ndarray]  # training rows, and the rows held out from them


@dataclass
class Splits:
    """The rows of each fold, and the test rows."""

    folds: list[Pair]  # training rows, and validation rows
    test: np.ndarray
    final: np.ndarray | None = None  # if set, a model of these rows predicts, not the folds' mean
    earlier: np.ndarray | None = None  # if `final` has the test rows, a model of these scores them
    pinned: list[int] = field(default_factory=list)  # classes with rows that always train
    refit: np.ndarray | None = None  # if set, a model of these rows predicts beside the folds'
    is_short_of_time: bool = False  # for even one fit on all rows

    @property
    def validation(self) -> np.ndarray:
        """Each fold's validation rows in turn."""
        return np.concatenate([self.test[:0], *(rows for _, rows in self.folds)])

    @property
    def before_test(self) -> np.ndarray:
        """All rows that the models which score the test rows learn from."""
        if self.final is None:
            return np.flatnonzero(np.bincount(np.concatenate(self.folds[0])))  # faster than unique
        return self.final if self.earlier is None else self.earlier

    @property
    def trained(self) -> np.ndarray:
        """All rows that the models which predict learn from."""
        if self.refit is not None:
            return self.refit
        return self.before_test if self.final is None else self.final

    @property
    def models(self) -> list[Pair]:
        """For each model that a trial fits, its training rows and those that it scores."""
        if self.final is None:
            return self.folds + ([] if self.refit is None else [(self.refit, self.test[:0])])
        newest = [] if self.earlier is None else [(self.final, self.test[:0])]
        return [*self.folds, (self.before_test, self.test), *newest]


def stratified_order(target: Target, rows: np.ndarray, seed: int) -> np.ndarray:
    """Shuffle `rows` so that any run of them has each class in its share.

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


def subsample(target: Target, size: int, least: int, seed: int) -> np.ndarray:
    """Draw `size` rows, sorted and stratified, but with `least` of each class that has so many."""
    rows = stratified_order(target, np.arange(len(target.values)), seed)
    if target.classes:
        labels = target.values[rows]
        is_spare = pd.Series(labels).groupby(labels).cumcount().to_numpy() >= least
        rows = rows[np.argsort(is_spare, kind="stable")]
    return np.sort(rows[:size])


@dataclass
class Splitter:
    """Splits rows. `groups` and `times` have a number for each, from 0 and with none left out."""

    target: Target
    seed: int
    groups: np.ndarray | None = None
    times: np.ndarray | None = None

    def __post_init__(self) -> None:
        self._rows = np.arange(len(self.target.values))
        self._units = self._rows if self.groups is None else self.groups  # never divided

    def test_size(self, share: float | None) -> int:
        rows = len(self._rows)
        if share is not None:
            return max(round(share * rows), 2 if share else 0)
        has_times = self.times is None or self.times.max() + 1 >= TEST_FROM_TIMES
        has_groups = self._units.max() + 1 >= TEST_FROM_GROUPS
        return _tenth(rows) if rows >= TEST_FROM and has_times and has_groups else 0

    def split(self, count: int, tested: int) -> Splits:
        """Make up to `count` folds and about `tested` test rows.

        Too few groups or times give none.
        """
        if self.times is not None:
            splits = self._forward(self.times, count, tested)
        else:
            rest, test = self._hold_out(self._rows, tested)
            one = count == 1
            folds = [self._hold_out(rest, _tenth(len(rest)))] if one else self._deal(rest, count)
            splits = Splits(folds, test)
        splits.folds = [fold for fold in splits.folds if all(map(len, fold))]
        self._pin_missing_classes(splits)
        splits.folds = [(self._order(train), rows) for train, rows in splits.folds if len(rows)]
        if splits.final is not None:
            # Once the newest rows have given their score, the model that predicts learns them too.
            splits.earlier = self._order(splits.final) if len(splits.test) else None
            splits.final = self.all_rows()
        if count == 1 and not self.can_score(splits):  # a tenth holds none of a very rare class
            return self.split(FORWARD_FOLDS, tested)
        return splits

    def can_score(self, splits: Splits) -> bool:
        y_true = self.target.values[splits.validation]
        return len(np.unique(y_true) if self.target.classes else y_true) > 1

    def all_rows(self) -> np.ndarray:
        return self._order(self._rows)

    def _order(self, rows: np.ndarray) -> np.ndarray:
        return stratified_order(self.target, rows, self.seed)

    def _units_of(self, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray, Target]:
        """Return each row's unit, and each unit's size and its mean target or rarest class."""
        _, unit_of, sizes = np.unique(self._units[rows], return_inverse=True, return_counts=True)
        values = self.target.values[rows]
        if not self.target.classes:
            return unit_of, sizes, Target(np.bincount(unit_of, values) / sizes, [])
        by_rarity = np.argsort(np.bincount(values), kind="stable")
        rarest = np.full(len(sizes), len(by_rarity))
        np.minimum.at(rarest, unit_of, np.argsort(by_rarity)[values])
        return unit_of, sizes, Target(by_rarity[rarest], self.target.classes)

    def _hold_out(self, rows: np.ndarray, size: int) -> Pair:
        """Hold out whole units with about `size` rows, but never all of them."""
        if not size:
            return rows, rows[:0]
        unit_of, sizes, target = self._units_of(rows)
        order = stratified_order(target, np.arange(len(sizes)), self.seed)[::-1]
        order = order[np.argsort(sizes[order].clip(size), kind="stable")][:-1]  # too large: last
        before = np.cumsum(sizes[order]) - sizes[order]
        is_held = np.isin(unit_of, order[(before + sizes[order] / 2 <= size) | (before < size / 2)])
        return rows[~is_held], rows[is_held]

    def _deal(self, rows: np.ndarray, count: int) -> list[Pair]:
        """Give each unit to the smallest fold: large ones first, then in the target's order."""
        unit_of, sizes, target = self._units_of(rows)
        large = np.where(sizes > max(len(rows) / count / 10, 1), -sizes, 0)
        ties = np.random.default_rng(self.seed).permutation(len(sizes))
        order = np.lexsort((ties, target.values, large))
        fold_of = np.empty(len(sizes), int)
        totals = [(0, fold) for fold in range(count)]
        for unit, size in zip(order.tolist(), sizes[order].tolist(), strict=True):
            total, fold_of[unit] = smallest = totals[0]
            heapq.heapreplace(totals, (total + size, smallest[1]))
        fold_of = fold_of[unit_of]
        return [(rows[fold_of != fold], rows[fold_of == fold]) for fold in range(count)]

    def _forward(self, times: np.ndarray, count: int, tested: int) -> Splits:
        final, test = self._new_groups(*_latest(self._rows, times, tested), share=1 / 5)
        size = _tenth(len(final)) if count == 1 else max(round(FORWARD_SHARE * len(final)), 2)
        folds: list[Pair] = []
        earlier = final
        for _ in range(min(count, FORWARD_FOLDS)):
            earlier, later = _latest(earlier, times, size)
            if not folds or len(earlier) >= len(final) / 5:
                folds.insert(0, self._new_groups(earlier, later, share=1 / 3))
        return Splits(folds, test, final)

    def _new_groups(self, earlier: np.ndarray, later: np.ndarray, share: float) -> Pair:
        """Keep the later rows that are of new groups.

        If they are under `share` of them, some other groups lose their earlier rows, and so become
        new.
        """
        if self.groups is None or not len(later):
            return earlier, later
        is_new = ~np.isin(self.groups[later], self.groups[earlier])
        lacking = max(int(np.ceil(share * len(later))) - is_new.sum(), 0)
        held = np.r_[later[is_new], self._hold_out(later[~is_new], lacking)[1]]
        return earlier[~np.isin(self.groups[earlier], self.groups[held])], held

    def _pin_missing_classes(self, splits: Splits) -> None:
        """Make sure that every fold trains on every class.

        A class that one lacks gives its first row, or else its smallest group, to all training.
        That row or group is then never scored.
        """
        if not self.target.classes:
            return
        labels, units = self.target.values, self._units
        cost = np.bincount(units)[units] if self.times is None else self.times
        counts = [np.bincount(labels[t], minlength=labels.max() + 1) for t, _ in splits.folds]
        splits.pinned = sorted({int(at) for some in counts for at in np.flatnonzero(some == 0)})
        if not splits.pinned:
            return
        by_cost = np.argsort(cost, kind="stable")
        pinned = by_cost[np.unique(labels[by_cost], return_index=True)[1][splits.pinned]]
        is_scored = ~np.isin(units, units[pinned])
        if self.times is None:
            pinned = self._rows[~is_scored]
        splits.folds = [(np.union1d(t, pinned), rows[is_scored[rows]]) for t, rows in splits.folds]
        splits.test = splits.test[is_scored[splits.test]]
        if splits.final is not None:
            splits.final = np.union1d(splits.final, pinned)


def time_blocks(times: np.ndarray, splits: Splits) -> np.ndarray:
    """Number the rows so that those of one split that are near in time share a number."""
    split_of = np.zeros(len(times), int)
    split_of[splits.validation], split_of[splits.test] = 1, 2
    place = pd.Series(times).groupby(split_of).rank(method="first").to_numpy(int) - 1
    return split_of * BLOCKS + place * BLOCKS // np.bincount(split_of)[split_of]


def validation_periods(times: np.ndarray, splits: Splits) -> np.ndarray:
    """Number each validation row's period of time."""
    return time_blocks(times, splits)[splits.validation] % BLOCKS * PERIODS // BLOCKS


def _tenth(rows: int) -> int:
    return min(max(rows // 10, 2), MAX_HELD_OUT)


def _latest(rows: np.ndarray, times: np.ndarray, size: int) -> Pair:
    """Return the rows before and from the time that leaves nearest to `size` of them."""
    distinct, counts = np.unique(times[rows], return_counts=True)
    if not size or len(distinct) < 2:
        return rows, rows[:0]
    left = len(rows) - np.cumsum(counts)[:-1]
    is_late = times[rows] > distinct[abs(left - size).argmin()]
    return rows[~is_late], rows[is_late]


# Finds rows that are copies of each other, which no split may divide.
#
# Rows with a few coarse columns are often equal by chance. New rows will be too, so these a
# copies, and a model may learn from one what it predicts for another.

MAX_DIFFERING = 10  # equal rows; more with several targets are a kind of row that keeps coming
MAX_SHARE = 0.1  # of all rows; so is one that makes up more, as a row of zeros may
BEYOND_CHANCE = 1.5  # times the repeats that independent columns would give
MIN_CONTINUOUS = 30  # distinct texts or fractions, from which a column's values need not ever recur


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
        expected *= _match_probabilities(column, cells.iloc[firsts])
    has_one_target = np.bincount(equal, targets != targets[firsts][equal]) == 0
    is_copied = (expected < 1) & (has_one_target | (sizes <= MAX_DIFFERING))
    is_copied &= sizes <= max(MAX_SHARE * len(rows), MAX_DIFFERING)
    if (sizes[is_copied] - 1).sum() <= BEYOND_CHANCE * expected[is_copied].sum():
        return rows
    return pd.factorize(np.where(is_copied[equal], firsts[equal], rows))[0]


def connected_groups(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Number the rows so that those which share a number in either array share one."""
    count = len(first)
    # A matrix gets the 32-bit indices without which SciPy 1.11 silently finds one component.
    ties = coo_matrix((np.ones(count), (first, count + second)), (2 * count, 2 * count))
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


def _match_probabilities(column: Column, cells: pd.Series) -> np.ndarray:
    """Return each distinct row's chance that another row has its value in this column."""
    codes = pd.factorize(cells, use_na_sentinel=False)[0]
    is_fine = column.kind == "text" or (column.has_numbers and (cells % 1 > 0).any())
    return (np.bincount(codes)[codes] - int(is_fine and codes.max() >= MIN_CONTINUOUS)) / len(codes)


# Hashes of a table's rows, for the fingerprint by which `evaluate` knows training rows.

MAX_REPEATS = 0.2  # of new rows, that would equal a training row by chance
MAX_COUNTED = 5  # equal rows; one very common row says little about the others


def row_hashes(columns: Sequence[Column], values: Sequence[Any]) -> np.ndarray:
    """Hash each row. The target is no part of a hash, or a guess at it could be tested."""
    hashes = np.zeros(len(values[0]), np.uint64)
    for column, cells in zip(columns, values, strict=True):
        hashes = splitmix64(hashes + _cell_hashes(column, cells) + np.uint64(1))
    return hashes


def fingerprint_of(
    columns: Sequence[Column], values: Sequence[pd.Series], targets: np.ndarray
) -> Fingerprint | None:
    """Fingerprint the rows, unless they are often equal by chance: so few could all be tried."""
    hashes = row_hashes(columns, values)
    if _repeat_their_targets(hashes, targets):  # then some may be copies, which new rows lack
        hashes = hashes[np.unique(copy_numbers(columns, values, targets), return_index=True)[1]]
    sizes = np.unique(hashes, return_counts=True)[1].clip(max=MAX_COUNTED)
    # Good-Turing's estimate, with two standard errors to spare.
    repeated = int(sizes[sizes > 1].sum())
    repeats = (repeated + 2 * math.sqrt(2 * repeated)) / int(sizes.sum())
    return Fingerprint.of(hashes, repeats) if repeats <= MAX_REPEATS else None


def _repeat_their_targets(hashes: np.ndarray, targets: np.ndarray) -> bool:
    """Tell whether equal rows differ in their targets far less often than any two rows do."""
    _, firsts, kinds = np.unique(hashes, return_index=True, return_inverse=True)
    differing = np.count_nonzero(targets != targets[firsts][kinds])
    by_chance = np.mean(targets != np.random.default_rng(0).permutation(targets))
    return bool(differing < (len(hashes) - len(firsts)) * by_chance / 4)


def _cell_hashes(column: Column, cells: Any) -> np.ndarray:
    if column.has_numbers:  # 40 bits of a float survive being written as text, and 0 has no sign
        numbers = np.nan_to_num(np.asarray(cells, float) + 0.0, nan=np.inf)
        return (numbers.view(np.uint64) + np.uint64(2**23)) >> np.uint64(24)
    codes, texts = pd.factorize(cells)
    hashes = [zlib.crc32(text.encode(errors="replace")) for text in texts.tolist()]
    return np.array(hashes, np.uint64)[codes]
