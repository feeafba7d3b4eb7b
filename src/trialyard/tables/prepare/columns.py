"""Infer what each column holds, and read those that flags give a role, such as `--group`."""

import os
import re
import unicodedata
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from pandas.api.types import is_datetime64_any_dtype

from trialyard.core.errors import InputError, suggest
from trialyard.data.sheets import cell_text
from trialyard.data.sheets.arrays import TEXT, fullmatch
from trialyard.data.sheets.cell_text import IDEOGRAPHS, are_answers, category, quoted
from trialyard.data.sheets.column import Column
from trialyard.data.sheets.dates import PERIOD, are_coded_dates, are_times, look_like_dates
from trialyard.data.sheets.numbers import MAX_EXACT, NumberParts, ParsedNumbers
from trialyard.data.sheets.table import Table
from trialyard.tables.options import Options
from trialyard.tables.prepare.target import drop_rows

MIN_CODE = 1e11  # whole numbers from here on may be codes, as of products, cards and devices
FEW_VALUES = 12  # distinct values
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


class UnusableColumn(Exception):
    """Raised for a column that is dropped. Its message is the reason."""

    def __init__(self, reason: str, ids: pd.Series | None = None) -> None:
        super().__init__(reason)
        self.ids = ids  # the values of an id, which may still show that rows belong together


def infer_column(
    table: Table, name: str, kind: str | None, is_time: bool = False
) -> tuple[Column, pd.Series]:
    """Return a column's description and values. A time, or one of a given `kind`, is no id."""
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
    present = values[~blank_mask(values)]
    distinct = present.nunique()
    is_constant = distinct == 0 or (distinct == 1 and len(present) == len(values))
    may_be_id = not keep_id and 2 * len(present) > len(values)
    if is_constant or (may_be_id and _is_id(column, present, distinct)):
        del table.notes[noted:]  # how a column is read is of no interest once it is dropped
        if is_constant:
            raise UnusableColumn("constant" if distinct else "empty")
        raise UnusableColumn("an id", values)
    column.many = column.kind == "category" and distinct > FEW_VALUES
    return column, values


def blank_mask(values: pd.Series) -> np.ndarray:
    """Flag the blank ones among a column's values."""
    return (values.isna() if values.dtype.kind == "f" else values == "").to_numpy()


def _kind_of(table: Table, name: str, is_time: bool) -> tuple[str, ParsedNumbers | None]:
    """Return a column's kind, and its numbers if it has any."""
    if is_datetime64_any_dtype(table.frame[name]):
        return "date", None
    if (plain := table.plain_numbers(name)) is not None:
        if _DATE_NAME.search(name) and are_coded_dates(plain):
            return "date", None
        numbers = table.as_reading(plain)
    else:
        sample = table.sample(name)
        has_digits = sample.empty or sample.str.contains(r"[0-9]").mean() >= 0.8
        if not has_digits or (found := _try_numbers(table, name, sample)) is None:
            is_date = has_digits and len(sample) and look_like_dates(sample).mean() >= 0.9
            return "date" if is_date else "text" if _is_text(sample) else "category", None
        numbers = found
    if not is_time and (name in table.categorical or _are_codes(table, name, numbers)):
        return "category", None
    return "number", numbers


def _are_codes(table: Table, name: str, numbers: ParsedNumbers) -> bool:
    """Tell whether long whole numbers are codes: they repeat, or floats confuse them."""
    if numbers.notation.largest < MIN_CODE or not numbers.notation.whole:
        return False
    texts = table.texts(name, then=category)[~np.isnan(numbers.values)].drop_duplicates()
    if not fullmatch(texts, "[0-9]+").all():
        return False
    present = numbers.values[~np.isnan(numbers.values)]
    is_round = texts.str.endswith("000").all()  # as amounts and timestamps are
    is_even = texts.str.len().nunique() == 1 and not are_coded_dates(present)
    if 2 * len(texts) <= len(present) and not is_round:
        return is_even or numbers.notation.largest >= MAX_EXACT
    return 2 * len(np.unique(present)) <= len(texts)


