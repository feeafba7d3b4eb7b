"""A small profile of the training rows, and the ways in which new rows differ from it."""

import math
import random
import zlib
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from enum import StrEnum
from typing import Any

import numpy as np
import pandas as pd

from trialyard.sheets.cell_text import listed, quoted
from trialyard.sheets.column import Column
from trialyard.tables.schema import ColumnProfile
from trialyard.text import brief, counted

QUANTILES = (0, 0.05, 0.5, 0.95, 1)
MOST_CATEGORIES = 2_000
COMMON = 5  # rows; the profile spells out no rarer category or word
RARE = "(a rare category)"
BACKGROUND = 16  # values of each column
MOST_WORDS = 40  # in a text of the background
FEWEST_TO_SHIFT = 20  # rows
BY_CHANCE = 1e-4  # small, since every column of every file is tested


class Kind(StrEnum):
    BLANKS = "blanks"  # far more than in training
    UNSEEN = "unseen"  # categories
    RANGE = "range"  # numbers or dates outside that of training
    SHIFT = "shift"  # within the range, but mostly at one end of it


@dataclass(frozen=True)
class Finding:
    column: str
    kind: Kind
    count: int  # of the rows that it is about
    rows: int
    first: int  # the position of the first such row
    message: str


def profile(columns: Sequence[Column], values: Sequence[Any]) -> dict[str, ColumnProfile]:
    """`values` has each column's training rows, as `Table.values` gives them."""
    return {
        column.name: _profile(column, pd.Series(cells))
        for column, cells in zip(columns, values, strict=True)
    }


def findings(
    columns: Sequence[Column], values: Sequence[Any], profiles: Mapping[str, ColumnProfile]
) -> list[Finding]:
    """What more rows from the training data's source would not show, with the most rows first."""
    found = []
    for column, given in zip(columns, values, strict=True):
        if (known := profiles.get(column.name)) is None or _is_familiar(column, given, known):
            continue
        cells = pd.Series(given).reset_index(drop=True)
        for kind, flags, what, detail in _differences(column, cells, known):
            count, rows = int(flags.sum()), len(cells)
            where = f"in {count:,} of {counted(rows, 'row')}"
            message = f"{quoted(column.name)} {what} {where}: {detail}."
            found.append(Finding(column.name, kind, count, rows, int(flags.idxmax()), message))
    return sorted(found, key=lambda finding: -finding.count)


def unfamiliar(column: Column, values: Any, known: ColumnProfile) -> np.ndarray:
    """Flags the unseen categories, and the numbers or dates outside the range of training."""
    if column.kind == "category":
        codes, distinct = pd.factorize(values)
        seen = {*known.categories.split(), _checksum("")}
        return np.array([_checksum(one) not in seen for one in distinct.tolist()], bool)[codes]
    if not known.quantiles:
        return np.zeros(len(values), bool)
    return np.asarray((values < known.quantiles[0]) | (values > known.quantiles[-1]))


def _is_familiar(column: Column, values: Any, known: ColumnProfile) -> bool:
    """Spares a few ordinary rows the slow tests, none of which could find anything."""
    if len(values) >= FEWEST_TO_SHIFT:
        return False
    has_blanks = any(cell == "" or cell != cell for cell in values.tolist())
    return not has_blanks and not unfamiliar(column, values, known).any()


def _profile(column: Column, cells: pd.Series) -> ColumnProfile:
    present = cells[~_are_blank(column, cells)]
    made = ColumnProfile(rows=len(cells), blanks=len(cells) - len(present))
    # Evenly spaced among the sorted values, with the blanks last.
    places = ((np.arange(BACKGROUND) + 0.5) * len(cells) / BACKGROUND).astype(int)
    places = places[places < len(present)]
    if column.kind == "category":
        counts = present.value_counts()
        kept = counts.iloc[:MOST_CATEGORIES]
        made.categories = " ".join(sorted(map(_checksum, kept.index)))
        made.rare = int(kept[kept <= 2].sum() + counts.iloc[MOST_CATEGORIES:].sum())
        picked = counts.iloc[np.searchsorted(counts.cumsum(), places, side="right")]
        made.background = [str(name) if n >= COMMON else RARE for name, n in picked.items()]
    elif column.kind == "text":
        made.background = [*_made_up_texts(present, len(places))]
    elif len(present):
        ordered = np.sort(present.to_numpy())
        made.quantiles = np.quantile(ordered, QUANTILES, method="nearest").tolist()
        made.background = ordered[places].tolist()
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


