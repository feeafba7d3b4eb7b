"""Read a CSV or TSV file as blocks of rows.

The text is decoded, cut into blocks of whole rows, and parsed by pyarrow, a block on each core.
Only the search for the separator, which reads no cell of the table, uses the `csv` module.
"""

import codecs
import csv
import io
import itertools
import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import IO, Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pyarrow import csv as arrow_csv

from trialyard.core.errors import InputError
from trialyard.core.files import detect_encoding
from trialyard.data.sheets.dialect import MAX_BYTES, MAX_CELLS, Dialect, check_shape
from trialyard.data.sheets.layout import HEAD, Block, Rows, count_names

BLOCK_BYTES = 2**21  # for each 16 columns, up to MAX_BLOCK_FACTOR times as much
MAX_BLOCK_FACTOR, MAX_THREADS = 16, 8
MAX_ROW_BYTES = 2**26
MAX_ROW_CELLS = 2**14  # a spreadsheet may pad its rows with empty cells up to its own width

_SEPARATORS = "\t;|,"  # on a tie the comma loses, since it may be a decimal mark
_UNIT_SEPARATOR = "\x1f"  # no text has it, so it is the separator of a file of one column
_HINT = re.compile(rb'"?sep=([ -~\t])"?[\t;, ]*(?=[\r\n])', re.IGNORECASE)  # Excel obeys this line
_SAMPLE_BYTES = 2**20

csv.field_size_limit(MAX_BYTES)
# What cp1252 would garble: a word of another script, or an accented letter of damaged UTF-8.
_NOT_WESTERN = re.compile(rb"[\xb0-\xff]{4}|([\x80-\xff])(?!\1{4})[\x80-\xff]{4}|\xc3[\x80-\xbf]")


def read_lines(file: IO[bytes], size: int) -> bytes:
    """Read about `size` bytes, up to the end of a line, so that no character is cut."""
    return file.read(size) + file.readline(size)


class _Text(NamedTuple):
    """Whole rows of a file, in UTF-8."""

    content: bytes
    first_line: int
    lines: int
    is_quoted: bool  # whether it has quotes that enclose cells
    is_padded: bool  # whether a cell may have spaces before it