def _try_numbers(table: Table, name: str, sample: pd.Series) -> ParsedNumbers | None:
    if len(sample) and NumberParts(sample).valid.mean() < 0.8 and not are_times(sample):
        return None
    reading = table.read_numbers(name)
    numbers, invalid = reading.values[~np.isnan(reading.values)], reading.invalid
    if name in table.categorical:
        return reading
    if not invalid.any():
        return reading if len(numbers) else None
    distinct = len(np.unique(numbers))
    if distinct <= min(FEW_VALUES, len(numbers) / 3) or invalid.sum() > 1 + len(numbers) / 10:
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
        return share > (0.5 if named and distinct > FEW_VALUES else 0.95)
    if column.kind != "number" or (present % 1).any():
        return False
    counts_up = (present.diff().iloc[1:] == 1).mean()
    if named or _SERIAL_NAME.search(column.name):
        is_counter = counts_up > 0.5 and share > 0.25  # and not a few shops, listed in turn
        return is_counter or share > (0.5 if named and distinct > FEW_VALUES else 0.95)
    if present.between(*YEARS).all():
        return False
    dense = present.max() - present.min() < 1.5 * distinct
    return share == 1 and dense and (distinct >= 100 or (counts_up == 1 and present.min() <= 1))


# The columns that `--group`, `--time` and `--weight` name, and what they say of each row.

GROUP, WEIGHT = "group", "weight"  # in a frame of metadata; its other columns are the time's parts


@dataclass
class Roles:
    """The columns that are the target, the group, the weight and the time."""

    target: str
    group: str | None
    weight: str | None
    time: list[Column]  # the coarsest first
    found_group: bool = False  # whether the table showed it, and no flag
    found_time: bool = False

    @property
    def time_name(self) -> str:
        return ",".join(column.name for column in self.time)


def find_column(table: Table, flag: str, typed: str) -> str:
    if (name := table.find(typed)) is None:
        known = [name if name.isprintable() else quoted(name) for name in table.frame.columns]
        raise InputError(
            f"{flag} {quoted(typed)} is not a column of {table.name}; {suggest(typed, known)[:600]}"
        )
    return name


def find_roles(table: Table, options: Options) -> Roles:
    group, weight = (
        None if typed is None else find_column(table, flag, typed)
        for flag, typed in (("--group", options.group), ("--weight", options.weight))
    )
    times = []
    if options.time is not None:
        parts = [options.time] if table.find(options.time) else options.time.split(",")
        times = list(dict.fromkeys(find_column(table, "--time", part) for part in parts))
    if options.target:
        target = find_column(table, "--target", options.target)
    else:
        taken = (group, weight, table.subject, *times)
        free = [name for name in table.frame.columns if name not in taken]
        target = (free or table.frame.columns)[-1]
        which = "last column" if target == table.frame.columns[-1] else "last other column"
        table.notes.append(f"No --target was given, so it is the {which}, {quoted(target)}.")
    flags: dict[str, list[Any]] = {"--target": [target], "--weight": [weight]}
    flags |= {"--group": [group], "--time": times}
    for flag, name in (("--target", target), ("--weight", weight)):
        if name and (others := [f for f in flags if f != flag and name in flags[f]]):
            raise InputError(f"{flag} and {others[0]} cannot both be {quoted(name)}")
    kinds = {find_column(table, "--type", typed): kind for typed, kind in options.kinds().items()}
    time = [column for name in times if (column := _time_column(table, name, kinds.get(name)))]
    if times and not time:
        raise InputError(f"--time {quoted(options.time)} is the same in every row of {table.name}")
    return Roles(target, group, weight, time)


def with_detected(table: Table, roles: Roles, group: str | None, times: Sequence[str]) -> Roles:
    """Add the group and the time that the table turned out to have."""
    time = [column for name in times if (column := _time_column(table, name, None))]
    found: dict[str, Any] = {"found_group": group is not None, "found_time": bool(time)}
    return replace(roles, group=group or roles.group, time=time or roles.time, **found)


