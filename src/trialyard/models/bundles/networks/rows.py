"""Reads a table of numbers as a network's inputs, one input a row."""

import contextlib
import itertools
import math
import tempfile
from collections.abc import Iterable, Iterator
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
from pyarrow import csv

from trialyard.core.errors import InputError, TrialyardError
from trialyard.data.sheets.column import Notation
from trialyard.data.sheets.dialect import Dialect
from trialyard.data.sheets.numbers import EITHER_MARK, NumberParts
from trialyard.data.sheets.reading import from_frame, read_chunks, read_table
from trialyard.data.sheets.table import Table
from trialyard.models.bundles.manifest import Preprocessing
from trialyard.models.bundles.model import note

STREAMED_BYTES = 2**22  # a larger file is read in blocks of this size
START_BYTES = 2**18
TARGETS = ("label", "target", "class", "y")
# "column1" is what the reader calls an unnamed first column, such as the index that pandas writes.
NOT_INPUTS = (*TARGETS, "id", "index", "unnamed: 0", "column1")
AS_WRITTEN = Notation(decimal="point", unit="")  # so that no cell settles how another is read


def numbers_in(
    source: Path | pd.DataFrame, preprocessing: Preprocessing, dialect: Dialect
) -> np.ndarray:
    """Return the inputs in a file or DataFrame. Those of a long file are memory-mapped."""
    if isinstance(source, pd.DataFrame):
        tables = iter([from_frame(source, "the DataFrame", dialect)])
    elif dialect == Dialect() and (numbers := _streamed(source, preprocessing)) is not None:
        return numbers
    else:
        tables = read_chunks(source, dialect, preprocessing.columns or (), headerless=True)
    first = next(tables)
    try:
        columns = _input_columns(first, preprocessing)
        blocks = (_numbers(table, columns) for table in itertools.chain([first], tables))
        start = list(itertools.islice(blocks, 2))
        return start[0] if len(start) == 1 else _on_disk(itertools.chain(start, blocks), columns)
    finally:
        for text in first.notes:
            note(text)


def _on_disk(blocks: Iterable[np.ndarray], columns: list[str]) -> np.ndarray:
    with tempfile.TemporaryFile() as file:
        try:
            file.writelines(block.tobytes() for block in blocks)
            file.flush()
        except OSError as error:
            raise TrialyardError(f"cannot write a temporary file: {error.strerror}") from None
        return np.memmap(file, np.float64, "r").reshape(-1, len(columns))


def numbers_of(table: Table, preprocessing: Preprocessing) -> np.ndarray:
    """Return the inputs in a table that has already been read."""
    return _numbers(table, _input_columns(table, preprocessing))


def _numbers(table: Table, columns: list[str]) -> np.ndarray:
    numbers = np.empty((len(table.frame), len(columns)), order="F")
    for place, column in enumerate(columns):
        numbers[:, place] = _column(table, column)
        if (blank := np.isnan(numbers[:, place])).any():
            raise InputError(f"{table.where(column, blank)} is no number, and this model needs one")
    return numbers


def _column(table: Table, name: str) -> np.ndarray:
    """Read a column as numbers. A cell that depends on the decimal mark needs `--decimal`."""
    if (plain := table.plain_numbers(name, AS_WRITTEN)) is not None:
        return plain
    if not table.dialect.decimal:
        cells = NumberParts(table.texts(name))
        is_sure = cells.is_money | (cells.has_point & (table.separator != ";"))
        if (is_open := cells.ambiguous & ~is_sure).any():
            raise InputError(f"{table.where(name, is_open)} {EITHER_MARK}")
    return table.numbers(name, AS_WRITTEN)


def _streamed(path: Path, preprocessing: Preprocessing) -> np.ndarray | None:
    """Stream a large file of plain numbers into an array on disk. Return None for any other.

    The full reader settles the header and the columns from the file's start.
    """
    with contextlib.suppress(InputError, pa.ArrowException, OSError):
        if path.stat().st_size < STREAMED_BYTES:
            return None
        start = _start_of(path, preprocessing)
        if start.separator not in (",", "\t"):  # with any other, 1.234 may be a thousand
            return None
        columns = _input_columns(start, preprocessing)
        first = _numbers(start, columns)
        numbers = _on_disk(_blocks(path, start, columns), columns)
        if np.array_equal(numbers[: len(first)], first):
            for text in start.notes:
                note(text)
            return numbers
    return None


def _start_of(path: Path, preprocessing: Preprocessing) -> Table:
    with path.open("rb") as file, tempfile.TemporaryDirectory() as folder:
        start = Path(folder, path.name)
        start.write_bytes(file.read(START_BYTES).rpartition(b"\n")[0])
        return read_table(start, None, preprocessing.columns or (), headerless=True)


def _blocks(path: Path, start: Table, columns: list[str]) -> Iterator[np.ndarray]:
    layout = csv.ReadOptions(
        column_names=list(start.frame.columns),
        skip_rows=int(start.frame.index[0]) - 1,
        block_size=STREAMED_BYTES,
    )
    wanted = csv.ConvertOptions(
        column_types=dict.fromkeys(columns, pa.float64()), include_columns=columns
    )
    with csv.open_csv(path, layout, csv.ParseOptions(delimiter=start.separator), wanted) as reader:
        for block in reader:
            if not np.isfinite(numbers := np.asarray(block.to_tensor(null_to_nan=True))).all():
                raise InputError("a cell is no number")  # the full reader says which
            yield numbers


def _input_columns(table: Table, preprocessing: Preprocessing) -> list[str]:
    """Return the input columns: by name if the model knows any of them, and else in order."""
    if table.frame.empty:
        raise InputError(f"{table.name} has no rows")
    found = {name: table.find(name) for name in preprocessing.columns or ()}
    if any(found.values()):
        if missing := [name for name, column in found.items() if not column]:
            raise InputError(f"{table.name} lacks the columns {', '.join(missing)}")
        return list(filter(None, found.values()))
    columns = list(table.frame.columns)
    has_header = columns != [f"column{place + 1}" for place in range(len(columns))]
    if not has_header:  # a spare separator makes a column with nothing in it
        columns = [name for name in columns if (table.frame[name] != "").any()]
    inputs = [name for name in columns if not (has_header and name.lower() in NOT_INPUTS)]
    widths = [
        math.prod(shape) for shape in (preprocessing.decoded_shape, preprocessing.shape) if shape
    ]
    if len(columns) in widths:
        return columns
    if widths and len(inputs) not in widths:
        raise InputError(
            f"{table.name} has {len(columns):,} columns, and the model takes {widths[0]:,} numbers"
        )
    if left_out := [name for name in columns if name not in inputs]:
        table.notes.append(f"Columns that are no inputs, and are left out: {', '.join(left_out)}")
    return inputs