class DelimitedFile:
    """A file of which `start` has been read, and whose remainder is in `file`."""

    def __init__(
        self, name: str, start: bytes, file: IO[bytes], dialect: Dialect, expected: Sequence[str]
    ) -> None:
        self.notes: list[str] = []
        self._name, self._file = name, file
        self._decoder = _Decoder(name, dialect.encoding, self.notes)
        start = self._decoder.decode(start)
        hint = _HINT.match(start)
        self._start = start = start[hint.end() :] if hint else start
        sample = start[:_SAMPLE_BYTES].decode(errors="replace")
        hinted = hint[1].decode() if hint else None
        self.separator = dialect.separator or hinted or _find_separator(sample, expected)
        # pyarrow takes only an ASCII separator, so another one is replaced while it parses.
        self._delimiter = self.separator if self.separator.isascii() else _UNIT_SEPARATOR
        self._has_quoting = not self._has_literal_quotes(start)
        self._width, self._first_full_line = _usual_width(sample, self.separator)

    def blocks(self) -> Iterator[Block]:
        """Yield all rows, each with the number of its first line."""
        texts, threads = self._texts(), min(pa.cpu_count(), MAX_THREADS)
        with ThreadPoolExecutor(threads) as pool:
            while batch := list(itertools.islice(texts, threads)):
                yield from pool.map(self._parse, batch)

    def _pieces(self) -> Iterator[bytes]:
        size = BLOCK_BYTES * min(1 + self._width // 16, MAX_BLOCK_FACTOR)
        yield from (self._start[at : at + size] for at in range(0, len(self._start), size))
        while more := read_lines(self._file, size):
            piece = self._decoder.decode(more)
            self._has_quoting = self._has_quoting and not self._has_literal_quotes(piece)
            yield piece

    def _texts(self) -> Iterator[_Text]:
        """Cut the file between rows. Empty lines at its end are left out."""
        rest, line = b"", 1
        for piece in self._pieces():
            filled = len(rest.rstrip(b"\r\n"))
            end = max(rest.rfind(b"\n", 0, filled), rest.rfind(b"\r", 0, filled)) + 1
            if (text := self._whole_rows(rest[:end], line)).content:
                yield text
            elif len(rest) > MAX_ROW_BYTES and end:
                raise self._unclosed_quote(line)
            elif len(rest) > MAX_ROW_BYTES:
                raise InputError(f"{self._name}, row {line}: over {MAX_ROW_BYTES:,} characters")
            piece = piece.replace(b"\0", b"")  # with which fixed-width exports pad their texts
            rest, line = rest[len(text.content) :] + piece, line + text.lines
            if self._delimiter != self.separator:
                rest = rest.replace(self.separator.encode(), self._delimiter.encode())
        rest = (rest + self._decoder.decode(b"", is_last=True)).rstrip(b"\r\n") + b"\n"
        if (text := self._whole_rows(rest, line)).content != rest:
            raise self._unclosed_quote(line + text.lines)
        yield text

    def _whole_rows(self, lines: bytes, first_line: int) -> _Text:
        """Return the longest start of `lines` in which every quote is closed."""
        is_quoted, is_padded = self._has_quoting and b'"' in lines, True
        if is_quoted:
            end = unpadded = _matched_length(lines, _rows_pattern(self._delimiter, padding=""))
            if unpadded < len(lines):
                end = _matched_length(lines, _rows_pattern(self._delimiter))
            lines, is_padded = lines[:end], end > unpadded
        count = _count_line_feeds(lines)
        count += lines.count(b"\r") - lines.count(b"\r\n") if b"\r" in lines else 0
        if count * self._width > MAX_CELLS:
            check_shape(self._name, count, self._width)
        return _Text(lines, first_line, count, is_quoted, is_padded)

    def _has_literal_quotes(self, lines: bytes) -> bool:
        """Tell whether the lines are tab-separated, and their quotes are only text."""
        if self.separator != "\t" or b'"' not in lines:
            return False
        cell = r' *(?:"(?:[^"\r\n]|"")*" *|[^" \t\r\n][^\t\r\n]*)?'
        if _matched_length(lines, rf"{cell}(?:[\t\r\n]{cell})*") == len(lines):
            return False
        return len({line.count(b"\t") for line in lines.splitlines() if line}) == 1

    def _unclosed_quote(self, line: int) -> InputError:
        return InputError(
            f"{self._name}, row {line}: a quote opens and is not closed; "
            'inside a quoted cell, write a quote as ""'
        )

    def _parse(self, text: _Text) -> Block:
        """Split a text into cells, and number its rows by their lines."""
        parts = self._split(text)
        lines = np.ones(sum(len(part.numbers) for part in parts), np.int64)
        if len(lines) < text.lines:
            for places, cells in parts:
                breaks = (pc.count_substring_regex(one, r"\r\n?|\n") for one in cells.columns)
                lines[places] += sum(one.to_numpy() for one in breaks)
        numbers = text.first_line + np.cumsum(lines) - lines
        parts = [Rows(numbers[places], cells) for places, cells in parts]
        parts = [some for part in parts for some in self._unwrap(part)]
        if self._delimiter == self.separator:
            return parts
        marks = self._delimiter, self.separator
        return [part.map_columns(lambda one: pc.replace_substring(one, *marks)) for part in parts]

    def _split(self, text: _Text) -> Block:
        """Return the rows of each width, the usual one first, numbered from 0."""
        content, others = text.content, defaultdict[int, list[Any]](list)
        if self._delimiter == " " or (text.is_quoted and text.is_padded):
            # pyarrow does not see a quote that follows spaces, nor says which cells were quoted.
            start = rf"(?:^|(?<=[{re.escape(self._delimiter)}\r\n]))"
            padding = rf'{start}(?: *+("(?:[^"]++|"")*+")| ++)'
            content = re.sub(padding.encode(), rb"\1", content)

        def set_aside(row: Any) -> str:
            others[row.actual_columns].append(row)
            return "skip"

        def read(content: bytes, width: int) -> pa.Table:
            if width > MAX_ROW_CELLS:
                check_shape(self._name, 0, width)
            names = [str(at) for at in range(width)]
            return arrow_csv.read_csv(
                pa.py_buffer(content),
                # Without threads, it can tell the number of a row that has another width.
                arrow_csv.ReadOptions(
                    use_threads=False, block_size=len(content) + 1, column_names=names
                ),
                arrow_csv.ParseOptions(
                    delimiter=self._delimiter,
                    quote_char='"' if text.is_quoted else False,
                    newlines_in_values=text.is_quoted,
                    ignore_empty_lines=False,
                    invalid_row_handler=set_aside,
                ),
                arrow_csv.ConvertOptions(
                    check_utf8=False, column_types=dict.fromkeys(names, pa.large_string())
                ),
            )

        usual, parts = read(content, self._width), []
        is_usual = np.ones(len(usual) + sum(map(len, others.values())), bool)
        for width, rows in others.items():
            places = np.array([row.number - 1 for row in rows])
            is_usual[places] = False
            parts.append(Rows(places, read("".join(f"{x.text}\n" for x in rows).encode(), width)))
        parts.insert(0, Rows(np.flatnonzero(is_usual), usual))
        if text.is_quoted or b" " not in content:
            return parts
        return [part.map_columns(_strip_padding) for part in parts]

    def _unwrap(self, rows: Rows) -> Block:
        """Split the rows that a spreadsheet took for one cell, and therefore saved in quotes."""
        if rows.cells.num_columns > 1 or self._width < 3:
            return [rows]
        is_row = re.compile(_rows_pattern(self._delimiter)).fullmatch
        lines = [f"{cell}\n" for cell in rows.cells[0].to_pylist()]
        places = [
            at
            for at in np.flatnonzero(rows.numbers > self._first_full_line)
            if self._delimiter in lines[at] and len(lines[at].splitlines()) == 1
            if is_row(lines[at])
        ]
        if not places:
            return [rows]
        content = "".join(lines[at] for at in places).encode()
        inner, cells = self._split(_Text(content, 1, len(places), True, True))[0]
        is_split = np.isin(np.arange(len(lines)), np.array(places)[inner])
        return [Rows(rows.numbers[is_split], cells), rows.filter(~is_split)]


class _Decoder:
    """Turns a file's pieces into UTF-8. The first piece that is not ASCII settles the encoding."""

    def __init__(self, name: str, encoding: str | None, notes: list[str]) -> None:
        self._name, self._encoding, self._notes = name, encoding, notes
        self._decoder: codecs.IncrementalDecoder | None = None
        self._lines = 0

    def decode(self, piece: bytes, is_last: bool = False) -> bytes:
        if self._encoding is None and (not piece.isascii() or b"\0" in piece[:1000]):
            self._encoding = self._detect(piece)
        if self._encoding:
            self._decoder = self._decoder or codecs.getincrementaldecoder(self._encoding)()
            try:
                piece = self._decoder.decode(piece, is_last).replace("\ufeff", "").encode()
            except UnicodeError as error:
                line = self._lines + piece.count(b"\n", 0, getattr(error, "start", 0)) + 1
                raise InputError(
                    f"{self._name}, line {line}: this is not {self._encoding} text; "
                    "name the encoding with --encoding"
                ) from None
        self._lines += _count_line_feeds(piece)
        return piece

    def _detect(self, piece: bytes) -> str:
        encoding = detect_encoding(piece)
        if not encoding:
            raise InputError(
                f"{self._name} is not a table; CSV, TSV, Parquet and xlsx files can be read"
            )
        if encoding == "cp1252" and (garbled := _NOT_WESTERN.search(piece)):
            line = self._lines + piece.count(b"\n", 0, garbled.start()) + 1
            raise InputError(
                f"{self._name}, line {line}: this is not cp1252 text, nor is the file sound UTF-8; "
                "name the encoding with --encoding, such as cp1251, cp932, gb18030 or utf-8"
            )
        if encoding not in ("ascii", "utf-8", "utf-8-sig"):
            self._notes.append(
                f"{self._name} is not UTF-8, and was read as {encoding}; --encoding changes that."
            )
        return encoding


def _rows_pattern(delimiter: str, padding: str = " *") -> str:
    """Return the regular expression for any number of rows whose quotes are all closed.

    Text may follow a closing quote only within one line. Otherwise a stray quote, closed by the
    next stray one, would swallow the rows between them unnoticed.
    """
    separator = rf"\x{ord(delimiter):02x}"
    bare = rf'(?:[^" {separator}\r\n][^{separator}\r\n]*)?'
    quoted = rf'"(?:[^"]|"")*" *|"(?:[^"\r\n]|"")*"[^"{separator}\r\n][^{separator}\r\n]*'
    cell = f"{padding}(?:{quoted}|{bare})"
    return rf"(?:{cell}(?:{separator}{cell})*(?:\r\n?|\n))*"


def _matched_length(content: bytes, pattern: str) -> int:
    """Return the length of the match at the start. RE2 is ten times as fast as Python's `re`."""
    rest = pc.replace_substring_regex(pa.array([content], pa.large_binary()), f"^{pattern}", "")
    return len(content) - pc.binary_length(rest)[0].as_py()


def _count_line_feeds(content: bytes) -> int:
    """Count as `bytes.count` does, several times as fast."""
    codes, size = np.frombuffer(content, np.uint8), 2**18  # a part that stays in the cache
    parts = (codes[at : at + size] for at in range(0, len(codes), size))
    return sum(int(np.count_nonzero(part == ord("\n"))) for part in parts)


def _strip_padding(cells: pa.ChunkedArray) -> pa.ChunkedArray:
    return pc.ascii_ltrim(cells, " ") if pc.any(pc.starts_with(cells, " ")).as_py() else cells


def _sniff(sample: str, separator: str) -> list[tuple[int, list[str]]]:
    """Return the first rows that this separator would give, each with the number of its line."""
    reader = csv.reader(io.StringIO(sample, ""), delimiter=separator, skipinitialspace=True)
    rows = ((reader.line_num, cells) for cells in reader if "".join(cells).strip())
    return list(itertools.islice(rows, HEAD))


def _find_separator(sample: str, expected: Sequence[str]) -> str:
    """Return the separator that shows the expected names, or else gives most rows one width."""

    def fit(separator: str) -> tuple[int, float]:
        head = [cells for _, cells in _sniff(sample, separator)]
        names = max((count_names(cells, expected) for cells in head), default=0)
        if names == len(expected) == 1 and count_names([separator.join(head[0])], expected):
            return names, 0  # the one column's name, which no separator may cut
        widths = Counter(len(cells) for cells in head if len(cells) > 1)
        return names, max(widths.values(), default=0) / max(len(head), 1)

    scores = {separator: fit(separator) for separator in _SEPARATORS}
    best = max(scores, key=scores.__getitem__)
    if scores[best] >= (0, 0.3):
        return best
    return " " if fit(" ")[1] > 0.9 else _UNIT_SEPARATOR


def _usual_width(sample: str, separator: str) -> tuple[int, int]:
    """Return the number of cells that most rows have, and the line of the first such row."""
    rows = [(len(cells), line) for line, cells in _sniff(sample, separator) if len(cells) > 1]
    counts = Counter(width for width, _ in rows)
    return max(rows, key=lambda row: (counts[row[0]], row[0]), default=(1, 0))
