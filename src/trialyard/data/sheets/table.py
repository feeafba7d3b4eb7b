"""A table's cells, and each column read as numbers, dates or categories."""

import re
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import cached_property, lru_cache
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
from pandas.api.types import is_datetime64_any_dtype, is_numeric_dtype, is_timedelta64_dtype

from trialyard.core.errors import InputError
from trialyard.data.sheets import cell_text
from trialyard.data.sheets.arrays import (
    TEXT,
    as_texts,
    factorize,
    fold_all,
    fullmatch,
    map_in_threads,
    to_arrow,
    to_series,
)
from trialyard.data.sheets.cell_text import quoted
from trialyard.data.sheets.column import Column, Notation
from trialyard.data.sheets.dates import (
    DAY_FIRST,
    MONTH_FIRST,
    DateParser,
    days_from_numbers,
    look_like_dates,
    parse_iso_dates,
    periods_as_dates,
    to_days,
)
from trialyard.data.sheets.dialect import Dialect
from trialyard.data.sheets.numbers import (
    AMBIGUOUS,
    EITHER_MARK,
    NumberCells,
    NumberParts,
    ParsedNumbers,
    infer_notation,
    may_group_thousands,
    parse_new,
    parse_new_floats,
    parse_training,
    plain_floats,
    with_sizes,
)

SAMPLE = 2_000  # rows that stand for a column where a first impression is enough
_NO_NUMBER = cell_text.NO_NUMBER | {"inf", "+inf", "-inf", "infinity", "+infinity", "-infinity"}
_FRACTION = re.compile(r"-?[0-9]+\.[0-9]*0")
_EITHER_ORDER = (
    "may have the day or the month first; "
    "settle it with --date-order day-first or --date-order month-first"
)


