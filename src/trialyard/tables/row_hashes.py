"""Hashes of a table's rows, for the fingerprint by which `evaluate` knows training rows."""

import math
import zlib
from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd

from trialyard.data.sheets.column import Column
from trialyard.models.bundles.manifest import Fingerprint, splitmix64
from trialyard.tables.copies import copy_numbers

MOST_REPEATS = 0.2  # of new rows, that would equal a training row by chance
MOST_COUNTED = 5  # equal rows; one very common row says little about the others


def row_hashes(columns: Sequence[Column], values: Sequence[Any]) -> np.ndarray:
    """The target is no part of a hash, or a guess at it could be tested."""
    hashes = np.zeros(len(values[0]), np.uint64)
    for column, cells in zip(columns, values, strict=True):
        hashes = splitmix64(hashes + _cell_hashes(column, cells) + np.uint64(1))
    return hashes


def fingerprint_of(
    columns: Sequence[Column], values: Sequence[pd.Series], targets: np.ndarray
) -> Fingerprint | None:
    """There is none if rows are often equal by chance: so few kinds of row could all be tried."""
    hashes = row_hashes(columns, values)
    if _repeat_their_targets(hashes, targets):  # then some may be copies, which new rows lack
        hashes = hashes[np.unique(copy_numbers(columns, values, targets), return_index=True)[1]]
    sizes = np.unique(hashes, return_counts=True)[1].clip(max=MOST_COUNTED)
    # Good-Turing's estimate, with two standard errors to spare.
    repeated = int(sizes[sizes > 1].sum())
    repeats = (repeated + 2 * math.sqrt(2 * repeated)) / int(sizes.sum())
    return Fingerprint.of(hashes, repeats) if repeats <= MOST_REPEATS else None


def _repeat_their_targets(hashes: np.ndarray, targets: np.ndarray) -> bool:
    """Whether equal rows differ in their targets far less often than any two rows do."""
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
