"""Read whatever a user gives a table's model as the values of its columns."""

import itertools
import os
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd

from trialyard.core.errors import InputError
from trialyard.core.text import counted
from trialyard.data.sheets import cell_text
from trialyard.data.sheets.cell_text import find_name, listed
from trialyard.data.sheets.column import Column
from trialyard.data.sheets.dialect import Dialect
from trialyard.data.sheets.layout import starts_with_names, unique_names, without_units
from trialyard.data.sheets.reading import from_frame, read_chunks, read_table
from trialyard.data.sheets.table import Table
from trialyard.tables.explain.drift import unseen_mask
from trialyard.tables.schema import Schema

_Reader = Callable[[Any, Dialect, Sequence[str]], Iterator[Table]]


@dataclass
class InputRows:
    """A user's rows, matched to the columns of training."""

    table: Table  # with the input's own column names
    names: dict[str, str]  # what `table` calls each training column that it has, the target too
    values: list[Any]  # of each of the schema's columns


def read_rows(
    inputs: Any, schema: Schema, classes: Sequence[object], dialect: Dialect
) -> InputRows:
    """Read a path, a DataFrame, a Series, an array, or a list of rows or of values."""
    [rows] = _read(inputs, schema, classes, dialect, lambda *how: iter([read_table(*how)]))
    return rows


def read_row_chunks(
    inputs: Any, schema: Schema, classes: Sequence[object], dialect: Dialect
) -> Iterator[InputRows]:
    """Read as `read_rows` does, but a long file in parts.

    The first settles what its columns are.
    """
    return _read(inputs, schema, classes, dialect, read_chunks)


def _read(
    inputs: Any, schema: Schema, classes: Sequence[object], dialect: Dialect, read: _Reader
) -> Iterator[InputRows]:
    dialect = replace(
        dialect,
        missing=(*schema.missing, *dialect.missing),
        not_missing=(*schema.not_missing, *dialect.not_missing),
    )
    if (path := _path_in(inputs, schema)) is not None:
        table, is_named, later = _from_file(path, schema, dialect, read)
    else:
        later = iter(())
        table, is_named = _from_memory(inputs, schema, dialect)
    if table.frame.empty:
        raise InputError(f"{table.name} has no rows to predict from")
    names = _by_name(table, schema) if is_named else match_by_position(table, schema, classes)
    if lacking := [column.name for column in schema.columns if column.name not in names]:
        raise InputError(
            f"{table.name} lacks the column{'s' * (len(lacking) > 1)} {listed(lacking)}, "
            f"which the model needs; it has {listed(table.frame.columns)}"
        )
    table.target_notation = schema.target_notation
    header = table.frame.columns
    for part in itertools.chain([table], later):
        part.frame = part.frame.set_axis(header, axis="columns")
        yield InputRows(part, names, [part.values(one, names[one.name]) for one in schema.columns])


def _path_in(inputs: Any, schema: Schema) -> Any:
    """Return the path that `inputs` is. A list of one text is one, unless it can be a whole row."""
    if isinstance(inputs, list | tuple) and len(inputs) == 1:
        [inputs], [first, *others] = inputs, schema.columns
        is_value = isinstance(inputs, str) and not others
        if is_value and (first.kind == "text" or not os.path.isfile(os.path.expanduser(inputs))):
            return None
    return inputs if isinstance(inputs, str | os.PathLike) else None


def _from_file(
    path: Any, schema: Schema, dialect: Dialect, read: _Reader
) -> tuple[Table, bool, Iterator[Table]]:
    """Return the first table, whether its columns go by name, and any later tables."""
    given = dialect.header_row
    if are_generated_names(schema.header) and given is None:
        dialect = replace(dialect, header_row=0)
    tables = read(path, dialect, [column.name for column in schema.columns])
    return *_with_names(next(tables), schema, given), tables


def _with_names(table: Table, schema: Schema, given: int | None) -> tuple[Table, bool]:
    """Find the header, and tell whether it has names. `given` is the user's `--header-row`."""
    needed = [column.name for column in schema.columns]
    had_no_header = are_generated_names(schema.header)
    if table.frame.empty:
        return table, True
    if not table.has_header:
        table = with_header(table, schema, is_denied=given == 0)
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


