"""Read a CSV, TSV, Parquet or xlsx file, or a DataFrame, as a `Table`."""

import contextlib
import gzip
import io
import itertools
import re
import zipfile
import zlib
from collections.abc import Iterator, Sequence
from dataclasses import replace
from numbers import Number
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
from pandas.api import types
from python_calamine import CalamineError, CalamineWorkbook, SheetTypeEnum, SheetVisibleEnum

from trialyard.core.errors import InputError
from trialyard.data.sheets import delimited
from trialyard.data.sheets.arrays import as_texts
from trialyard.data.sheets.cell_text import find_name, listed, quoted
from trialyard.data.sheets.dialect import MAX_BYTES, MAX_CELLS, Dialect, check_bytes, check_shape
from trialyard.data.sheets.layout import (
    HEAD,
    TAIL,
    Block,
    Layout,
    Rows,
    concatenate,
    count_names,
    unique_names,
)
from trialyard.data.sheets.numbers import MAX_EXACT, unambiguous
from trialyard.data.sheets.table import Table

GZIP, WORKBOOK, OLD_WORKBOOK = b"\x1f\x8b", b"PK\x03\x04", b"\xd0\xcf\x11\xe0"  # files start so
PARQUET = b"PAR1"
PARQUET_CELLS, SHEET_CELLS = 2**21, 50_000  # that are converted at once
_NUMBERS = ("decimal", "integer", "integer-na", "mixed-integer-float", "floating")


def read_table(
    path: str | Path,
    dialect: Dialect | None = None,
    expected: Sequence[str] = (),
    headerless: bool = False,
) -> Table:
    """Read a file by its content, whatever its suffix.

    `expected` column names help to find the header. With `headerless`, a file that starts with
    numbers gets the names column1, column2 and so on, where it would be refused.
    """
    [table] = _read(path, dialect or Dialect(), expected, headerless, in_chunks=False)
    return table


def read_chunks(
    path: str | Path,
    dialect: Dialect | None = None,
    expected: Sequence[str] = (),
    headerless: bool = False,
) -> Iterator[Table]:
    """Read a file of any length as consecutive tables, which have the rows of `read_table`.

    They share their columns and their list of notes. Only the last has the count of skipped rows.
    """
    return _read(path, dialect or Dialect(), expected, headerless, in_chunks=True)


def _read(
    path: str | Path, dialect: Dialect, expected: Sequence[str], headerless: bool, in_chunks: bool
) -> Iterator[Table]:
    path = Path(path).expanduser()
    name = path.name if path.name.isprintable() else quoted(path.name)
    with _file_errors(path), path.open("rb") as raw:
        is_packed = raw.peek(2).startswith(GZIP)
        file: Any = gzip.GzipFile(fileobj=raw) if is_packed else raw
        start = delimited.read_lines(file, delimited.BLOCK_BYTES)
        is_parquet = start.startswith(PARQUET) and not start[4:5].isalnum()
        if is_parquet and in_chunks and not is_packed and path.is_file():
            yield from _parquet_chunks(path, name, dialect)
            return
        if is_parquet or start.startswith(WORKBOOK) or not in_chunks:
            check_bytes(name, path.stat().st_size)
            if file is raw and path.is_file():
                start, file = path.read_bytes(), io.BytesIO()  # which copies it only once
            else:
                start += file.read(MAX_BYTES)
            check_bytes(name, len(start))
        if is_parquet:
            yield from_frame(_parquet(name, start), name, dialect)
            return
        if start.startswith(OLD_WORKBOOK):
            raise InputError(
                f"{name} is an old or password-protected workbook; save it as plain xlsx"
            )
        table = Table(name, pd.DataFrame(), dialect)
        if start.startswith(WORKBOOK):
            blocks = _workbook_blocks(name, start, dialect.sheet, expected, table.notes)
        else:
            text = delimited.DelimitedFile(name, start, file, dialect, expected)
            blocks, table.notes, table.separator = text.blocks(), text.notes, text.separator
        layout = Layout(name, blocks, dialect.header_row, expected, headerless, table.notes)
        for frame in _frames(name, layout, in_chunks):
            yield replace(table, frame=frame, has_header=layout.has_header, skipped=layout.skipped)


