"""Turns a CatBoost model into arrays, by watching which leaves some made-up rows reach.

Each split looks at one column, as long as `max_ctr_complexity` is 1. So rows that differ from a
blank row in a single column show every split, without CatBoost's hashes and target statistics.
"""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from scipy import sparse

from trialyard.tables.features import Features
from trialyard.tables.learners.boosters import CatBoostModel
from trialyard.tables.learners.symmetric import SymmetricTrees

PROBED_AT_ONCE = 2_000  # rows


def as_arrays(model: Any, like: Features, is_binary: bool) -> SymmetricTrees:
    width, counts = like.numbers.shape[1], model.get_tree_leaf_counts().astype(np.int64)
    depth = int(counts.max()).bit_length() - 1
    borders = model.get_borders()
    numbers = np.array([at for at in range(width) for _ in borders.get(at, ())], np.int64)
    thresholds = np.array([x for at in range(width) for x in borders.get(at, ())], np.float32)

    # A row just above each border, and then one for each code of each category.
    columns = np.r_[numbers, np.repeat(width + np.arange(len(like.sizes)), like.sizes)].astype(int)
    cells = np.concatenate([np.nextafter(thresholds, np.inf), *map(np.arange, like.sizes)])
    blank = _leaves(model, like, np.zeros(1, int), np.full(1, np.nan))[0]
    changes = _leaves(model, like, columns, cells) ^ blank

    # The first question is never answered with yes, and stands in for the levels that a tree lacks.
    levels = np.zeros((depth, len(counts)), np.int32)
    ends = np.searchsorted(columns, np.arange(width + len(like.sizes)), "right")
    of_columns = np.split(changes, ends[:-1])
    for rows, first in zip(of_columns[:width], np.r_[0, ends], strict=False):
        for level, trees, flags in _splits(rows, depth):
            levels[level, trees] = 1 + first + flags.argmax(1)
    lookups: dict[tuple[int, bytes], int] = {}
    for category, rows in enumerate(of_columns[width:]):
        for level, trees, flags in _splits(rows, depth):
            found = [lookups.setdefault((category, one.tobytes()), len(lookups)) for one in flags]
            levels[level, trees] = 1 + len(numbers) + np.array(found, int)

    # The questions ask whether a row differs from the blank one, so that one's leaf comes first.
    offsets, (scale, bias) = counts.cumsum() - counts, model.get_scale_and_bias()
    starts = offsets.repeat(counts)
    order = starts + ((np.arange(counts.sum()) - starts) ^ blank.repeat(counts))
    leaves = scale * model.get_leaf_values().reshape(counts.sum(), -1)[order]
    return SymmetricTrees(
        numbers=np.r_[0, numbers],
        thresholds=np.r_[np.inf, thresholds].astype(np.float32),
        categories=np.array([category for category, _ in lookups], np.int64),
        starts=np.cumsum([0, *(len(answers) for _, answers in lookups)])[:-1],
        answers=np.frombuffer(b"".join(answers for _, answers in lookups), bool),
        levels=levels,
        offsets=offsets,
        leaves=np.ascontiguousarray(leaves.T),
        bias=np.array(bias, float),
        is_binary=is_binary,
    )


def _splits(changes: np.ndarray, depth: int) -> Iterator[tuple[int, np.ndarray, np.ndarray]]:
    """For each level: the trees that these rows move at it, and which rows do so in each."""
    moved = np.bitwise_or.reduce(changes, 0)
    for level in range(depth):
        if len(trees := np.flatnonzero(moved >> level & 1)):
            yield level, trees, (changes[:, trees] >> level & 1).T.astype(bool)


def _leaves(model: Any, like: Features, columns: np.ndarray, cells: np.ndarray) -> np.ndarray:
    """For each cell, the leaf in each tree of a row that is otherwise blank."""
    width, sizes = like.numbers.shape[1], like.sizes
    leaves = np.empty((len(cells), model.tree_count_), np.uint16)
    for start in range(0, len(cells), PROBED_AT_ONCE):
        part = slice(start, start + PROBED_AT_ONCE)
        rows = np.zeros((len(cells[part]), width + len(sizes)), np.float32)
        rows[:, :width] = np.nan
        rows[np.arange(len(rows)), columns[part]] = cells[part]
        pool = CatBoostModel.pool(_features(rows, width, sizes))
        leaves[part] = model.calc_leaf_indexes(pool, thread_count=1)
    return leaves


def _features(rows: np.ndarray, width: int, sizes: Sequence[int]) -> Features:
    numbers, codes = rows[:, :width], rows[:, width:].astype(np.int32)
    return Features(numbers, numbers, codes, sizes, sparse.csr_matrix((len(rows), 0)))
