"""Profile each column's training rows, and find how new rows differ from that profile.

A profile holds none of the rows that it was made from.
"""

import math
import random
import zlib
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from enum import StrEnum
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from trialyard.core.text import brief, counted
from trialyard.data.sheets.cell_text import listed, quoted
from trialyard.data.sheets.column import Column
from trialyard.tables.schema import ColumnProfile

QUANTILES = (0, 0.05, 0.5, 0.95, 1)
MAX_CATEGORIES, MAX_COMMON = 2_000, 20
COMMON = 5  # rows; the profile spells out no rarer category or word
RARE = "(a rare category)"
BACKGROUND = 16  # values of each column
MAX_WORDS = 40  # in a text of the background


def profile_columns(columns: Sequence[Column], values: Sequence[Any]) -> dict[str, ColumnProfile]:
    """Profile the columns. `values` has their training rows, as `Table.values` gives them."""
    return {
        column.name: _profile(column, pd.Series(cells))
        for column, cells in zip(columns, values, strict=True)
    }


def unseen_mask(column: Column, values: Any, known: ColumnProfile) -> np.ndarray:
    """Flag the unseen categories, and the numbers or dates outside the range of training."""
    if column.kind == "category":
        codes, distinct = pd.factorize(values)
        return _are_unseen(distinct.tolist(), known)[codes]
    if not known.quantiles:
        return np.zeros(len(values), bool)
    return np.asarray((values < known.quantiles[0]) | (values > known.quantiles[-1]))


def _are_unseen(categories: list[str], known: ColumnProfile) -> np.ndarray:
    seen = {*known.categories.split(), checksum("")}
    return np.array([checksum(one) not in seen for one in categories], bool)


def may_store_name(column: Column, rows: Any) -> Any:
    """Tell whether a bundle may spell out a category that has so many rows."""
    return (rows >= COMMON) & (not column.names_groups)


def cuts_of(known: ColumnProfile) -> np.ndarray:
    return np.unique(np.array(known.background, float))


def histogram(numbers: np.ndarray, cuts: np.ndarray) -> np.ndarray:
    """Count the numbers below the first cut, at it, between it and the next, and so on."""
    ordered = np.sort(numbers)  # several times as fast as to search the cuts for each number
    ends = np.empty(2 * len(cuts) + 2, int)
    ends[0], ends[-1] = 0, len(ordered)
    ends[1:-1:2], ends[2:-1:2] = ordered.searchsorted(cuts), ordered.searchsorted(cuts, "right")
    return ends[1:] - ends[:-1]


def _profile(column: Column, cells: pd.Series) -> ColumnProfile:
    present = cells[~are_blank(column, cells)]
    made = ColumnProfile(rows=len(cells), blanks=len(cells) - len(present), counts=[])
    # Evenly spaced among the sorted values, with the blanks last.
    places = ((np.arange(BACKGROUND) + 0.5) * len(cells) / BACKGROUND).astype(int)
    places = places[places < len(present)]
    if column.kind == "category":
        counts = present.value_counts()
        kept = counts.iloc[:MAX_CATEGORIES]
        made.categories = " ".join(sorted(map(checksum, kept.index[kept > 1])))
        made.singles = int((kept == 1).sum())
        made.rare = int(kept[kept <= 2].sum() + counts.iloc[MAX_CATEGORIES:].sum())
        common = counts[may_store_name(column, counts)].iloc[:MAX_COMMON]
        made.common, made.counts = [*map(str, common.index)], common.tolist()
        picked = counts.iloc[np.searchsorted(counts.cumsum(), places, side="right")]
        made.background = [
            str(name) if may_store_name(column, n) else RARE for name, n in picked.items()
        ]
    elif column.kind == "text":
        made.background = [*_synthetic_texts(present, len(places))]
    elif len(present):
        ordered = np.sort(present.to_numpy())
        made.quantiles = np.quantile(ordered, QUANTILES, method="nearest").tolist()
        made.background = ordered[places].tolist()
        made.counts = histogram(ordered, cuts_of(made)).tolist()
    return made


