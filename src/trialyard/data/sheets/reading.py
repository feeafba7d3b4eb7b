"""`read_table`: from a CSV, TSV, Parquet or xlsx file, or a DataFrame, to a Table."""

import contextlib
import functools
import gc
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
from types import NoneType
from typing import IO, Any

import numpy as np
import pandas as pd
import pyarrow as pa
from pandas.api import types
from python_calamine import CalamineError, CalamineWorkbook, SheetTypeEnum, SheetVisibleEnum

from trialyard.core.errors import InputError
from trialyard.data.sheets import delimited
from trialyard.data.sheets.arrays import FEW_ROWS
from trialyard.data.sheets.cell_text import find_name, listed, quoted
from trialyard.data.sheets.delimited import Decoder, check_is_text, regular_columns, to_utf8
from trialyard.data.sheets.dialect import MAX_BYTES, MAX_CELLS, Dialect, check_bytes, check_shape
from trialyard.data.sheets.layout import (
    HEAD,
    TAIL,
    Columns,
    Layout,
    Row,
    as_frame,
    count_filled,
    count_names,
    from_columns,
    from_rows,
    skip_empty,
    unique_names,
)
from trialyard.data.sheets.numbers import MAX_EXACT, unambiguous
from trialyard.data.sheets.table import Table

GZIP, WORKBOOK, OLD_WORKBOOK = b"\x1f\x8b", b"PK\x03\x04", b"\xd0\xcf\x11\xe0"  # files start so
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
    path, dialect = Path(path).expanduser(), dialect or Dialect()
    return table_in(name_of(path), _content(path, name_of(path)), dialect, expected, headerless)


def name_of(path: Path) -> str:
    return path.name if path.name.isprintable() else quoted(path.name)


def table_in(
    name: str, content: bytes, dialect: Dialect, expected: Sequence[str], headerless: bool
) -> Table:
    """The table in a file's whole, unpacked content."""
    notes: list[str] = []
    separator = read_rest = None
    if is_parquet(content):
        return from_frame(_parquet(name, content), name, dialect)
    if content.startswith(OLD_WORKBOOK):
        raise InputError(f"{name} is an old or password-protected workbook; save it as plain xlsx")
    if content.startswith(WORKBOOK):
        rows = workbook_rows(name, content, dialect.sheet, expected, notes)
    else:
        content = to_utf8(name, content, dialect.encoding, notes)
        separator = dialect.separator or delimited.find_separator(content, expected)
        quote = delimited.find_quote(content, separator)
        rows = delimited.rows(name, content, separator, quote)
        read_rest = functools.partial(regular_columns, content, separator, quote)
    with without_garbage_collection():
        layout = Layout(name, rows, dialect.header_row, expected, headerless, notes)
        frame = layout.tidied(layout.cells(read_rest))
    return Table(
        name,
        frame,
        dialect,
        notes,
        separator,
        has_header=layout.has_header,
        skipped=layout.skipped,
    )


def is_parquet(start: bytes) -> bool:
    return start.startswith(b"PAR1") and not start[4:5].isalnum()


def from_frame(frame: pd.DataFrame, name: str, dialect: Dialect | None = None) -> Table:
    """Keep numbers, dates and durations as they are, and make all else text."""
    notes: list[str] = []
    names = unique_names(list(frame.columns), notes)
    frame = frame.set_axis(range(1, len(frame) + 1))
    columns = dict(zip(names, _plain_columns(frame), strict=True))
    pairs = zip(names, frame.dtypes, strict=True)
    categorical = frozenset(one for one, dtype in pairs if isinstance(dtype, pd.CategoricalDtype))
    cells = pd.DataFrame(columns, frame.index)
    return Table(name, cells, dialect or Dialect(), notes, categorical=categorical)


@contextlib.contextmanager
def without_garbage_collection() -> Iterator[None]:
    """Millions of rows would set it off again and again, and they hold no cycles."""
    was_on = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_on:
            gc.enable()


