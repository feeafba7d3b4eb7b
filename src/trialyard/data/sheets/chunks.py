"""`read_chunks`: a file of any length as consecutive tables, so that it is never all in memory."""

import functools
import gzip
import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import IO

import pandas as pd
import pyarrow as pa

from trialyard.core.errors import InputError
from trialyard.data.sheets import body, delimited, reading, regular
from trialyard.data.sheets.decoding import Decoder, check_is_text
from trialyard.data.sheets.layout import TAIL, Layout
from trialyard.data.sheets.limits import MAX_BYTES, check_bytes, check_shape
from trialyard.data.sheets.spelling import Spelling
from trialyard.data.sheets.table import Table

BLOCK_BYTES = 2**21  # of text, for each 16 columns; a shorter file is read whole
MOST_BLOCKS = 16  # that are read at once
LONGEST_ROW = 2**26  # characters
PARQUET_CELLS = 2**21


def read_chunks(
    path: str | Path,
    spelling: Spelling | None = None,
    expected: Sequence[str] = (),
    headerless: bool = False,
) -> Iterator[Table]:
    """Yield one or more tables, which together have the rows of `read_table`.

    They share their columns and their list of notes. Only the last has the count of skipped rows.
    """
    path, spelling = Path(path).expanduser(), spelling or Spelling()
    name = reading.name_of(path)
    with reading.file_errors(path), path.open("rb") as raw:
        is_packed = raw.peek(2).startswith(reading.GZIP)
        file: IO[bytes] = gzip.GzipFile(fileobj=raw) if is_packed else raw  # type: ignore[assignment]
        start = _block_of(file, BLOCK_BYTES)
        if reading.is_parquet(start) and not is_packed and path.is_file():
            yield from _of_parquet(path, name, spelling)
        elif len(start) < BLOCK_BYTES:
            yield reading.table_in(name, start, spelling, expected, headerless)
        elif reading.is_parquet(start) or start.startswith(
            (reading.WORKBOOK, reading.OLD_WORKBOOK)
        ):
            check_bytes(name, path.stat().st_size)
            check_bytes(name, len(content := start + file.read(MAX_BYTES)))
            yield reading.table_in(name, content, spelling, expected, headerless)
        else:
            yield from _of_text(_Text(name, file, start, spelling, expected), expected, headerless)


def _block_of(file: IO[bytes], size: int) -> bytes:
    """It ends with a line, so that no character is cut where the encoding is yet to be found."""
    return file.read(size) + file.readline(size)


def _of_parquet(path: Path, name: str, spelling: Spelling) -> Iterator[Table]:
    from pyarrow import parquet

    with reading.parquet_errors(name), parquet.ParquetFile(path, pre_buffer=False) as file:
        about, first, done = file.metadata, None, 0
        check_shape(name, 0, about.num_columns)
        batches = file.iter_batches(1 + PARQUET_CELLS // max(about.num_columns, 8))
        parts = (pa.Table.from_batches([batch], file.schema_arrow) for batch in batches)
        for cells in parts if about.num_rows else [file.read()]:
            table = reading.from_frame(reading.from_arrow(cells), name, spelling)
            first = first or table
            yield replace(first, frame=table.frame.set_axis(table.frame.index + done))
            done += len(cells)


class _Text:
    """Cuts a delimited file into blocks of whole rows, in UTF-8."""

    def __init__(
        self, name: str, file: IO[bytes], start: bytes, spelling: Spelling, expected: Sequence[str]
    ) -> None:
        self.name, self.spelling, self.notes = name, spelling, list[str]()
        self.block_bytes = BLOCK_BYTES
        self._file, self._decoder = file, Decoder(name, spelling.encoding, self.notes)
        self._start = self._decoder.decode(start, is_last=False)
        check_is_text(name, content := self._start.encode())
        self.separator = spelling.separator or delimited.find_separator(content, expected)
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
    layout = Layout(name, rows, text.spelling.header_row, expected, headerless, text.notes)
    held = layout.cells(functools.partial(_regular, text, first))
    text.block_bytes *= min(1 + len(layout.header) // 16, MOST_BLOCKS)
    table = Table(name, held, text.spelling, text.notes, separator, has_header=layout.has_header)
    for block, above in blocks:
        with reading.without_garbage_collection():
            held = pd.concat([held, body.as_frame([_columns(text, block, above, layout)])])
        if len(held) >= 2 * TAIL:  # the last rows wait, since they may be the file's footer
            yield replace(table, frame=layout.tidied(held.iloc[:-TAIL], is_last=False))
            held = held.iloc[-TAIL:]
    frame = layout.tidied(held)
    yield replace(table, frame=frame, skipped=layout.skipped)


def _columns(text: _Text, block: bytes, above: int, layout: Layout) -> body.Columns:
    """The rows of a block after the first."""
    header, odd = layout.header, layout.odd
    if found := _regular(text, block, 1, len(header)):
        return body.from_columns((found[0] + above, found[1]), header, odd)
    rows = delimited.rows(text.name, block, text.separator, text.quote, above, len(header))
    return body.from_rows(text.name, body.not_empty(rows, odd), header, odd)


def _regular(text: _Text, block: bytes, first: int, width: int) -> body.Columns | None:
    """The fast reader would pass over empty lines at a block's end, which must be counted."""
    end = len(block.rstrip(b"\r\n"))
    if not end or block[end:] not in (b"", b"\n", b"\r", b"\r\n"):
        return None
    return regular.columns(block, text.separator, text.quote, first, width)
