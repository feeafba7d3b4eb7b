"""The rows below a header, gathered into columns of text."""

import itertools
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from trialyard.core.errors import InputError
from trialyard.data.sheets.limits import MAX_ROWS, check_shape

Row = tuple[int, list[str]]  # its number in the file, and its cells
Columns = tuple[np.ndarray, pa.Table]  # the numbers of some rows, and their cells

_CELLS_AT_ONCE = 50_000


def filled(cells: list[str]) -> int:
    return sum(bool(cell.strip()) for cell in cells)


@dataclass
class Oddities:
    """The numbers of the rows that are not plain data."""

    empty: list[int] = field(default_factory=list)
    repeated: list[int] = field(default_factory=list)  # the header again, as in joined files
    short: set[int] = field(default_factory=set)  # with fewer cells than there are names
    end: int = 0  # the last row that is more than a line break


def not_empty(rows: Iterator[Row], odd: Oddities) -> Iterator[Row]:
    for number, cells in rows:
        if cells:
            odd.end = number
        if "".join(cells).strip():
            yield number, cells
        elif len(odd.empty) < MAX_ROWS:
            odd.empty.append(number)


def from_rows(name: str, rows: Iterator[Row], header: list[str], odd: Oddities) -> Columns:
    width = len(header)
    named = max(at for at, cell in enumerate(header) if cell.strip()) + 1
    check_shape(name, 0, named)
    chunks: list[list[pa.Array]] = [[] for _ in header]
    numbers: list[int] = []
    while batch := list(itertools.islice(rows, 100 + _CELLS_AT_ONCE // width)):
        kept = []
        for number, cells in batch:
            if len(cells) != width:
                if filled(cells[width:]):
                    raise InputError(
                        f"{name}, row {number}: {len(cells)} cells, but the header has {width}; "
                        "put quotes around a cell that holds the separator, or give --separator "
                        "or --header-row"
                    )
                if len(cells) < named:
                    odd.short.add(number)
                cells = (cells + [""] * width)[:width]
            if cells != header or width == 1:
                numbers.append(number)
                kept.append(cells)
            else:
                odd.repeated.append(number)
        check_shape(name, len(numbers), named)
        for chunk, column in zip(chunks, zip(*kept, strict=True), strict=False):
            chunk.append(pa.array(column, pa.large_string()))
    arrays = [pa.chunked_array(chunk, pa.large_string()).combine_chunks() for chunk in chunks]
    return np.array(numbers, np.int64), pa.table(arrays, [str(at) for at in range(width)])


def from_columns(columns: Columns, header: list[str], odd: Oddities) -> Columns:
    """What `not_empty` and `from_rows` do, for rows that have one cell for each name."""
    numbers, cells = columns
    empty = _where_all(cells, lambda _, some: pc.or_(pc.equal(some, ""), pc.utf8_is_space(some)))
    repeated = _where_all(cells, lambda at, some: pc.equal(some, header[at])) & (len(header) > 1)
    odd.empty += numbers[empty].tolist()
    odd.repeated += numbers[repeated].tolist()
    odd.end = int(numbers[-1])
    kept = ~(empty | repeated)
    return columns if kept.all() else (numbers[kept], cells.filter(kept))


def as_frame(parts: list[Columns]) -> pd.DataFrame:
    """Indexed by row number, with columns numbered from 0."""
    arrays = pa.concat_tables(cells for _, cells in parts).columns
    index = pd.Index(np.concatenate([numbers for numbers, _ in parts]))
    texts = {at: pd.array(array, dtype="str") for at, array in enumerate(arrays)}
    return pd.DataFrame(texts, index, copy=False)


def _where_all(
    cells: pa.Table, test: Callable[[int, pa.ChunkedArray], pa.ChunkedArray]
) -> np.ndarray:
    """Flags the rows whose every cell passes. Each column is tested only in the rows left."""
    flags = test(0, cells[0]).to_numpy()
    for at in range(1, cells.num_columns):
        if flags.any():
            flags[flags] = test(at, cells[at].filter(flags)).to_numpy()
    return flags