def _plain_columns(frame: pd.DataFrame) -> Iterator[Any]:
    """Each as `_plain` gives it. A request's few cells mostly need none of its guessing."""
    is_short = 0 < len(frame) <= FEW_ROWS
    rows = frame.to_numpy(object) if is_short else np.empty((0, frame.shape[1]))
    for at, (cells, dtype) in enumerate(zip(rows.T.tolist(), frame.dtypes, strict=True)):
        kinds = set(map(type, cells)) if dtype in (object, float, int, "str") else set()
        if kinds and kinds <= {str, NoneType}:
            yield pd.array([cell or "" for cell in cells], "str")
        elif (kinds == {float} and dtype != "str") or (kinds == {int} and _fit_64_bits(cells)):
            yield np.array(cells)
        else:
            yield _plain(frame.iloc[:, at])


def _fit_64_bits(numbers: list[int]) -> bool:
    return max(map(abs, numbers)) < 2**63


def _plain(cells: pd.Series) -> pd.Series:
    """No cell's value may depend on the types of the others."""
    if isinstance(cells.dtype, pd.CategoricalDtype):
        cells = cells.astype(object)
    if cells.dtype == object:
        inferred = cells.infer_objects()
        cells = cells if inferred.dtype.kind == "f" else inferred  # floats are checked below
    if cells.dtype == object and types.infer_dtype(cells) in _NUMBERS:
        is_exact = all(isinstance(one, float) or abs(one) < MAX_EXACT for one in cells.dropna())
        cells = pd.to_numeric(cells) if is_exact else cells
    if types.is_any_real_numeric_dtype(cells) or cells.dtype.kind in "mM":
        return cells
    if cells.dtype == object:
        cells = cells.map(_as_text, na_action="ignore")
    return cells.astype("str").fillna("")


def _as_text(cell: Any) -> str:
    """Of lists and bytes too."""
    return unambiguous(str(cell)) if isinstance(cell, Number) else str(cell)


def _content(path: Path, name: str) -> bytes:
    with file_errors(path):
        check_bytes(name, path.stat().st_size)
        with path.open("rb") as file:
            content = file.read(MAX_BYTES + 1) if not path.is_file() else file.read()
        if content.startswith(GZIP):
            content = gzip.GzipFile(fileobj=io.BytesIO(content)).read(MAX_BYTES + 1)
    check_bytes(name, len(content))
    return content


@contextlib.contextmanager
def file_errors(path: Path) -> Iterator[None]:
    try:
        yield
    except (OSError, EOFError, zlib.error) as error:
        reason = getattr(error, "strerror", None) or error
        raise InputError(f"cannot read {str(path)!r}: {reason}") from None


@contextlib.contextmanager
def parquet_errors(name: str) -> Iterator[None]:
    try:
        yield
    except (pa.ArrowException, OSError) as error:
        raise InputError(f"{name} is not a readable Parquet file: {quoted(error)}") from None


def _parquet(name: str, content: bytes) -> pd.DataFrame:
    from pyarrow import parquet

    with parquet_errors(name):
        file = parquet.ParquetFile(pa.BufferReader(content))
        about = file.metadata
        check_shape(name, about.num_rows, about.num_columns)
        groups = map(about.row_group, range(about.num_row_groups))
        check_bytes(name, sum(group.total_byte_size for group in groups))
        return from_arrow(file.read())


def from_arrow(table: pa.Table) -> pd.DataFrame:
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


# JOINED: `read_chunks`: a file of any length as consecutive tables, so that it is never all in memo

BLOCK_BYTES = 2**21  # of text, for each 16 columns; a shorter file is read whole
MAX_BLOCKS = 16  # that are read at once
LONGEST_ROW = 2**26  # characters
PARQUET_CELLS = 2**21


