"""Matches columns that have no names, or only numbers, to those of the training file."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import pandas as pd

from trialyard.core.errors import InputError
from trialyard.core.text import counted
from trialyard.data.sheets import cell_text
from trialyard.data.sheets.cell_text import listed
from trialyard.data.sheets.column import Column
from trialyard.data.sheets.headings import starts_with_names, without_units
from trialyard.data.sheets.layout import unique_names
from trialyard.data.sheets.table import Table
from trialyard.tables.profile import unfamiliar
from trialyard.tables.schema import Schema

INDEX_NAMES = ("", "column1", "index", "unnamed: 0")  # over the index that pandas writes
SAMPLE = 500  # rows that show which way the columns fit
ENOUGH = 5  # rows, to judge by their mean or by their order
CLEARLY = 0.5  # of one column's complete misfit

Names = dict[str, str]  # what the table calls each training column


def are_made_up(names: Sequence[str]) -> bool:
    return list(names) == [f"column{at + 1}" for at in range(len(names))]


def numbers_in(names: Sequence[str]) -> list[int] | None:
    """The numbers of a header like 0, 1, 2, which may follow the name of an index."""
    names = names[1:] if names and names[0].lower() in INDEX_NAMES else names
    is_numbered = names and all(name.isdecimal() and len(name) < 5 for name in names)
    return [int(name) for name in names] if is_numbered else None


def with_header(table: Table, schema: Schema, is_denied: bool) -> Table:
    """Of a table that was read as data alone: takes a first row of names or numbers for a header.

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


def match(table: Table, schema: Schema, classes: Sequence[object]) -> Names:
    """The training file's columns in order, with or without the target, perhaps after an index.

    Where the count of columns allows more than one reading, their values must rule out the rest.
    """
    given = list(table.frame.columns)
    sample = replace(table, frame=table.frame.iloc[:SAMPLE], notes=[])
    if given[0].lower() in INDEX_NAMES and not are_made_up(given):
        readings = _readings(given[1:], schema)
    else:
        readings = _readings(given, schema)
        if numbers_in(given) in (None, [*range(len(given))]) and _may_be_index(sample):
            after = _readings(given[1:], schema, are_labelled=False)
            readings += [names for names in after if _differs(names, readings, schema)]
    if not readings:
        rest = _layouts(schema)[0]
        raise InputError(
            f"{table.name} has {counted(len(given), 'column')} without the training file's names, "
            f"and the model needs {len(rest)}: {listed(rest)}"
        )
    best = readings[0]
    if len(readings) > 1:
        misfits = np.array([_misfit(sample, names, schema, classes) for names in readings])
        best = readings[int(np.argmax(misfits <= misfits.min() + CLEARLY))]
        rivals = [one for one, misfit in zip(readings, misfits, strict=True) if misfit < CLEARLY]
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


def _readings(given: list[str], schema: Schema, are_labelled: bool = True) -> list[Names]:
    """The likeliest first. A frame that lost some of its numbered columns goes by their numbers."""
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
    """Whether the first row's whole numbers stand over whole numbers of about their size."""
    numbers = frame.replace("", "0").apply(pd.to_numeric, errors="coerce").to_numpy(float)
    first, below = numbers[0], numbers[1:]
    is_near = (first >= below.min(0) - 1) & (first <= below.max(0) + 1)
    return bool((below % 1 == 0).all() and is_near.all())


def _may_be_index(table: Table) -> bool:
    """Whether the first column has distinct row numbers, which a shuffle may have mixed."""
    first = table.plain_numbers(table.frame.columns[0])
    if first is None or table.frame.shape[1] < 2:
        return False
    return bool((first >= 0).all() and (first % 1 == 0).all() and len(set(first)) == len(first))


def _misfit(table: Table, names: Names, schema: Schema, classes: Sequence[object]) -> float:
    """About how many columns are unlike those of training, if the table is read in this way."""
    total = sum(_unlike(table, names[column.name], column, schema) for column in schema.columns)
    if classes and schema.target in names:
        labels = table.texts(names[schema.target], then=cell_text.category)
        known = [cell_text.category(cell_text.fold(str(label))) for label in classes]
        total += float((~labels.isin(["", *known])).mean())
    return total


def _unlike(table: Table, name: str, column: Column, schema: Schema) -> float:
    try:
        values = table.values(column, name)
    except InputError:
        return 1
    profile = schema.profile.get(column.name)
    misfit = float(unfamiliar(column, values, profile).mean()) if profile else 0
    typical = column.notation.typical if column.notation else 0
    if typical and len(present := values[~np.isnan(values)]) >= ENOUGH:
        counts_up = (np.diff(present) == 1).all()
        sizes = np.log10(np.array([np.abs(present).mean(), typical]) + typical / 100)
        misfit = max(misfit, counts_up, abs(sizes[0] - sizes[1]))
    return min(misfit, 1)