def _frames(name: str, layout: Layout, in_chunks: bool) -> Iterator[pd.DataFrame]:
    held, count = [], 0
    for rows in layout.body():
        held.append(rows)
        count += len(rows.numbers)
        if not in_chunks:
            check_shape(name, count, layout.width)
        elif count >= 2 * TAIL:  # the last rows wait, since they may be the file's footer
            numbers, cells = concatenate(held)
            yield layout.to_frame(Rows(numbers[:-TAIL], cells[:-TAIL]), is_last=False)
            held, count = [Rows(numbers[-TAIL:], cells[-TAIL:])], TAIL
    yield layout.to_frame(concatenate(held))


def from_frame(frame: pd.DataFrame, name: str, dialect: Dialect | None = None) -> Table:
    """Keep numbers, dates and durations as they are, and make all else text."""
    notes: list[str] = []
    names = unique_names(list(frame.columns), notes)
    frame = frame.set_axis(range(1, len(frame) + 1))
    columns = dict(zip(names, (_plain(cells) for _, cells in frame.items()), strict=True))
    pairs = zip(names, frame.dtypes, strict=True)
    categorical = frozenset(one for one, dtype in pairs if isinstance(dtype, pd.CategoricalDtype))
    cells = pd.DataFrame(columns, frame.index)
    return Table(name, cells, dialect or Dialect(), notes, categorical=categorical)


def _plain(cells: pd.Series) -> Any:
    """Return a column's array. No cell's value may depend on the types of the others."""
    if isinstance(cells.dtype, pd.CategoricalDtype):
        cells = cells.astype(object)
    kind = types.infer_dtype(cells, skipna=False) if cells.dtype == object else None
    if kind == "floating":  # as in most requests, for which the steps below would be slow
        return cells.to_numpy().astype(float)
    if kind and types.infer_dtype(cells) != "string":
        inferred = cells.infer_objects()
        cells = cells if inferred.dtype.kind == "f" else inferred  # floats are checked below
        if cells.dtype == object and types.infer_dtype(cells) in _NUMBERS:
            is_exact = all(isinstance(x, float) or abs(x) < MAX_EXACT for x in cells.dropna())
            cells = pd.to_numeric(cells) if is_exact else cells
        if cells.dtype == object:
            cells = cells.map(_as_text, na_action="ignore")
    if types.is_any_real_numeric_dtype(cells) or cells.dtype.kind in "mM":
        return cells.array
    return as_texts(cells).array


def _as_text(cell: Any) -> str:
    """Write any cell as text, a list or bytes too."""
    return unambiguous(str(cell)) if isinstance(cell, Number) else str(cell)


@contextlib.contextmanager
def _file_errors(path: Path) -> Iterator[None]:
    try:
        yield
    except (OSError, EOFError, zlib.error) as error:
        reason = getattr(error, "strerror", None) or error
        raise InputError(f"cannot read {str(path)!r}: {reason}") from None


@contextlib.contextmanager
def _parquet_errors(name: str) -> Iterator[None]:
    try:
        yield
    except (pa.ArrowException, OSError) as error:
        raise InputError(f"{name} is not a readable Parquet file: {quoted(error)}") from None


def _parquet(name: str, content: bytes) -> pd.DataFrame:
    from pyarrow import parquet

    with _parquet_errors(name):
        file = parquet.ParquetFile(pa.BufferReader(content))
        about = file.metadata
        check_shape(name, about.num_rows, about.num_columns)
        groups = map(about.row_group, range(about.num_row_groups))
        check_bytes(name, sum(group.total_byte_size for group in groups))
        return _from_arrow(file.read())


def _from_arrow(table: pa.Table) -> pd.DataFrame:
    frame = table.to_pandas(ignore_metadata=True, date_as_object=False)
    # Parquet keeps only a category of texts as one, but pandas notes the others.
    noted = (table.schema.pandas_metadata or {}).get("columns", ())
    categorical = {
        one.get("field_name") for one in noted if one.get("pandas_type") == "categorical"
    }
    for at, cells in enumerate(table.columns):
        if pa.types.is_integer(cells.type) and cells.null_count:  # as floats, ids would change
            frame.isetitem(at, pd.array(cells.to_pylist()))
        if frame.columns[at] in categorical:
            frame.isetitem(at, frame.iloc[:, at].astype("category"))
    return frame.drop(columns=frame.filter(regex=r"^__index_level_\d+__$").columns)