def _differences(
    column: Column, cells: pd.Series, known: ColumnProfile
) -> Iterator[tuple[Kind, pd.Series, str, str]]:
    """Each with the rows that it is about, and two parts of its message."""
    blank = _are_blank(column, cells)
    if blank.any() and (not known.blanks or _is_more(blank, known.blanks, known.rows, by=0.1)):
        before = f"{known.blanks:,} in {known.rows:,}" if known.blanks else "no blanks"
        yield Kind.BLANKS, blank, "is blank", f"training had {before}"
    present, trained = cells[~blank], known.rows - known.blanks
    odd = pd.Series(unfamiliar(column, present, known), present.index)
    if column.kind == "category":
        # The share of rare values in training tells how often to expect a new one (Good-Turing).
        if odd.any() and (not known.rare or _is_more(odd, known.rare, trained, by=0.02)):
            examples = listed(present[odd].value_counts().index, 3)
            yield Kind.UNSEEN, odd, "has an unseen category", examples
    elif known.quantiles and len(present):
        _, low, _, high, _ = known.quantiles
        if _is_more(odd, 2, trained, by=0.05) or _are_far(column, present, known):
            reach = f"{_span(column, present[odd])}, against {_span(column, known.quantiles)}"
            yield Kind.RANGE, odd, "is outside the range of training", reach
            return
        for side, flags in (("low", present < low), ("high", present > high)):
            if len(present) >= FEWEST_TO_SHIFT and _is_more(flags, trained // 20, trained, by=0.6):
                reach = f"{_span(column, present[flags])}, against {_span(column, [low, high])}"
                yield Kind.SHIFT, flags, f"is unusually {side}", f"{reach} for most of training"


def _is_more(flags: pd.Series, before: int, rows: int, by: float) -> bool:
    """Whether the flagged share exceeds `before` in `rows` by this much, and beyond chance."""
    count = int(flags.sum())
    if count / len(flags) < before / max(rows, 1) + by:
        return False
    return _fishers_chance(count, len(flags), before, rows) < BY_CHANCE


def _fishers_chance(count: int, new: int, before: int, rows: int) -> float:
    """That `count` or more of all flagged rows are new. scipy.stats takes too long to import."""
    from scipy.special import gammaln  # which a network's small install lacks

    def log_choices(n: Any, k: Any) -> Any:
        return gammaln(n + 1) - gammaln(k + 1) - gammaln(n - k + 1)

    flagged = before + count
    counts = np.arange(count, min(flagged, new) + 1)
    ways = log_choices(new, counts) + log_choices(rows, flagged - counts)
    return float(np.exp(ways - log_choices(new + rows, flagged)).sum())


def _are_far(column: Column, present: pd.Series, known: ColumnProfile) -> bool:
    """Whether any value is too far out to be a new record. A long tail allows for more."""
    least, low, median, high, most = known.quantiles
    slack = 100 / (known.rows - known.blanks) + (0.1 if column.kind == "date" else 1)
    sides = ((low, least, least - present.min()), (high, most, present.max() - most))
    for usual, extreme, beyond in sides:
        reach = abs(extreme - median)
        tail = min(reach / abs(usual - median), 30) if usual != median else 30 if reach else 1
        if beyond > max(reach, (most - least) / 2) * (tail - 1 + slack):
            return True
    return False


def _span(column: Column, values: Any) -> str:
    ends = [float(np.min(values)), float(np.max(values))]
    if column.kind == "date":
        return " to ".join(dict.fromkeys(str(np.datetime64(int(end // 1), "D")) for end in ends))
    return " to ".join(dict.fromkeys(map(brief, ends)))


def _are_blank(column: Column, cells: pd.Series) -> pd.Series:
    return cells.isna() if column.has_numbers else cells == ""


def _checksum(category: str) -> str:
    return f"{zlib.crc32(category.encode()):08x}"
