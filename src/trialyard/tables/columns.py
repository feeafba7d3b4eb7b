"""What each column holds, and which columns are of no use."""

import re

import numpy as np
import pandas as pd
from pandas.api.types import is_datetime64_any_dtype

from trialyard.core.errors import InputError
from trialyard.data.sheets.cell_text import IDEOGRAPHS, are_answers, category
from trialyard.data.sheets.clocks import are_times
from trialyard.data.sheets.column import Column
from trialyard.data.sheets.dates import are_coded_dates, look_like_dates
from trialyard.data.sheets.notation import Reading
from trialyard.data.sheets.numbers import EXACT, Numbers
from trialyard.data.sheets.table import Table

LONG = 1e11  # whole numbers from here on may be codes, as of products, cards and devices
FEW = 12  # distinct values
YEARS = (1700, 2100)  # a table with a row for each is not numbered by them
ID_NAME = re.compile(
    r"(?i:(^|[\W_])(id|uuid|guid|key)$|^(id|uuid)[\W_]|^(index|idx|row|unnamed: 0|#)$)"
    r"|[a-z](Id|ID)$"
    r"|(?i:(customer|client|user|patient|passenger|employee|student|member|order|record)id$)"
)
_SERIAL_NAME = re.compile(
    r"(?i:(^|[\W_])(no|nr|num|number|code|ref|serial|phone)\.?$|^column1$)|[a-z](No|Nr|Number)$"
)
_DATE_NAME = re.compile(r"(?i:(^|[\W_])(date|datum|fecha)($|[\W_]))|[a-z]Date$")


class Useless(Exception):
    """Says why a column is dropped."""

    def __init__(self, reason: str, ids: pd.Series | None = None) -> None:
        super().__init__(reason)
        self.ids = ids  # the values of an id, which may still show that rows belong together


def infer_column(
    table: Table, name: str, kind: str | None, is_time: bool = False
) -> tuple[Column, pd.Series]:
    """A column's description and values. A time, or a column of a given `kind`, is never an id."""
    keep_id, noted = is_time or kind is not None, len(table.notes)
    kind, numbers = (kind, None) if kind else _kind_of(table, name, is_time)
    column = Column.model_validate({"name": name, "kind": kind})
    if column.kind == "number":
        numbers = numbers or table.read_numbers(name)
        column.notation, cells = numbers.notation, table.accept(name, numbers)
    elif column.kind == "date":
        cells, column = table.read_dates(name)
    else:
        cells = table.values(column)
        if column.kind == "category" and are_answers(cells.unique()):
            column.answers = True
            cells = table.values(column)
    values = pd.Series(cells)
    present = values[~blanks(values)]
    distinct = present.nunique()
    is_constant = distinct == 0 or (distinct == 1 and len(present) == len(values))
    may_be_id = not keep_id and 2 * len(present) > len(values)
    if is_constant or (may_be_id and _is_id(column, present, distinct)):
        del table.notes[noted:]  # how a column is read is of no interest once it is dropped
        if is_constant:
            raise Useless("constant" if distinct else "empty")
        raise Useless("an id", values)
    column.many = column.kind == "category" and distinct > FEW
    return column, values


def blanks(values: pd.Series) -> np.ndarray:
    """Flags for the blank ones of a column's values."""
    return (values.isna() if values.dtype.kind == "f" else values == "").to_numpy()


def _kind_of(table: Table, name: str, is_time: bool) -> tuple[str, Reading | None]:
    """A column's kind, and its numbers if it has any."""
    if is_datetime64_any_dtype(table.frame[name]):
        return "date", None
    if (plain := table.plain_numbers(name)) is not None:
        if _DATE_NAME.search(name) and are_coded_dates(plain):
            return "date", None
        numbers = table.as_reading(plain)
    else:
        sample = table.sample(name)
        has_digits = sample.empty or sample.str.contains(r"[0-9]").mean() >= 0.8
        if not has_digits or (found := _if_numbers(table, name, sample)) is None:
            is_date = has_digits and len(sample) and look_like_dates(sample).mean() >= 0.9
            return "date" if is_date else "text" if _is_text(sample) else "category", None
        numbers = found
    if not is_time and (name in table.categorical or _are_codes(table, name, numbers)):
        return "category", None
    return "number", numbers


def _are_codes(table: Table, name: str, numbers: Reading) -> bool:
    """Whether long whole numbers name things: they repeat, or floats cannot tell them apart."""
    if numbers.notation.largest < LONG or not numbers.notation.whole:
        return False
    texts = table.texts(name, then=category)[~np.isnan(numbers.values)].drop_duplicates()
    if not texts.str.fullmatch("[0-9]+").all():
        return False
    present = numbers.values[~np.isnan(numbers.values)]
    is_round = texts.str.endswith("000").all()  # as amounts and timestamps are
    is_even = texts.str.len().nunique() == 1 and not are_coded_dates(present)
    if 2 * len(texts) <= len(present) and not is_round:
        return is_even or numbers.notation.largest >= EXACT
    return 2 * len(np.unique(present)) <= len(texts)


def _if_numbers(table: Table, name: str, sample: pd.Series) -> Reading | None:
    if len(sample) and Numbers(sample).valid.mean() < 0.8 and not are_times(sample):
        return None
    reading = table.read_numbers(name)
    numbers, invalid = reading.values[~np.isnan(reading.values)], reading.invalid
    if name in table.categorical:
        return reading
    if not invalid.any():
        return reading if len(numbers) else None
    distinct = len(np.unique(numbers))
    if distinct <= min(FEW, len(numbers) / 3) or invalid.sum() > 1 + len(numbers) / 10:
        return None  # 0, 1, 2 and 3+ are categories, and so are codes that are often digits
    if ID_NAME.search(name):
        return None
    raise InputError(
        f"{table.where(name, invalid)} is not a number, as the rest of the column is; correct it, "
        f"name it with --missing if it stands for a blank, or give --type {name + '=category'!r}"
    )


def _is_text(sample: pd.Series) -> bool:
    distinct = sample.nunique()
    if distinct <= min(40, 0.7 * len(sample)):
        return False
    words = sample.str.count(f" |[{IDEOGRAPHS}]").mean() + 1
    return words >= (1.8 if distinct > 0.9 * len(sample) else 3)


def _is_id(column: Column, present: pd.Series, distinct: int) -> bool:
    named = ID_NAME.search(column.name)
    share = distinct / len(present)
    if column.kind == "category":
        return share > (0.5 if named and distinct > FEW else 0.95)
    if column.kind != "number" or (present % 1).any():
        return False
    counts_up = (present.diff().iloc[1:] == 1).mean()
    if named or _SERIAL_NAME.search(column.name):
        is_counter = counts_up > 0.5 and share > 0.25  # and not a few shops, listed in turn
        return is_counter or share > (0.5 if named and distinct > FEW else 0.95)
    if present.between(*YEARS).all():
        return False
    dense = present.max() - present.min() < 1.5 * distinct
    return share == 1 and dense and (distinct >= 100 or (counts_up == 1 and present.min() <= 1))