def _from_memory(inputs: Any, schema: Schema, dialect: Dialect) -> tuple[Table, bool]:
    try:
        frame = _frame(inputs, schema)
    except (TypeError, ValueError):
        raise InputError("this model takes one file, a DataFrame or rows of values") from None
    table = from_frame(frame, "the input", dialect)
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
    """Tell whether a header has names. Column numbers are none, unless training had the same."""
    numbers = numbers_in(names)
    return numbers is None or {*map(str, numbers)} <= {*schema.header}


def _by_name(table: Table, schema: Schema) -> dict[str, str]:
    """Match columns by name. A name of training keeps its meaning, and no column stands for two."""
    given, known = dict.fromkeys(table.frame.columns.tolist()), set(schema.header)
    others = [name for name in given if name not in known]
    wanted = [*(column.name for column in schema.columns), schema.target]
    found = {one: one if one in given else find_name(one, others) for one in wanted}
    uses = Counter(found.values())
    return {one: at for one, at in found.items() if at is not None and uses[at] == 1}


# Matches columns that have no names, or only numbers, to those of the training file.

INDEX_NAMES = ("", "column1", "index", "unnamed: 0")  # over the index that pandas writes
SAMPLE = 500  # rows that show which way the columns fit
MIN_ROWS = 5  # rows, to judge by their mean or by their order
CLEAR_MISMATCH = 0.5  # of one column's complete misfit

Names = dict[str, str]  # what the table calls each training column


def are_generated_names(names: Sequence[str]) -> bool:
    return list(names) == [f"column{at + 1}" for at in range(len(names))]


def numbers_in(names: Sequence[str]) -> list[int] | None:
    """Return the numbers of a header like 0, 1, 2, which may follow the name of an index."""
    names = names[1:] if names and names[0].lower() in INDEX_NAMES else names
    is_numbered = names and all(name.isdecimal() and len(name) < 5 for name in names)
    return [int(name) for name in names] if is_numbered else None


def with_header(table: Table, schema: Schema, is_denied: bool) -> Table:
    """Take a first row of names or numbers for the header of a table that was read without one.

    With `is_denied`, the user has said that there is none.
    """
    frame = table.frame
    first, row = [cell.strip() for cell in frame.iloc[0]], frame.index[0]
    is_numbered = len(frame) > 1 and _number_the_columns(first, schema)
    is_plausible = is_numbered and first[0].isdecimal() and _may_be_data(frame.iloc[:SAMPLE])
    if is_denied:
        if is_numbered and not is_plausible:
            table.notes.append(
                f"Row {row} looks like a header, {listed(first, 4)}; --header-row 0 made it data."
            )
        return table
    if is_plausible and first[0] == "0" and len(first) > 2:
        raise InputError(
            f"{table.name}, row {row}: {listed(first, 4)} may be data or the columns' numbers; "
            f"settle it with --header-row 0 for data, or --header-row {row} for a header"
        )
    if is_plausible or not (is_numbered or starts_with_names(frame)):
        return table
    table.notes.append(
        f"Row {row} is taken for a header: {listed(first, 4)}; --header-row 0 makes it data."
    )
    names = unique_names([first[0] or "index", *first[1:]], table.notes)
    frame = without_units(frame.iloc[1:].set_axis(names, axis="columns"), table.notes)
    return replace(table, frame=frame, has_header=True)


def match_by_position(table: Table, schema: Schema, classes: Sequence[object]) -> Names:
    """Match columns by their order in training, with or without the target, perhaps after an index.

    Where the count of columns allows more than one reading, their values must rule out the rest.
    """
    given = list(table.frame.columns)
    sample = replace(table, frame=table.frame.iloc[:SAMPLE], notes=[])
    if given[0].lower() in INDEX_NAMES and not are_generated_names(given):
        readings = _possible_mappings(given[1:], schema)
    else:
        readings = _possible_mappings(given, schema)
        if numbers_in(given) in (None, [*range(len(given))]) and _may_be_index(sample):
            after = _possible_mappings(given[1:], schema, are_labelled=False)
            readings += [names for names in after if _differs(names, readings, schema)]
    if not readings:
        rest = _layouts(schema)[0]
        raise InputError(
            f"{table.name} has {counted(len(given), 'column')} without the training file's names, "
            f"and the model needs {len(rest)}: {listed(rest)}"
        )
    best = readings[0]
    if len(readings) > 1:
        misfits = np.array([_mismatch(sample, names, schema, classes) for names in readings])
        best = readings[int(np.argmax(misfits <= misfits.min() + CLEAR_MISMATCH))]
        rivals = [
            one for one, misfit in zip(readings, misfits, strict=True) if misfit < CLEAR_MISMATCH
        ]
        if len(rivals) > 1:
            raise InputError(
                f"the columns of {table.name} fit the training file's in more than one way, as "
                f"{listed(rivals[0])} or as {listed(rivals[1])}; give them a header with the names"
            )
    if given[0] not in best.values():
        table.notes.append(f"The first column of {table.name} is a row index, and is left out.")
    return best


