"""A table's cells, and each column read as numbers, dates or categories."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import cached_property, lru_cache
from typing import Any

import numpy as np
import pandas as pd
from pandas.api.types import is_datetime64_any_dtype, is_numeric_dtype

from trialyard.errors import InputError
from trialyard.sheets import cell_text
from trialyard.sheets.arrays import FEW_ROWS, factorized, folded, taken
from trialyard.sheets.cell_text import quoted
from trialyard.sheets.column import Column
from trialyard.sheets.dates import (
    Dates,
    are_times,
    days_from_numbers,
    hours_of,
    look_like_dates,
    plain_days,
    to_days,
)
from trialyard.sheets.numbers import SURELY_A_MULTIPLE, Numbers, plain_floats
from trialyard.sheets.spelling import Spelling

SAMPLE = 2_000  # rows that stand for a column where a first impression is enough
_TRUTH = {"true": "1", "false": "0", "yes": "1", "no": "0"}
_NO_NUMBER = cell_text.NO_NUMBER | {"inf", "+inf", "-inf", "infinity", "+infinity", "-infinity"}


@dataclass
class Table:
    """`frame` is indexed by the file's row numbers. Its texts are as the file has them."""

    name: str
    frame: pd.DataFrame
    spelling: Spelling = field(default_factory=Spelling)
    notes: list[str] = field(default_factory=list)  # what the reader skipped or assumed
    separator: str | None = None
    date_orders: dict[str, str] = field(default_factory=dict)  # as proved or given, by column
    units: dict[str, str] = field(default_factory=dict)  # that all numbers have, by column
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
        """Of a table with a `subject`."""
        cells = self.frame[self.subject][flagged].astype("str").fillna("").str.strip()
        return [f"row {row} ({cell})" if cell else f"row {row}" for row, cell in cells.items()]

    def values(self, column: Column, name: str | None = None) -> Any:
        """An array of the column read as its kind. `name` is what this table calls it."""
        name = name or column.name
        if column.kind == "number":
            return self.numbers(name, column.typical, column.unit)
        if column.kind == "date":
            return self.dates(name, column.order)
        then = str if column.kind == "text" else _answer
        return self.texts(name, then=then).array

    def texts(
        self,
        column: str,
        blank: frozenset[str] = cell_text.MISSING,
        then: Callable[[str], str] = str,
    ) -> pd.Series:
        """The folded cells, with "" for every spelling of a missing value."""
        codes, texts = self._distinct(self.frame[column], blank, then)
        return texts if len(texts) == len(codes) else taken(texts, codes)

    def sample(self, column: str) -> pd.Series:
        """Some folded cells from all over the column, without the blank ones."""
        cells = self.frame[column]
        for some in (cells.iloc[:: 1 + len(cells) // SAMPLE], cells):
            codes, texts = self._distinct(some, _NO_NUMBER)
            codes = codes[(texts != "").to_numpy()[codes]]
            if len(codes) >= 20:
                break
        return texts.take(codes)

    def numbers(
        self, column: str, typical: float | None = None, unit: str | None = None
    ) -> np.ndarray:
        """Floats, with NaN for blanks. `typical` and `unit` are the size and unit of training."""
        values, invalid = self.numbers_and_invalid(column, typical, unit)
        self._refuse(column, invalid, "a number")
        return values

    def plain_numbers(self, column: str) -> np.ndarray | None:
        """The column's floats, if they need no interpreting."""
        cells = self.frame[column]
        if cells.dtype == float:
            return self._without_blanks(cells.to_numpy())
        if is_numeric_dtype(cells):
            return self._without_blanks(cells.to_numpy(float, na_value=np.nan))
        may_be_plain = cells.dtype == "str" and self.spelling.decimal != "comma"
        blanks = {""} if self.spelling.not_missing else {"", "NA", "N/A", "?"}
        values = plain_floats(cells, blanks) if may_be_plain else None
        return None if values is None else self._without_blanks(values)

    def numbers_and_invalid(
        self, column: str, typical: float | None = None, unit: str | None = None
    ) -> tuple[np.ndarray, np.ndarray]:
        """Floats, and flags for the cells that are neither numbers nor blank."""
        if (values := self.plain_numbers(column)) is not None:
            return values, np.zeros(len(values), bool)
        codes, texts = self._distinct(self.frame[column], _NO_NUMBER)
        if are_times(texts):
            hours = hours_of(texts)
            return hours[codes], (np.isnan(hours) & (texts != "").to_numpy())[codes]
        if texts.isin(["", *_TRUTH]).all():
            texts = texts.replace(_TRUTH)
        numbers = self._with_or_without_multiples(column, texts, typical, unit)
        self._record_unit(column, numbers, codes, unit)
        values = numbers.values(self._decimal_mark(column, numbers, codes, typical))
        is_small = typical and np.nansum(abs(values)) < typical * len(values) / 10
        if is_small and numbers.percent.any():
            values = np.where(numbers.percent, 100 * values, values)  # training had 12 for 12%
        invalid = ((texts != "") & ~numbers.valid).to_numpy()
        return self._without_blanks(values)[codes], invalid[codes]

    def dates(self, column: str, usual_order: str | None = None) -> np.ndarray:
        """Days since 1970, with NaN for blanks. `usual_order` is the one that training had."""
        if is_datetime64_any_dtype(self.frame[column]):
            return to_days(self.frame[column])
        codes, texts = self._distinct(self.frame[column], _NO_NUMBER | {"0000-00-00"})
        if (days := plain_days(texts)) is not None and not self.spelling.date_order:
            return days[codes]
        dates = Dates(texts)
        days = dates.days(self._date_order(column, dates, codes, usual_order))
        if (invalid := np.isnan(days) & (texts != "").to_numpy()).any():
            days[invalid] = days_from_numbers(Numbers(texts[invalid]).values("point"))
        self._refuse(column, (invalid & np.isnan(days))[codes], "a date")
        return days[codes]

    def _refuse(self, column: str, invalid: np.ndarray, expected: str) -> None:
        if invalid.any():
            raise InputError(
                f"{self.where(column, invalid)} is not {expected}; correct it, "
                "or name it with --missing if it stands for a blank"
            )

    def _distinct(
        self, cells: pd.Series, blank: frozenset[str], then: Callable[[str], str] = str
    ) -> tuple[np.ndarray, pd.Series]:
        """Each cell's place among the distinct cells, and those folded. Each is read only once."""
        blanks = cell_text.blanks(blank, self.spelling)
        if 0 < len(cells) <= FEW_ROWS and cells.dtype == "str":
            places: dict[Any, int] = {}
            codes = np.array([places.setdefault(cell, len(places)) for cell in cells.tolist()])
            few = (cell_text.fold(cell) if isinstance(cell, str) else "" for cell in places)
            return codes, pd.Series(
                [then(x) if x and x not in blanks else "" for x in few], dtype="str"
            )
        codes, distinct = factorized(cells)
        texts = folded(distinct, blanks)
        if then is not str:
            texts = pd.Series([text and then(text) for text in texts.tolist()], dtype="str")
        return codes, texts

    def _with_or_without_multiples(
        self, column: str, texts: pd.Series, typical: float | None, unit: str | None
    ) -> Numbers:
        """The m of 5m stands for millions only where the cells or training's sizes show it."""
        multiplied = Numbers(texts)
        if not multiplied.multiplied.any():
            return multiplied
        plain = Numbers(texts, multiples=False)
        is_sure = self.frame[column].str.contains(SURELY_A_MULTIPLE).any()
        if unit and plain.unit == unit:
            return plain
        # Bundles that record no unit were trained with 900K as 900, which their sizes show.
        if plain.unit and typical and (unit is None or not is_sure):
            return min(multiplied, plain, key=lambda one: _distance(one.values("point"), typical))
        return multiplied if is_sure else plain

    def _record_unit(
        self, column: str, numbers: Numbers, codes: np.ndarray, usual: str | None
    ) -> None:
        self.units[column] = unit = numbers.unit
        if unit and usual and unit.removesuffix("s") != usual.removesuffix("s"):
            is_filled = numbers.valid.to_numpy()[codes]
            raise InputError(
                f"{self.where(column, is_filled)} is in {quoted(unit)}, and training had "
                f"{quoted(usual)}; convert the column"
            )
        note = None
        if unit and not usual:
            note = f"The numbers in {quoted(column)} are read without their unit, {quoted(unit)}."
        elif numbers.multiplied.any() and numbers.valid.mean() > 0.8:
            cell = quoted(self.frame[column].iloc[numbers.multiplied[codes].argmax()])
            note = f"In {quoted(column)}, cells like {cell} count thousands, millions or billions."
        if note and note not in self.notes:
            self.notes.append(note)

    def _without_blanks(self, values: np.ndarray) -> np.ndarray:
        is_blank = np.isinf(values)
        if self.spelling.missing:
            is_blank |= np.isin(values, _numbers_among(tuple(self.spelling.missing)))
        return np.where(is_blank, np.nan, values) if is_blank.any() else values.copy()

    def _decimal_mark(
        self, column: str, numbers: Numbers, codes: np.ndarray, typical: float | None
    ) -> str:
        if self.spelling.decimal or not numbers.ambiguous.any():
            return self.spelling.decimal or "point"
        if len(numbers.marks) == 1:
            return min(numbers.marks)
        if typical:  # the two readings differ a thousandfold, so one is far nearer
            return min("point", "comma", key=lambda mark: _distance(numbers.values(mark), typical))
        if not numbers.marks and len(self._marks_of_file) == 1:
            return min(self._marks_of_file)
        has_commas = self.texts(column).str.contains(",", regex=False).any()
        if not has_commas and self.separator != ";" and "comma" not in self._marks_of_file:
            return "point"
        raise InputError(
            f"{self.where(column, numbers.ambiguous.to_numpy()[codes])} may have a decimal mark or "
            "a thousands mark; settle it with --decimal point or --decimal comma"
        )

    def _date_order(self, column: str, dates: Dates, codes: np.ndarray, usual: str | None) -> str:
        given = self.spelling.date_order
        orders = {given} if given else dates.orders
        if not orders and dates.ambiguous.any():
            orders = self._orders_of_file
            if not orders and usual:
                orders = {usual}
                self.notes.append(f"Dates in {quoted(column)} are read {usual}, as in training.")
        if len(orders) == 1:
            self.date_orders[column] = min(orders)
        elif dates.ambiguous.any():
            raise InputError(
                f"{self.where(column, dates.ambiguous.to_numpy()[codes])} may have the day or the "
                "month first; settle it with --date-order day-first or --date-order month-first"
            )
        return min(orders, default="day-first")

    @cached_property
    def _marks_of_file(self) -> set[str]:
        columns = (Numbers(texts) for texts in self._text_samples())
        return {mark for numbers in columns if numbers.valid.mean() > 0.9 for mark in numbers.marks}

    @cached_property
    def _orders_of_file(self) -> set[str]:
        columns = (texts[look_like_dates(texts)] for texts in self._text_samples())
        return {order for texts in columns for order in Dates(texts).orders}

    def _text_samples(self) -> Iterator[pd.Series]:
        return (self.sample(name) for name in self.frame if self.frame[name].dtype == "str")


@lru_cache
def _numbers_among(texts: tuple[str, ...]) -> np.ndarray:
    return Numbers(pd.Series(map(cell_text.fold, texts), dtype="str")).values("point")


def _distance(values: np.ndarray, typical: float) -> float:
    """How far the values' mean size is from `typical`, by their ratio."""
    return abs(np.log(max(np.nanmean(abs(values)), 1e-300) / typical))


def _answer(text: str) -> str:
    """A category, with yes, true and 1 as one."""
    return _TRUTH.get(text) or cell_text.category(text)