def read_chunks(
    path: str | Path,
    dialect: Dialect | None = None,
    expected: Sequence[str] = (),
    headerless: bool = False,
) -> Iterator[Table]:
    """Yield one or more tables, which together have the rows of `read_table`.

    They share their columns and their list of notes. Only the last has the count of skipped rows.
    """
    path, dialect = Path(path).expanduser(), dialect or Dialect()
    name = name_of(path)
    with file_errors(path), path.open("rb") as raw:
        is_packed = raw.peek(2).startswith(GZIP)
        file: IO[bytes] = gzip.GzipFile(fileobj=raw) if is_packed else raw  # type: ignore[assignment]
        start = _block_of(file, BLOCK_BYTES)
        if is_parquet(start) and not is_packed and path.is_file():
            yield from _of_parquet(path, name, dialect)
        elif len(start) < BLOCK_BYTES:
            yield table_in(name, start, dialect, expected, headerless)
        elif is_parquet(start) or start.startswith((WORKBOOK, OLD_WORKBOOK)):
            check_bytes(name, path.stat().st_size)
            check_bytes(name, len(content := start + file.read(MAX_BYTES)))
            yield table_in(name, content, dialect, expected, headerless)
        else:
            yield from _of_text(_Text(name, file, start, dialect, expected), expected, headerless)


def _block_of(file: IO[bytes], size: int) -> bytes:
    """It ends with a line, so that no character is cut where the encoding is yet to be found."""
    return file.read(size) + file.readline(size)