def _synthetic_texts(texts: pd.Series, count: int) -> list[str]:
    """Draw common words at random, since a blank is no typical text and a real one is private."""
    some = [text.split() for text in texts.iloc[:: 1 + len(texts) // 2000]]
    rows = Counter(word for words in some for word in dict.fromkeys(words))
    common = {word: n for word, n in rows.items() if n >= COMMON and len(word) <= 20}
    if not common:
        return []
    length = min(math.ceil(sum(common.values()) / len(some)), MAX_WORDS)
    drawn = random.Random(0).choices([*common], [*common.values()], k=count * length)
    return [" ".join(drawn[at::count]) for at in range(count)]


def are_blank(column: Column, values: Any) -> np.ndarray:
    return np.isnan(np.asarray(values)) if column.has_numbers else np.asarray(values == "", bool)


def checksum(category: str) -> str:
    return f"{zlib.crc32(category.encode()):08x}"


# The ways in which new rows differ from the profile of the training rows.

MIN_TO_SHIFT = 20  # rows
MIN_SHIFT = 0.1  # of a column's rows
SIGNIFICANCE = 1e-4  # small, since every column of every file is tested
MAX_TALLIED = 5_000  # categories


class DriftKind(StrEnum):
    """A way in which a column can drift."""

    BLANKS = "blanks"  # far more than in training
    UNSEEN = "unseen"  # categories
    RANGE = "range"  # numbers or dates outside that of training
    SHIFT = "shift"  # the values of training, but in other shares


@dataclass(frozen=True)
class Finding:
    """One column's drift of one kind."""

    column: str
    kind: DriftKind
    count: int  # of the rows that it is about
    rows: int
    first: int | None  # the number of the first such row; a shift is no single row's
    message: str


class DriftDetector:
    """Compares rows with training. They may come in parts, and none of them is kept."""

    def __init__(self, columns: Sequence[Column], profiles: Mapping[str, ColumnProfile]) -> None:
        self.rows = 0
        self._tallies = {
            at: _ColumnCounts(column, profiles[column.name])
            for at, column in enumerate(columns)
            if column.name in profiles
        }

    def add(self, values: Sequence[Any], numbers: np.ndarray) -> "DriftDetector":
        """Count more rows.

        `values` are as `Table.values` gives them, and `numbers` are the rows'.
        """
        self.rows += len(numbers)
        for at, tally in self._tallies.items():
            tally.add(values[at], numbers)
        return self

    def merge(self, other: "DriftDetector") -> "DriftDetector":
        """Add the counts of another detector of the same columns, but no unseen category's name."""
        self.rows += other.rows
        for at, tally in self._tallies.items():
            tally.merge(other._tallies[at])
        return self

    def checks(self) -> list[tuple[str, DriftKind]]:
        """List each column with each kind of drift that `findings` looks for in it."""
        columns = (tally.column for tally in self._tallies.values())
        return [(column.name, kind) for column in columns for kind in _kinds_of_drift(column)]

    def findings(self) -> list[Finding]:
        """Return the differences that chance does not explain, those of the most rows first."""
        found = []
        for tally in self._tallies.values():
            name = tally.column.name
            for kind, rows, what, detail in _differences(tally):
                where = f"in {rows.count:,} of {counted(self.rows, 'row')}"
                message = f"{quoted(name)} {what} {where}: {detail}."
                found.append(Finding(name, kind, rows.count, self.rows, rows.first, message))
        return sorted(found, key=lambda finding: -finding.count)

    def unchecked(self) -> list[str]:
        """Name what `findings` could not have found drift in."""
        texts = [one.column.name for one in self._tallies.values() if one.column.kind == "text"]
        gaps = [f"the wording of {listed(texts)}"] if texts else []
        if self.rows < MIN_TO_SHIFT:
            gaps.append(f"the shares of familiar values, which takes {MIN_TO_SHIFT} rows")
        return gaps


def _kinds_of_drift(column: Column) -> list[DriftKind]:
    if column.kind == "text":
        return [DriftKind.BLANKS]
    odd = DriftKind.RANGE if column.has_numbers else DriftKind.UNSEEN
    return [DriftKind.BLANKS, odd, *[DriftKind.SHIFT] * (not column.names_groups)]


@dataclass
class _RowCount:
    count: int = 0
    first: int | None = None

    def add(self, numbers: np.ndarray) -> None:
        self.count += len(numbers)
        if self.first is None and len(numbers):
            self.first = int(numbers[0])


class _ColumnCounts:
    """What one column's new rows have held so far."""

    def __init__(self, column: Column, known: ColumnProfile) -> None:
        self.column, self.known = column, known
        self.present, self.blank, self.odd = 0, _RowCount(), _RowCount()
        self.least_odd, self.most_odd = math.inf, -math.inf
        self.categories, self.unseen = Counter[str](), Counter[str]()
        self.cuts = cuts_of(known) if column.has_numbers else np.empty(0)
        self.counts = np.zeros(2 * len(self.cuts) + 1, int)

    def add(self, values: Any, numbers: np.ndarray) -> None:
        if self.column.kind == "category":
            self._add_categories(values, numbers)
            return
        is_blank = are_blank(self.column, values)
        self._add_blanks(is_blank, numbers)
        if self.column.has_numbers:
            values = np.asarray(values)
            self.counts += histogram(values[~is_blank], self.cuts)
            if (is_odd := unseen_mask(self.column, values, self.known)).any():
                self.odd.add(numbers[is_odd])
                self.least_odd = values[is_odd].min(initial=self.least_odd)
                self.most_odd = values[is_odd].max(initial=self.most_odd)

    def merge(self, other: "_ColumnCounts") -> None:
        self.present += other.present
        self.blank.count += other.blank.count
        self.odd.count += other.odd.count
        self.least_odd = min(self.least_odd, other.least_odd)
        self.most_odd = max(self.most_odd, other.most_odd)
        self.categories = _count_categories(self.categories, other.categories)
        self.counts += other.counts

    def _add_blanks(self, is_blank: np.ndarray, numbers: np.ndarray) -> None:
        self.blank.add(blanks := numbers[is_blank])
        self.present += len(numbers) - len(blanks)

    def _add_categories(self, values: Any, numbers: np.ndarray) -> None:
        """Look at each distinct category once."""
        codes, distinct = (np.zeros(1, int), values) if len(values) == 1 else pd.factorize(values)
        names, rows = distinct.tolist(), np.bincount(codes).tolist()
        is_unseen = _are_unseen(names, self.known)
        self._add_blanks(np.array([not name for name in names], bool)[codes], numbers)
        self.odd.add(numbers[is_unseen[codes]])
        seen, unseen = dict[str, int](), dict[str, int]()
        for name, count, is_new in zip(names, rows, is_unseen.tolist(), strict=True):
            (unseen if is_new else seen)[name] = count
        seen.pop("", None)
        self.categories = _count_categories(self.categories, seen)
        self.unseen = _count_categories(self.unseen, unseen)


def _count_categories(tallied: Counter[str], counts: Mapping[str, int]) -> Counter[str]:
    tallied.update(counts)
    is_large = len(tallied) > MAX_TALLIED
    return Counter(dict(tallied.most_common(MAX_TALLIED))) if is_large else tallied


Difference = tuple[
    DriftKind, _RowCount, str, str
]  # the rows that it is about, and two parts of a message


def _differences(tally: _ColumnCounts) -> Iterator[Difference]:
    column, known, blank, odd = tally.column, tally.known, tally.blank, tally.odd
    rows, trained = tally.present + blank.count, known.rows - known.blanks
    if blank.count and (
        not known.blanks
        or _is_significantly_more(blank.count, rows, known.blanks, known.rows, by=0.1)
    ):
        before = f"{known.blanks:,} in {known.rows:,}" if known.blanks else "no blanks"
        yield DriftKind.BLANKS, blank, "is blank", f"training had {before}"
    if odd.count and column.kind == "category":
        # The share of rare values in training tells how often to expect a new one (Good-Turing).
        if not known.rare or _is_significantly_more(
            odd.count, tally.present, known.rare, trained, by=0.02
        ):
            examples = listed((name for name, _ in tally.unseen.most_common()), 3)
            yield DriftKind.UNSEEN, odd, "has an unseen category", examples
    elif odd.count and (
        _is_significantly_more(odd.count, tally.present, 2, trained, by=0.05) or _is_far(tally)
    ):
        ends = _span(column, tally.least_odd, tally.most_odd)
        usual = _span(column, known.quantiles[0], known.quantiles[-1])
        yield DriftKind.RANGE, odd, "is outside the range of training", f"{ends}, against {usual}"
    if tally.present >= MIN_TO_SHIFT and trained and DriftKind.SHIFT in _kinds_of_drift(column):
        yield from _shift(tally)


class _Share(NamedTuple):
    """The rows with one value, or those on one side of a cut."""

    what: str
    now: int
    before: float  # in training
    is_one_value: bool = True


def _shift(tally: _ColumnCounts) -> Iterator[Difference]:
    """Yield the largest change in a share of the rows that unseen values do not account for."""
    known, rows = tally.known, tally.present
    trained = known.rows - known.blanks
    # A profile without counts has only its background to go by, in steps of so many rows.
    step = known.rows / BACKGROUND
    slack = (step / trained if known.counts is None else 0) + tally.odd.count / rows
    shares = (
        _number_shares(tally, step) if tally.column.has_numbers else _category_shares(tally, step)
    )

    def rank(share: _Share) -> tuple[bool, bool, float]:
        rise = share.now / rows - share.before / trained
        return share.is_one_value and share.now == rows, rise > 0, abs(rise)

    for share in sorted(shares, key=rank, reverse=True):
        is_constant, is_rise, _ = rank(share)
        now, before = share.now, min(round(share.before), trained)
        # One value in every row is likely a fault upstream, however common that value was.
        by = slack + (0.02 if is_constant else MIN_SHIFT)
        more, fewer = (now, before) if is_rise else (rows - now, trained - before)
        if _is_significantly_more(more, rows, fewer, trained, by):
            detail = f"{now / rows:.0%} of its values, against {before / trained:.0%} in training"
            yield DriftKind.SHIFT, _RowCount(now), share.what, detail
            return


def _number_shares(tally: _ColumnCounts, step: float) -> Iterator[_Share]:
    """Yield the rows on either side of each cut, as in a Kolmogorov-Smirnov test."""
    known, cuts, new = tally.known, tally.cuts, tally.counts
    old = np.array(known.counts or step * histogram(np.array(known.background), cuts))
    for at, cut in enumerate(cuts.tolist()):
        own, value = 2 * at + 1, _span(tally.column, cut)
        sides = {"below": slice(own), "above": slice(own + 1, None)}
        sides |= {"at most": slice(own + 1), "at least": slice(own, None)}
        for side, bins in sides.items():
            yield _Share(f"is {side} {value}", int(new[bins].sum()), old[bins].sum(), False)
        if new[own] == tally.present:
            yield _Share(f"is {value}", tally.present, old[own])


def _category_shares(tally: _ColumnCounts, step: float) -> Iterator[_Share]:
    """Yield the shares of training's common categories, and of the new rows' commonest."""
    known, of_others = tally.known, 0
    if known.counts is None:
        old = {str(name): n * step for name, n in Counter(known.background).items()}
        old.pop(RARE, None)
    else:
        old = dict(zip(known.common, known.counts, strict=True))
        of_others = known.counts[-1] if len(old) == MAX_COMMON else COMMON - 1
    for name in {**old, **dict(tally.categories.most_common(1))}:
        yield _Share(f"is {quoted(name)}", tally.categories[name], old.get(name, of_others))


def _is_significantly_more(count: int, new: int, before: int, rows: int, by: float) -> bool:
    """Tell whether `count` in `new` exceeds `before` in `rows` by this share, and beyond chance."""
    if count / new < before / max(rows, 1) + by:
        return False
    return _fisher_p_value(count, new, before, rows) < SIGNIFICANCE


def _fisher_p_value(count: int, new: int, before: int, rows: int) -> float:
    """Return the p-value of Fisher's one-sided exact test. scipy.stats is too slow to import."""
    from scipy.special import gammaln  # which a network's small install lacks

    def log_choices(n: Any, k: Any) -> Any:
        return gammaln(n + 1) - gammaln(k + 1) - gammaln(n - k + 1)

    flagged = before + count
    counts = np.arange(count, min(flagged, new, count + 10_000) + 1)  # later terms vanish
    ways = log_choices(new, counts) + log_choices(rows, flagged - counts)
    return float(np.exp(ways - log_choices(new + rows, flagged)).sum())


def _is_far(tally: _ColumnCounts) -> bool:
    """Tell whether any value is too far out to be a new record. A long tail allows for more."""
    column, known = tally.column, tally.known
    least, low, median, high, most = known.quantiles
    slack = 100 / (known.rows - known.blanks) + (0.1 if column.kind == "date" else 1)
    sides = ((low, least, least - tally.least_odd), (high, most, tally.most_odd - most))
    for usual, extreme, beyond in sides:
        reach = abs(extreme - median)
        tail = min(reach / abs(usual - median), 30) if usual != median else 30 if reach else 1
        if beyond > max(reach, (most - least) / 2) * (tail - 1 + slack):
            return True
    return False


def _span(column: Column, *ends: float) -> str:
    if column.kind == "date":
        return " to ".join(dict.fromkeys(str(np.datetime64(int(end // 1), "D")) for end in ends))
    return " to ".join(dict.fromkeys(brief(float(end)) for end in ends))
