"""The ways in which new rows differ from the profile of the training rows."""

import math
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from enum import StrEnum
from typing import Any, NamedTuple

import numpy as np

from trialyard.core.text import brief, counted
from trialyard.data.sheets.cell_text import listed, quoted
from trialyard.data.sheets.column import Column
from trialyard.tables import profile
from trialyard.tables.schema import ColumnProfile

FEWEST_TO_SHIFT = 20  # rows
LEAST_SHIFT = 0.1  # of a column's rows
BY_CHANCE = 1e-4  # small, since every column of every file is tested
MOST_TALLIED = 5_000  # categories


class Kind(StrEnum):
    BLANKS = "blanks"  # far more than in training
    UNSEEN = "unseen"  # categories
    RANGE = "range"  # numbers or dates outside that of training
    SHIFT = "shift"  # the values of training, but in other shares


@dataclass(frozen=True)
class Finding:
    column: str
    kind: Kind
    count: int  # of the rows that it is about
    rows: int
    first: int | None  # the number of the first such row; a shift is no single row's
    message: str


class Drift:
    """Compares rows with training. They may come in parts, and none of them is kept."""

    def __init__(self, columns: Sequence[Column], profiles: Mapping[str, ColumnProfile]) -> None:
        self._rows = 0
        self._tallies = {
            at: _Tally(column, profiles[column.name])
            for at, column in enumerate(columns)
            if column.name in profiles
        }

    def add(self, values: Sequence[Any], numbers: np.ndarray) -> "Drift":
        """`values` are as `Table.values` gives them, and `numbers` are those of their rows."""
        self._rows += len(numbers)
        for at, tally in self._tallies.items():
            tally.add(values[at], numbers)
        return self

    def findings(self) -> list[Finding]:
        """What more rows from the training data's source would not show, the most rows first."""
        found = []
        for tally in self._tallies.values():
            name = tally.column.name
            for kind, rows, what, detail in _differences(tally):
                where = f"in {rows.count:,} of {counted(self._rows, 'row')}"
                message = f"{quoted(name)} {what} {where}: {detail}."
                found.append(Finding(name, kind, rows.count, self._rows, rows.first, message))
        return sorted(found, key=lambda finding: -finding.count)

    def unchecked(self) -> list[str]:
        """Name what `findings` could not have found drift in."""
        texts = [one.column.name for one in self._tallies.values() if one.column.kind == "text"]
        gaps = [f"the wording of {listed(texts)}"] if texts else []
        if self._rows < FEWEST_TO_SHIFT:
            gaps.append(f"the shares of familiar values, which takes {FEWEST_TO_SHIFT} rows")
        return gaps


@dataclass
class _Rows:
    count: int = 0
    first: int | None = None

    def add(self, numbers: np.ndarray) -> None:
        self.count += len(numbers)
        if self.first is None and len(numbers):
            self.first = int(numbers[0])


class _Tally:
    """What one column's new rows have held so far."""

    def __init__(self, column: Column, known: ColumnProfile) -> None:
        self.column, self.known = column, known
        self.present, self.blank, self.odd = 0, _Rows(), _Rows()
        self.least_odd, self.most_odd = math.inf, -math.inf
        self.categories, self.unseen = Counter[str](), Counter[str]()
        self.cuts = profile.cuts_of(known) if column.has_numbers else np.empty(0)
        self.counts = np.zeros(2 * len(self.cuts) + 1, int)

    def add(self, values: Any, numbers: np.ndarray) -> None:
        values = np.asarray(values)
        if (blank := profile.are_blank(self.column, values)).any():
            self.blank.add(numbers[blank])
            values, numbers = values[~blank], numbers[~blank]
        self.present += len(values)
        if self.column.kind == "text":
            return
        is_odd = profile.unfamiliar(self.column, values, self.known)
        self.odd.add(numbers[is_odd])
        if self.column.kind == "category":
            self.categories = _with(self.categories, values[~is_odd])
            self.unseen = _with(self.unseen, values[is_odd])
            return
        self.counts += profile.histogram(values, self.cuts)
        self.least_odd = values[is_odd].min(initial=self.least_odd)
        self.most_odd = values[is_odd].max(initial=self.most_odd)


def _with(tallied: Counter[str], values: np.ndarray) -> Counter[str]:
    tallied.update(values.tolist())
    is_large = len(tallied) > MOST_TALLIED
    return Counter(dict(tallied.most_common(MOST_TALLIED))) if is_large else tallied


Difference = tuple[Kind, _Rows, str, str]  # the rows that it is about, and two parts of a message


