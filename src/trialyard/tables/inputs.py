"""Whatever a user gives a table's model, as the values of its columns."""

import itertools
import os
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd

from trialyard.core.errors import InputError
from trialyard.data.sheets.cell_text import find_name, listed
from trialyard.data.sheets.chunks import read_chunks
from trialyard.data.sheets.reading import from_frame, read_table
from trialyard.data.sheets.spelling import Spelling
from trialyard.data.sheets.table import Table
from trialyard.tables import positions
from trialyard.tables.schema import Schema

_Reader = Callable[[Any, Spelling, Sequence[str]], Iterator[Table]]


@dataclass
class Rows:
    table: Table  # with the input's own column names
    names: dict[str, str]  # what `table` calls each training column that it has, the target too
    values: list[Any]  # of each of the schema's columns


def read_rows(inputs: Any, schema: Schema, classes: Sequence[object], spelling: Spelling) -> Rows:
    """`inputs` is a path, a DataFrame, a Series, an array, or a list of rows or of values."""
    [rows] = _read(inputs, schema, classes, spelling, lambda *how: iter([read_table(*how)]))
    return rows


def read_row_chunks(
    inputs: Any, schema: Schema, classes: Sequence[object], spelling: Spelling
) -> Iterator[Rows]:
    """As `read_rows`, but a long file comes in parts. The first settles what its columns are."""
    return _read(inputs, schema, classes, spelling, read_chunks)


def _read(
    inputs: Any, schema: Schema, classes: Sequence[object], spelling: Spelling, read: _Reader
) -> Iterator[Rows]:
    spelling = replace(
        spelling,
        missing=(*schema.missing, *spelling.missing),
        not_missing=(*schema.not_missing, *spelling.not_missing),
    )
    if (path := _path_in(inputs, schema)) is not None:
        table, is_named, later = _from_file(path, schema, spelling, read)
    else:
        later = iter(())
        table, is_named = _from_memory(inputs, schema, spelling)
    if table.frame.empty:
        raise InputError(f"{table.name} has no rows to predict from")
    names = _by_name(table, schema) if is_named else positions.match(table, schema, classes)
    if lacking := [column.name for column in schema.columns if column.name not in names]:
        raise InputError(
            f"{table.name} lacks the column{'s' * (len(lacking) > 1)} {listed(lacking)}, "
            f"which the model needs; it has {listed(table.frame.columns)}"
        )
    table.target_notation = schema.target_notation
    header = table.frame.columns
    for part in itertools.chain([table], later):
        part.frame = part.frame.set_axis(header, axis="columns")
        yield Rows(part, names, [part.values(one, names[one.name]) for one in schema.columns])


def _path_in(inputs: Any, schema: Schema) -> Any:
    """A list of one text is a path too, unless the text can be the model's whole input."""
    if isinstance(inputs, list | tuple) and len(inputs) == 1:
        [inputs], [first, *others] = inputs, schema.columns
        is_value = isinstance(inputs, str) and not others
        if is_value and (first.kind == "text" or not os.path.isfile(os.path.expanduser(inputs))):
            return None
    return inputs if isinstance(inputs, str | os.PathLike) else None


def _from_file(
    path: Any, schema: Schema, spelling: Spelling, read: _Reader
) -> tuple[Table, bool, Iterator[Table]]:
    """The first table, whether its columns go by name, and any later tables."""
    given = spelling.header_row
    if positions.are_made_up(schema.header) and given is None:
        spelling = replace(spelling, header_row=0)
    tables = read(path, spelling, [column.name for column in schema.columns])
    return *_with_names(next(tables), schema, given), tables


def _with_names(table: Table, schema: Schema, given: int | None) -> tuple[Table, bool]:
    """`given` is the user's `--header-row`."""
    needed = [column.name for column in schema.columns]
    had_no_header = positions.are_made_up(schema.header)
    if table.frame.empty:
        return table, True
    if not table.has_header:
        table = positions.with_header(table, schema, is_denied=given == 0)
    if not table.has_header:
        return table, False
    names = list(table.frame.columns)
    if had_no_header:
        # The reader calls an unnamed first column column1, and the true one "column1 (2)".
        if names[0] == "column1" and "column1 (2)" in names:
            table.frame = table.frame.rename(columns={"column1": "index", "column1 (2)": "column1"})
        elif names[0] == "column1" and "column1" in needed and names[1:2] != ["column2"]:
            table.frame = table.frame.rename(columns={"column1": "index"})
        return table, any(name in schema.header for name in names[1:] or names)
    return table, _are_names(names, schema)


def _from_memory(inputs: Any, schema: Schema, spelling: Spelling) -> tuple[Table, bool]:
    try:
        frame = _frame(inputs, schema)
    except (TypeError, ValueError):
        raise InputError("this model takes one file, a DataFrame or rows of values") from None
    table = from_frame(frame, "the input", spelling)
    if isinstance(frame.columns, pd.RangeIndex) and not isinstance(inputs, pd.DataFrame):
        return table, False
    return table, _are_names(list(table.frame.columns), schema)


def _frame(inputs: Any, schema: Schema) -> pd.DataFrame:
    if hasattr(inputs, "to_pandas"):  # of Arrow or Polars
        inputs = inputs.to_pandas()
    [first, *others] = schema.columns
    if isinstance(inputs, Mapping):
        if not any(map(np.ndim, inputs.values())):
            return _frame([dict(inputs)], schema)
        return pd.DataFrame({name: _as_given(cells) for name, cells in inputs.items()})
    # As objects, or a blank in one row would turn the long codes of the others into floats.
    frame = pd.DataFrame(inputs, dtype=object if isinstance(inputs, list | tuple) else None)
    if isinstance(inputs, pd.DataFrame) or frame.shape[1] != 1 or np.ndim(inputs) != 1:
        return frame
    if not isinstance(inputs, pd.Series) and not isinstance(frame.columns, pd.RangeIndex):
        return frame  # of dicts with one key
    # A flat sequence is the one column of a model that has no other, and else one row.
    labels = [str(label) for label in frame.index[:5000]]
    is_row = not pd.api.types.is_numeric_dtype(frame.index) and find_name(first.name, labels)
    if not others and not is_row:
        return frame.set_axis([first.name], axis="columns")
    if isinstance(inputs, pd.Series) and inputs.name in schema.header and not is_row:
        return frame
    return pd.DataFrame([frame.iloc[:, 0].tolist()], columns=frame.index)


def _as_given(cells: Any) -> Any:
    return np.fromiter(cells, object) if isinstance(cells, list | tuple) else cells


def _are_names(names: list[str], schema: Schema) -> bool:
    """Column numbers are no names, unless training had the same."""
    numbers = positions.numbers_in(names)
    return numbers is None or {*map(str, numbers)} <= {*schema.header}


def _by_name(table: Table, schema: Schema) -> dict[str, str]:
    """A name that training knew keeps its own meaning, and no column stands for two."""
    given, known = dict.fromkeys(table.frame.columns.tolist()), set(schema.header)
    others = [name for name in given if name not in known]
    wanted = [*(column.name for column in schema.columns), schema.target]
    found = {one: one if one in given else find_name(one, others) for one in wanted}
    uses = Counter(found.values())
    return {one: at for one, at in found.items() if at is not None and uses[at] == 1}