@dataclass
class Table:
    """A table as it was read. `frame` has the file's texts, indexed by the file's row numbers."""

    name: str
    frame: pd.DataFrame
    dialect: Dialect = field(default_factory=Dialect)
    notes: list[str] = field(default_factory=list)  # what the reader skipped or assumed
    separator: str | None = None
    categorical: frozenset[str] = frozenset()  # the columns that pandas knew as categories
    target_notation: Notation | None = None  # that training had, if these are new rows
    has_header: bool = True  # or else the reader made up the names
    skipped: int = 0  # rows between the header and the last row of data
    subject: str | None = None  # the column that says what each row is about, such as its image
    left_out: list[tuple[str, str]] = field(default_factory=list)  # such rows, and what each had

    def find(self, name: str) -> str | None:
        return cell_text.find_name(name, list(self.frame.columns))

    def where(self, column: str, cells: pd.Series | np.ndarray) -> str:
        """Name the first of the flagged cells."""
        at = int(np.argmax(np.asarray(cells)))
        value = quoted(self.frame[column].iloc[at])
        return f"{self.name}, row {self.frame.index[at]}, column {quoted(column)}: {value}"

    def row_names(self, flagged: np.ndarray) -> list[str]:
        """Name the flagged rows by their number and their `subject`."""
        cells = as_texts(self.frame[self.subject][flagged]).str.strip()
        return [f"row {row} ({cell})" if cell else f"row {row}" for row, cell in cells.items()]

    def values(self, column: Column, name: str | None = None) -> Any:
        """Read a column as its kind, into an array. `name` is what this table calls the column."""
        name = name or column.name
        if column.kind == "number":
            return self.numbers(name, column.notation)
        if column.kind == "date":
            return self.dates(name, column)
        if column.kind == "text":
            return self.texts(name, then=_text).array
        return self.texts(
            name, then=cell_text.yes_or_no if column.answers else cell_text.answer
        ).array

    def texts(
        self,
        column: str,
        blank: frozenset[str] = cell_text.MISSING,
        then: Callable[[str], str] = str,
    ) -> pd.Series:
        """Return the folded cells, with "" for every spelling of a missing value."""
        codes, texts = self._distinct(self.frame[column], blank, then)
        if len(texts) == len(codes):
            return texts
        return to_series(map_in_threads(to_arrow(texts).take, codes))

    def sample(self, column: str) -> pd.Series:
        """Return some folded cells from all over the column, without the blank ones."""
        cells = self.frame[column]
        for some in (cells.iloc[:: 1 + len(cells) // SAMPLE], cells):
            codes, texts = self._distinct(some, _NO_NUMBER)
            codes = codes[(texts != "").to_numpy()[codes]]
            if len(codes) >= 20:
                break
        return texts.take(codes)

    def numbers(self, column: str, like: Notation | None = None) -> np.ndarray:
        """Read a column as floats, with NaN for blanks. `like` is the notation of training."""
        return self.accept(column, self.read_numbers(column, like))

    def read_numbers(self, column: str, like: Notation | None = None) -> ParsedNumbers:
        """Try a column as numbers, in the notation `like`, or else in its own. Refuses nothing."""
        if (values := self.plain_numbers(column, like)) is not None:
            return parse_new_floats(values, like) if like else self.as_reading(values)
        written = self.frame[column]
        codes, texts = self._distinct(written, _NO_NUMBER)
        places = np.zeros(len(texts), int)
        places[codes] = np.arange(len(codes))
        cells = NumberCells(texts, written.iloc[places].astype(TEXT))
        if like:
            reading = parse_new(cells, like, self.dialect.decimal, self.separator)
        else:
            mark = self._decimal_mark(cells)
            reading = parse_training(cells, infer_notation(cells, mark or "point"))
            if mark is None:
                reading.refusals.insert(0, (cells.numbers.ambiguous, EITHER_MARK))
        reading.values = self._without_blanks(reading.values)
        return reading.taken(codes)

    def as_reading(self, values: np.ndarray) -> ParsedNumbers:
        """Infer the notation of `plain_numbers` that are seen for the first time."""
        own = Notation(decimal=self.dialect.decimal or "point", unit="", clock=False)
        return ParsedNumbers(values, np.zeros(len(values), bool), with_sizes(own, values))

    def accept(self, column: str, reading: ParsedNumbers) -> np.ndarray:
        """Return the parsed values and keep their notes, or raise their first refusal."""
        for flags, why in [*reading.refusals, (reading.invalid, _is_not("a number"))]:
            self._refuse(column, flags, why)
        for flags, template in reading.notes:
            self._note(column, flags, template)
        return reading.values

    def plain_numbers(self, column: str, like: Notation | None = None) -> np.ndarray | None:
        """Return the column's floats, if they need no interpreting."""
        cells = self.frame[column]
        if cells.dtype == float:
            return self._without_blanks(cells.to_numpy())
        if is_timedelta64_dtype(cells):
            cells = cells.dt.total_seconds() / (3600 if like and like.clock else 1)
        if is_numeric_dtype(cells):
            return self._without_blanks(cells.to_numpy(float, na_value=np.nan))
        if cells.dtype != TEXT or self.dialect.decimal == "comma":
            return None
        values = plain_floats(cells, {""} if self.dialect.not_missing else {"", "NA", "N/A", "?"})
        if values is None or (not like and may_group_thousands(cells)):
            return None
        has_doubts = like and (like.decimal != "point" or self.separator == ";")
        if has_doubts and fullmatch(cells, AMBIGUOUS).any():
            return None
        return self._without_blanks(values)

    def dates(self, column: str, like: Column | None = None) -> np.ndarray:
        """Read a column as days since 1970, with NaN for blanks. `like` is training's column."""
        return self.read_dates(column, like)[0]

    def read_dates(self, column: str, like: Column | None = None) -> tuple[np.ndarray, Column]:
        """Return the days, and how they were read: as `like` says, or else as the file shows."""
        found = like or Column(name=column, kind="date", order=self.dialect.date_order)
        if is_datetime64_any_dtype(self.frame[column]):
            return to_days(self.frame[column]), found
        codes, texts = self._distinct(self.frame[column], _NO_NUMBER | {"0000-00-00"})
        if (days := parse_iso_dates(texts)) is not None:
            return days[codes], found
        dates, given = DateParser(periods_as_dates(texts)), self.dialect.date_order
        if like is None:
            found.order = given or self._order_shown(column, dates, codes)
            found.dotted = bool(dates.dotted.any())
        if like is None or given:
            days = dates.days((given or found.order) != MONTH_FIRST)
        else:
            days = dates.days(self._are_day_first(column, dates, codes, like))
        if (invalid := np.isnan(days) & (texts != "").to_numpy()).any():
            days[invalid] = days_from_numbers(_bare_numbers(texts[invalid]))
        self._refuse(column, (invalid & np.isnan(days))[codes], _is_not("a date"))
        return days[codes], found

    def _refuse(self, column: str, flags: np.ndarray, why: str) -> None:
        if flags.any():
            raise InputError(f"{self.where(column, flags)} {why}")

    def _note(self, column: str, flags: np.ndarray, template: str) -> None:
        if flags.any():
            cell = quoted(self.frame[column].iloc[flags.argmax()])
            start, _, end = template.format(column=quoted(column), cell="\0").partition("\0")
            # An earlier chunk of the file may have said the same, of another cell.
            if not any(one.startswith(start) and one.endswith(end) for one in self.notes):
                self.notes.append(template.format(column=quoted(column), cell=cell))

    def _distinct(
        self, cells: pd.Series, blank: frozenset[str], then: Callable[[str], str] = str
    ) -> tuple[np.ndarray, pd.Series]:
        """Return each cell's place among the distinct cells, and those folded."""
        codes, distinct = factorize(cells)
        texts = fold_all(distinct, cell_text.missing_texts(blank, self.dialect))
        if then is not str:
            texts = pa.array([text and then(text) for text in texts.to_pylist()], texts.type)
        return codes, to_series(texts)

    def _without_blanks(self, values: np.ndarray) -> np.ndarray:
        is_blank = np.isinf(values)
        if self.dialect.missing:
            is_blank |= np.isin(values, _numbers_among(tuple(self.dialect.missing)))
        return np.where(is_blank, np.nan, values) if is_blank.any() else values.copy()

    def _decimal_mark(self, cells: NumberCells) -> str | None:
        """Infer a training column's decimal mark.

        Return None if it matters and nothing shows it.
        """
        marks = cells.numbers.marks
        if self.dialect.decimal or len(marks) == 1:
            return self.dialect.decimal or min(marks)
        if not cells.numbers.ambiguous.any():
            return "point"
        if not marks and len(self._marks_of_file) == 1:
            return min(self._marks_of_file)
        has_commas = cells.texts.str.contains(",", regex=False).any()
        if not has_commas and self.separator != ";" and "comma" not in self._marks_of_file:
            return "point"
        return None

    def _order_shown(self, column: str, dates: DateParser, codes: np.ndarray) -> str | None:
        """Return the order that a training column's dates, or else those of its file, show."""
        votes = dates.votes()
        if not votes and dates.ambiguous.any():
            votes = self._votes_of_file
        if len(votes) == 1:
            return min(votes)
        self._refuse(column, dates.ambiguous[codes], _EITHER_ORDER)
        return None

    def _are_day_first(
        self, column: str, dates: DateParser, codes: np.ndarray, like: Column
    ) -> np.ndarray:
        """Flag the new dates that are day-first. Refuse one that cannot have training's order."""
        is_dotted = dates.dotted & (not like.dotted)  # so it is day-first, as nearly all such are
        ambiguous = dates.ambiguous & ~is_dotted
        if (usual := like.order) is None:
            self._refuse(column, ambiguous[codes], _EITHER_ORDER)
            return is_dotted | dates.proofs[DAY_FIRST]
        other = MONTH_FIRST if usual == DAY_FIRST else DAY_FIRST
        unlike = f"is {other}, and training had {usual}; if all are, give --date-order {other}"
        self._refuse(column, (dates.proofs[other] & ~is_dotted)[codes], unlike)
        if not dates.votes()[usual]:
            note = f"Dates in {{column}} are read {usual}, as in training."
            self._note(column, ambiguous[codes], note)
        return is_dotted | (usual == DAY_FIRST)

    @cached_property
    def _marks_of_file(self) -> set[str]:
        columns = (NumberParts(texts) for texts in self._text_samples())
        return {mark for numbers in columns if numbers.valid.mean() > 0.9 for mark in numbers.marks}

    @cached_property
    def _votes_of_file(self) -> Counter[str]:
        columns = (texts[look_like_dates(texts)] for texts in self._text_samples())
        return sum((DateParser(texts.drop_duplicates()).votes() for texts in columns), Counter())

    def _text_samples(self) -> Iterator[pd.Series]:
        return (self.sample(name) for name in self.frame if self.frame[name].dtype == TEXT)


@lru_cache
def _numbers_among(texts: tuple[str, ...]) -> np.ndarray:
    return _bare_numbers(pd.Series(map(cell_text.fold, texts), dtype=TEXT))


def _bare_numbers(texts: pd.Series) -> np.ndarray:
    numbers = NumberParts(texts)
    return np.where(numbers.percent | (numbers.suffixes != ""), np.nan, numbers.values("point"))


def _is_not(expected: str) -> str:
    return f"is not {expected}; correct it, or name it with --missing if it stands for a blank"


def _text(folded: str) -> str:
    """Normalize a text that is a number, so that 5 equals the 5.0 that pandas makes of it."""
    return cell_text.category(folded) if _FRACTION.fullmatch(folded) else folded