def _differences(tally: _Tally) -> Iterator[Difference]:
    column, known, blank, odd = tally.column, tally.known, tally.blank, tally.odd
    rows, trained = tally.present + blank.count, known.rows - known.blanks
    if blank.count and (
        not known.blanks or _is_more(blank.count, rows, known.blanks, known.rows, by=0.1)
    ):
        before = f"{known.blanks:,} in {known.rows:,}" if known.blanks else "no blanks"
        yield Kind.BLANKS, blank, "is blank", f"training had {before}"
    if odd.count and column.kind == "category":
        # The share of rare values in training tells how often to expect a new one (Good-Turing).
        if not known.rare or _is_more(odd.count, tally.present, known.rare, trained, by=0.02):
            examples = listed((name for name, _ in tally.unseen.most_common()), 3)
            yield Kind.UNSEEN, odd, "has an unseen category", examples
    elif odd.count and (_is_more(odd.count, tally.present, 2, trained, by=0.05) or _is_far(tally)):
        ends = _span(column, tally.least_odd, tally.most_odd)
        usual = _span(column, known.quantiles[0], known.quantiles[-1])
        yield Kind.RANGE, odd, "is outside the range of training", f"{ends}, against {usual}"
    if (
        tally.present >= FEWEST_TO_SHIFT
        and trained
        and column.kind != "text"
        and not column.names_groups
    ):
        yield from _shift(tally)


class _Share(NamedTuple):
    """The rows with one value, or those on one side of a cut."""

    what: str
    now: int
    before: float  # in training
    is_one_value: bool = True


def _shift(tally: _Tally) -> Iterator[Difference]:
    """The largest change in a share of the rows that unfamiliar values do not account for."""
    known, rows = tally.known, tally.present
    trained = known.rows - known.blanks
    # A profile without counts has only its background to go by, in steps of so many rows.
    step = known.rows / profile.BACKGROUND
    slack = (step / trained if known.counts is None else 0) + tally.odd.count / rows
    shares = _of_numbers(tally, step) if tally.column.has_numbers else _of_categories(tally, step)

    def rank(share: _Share) -> tuple[bool, bool, float]:
        rise = share.now / rows - share.before / trained
        return share.is_one_value and share.now == rows, rise > 0, abs(rise)

    for share in sorted(shares, key=rank, reverse=True):
        is_constant, is_rise, _ = rank(share)
        now, before = share.now, min(round(share.before), trained)
        # One value in every row is likely a fault upstream, however common that value was.
        by = slack + (0.02 if is_constant else LEAST_SHIFT)
        more, fewer = (now, before) if is_rise else (rows - now, trained - before)
        if _is_more(more, rows, fewer, trained, by):
            detail = f"{now / rows:.0%} of its values, against {before / trained:.0%} in training"
            yield Kind.SHIFT, _Rows(now), share.what, detail
            return


def _of_numbers(tally: _Tally, step: float) -> Iterator[_Share]:
    """The rows on either side of each cut, as in a Kolmogorov-Smirnov test."""
    known, cuts, new = tally.known, tally.cuts, tally.counts
    old = np.array(known.counts or step * profile.histogram(np.array(known.background), cuts))
    for at, cut in enumerate(cuts.tolist()):
        own, value = 2 * at + 1, _span(tally.column, cut)
        sides = {"below": slice(own), "above": slice(own + 1, None)}
        sides |= {"at most": slice(own + 1), "at least": slice(own, None)}
        for side, bins in sides.items():
            yield _Share(f"is {side} {value}", int(new[bins].sum()), old[bins].sum(), False)
        if new[own] == tally.present:
            yield _Share(f"is {value}", tally.present, old[own])


def _of_categories(tally: _Tally, step: float) -> Iterator[_Share]:
    """Training's common categories, and the new rows' commonest."""
    known, of_others = tally.known, 0
    if known.counts is None:
        old = {str(name): n * step for name, n in Counter(known.background).items()}
        old.pop(profile.RARE, None)
    else:
        old = dict(zip(known.common, known.counts, strict=True))
        of_others = known.counts[-1] if len(old) == profile.MOST_COMMON else profile.COMMON - 1
    for name in {**old, **dict(tally.categories.most_common(1))}:
        yield _Share(f"is {quoted(name)}", tally.categories[name], old.get(name, of_others))


def _is_more(count: int, new: int, before: int, rows: int, by: float) -> bool:
    """Whether `count` in `new` exceeds `before` in `rows` by this share, and beyond chance."""
    if count / new < before / max(rows, 1) + by:
        return False
    return _fishers_chance(count, new, before, rows) < BY_CHANCE


def _fishers_chance(count: int, new: int, before: int, rows: int) -> float:
    """That `count` or more of all flagged rows are new. scipy.stats takes too long to import."""
    from scipy.special import gammaln  # which a network's small install lacks

    def log_choices(n: Any, k: Any) -> Any:
        return gammaln(n + 1) - gammaln(k + 1) - gammaln(n - k + 1)

    flagged = before + count
    counts = np.arange(count, min(flagged, new, count + 10_000) + 1)  # later terms vanish
    ways = log_choices(new, counts) + log_choices(rows, flagged - counts)
    return float(np.exp(ways - log_choices(new + rows, flagged)).sum())


def _is_far(tally: _Tally) -> bool:
    """Whether any value is too far out to be a new record. A long tail allows for more."""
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