def _layouts(schema: Schema) -> list[list[str]]:
    rest = [name for name in schema.header if name != schema.target]
    return [rest, schema.header, [column.name for column in schema.columns]]


def _possible_mappings(given: list[str], schema: Schema, are_labelled: bool = True) -> list[Names]:
    """List the ways in which the columns can match, the likeliest first.

    A frame that lost some of its numbered columns goes by their numbers.
    """
    fitting = [names for names in _layouts(schema) if len(names) == len(given)]
    readings = [dict(zip(names, given, strict=True)) for names in fitting[:1]]
    numbers = numbers_in(given) if are_labelled else None
    if numbers is None or numbers == [*range(len(given))]:
        return readings
    if numbers != [*range(1, len(given) + 1)]:
        readings = []
    if max(numbers) < len(schema.header):
        by_number = {schema.header[at]: name for at, name in zip(numbers, given, strict=True)}
        is_complete = all(column.name in by_number for column in schema.columns)
        if not readings or (is_complete and _differs(by_number, readings, schema)):
            readings.append(by_number)
    return readings


def _differs(names: Names, others: list[Names], schema: Schema) -> bool:
    return all(any(names[c.name] != one[c.name] for c in schema.columns) for one in others)


def _number_the_columns(cells: list[str], schema: Schema) -> bool:
    numbers = numbers_in(cells)
    if numbers is None:
        return False
    places = {name: at for at, name in enumerate(schema.header)}
    as_in_training = [[places[name] for name in names] for names in _layouts(schema)]
    return numbers in ([*range(len(numbers))], [*range(1, len(numbers) + 1)], *as_in_training)


def _may_be_data(frame: pd.DataFrame) -> bool:
    """Tell whether the first row's whole numbers stand over whole numbers of about their size."""
    numbers = frame.replace("", "0").apply(pd.to_numeric, errors="coerce").to_numpy(float)
    first, below = numbers[0], numbers[1:]
    is_near = (first >= below.min(0) - 1) & (first <= below.max(0) + 1)
    return bool((below % 1 == 0).all() and is_near.all())


def _may_be_index(table: Table) -> bool:
    """Tell whether the first column has distinct row numbers, which a shuffle may have mixed."""
    first = table.plain_numbers(table.frame.columns[0])
    if first is None or table.frame.shape[1] < 2:
        return False
    return bool((first >= 0).all() and (first % 1 == 0).all() and len(set(first)) == len(first))


def _mismatch(table: Table, names: Names, schema: Schema, classes: Sequence[object]) -> float:
    """Estimate how many columns are unlike those of training, under this mapping."""
    total = sum(
        _column_mismatch(table, names[column.name], column, schema) for column in schema.columns
    )
    if classes and schema.target in names:
        labels = table.texts(names[schema.target], then=cell_text.category)
        known = [cell_text.category(cell_text.fold(str(label))) for label in classes]
        total += float((~labels.isin(["", *known])).mean())
    return total


def _column_mismatch(table: Table, name: str, column: Column, schema: Schema) -> float:
    try:
        values = table.values(column, name)
    except InputError:
        return 1
    profile = schema.profile.get(column.name)
    misfit = float(unseen_mask(column, values, profile).mean()) if profile else 0
    typical = column.notation.typical if column.notation else 0
    if typical and len(present := values[~np.isnan(values)]) >= MIN_ROWS:
        counts_up = (np.diff(present) == 1).all()
        sizes = np.log10(np.array([np.abs(present).mean(), typical]) + typical / 100)
        misfit = max(misfit, counts_up, abs(sizes[0] - sizes[1]))
    return min(misfit, 1)
