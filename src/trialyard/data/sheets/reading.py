"""`read_table`: from a CSV, TSV, Parquet or xlsx file, or a DataFrame, to a Table."""

import contextlib
import functools
import gc
import gzip
import io
import zlib
from collections.abc import Iterator, Sequence
from numbers import Number
from pathlib import Path
from types import NoneType
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
from pandas.api import types

from trialyard.core.errors import InputError
from trialyard.data.sheets import delimited, regular, workbook
from trialyard.data.sheets.arrays import FEW_ROWS
from trialyard.data.sheets.cell_text import quoted
from trialyard.data.sheets.decoding import to_utf8
from trialyard.data.sheets.layout import Layout, unique_names
from trialyard.data.sheets.limits import MAX_BYTES, check_bytes, check_shape
from trialyard.data.sheets.numbers import EXACT, unambiguous
from trialyard.data.sheets.spelling import Spelling
from trialyard.data.sheets.table import Table

GZIP, WORKBOOK, OLD_WORKBOOK = b"\x1f\x8b", b"PK\x03\x04", b"\xd0\xcf\x11\xe0"  # files start so
_NUMBERS = ("decimal", "integer", "integer-na", "mixed-integer-float", "floating")


def read_table(
    path: str | Path,
    spelling: Spelling | None = None,
    expected: Sequence[str] = (),
    headerless: bool = False,
) -> Table:
    """Read a file by its content, whatever its suffix.

    `expected` column names help to find the header. With `headerless`, a file that starts with
    numbers gets the names column1, column2 and so on, where it would be refused.
    """
    path, spelling = Path(path).expanduser(), spelling or Spelling()
    return table_in(name_of(path), _content(path, name_of(path)), spelling, expected, headerless)


def name_of(path: Path) -> str:
    return path.name if path.name.isprintable() else quoted(path.name)


def table_in(
    name: str, content: bytes, spelling: Spelling, expected: Sequence[str], headerless: bool
) -> Table:
    """The table in a file's whole, unpacked content."""
    notes: list[str] = []
    separator = read_rest = None
    if is_parquet(content):
        return from_frame(_parquet(name, content), name, spelling)
    if content.startswith(OLD_WORKBOOK):
        raise InputError(f"{name} is an old or password-protected workbook; save it as plain xlsx")
    if content.startswith(WORKBOOK):
        rows = workbook.rows(name, content, spelling.sheet, expected, notes)
    else:
        content = to_utf8(name, content, spelling.encoding, notes)
        separator = spelling.separator or delimited.find_separator(content, expected)
        quote = delimited.find_quote(content, separator)
        rows = delimited.rows(name, content, separator, quote)
        read_rest = functools.partial(regular.columns, content, separator, quote)
    with without_garbage_collection():
        layout = Layout(name, rows, spelling.header_row, expected, headerless, notes)
        frame = layout.tidied(layout.cells(read_rest))
    return Table(
        name,
        frame,
        spelling,
        notes,
        separator,
        has_header=layout.has_header,
        skipped=layout.skipped,
    )


def is_parquet(start: bytes) -> bool:
    return start.startswith(b"PAR1") and not start[4:5].isalnum()


def from_frame(frame: pd.DataFrame, name: str, spelling: Spelling | None = None) -> Table:
    """Keep numbers, dates and durations as they are, and make all else text."""
    notes: list[str] = []
    names = unique_names(list(frame.columns), notes)
    frame = frame.set_axis(range(1, len(frame) + 1))
    columns = dict(zip(names, _plain_columns(frame), strict=True))
    pairs = zip(names, frame.dtypes, strict=True)
    categorical = frozenset(one for one, dtype in pairs if isinstance(dtype, pd.CategoricalDtype))
    cells = pd.DataFrame(columns, frame.index)
    return Table(name, cells, spelling or Spelling(), notes, categorical=categorical)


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
        is_exact = all(isinstance(one, float) or abs(one) < EXACT for one in cells.dropna())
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
