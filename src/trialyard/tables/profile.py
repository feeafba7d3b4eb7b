"""A small profile of each column's training rows, which holds none of those rows."""

import math
import random
import zlib
from collections import Counter
from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd

from trialyard.data.sheets.column import Column
from trialyard.tables.schema import ColumnProfile

QUANTILES = (0, 0.05, 0.5, 0.95, 1)
MOST_CATEGORIES, MOST_COMMON = 2_000, 20
COMMON = 5  # rows; the profile spells out no rarer category or word
RARE = "(a rare category)"
BACKGROUND = 16  # values of each column
MOST_WORDS = 40  # in a text of the background


def profile(columns: Sequence[Column], values: Sequence[Any]) -> dict[str, ColumnProfile]:
    """`values` has each column's training rows, as `Table.values` gives them."""
    return {
        column.name: _profile(column, pd.Series(cells))
        for column, cells in zip(columns, values, strict=True)
    }


def unfamiliar(column: Column, values: Any, known: ColumnProfile) -> np.ndarray:
    """Flags the unseen categories, and the numbers or dates outside the range of training."""
    if column.kind == "category":
        codes, distinct = pd.factorize(values)
        seen = {*known.categories.split(), checksum("")}
        return np.array([checksum(one) not in seen for one in distinct.tolist()], bool)[codes]
    if not known.quantiles:
        return np.zeros(len(values), bool)
    return np.asarray((values < known.quantiles[0]) | (values > known.quantiles[-1]))


def is_spelt(column: Column, rows: Any) -> Any:
    """Whether a bundle may spell out a category that has so many rows."""
    return (rows >= COMMON) & (not column.names_groups)


def cuts_of(known: ColumnProfile) -> np.ndarray:
    return np.unique(np.array(known.background, float))


def histogram(numbers: np.ndarray, cuts: np.ndarray) -> np.ndarray:
    """Count the numbers below the first cut, at it, between it and the next, and so on."""
    bins = np.searchsorted(cuts, numbers, "left") + np.searchsorted(cuts, numbers, "right")
    return np.bincount(bins, minlength=2 * len(cuts) + 1)


def _profile(column: Column, cells: pd.Series) -> ColumnProfile:
    present = cells[~are_blank(column, cells)]
    made = ColumnProfile(rows=len(cells), blanks=len(cells) - len(present), counts=[])
    # Evenly spaced among the sorted values, with the blanks last.
    places = ((np.arange(BACKGROUND) + 0.5) * len(cells) / BACKGROUND).astype(int)
    places = places[places < len(present)]
    if column.kind == "category":
        counts = present.value_counts()
        kept = counts.iloc[:MOST_CATEGORIES]
        made.categories = " ".join(sorted(map(checksum, kept.index[kept > 1])))
        made.singles = int((kept == 1).sum())
        made.rare = int(kept[kept <= 2].sum() + counts.iloc[MOST_CATEGORIES:].sum())
        common = counts[is_spelt(column, counts)].iloc[:MOST_COMMON]
        made.common, made.counts = [*map(str, common.index)], common.tolist()
        picked = counts.iloc[np.searchsorted(counts.cumsum(), places, side="right")]
        made.background = [str(name) if is_spelt(column, n) else RARE for name, n in picked.items()]
    elif column.kind == "text":
        made.background = [*_made_up_texts(present, len(places))]
    elif len(present):
        ordered = np.sort(present.to_numpy())
        made.quantiles = np.quantile(ordered, QUANTILES, method="nearest").tolist()
        made.background = ordered[places].tolist()
        made.counts = histogram(ordered, cuts_of(made)).tolist()
    return made


def _made_up_texts(texts: pd.Series, count: int) -> list[str]:
    """Common words drawn at random, since a blank is no typical text and a real one is private."""
    some = [text.split() for text in texts.iloc[:: 1 + len(texts) // 2000]]
    rows = Counter(word for words in some for word in dict.fromkeys(words))
    common = {word: n for word, n in rows.items() if n >= COMMON and len(word) <= 20}
    if not common:
        return []
    length = min(math.ceil(sum(common.values()) / len(some)), MOST_WORDS)
    drawn = random.Random(0).choices([*common], [*common.values()], k=count * length)
    return [" ".join(drawn[at::count]) for at in range(count)]


def are_blank(column: Column, values: Any) -> np.ndarray:
    return np.isnan(np.asarray(values)) if column.has_numbers else np.asarray(values == "", bool)


def checksum(category: str) -> str:
    return f"{zlib.crc32(category.encode()):08x}"
