"""The rows of a regular CSV file, split by pyarrow, which is many times faster than Python.

The cells and row numbers are exactly those of `delimited.rows`. Where the two readers might
differ, there is no result, and the caller goes on row by row.
"""

import codecs
import itertools

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pyarrow import csv

from trialyard.data.sheets.arrays import threaded
from trialyard.data.sheets.body import Columns
from trialyard.data.sheets.delimited import lines_of
from trialyard.data.sheets.limits import fits

BLOCK_BYTES = 2**20  # for up to 64 columns; a longer row is irregular


def columns(
    content: bytes, separator: str, quote: str | None, first: int, width: int
) -> Columns | None:
    """From row `first` on, if each row has `width` cells and is quoted by the standard."""
    start = sum(len(line.encode()) for line in itertools.islice(lines_of(content), first - 1))
    if separator == " " or not separator.isascii() or b"\0" in content:
        return None
    if content.startswith(codecs.BOM_UTF8, start) or (width == 1 and separator.encode() in content):
        return None
    end = len(content)
    while content[end - 1] in b"\r\n":
        end -= 1
    rest = pa.py_buffer(content)[start:end]
    has_quotes = quote is not None and content.find(b'"', start) >= 0
    if (form := _form(rest, separator) if has_quotes else (False, True)) is None:
        return None
    has_breaks, may_be_padded = form
    names = [str(at) for at in range(width)]
    block = BLOCK_BYTES * (1 + width // 64)
    try:
        cells = csv.read_csv(
            rest,
            csv.ReadOptions(block_size=block, column_names=names),
            csv.ParseOptions(
                delimiter=separator,
                quote_char=quote or False,
                newlines_in_values=has_breaks,
                ignore_empty_lines=False,
            ),
            csv.ConvertOptions(
                check_utf8=False, column_types=dict.fromkeys(names, pa.large_string())
            ),
        )
    except pa.ArrowInvalid:
        return None
    if not fits(first + len(cells), width):
        return None
    if may_be_padded and content.find(b" ", start) >= 0:
        cells = pa.table([threaded(_unpadded, column) for column in cells.columns], names)
    if not has_breaks:
        return np.arange(first, first + len(cells)), cells
    lines = 1 + sum(pc.count_substring(column, "\n").to_numpy() for column in cells.columns)
    # A lone \r ends a line too, and pyarrow loses the \n of a cell's \r\n between two blocks.
    feeds = content.count(b"\n", start, end)
    has_lone_return = content.count(b"\r", start, end) > content.count(b"\r\n", start, end)
    if has_lone_return or np.sum(lines) != feeds + 1:
        return None
    return first + np.cumsum(lines) - lines, cells


def _form(rest: pa.Buffer, separator: str) -> tuple[bool, bool] | None:
    """Whether cells have line breaks, and whether the spaces at their start are to be taken off.

    Only a quoted cell keeps such spaces, and pyarrow does not say which cells were quoted.
    """
    offsets = pa.py_buffer(np.array([0, rest.size], np.int64))
    whole = pa.Array.from_buffers(pa.large_binary(), 1, [None, offsets, rest])
    end = rf"\x{ord(separator):02x}\r\n"
    bare = f'([^" {end}][^{end}]*)?'
    for has_breaks, is_padded in itertools.product((False, True), repeat=2):
        barred = '"' if has_breaks else r'"\r\n'
        inner = f'([^{barred}]|"")*'
        cell = f' *{bare}|"(([^ {barred}]|""){inner})?"' if is_padded else f'{bare}|"{inner}"'
        if pc.match_substring_regex(whole, f"^({cell})([{end}]({cell}))*$")[0].as_py():
            return has_breaks, is_padded
    return None


def _unpadded(column: pa.ChunkedArray) -> pa.ChunkedArray:
    return pc.ascii_ltrim(column, " ") if pc.any(pc.starts_with(column, " ")).as_py() else column