def _parquet_chunks(path: Path, name: str, dialect: Dialect) -> Iterator[Table]:
    from pyarrow import parquet

    with _parquet_errors(name), parquet.ParquetFile(path, pre_buffer=False) as file:
        about, first, done = file.metadata, None, 0
        check_shape(name, 0, about.num_columns)
        batches = file.iter_batches(1 + PARQUET_CELLS // max(about.num_columns, 8))
        parts = (pa.Table.from_batches([batch], file.schema_arrow) for batch in batches)
        for cells in parts if about.num_rows else [file.read()]:
            table = from_frame(_from_arrow(cells), name, dialect)
            first = first or table
            yield replace(first, frame=table.frame.set_axis(table.frame.index + done))
            done += len(cells)


# The rows of an xlsx workbook's sheet.

_DIMENSION = re.compile(rb'<dimension ref="[A-Z0-9]+:([A-Z]{1,3})([0-9]+)"')
_FILLED_CELL = re.compile(rb'<c r="([A-Z]{1,3})([0-9]+)"[^>]*(?<!/)>')


def _workbook_blocks(
    name: str, content: bytes, wanted: str | None, expected: Sequence[str], notes: list[str]
) -> Iterator[Block]:
    """Yield the rows of the sheet that is wanted, or else of the likeliest one."""
    try:
        _check_size(name, content)
        book = CalamineWorkbook.from_filelike(io.BytesIO(content))
        sheet = book.get_sheet_by_name(_pick_sheet(name, book, wanted, expected, notes))
    except (CalamineError, zipfile.BadZipFile, OSError, NotImplementedError) as error:
        raise InputError(f"{name} is not a readable xlsx workbook: {quoted(error)}") from None
    rows, first = sheet.iter_rows() if sheet.height else iter(()), 1
    while batch := list(itertools.islice(rows, HEAD + SHEET_CELLS // max(sheet.width, 1))):
        columns = enumerate(zip(*batch, strict=True))
        cells = {str(at): pa.array(map(_cell_text, one), pa.large_string()) for at, one in columns}
        yield [Rows(first + np.arange(len(batch)), pa.table(cells))]
        first += len(batch)


def _cell_text(cell: object) -> str:
    """Write a cell as text, with a spreadsheet's precision for a float."""
    return unambiguous(f"{cell:.15g}") if isinstance(cell, float) else str(cell)


def _pick_sheet(
    name: str, book: CalamineWorkbook, wanted: str | None, expected: Sequence[str], notes: list[str]
) -> str:
    names = [sheet.name for sheet in book.sheets_metadata if sheet.typ == SheetTypeEnum.WorkSheet]
    if wanted is not None:
        by_number = {str(number): sheet for number, sheet in enumerate(names, 1)}
        if found := find_name(wanted, names) or by_number.get(wanted):
            return found
        raise InputError(f"{name} has no sheet {quoted(wanted)}; it has {listed(names)}")
    hidden = {s.name for s in book.sheets_metadata if s.visible != SheetVisibleEnum.Visible}
    names = [sheet for sheet in names if sheet not in hidden] or names
    if not names:
        raise InputError(f"{name} is empty")
    if len(names) == 1:
        return names[0]

    def fit(title: str) -> tuple[int, int]:
        sheet = book.get_sheet_by_name(title)
        head = itertools.islice(sheet.iter_rows(), HEAD) if sheet.height else ()
        found = (count_names([*map(_cell_text, cells)], expected) for cells in head)
        return max(found, default=0), sheet.height * sheet.width

    fits = {title: fit(title) for title in names}
    best = max(names, key=fits.__getitem__)
    if others := [title for title in names if title != best and fits[title][1]]:
        notes.append(f"Read sheet {quoted(best)}, not {listed(others)}; --sheet picks another.")
    return best


def _check_size(name: str, content: bytes) -> None:
    """Refuse a workbook that is too large, since its reader allocates up to the farthest cell."""
    with zipfile.ZipFile(io.BytesIO(content)) as archive:
        check_bytes(name, sum(member.file_size for member in archive.infolist()))
        for member in archive.namelist():
            if not re.fullmatch(r"xl/worksheets/[^/]+\.xml", member):
                continue
            with archive.open(member) as file:
                stated = _DIMENSION.search(file.read(4096))
            if stated and _column_number(stated[1]) * int(stated[2]) <= MAX_CELLS:
                continue
            # The stated size is missing, or may count cells that are only formatted.
            height, letters = 0, set()
            for cell in _FILLED_CELL.finditer(archive.read(member)):
                height = int(cell[2])
                letters.add(cell[1])
            check_shape(name, height, max(map(_column_number, letters), default=0))


def _column_number(letters: bytes) -> int:
    return sum((letter - 64) * 26**at for at, letter in enumerate(reversed(letters)))