def read_row_metadata(table: Table, roles: Roles, warnings: list[str]) -> pd.DataFrame:
    """Return each row's group, weight and time.

    Rows of no weight or time are taken out of the table.
    """
    metadata = pd.DataFrame({GROUP: "", WEIGHT: 1.0}, table.frame.index)
    if roles.group and roles.group in table.frame:
        metadata[GROUP] = table.texts(
            roles.group, cell_text.NEVER_A_LABEL, cell_text.category
        ).array
    if roles.weight and roles.weight in table.frame:
        metadata[WEIGHT] = weights = table.numbers(roles.weight)
        if (invalid := ~(weights >= 0)).any():
            where = table.where(roles.weight, invalid)
            raise InputError(f"{where} is no weight; --weight needs a number of 0 or more")
    for at, column in enumerate(roles.time):
        metadata[f"time{at}"] = table.values(column)
    if roles.found_time:  # nobody asked for a time, so a row without one counts as the earliest
        metadata = metadata.fillna(-np.inf)
    is_untimed = metadata.isna().any(axis="columns").to_numpy()
    drop_rows(table, is_untimed, f"no {quoted(roles.time_name)}", warnings)
    is_weightless = metadata[WEIGHT].to_numpy()[~is_untimed] == 0
    drop_rows(table, is_weightless, f"a {quoted(roles.weight)} of 0", warnings)
    return metadata.loc[table.frame.index]


def group_numbers(metadata: pd.DataFrame) -> np.ndarray:
    """Number each row's group. A row with no group is a group of its own."""
    numbers = pd.factorize(metadata[GROUP].mask(metadata[GROUP] == ""))[0]
    return np.where(numbers < 0, numbers.max() + np.cumsum(numbers < 0), numbers)


def time_numbers(metadata: pd.DataFrame) -> np.ndarray:
    """Return each row's place among the distinct times."""
    parts = [name for name in metadata if name not in (GROUP, WEIGHT)]
    return metadata.groupby(parts).ngroup().to_numpy()


def _time_column(table: Table, name: str, kind: str | None) -> Column | None:
    """Describe a part of the time. Return None if it is constant, as the year of one year is."""
    try:
        column, _ = infer_column(table, name, kind if kind == "date" else None, is_time=True)
    except UnusableColumn:
        return None
    if column.has_numbers:
        return column
    sample = table.sample(name)
    if not fullmatch(sample, PERIOD).all():
        raise InputError(
            f"--time needs dates, numbers or periods like 2024-Q1, and {quoted(name)} holds "
            f"{quoted(sample[~fullmatch(sample, PERIOD)].iloc[0])}"
        )
    return _time_column(table, name, "date")


# The column that `--image` names: from each row's cell to its file.


def find_images(table: Table, typed: str, source: str | Path, warnings: list[str]) -> pd.DataFrame:
    """Return each row's `name`, as written, and its `path`. Rows without a file leave the table.

    `source` is the table's own file.
    """
    table.subject = column = find_column(table, "--image", typed)
    is_blank = (table.texts(column, cell_text.NEVER_A_LABEL) == "").to_numpy()
    drop_rows(table, is_blank, f"no {quoted(column)}", warnings)
    if table.frame.empty:
        raise InputError(f"{table.name} has no row with a file in {quoted(column)}")
    folder = os.path.realpath(Path(source).expanduser().parent)
    names = table.frame[column].astype(TEXT).str.strip()
    # Objects, since the folder's name need not be Unicode.
    paths = pd.Series([_find(folder, name) for name in names], names.index, object)
    if (is_missing := paths.isna().to_numpy()).all():
        raise InputError(
            f"{table.where(column, is_missing)} is no file, nor is any other in that column; "
            f"--image takes paths that are absolute, or relative to {folder}"
        )
    drop_rows(table, is_missing, "a missing image", warnings)
    return pd.DataFrame({"name": names, "path": paths})[~is_missing]


def _find(folder: str, name: str) -> str | None:
    """Find a file.

    The table may be from Windows, and the files from a Mac, which splits accents.
    """
    slashed = name.replace("\\", "/")
    forms = (unicodedata.normalize(form, slashed) for form in ("NFC", "NFD"))
    for spelling in dict.fromkeys([name, slashed, *forms]):
        if "\0" not in spelling:
            path = os.path.normpath(os.path.join(folder, os.path.expanduser(spelling)))
            if os.path.isfile(path):
                return path
    return None
