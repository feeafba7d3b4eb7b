"""What each column holds, and which columns are of no use."""

import re

import numpy as np
import pandas as pd
from pandas.api.types import is_datetime64_any_dtype

from trialyard.errors import InputError
from trialyard.sheets.cell_text import IDEOGRAPHS
from trialyard.sheets.column import Column
from trialyard.sheets.dates import are_coded_dates, are_times, look_like_dates
from trialyard.sheets.numbers import Numbers
from trialyard.sheets.table import Table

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
    table: Table, name: str, kind: str | None, keep_id: bool = False
) -> tuple[Column, pd.Series]:
    """A column's description and values. A `kind` from the user also keeps an id."""
    keep_id = keep_id or kind is not None
    if kind is None and is_datetime64_any_dtype(table.frame[name]):
        kind = "date"
    numbers = None if kind else table.plain_numbers(name)
    if numbers is not None and _DATE_NAME.search(name) and are_coded_dates(numbers):
        kind, numbers = "date", None
    if kind is None and numbers is None:
        sample = table.sample(name)
        has_digits = sample.empty or sample.str.contains(r"[0-9]").mean() >= 0.8
        numbers = _if_numbers(table, name, sample) if has_digits else None
        if numbers is None:
            is_date = has_digits and len(sample) and look_like_dates(sample).mean() >= 0.9
            kind = "date" if is_date else "text" if _is_text(sample) else "category"
    if numbers is not None:
        column, values = Column(name=name, kind="number"), pd.Series(numbers)
    else:
        column = Column.model_validate({"name": name, "kind": kind})
        values = pd.Series(table.values(column))
    present = values[~blanks(values)]
    distinct = present.nunique()
    if distinct == 0 or (distinct == 1 and len(present) == len(values)):
        raise Useless("constant" if distinct else "empty")
    if not keep_id and 2 * len(present) > len(values) and _is_id(column, present, distinct):
        raise Useless("an id", values)
    if column.kind == "number":
        column.typical = float(present.abs().clip(upper=1e100).mean())
        column.unit = table.units.get(name, "")
    column.order = table.date_orders.get(name)
    column.many = column.kind == "category" and distinct > FEW
    return column, values


def blanks(values: pd.Series) -> np.ndarray:
    """Flags for the blank ones of a column's values."""
    return (values.isna() if values.dtype.kind == "f" else values == "").to_numpy()


def _if_numbers(table: Table, name: str, sample: pd.Series) -> np.ndarray | None:
    if len(sample) and Numbers(sample).valid.mean() < 0.8 and not are_times(sample):
        return None
    values, invalid = table.numbers_and_invalid(name)
    numbers = values[~np.isnan(values)]
    if not invalid.any():
        return values if len(numbers) else None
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