def _of_parquet(path: Path, name: str, dialect: Dialect) -> Iterator[Table]:
    from pyarrow import parquet

    with parquet_errors(name), parquet.ParquetFile(path, pre_buffer=False) as file:
        about, first, done = file.metadata, None, 0
        check_shape(name, 0, about.num_columns)
        batches = file.iter_batches(1 + PARQUET_CELLS // max(about.num_columns, 8))
        parts = (pa.Table.from_batches([batch], file.schema_arrow) for batch in batches)
        for cells in parts if about.num_rows else [file.read()]:
            table = from_frame(from_arrow(cells), name, dialect)
            first = first or table
            yield replace(first, frame=table.frame.set_axis(table.frame.index + done))
            done += len(cells)


class _Text:
    """Cuts a delimited file into blocks of whole rows, in UTF-8."""

    def __init__(
        self, name: str, file: IO[bytes], start: bytes, dialect: Dialect, expected: Sequence[str]
    ) -> None:
        self.name, self.dialect, self.notes = name, dialect, list[str]()
        self.block_bytes = BLOCK_BYTES
        self._file, self._decoder = file, Decoder(name, dialect.encoding, self.notes)
        self._start = self._decoder.decode(start, is_last=False)
        check_is_text(name, content := self._start.encode())
        self.separator = dialect.separator or delimited.find_separator(content, expected)
        self.quote: str | None = '"'

    def blocks(self) -> Iterator[tuple[bytes, int]]:
        """Each with the count of the lines above it."""
        text, above = self._start, 0
        while more := _block_of(self._file, max(self.block_bytes, len(text) // 2)):
            if end := self._end_of_rows(text):
                yield (block := text[:end].encode()), above
                above += block.count(b"\n") + block.count(b"\r") - block.count(b"\r\n")
            elif len(text) > LONGEST_ROW:
                if self.quote and self.quote in text:
                    raise delimited.unclosed_quote(self.name, above + 1)
                raise InputError(f"{self.name}, row {above + 1}: over {LONGEST_ROW:,} characters")
            text = text[end:] + self._decoder.decode(more, is_last=False)
        text += self._decoder.decode(b"", is_last=True)
        self._check_quote(text)
        yield text.encode(), above

    def _end_of_rows(self, text: str) -> int:
        """Where the last whole row ends. A \\r at the very end may be half of a \\r\\n."""
        end = max(text.rfind("\n"), text.rfind("\r", 0, -1)) + 1
        self._check_quote(text[:end])
        if not self.quote or self.quote not in text:
            return end
        separator = re.escape(self.separator)
        cell = rf' *+(?:"(?:[^"]++|"")*+"|(?!"))[^{separator}\r\n]*+'  # as the csv module reads one
        rows = re.compile(rf"(?:{cell}(?:{separator}{cell})*+(?:\r\n?|\n))*+").match(text, 0, end)
        return rows.end() if rows else 0

    def _check_quote(self, lines: str) -> None:
        if self.quote and self.separator == "\t":
            self.quote = delimited.find_quote(lines.encode(), self.separator)


def _of_text(text: _Text, expected: Sequence[str], headerless: bool) -> Iterator[Table]:
    name, separator, blocks = text.name, text.separator, text.blocks()
    first, _ = next(blocks)
    rows = delimited.rows(name, first, separator, text.quote)
    layout = Layout(name, rows, text.dialect.header_row, expected, headerless, text.notes)
    held = layout.cells(functools.partial(_regular, text, first))
    text.block_bytes *= min(1 + len(layout.header) // 16, MAX_BLOCKS)
    table = Table(name, held, text.dialect, text.notes, separator, has_header=layout.has_header)
    for block, above in blocks:
        with without_garbage_collection():
            held = pd.concat([held, as_frame([_columns(text, block, above, layout)])])
        if len(held) >= 2 * TAIL:  # the last rows wait, since they may be the file's footer
            yield replace(table, frame=layout.tidied(held.iloc[:-TAIL], is_last=False))
            held = held.iloc[-TAIL:]
    frame = layout.tidied(held)
    yield replace(table, frame=frame, skipped=layout.skipped)


def _columns(text: _Text, block: bytes, above: int, layout: Layout) -> Columns:
    """The rows of a block after the first."""
    header, odd = layout.header, layout.odd
    if found := _regular(text, block, 1, len(header)):
        return from_columns((found[0] + above, found[1]), header, odd)
    rows = delimited.rows(text.name, block, text.separator, text.quote, above, len(header))
    return from_rows(text.name, skip_empty(rows, odd), header, odd)


def _regular(text: _Text, block: bytes, first: int, width: int) -> Columns | None:
    """The fast reader would pass over empty lines at a block's end, which must be counted."""
    end = len(block.rstrip(b"\r\n"))
    if not end or block[end:] not in (b"", b"\n", b"\r", b"\r\n"):
        return None
    return regular_columns(block, text.separator, text.quote, first, width)


# JOINED: The rows of an xlsx workbook's sheet.

_DIMENSION = re.compile(rb'<dimension ref="[A-Z0-9]+:([A-Z]{1,3})([0-9]+)"')
_FILLED_CELL = re.compile(rb'<c r="([A-Z]{1,3})([0-9]+)"[^>]*(?<!/)>')


def workbook_rows(
    name: str, content: bytes, wanted: str | None, expected: Sequence[str], notes: list[str]
) -> Iterator[Row]:
    try:
        _check_size(name, content)
        book = CalamineWorkbook.from_filelike(io.BytesIO(content))
        sheet = book.get_sheet_by_name(_pick_sheet(name, book, wanted, expected, notes))
    except (CalamineError, zipfile.BadZipFile, OSError, NotImplementedError) as error:
        raise InputError(f"{name} is not a readable xlsx workbook: {quoted(error)}") from None
    return _rows_of(sheet.iter_rows() if sheet.height else iter(()))


def _rows_of(cells: Iterator[Sequence[object]]) -> Iterator[Row]:
    return ((number, list(map(_cell_text, row))) for number, row in enumerate(cells, 1))


def _cell_text(cell: object) -> str:
    """A float has a spreadsheet's precision."""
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
        head = itertools.islice(_rows_of(sheet.iter_rows()), HEAD) if sheet.height else ()
        found = (count_names(cells, expected) for _, cells in head if count_filled(cells))
        return max(found, default=0), sheet.height * sheet.width

    fits = {title: fit(title) for title in names}
    best = max(names, key=fits.__getitem__)
    if others := [title for title in names if title != best and fits[title][1]]:
        notes.append(f"Read sheet {quoted(best)}, not {listed(others)}; --sheet picks another.")
    return best


def _check_size(name: str, content: bytes) -> None:
    """The reader makes room for every cell up to the farthest, so look at that first."""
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
