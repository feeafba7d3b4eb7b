"""A text file's content as UTF-8."""

import codecs
import csv
import io
import itertools
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence

import chardet
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from chardet import EncodingEra
from pyarrow import csv as arrow_csv

from trialyard.core.errors import InputError
from trialyard.data.sheets.arrays import map_in_threads
from trialyard.data.sheets.dialect import MAX_BYTES, check_shape, is_within_limits
from trialyard.data.sheets.layout import HEAD, Columns, Row, count_filled, count_names

_NON_ASCII_CELL = re.compile(rb"[\0-\x7f]*[\r\n\t,;]|([^\r\n\t,;]+)")


def to_utf8(name: str, content: bytes, encoding: str | None, notes: list[str]) -> bytes:
    """Without a byte-order mark."""
    if encoding is not None or not _is_ascii(content):
        content = Decoder(name, encoding, notes).decode(content, is_last=True).encode()
    check_is_text(name, content)
    return content


class Decoder:
    """Decodes a file's blocks in turn. The first that is not ASCII settles the encoding."""

    def __init__(self, name: str, encoding: str | None, notes: list[str]) -> None:
        self._name, self._encoding, self._notes = name, encoding, notes
        self._decoder: codecs.IncrementalDecoder | None = None
        self._lines = 0

    def decode(self, block: bytes, is_last: bool) -> str:
        if self._encoding is None and not _is_ascii(block):
            self._encoding = self._found_in(block)
        if self._encoding and not self._decoder:
            self._decoder = codecs.getincrementaldecoder(self._encoding)()
        try:
            text = self._decoder.decode(block, is_last) if self._decoder else block.decode("ascii")
        except UnicodeError as error:
            line = self._lines + block.count(b"\n", 0, getattr(error, "start", 0)) + 1
            raise InputError(
                f"{self._name}, line {line}: this is not {self._encoding} text; "
                "name the encoding with --encoding"
            ) from None
        text = text if self._lines else text.lstrip("\ufeff")
        self._lines += text.count("\n")
        return text

    def _found_in(self, block: bytes) -> str:
        if not (encoding := _detect(block)):
            raise _no_table(self._name)
        if encoding not in ("ascii", "utf-8", "utf-8-sig"):
            self._notes.append(
                f"{self._name} is not UTF-8, and was read as {encoding}; --encoding changes that."
            )
        return encoding


def check_is_text(name: str, content: bytes) -> None:
    controls = re.findall(rb"[\x00-\x08\x0e-\x19]", head := content[:4096])
    if len(controls) > 2 + len(head) // 50:
        raise _no_table(name)


def _no_table(name: str) -> InputError:
    return InputError(f"{name} is not a table; CSV, TSV, Parquet and xlsx files can be read")


def _is_ascii(content: bytes) -> bool:
    return content.isascii() and b"\0" not in content[:1000]


def _detect(content: bytes) -> str | None:
    # chardet reads only a file's start, so it gets the cells that tell. UTF-16 cannot be cut so.
    cells = (match[1] for match in _NON_ASCII_CELL.finditer(content) if match[1])
    sample = list(itertools.islice(cells, 1000))
    text = b"\n".join(sample).decode(errors="replace")
    if len(re.findall(r"[^\0-\x7f]", text)) > 4 * text.count("\ufffd"):
        return "utf-8"  # perhaps with a broken byte, whose line the user is then told
    guesses = chardet.detect_all(
        content if b"\0" in content[:1000] else b"\n".join(dict.fromkeys(sample)),
        ignore_threshold=True,
        compat_names=False,
        encoding_era=EncodingEra.MODERN_WEB,
        exclude_encodings=("koi8-r", "koi8-u"),  # in which the Ø of "Ø Preis" is a word
    )
    scores = {guess["encoding"]: guess["confidence"] for guess in guesses}
    # A column of prices in £, or a few names, tell little: Excel's commonest code pages go first.
    for name, weight in (("cp1252", 2), ("cp1250", 1)):
        scores[name] = 0.03 + weight * scores.get(name, 0)
    return max(scores, key=scores.__getitem__)


# JOINED: The rows of a CSV or TSV file.

_SEPARATORS = "\t;|,"  # on a tie the comma loses, since it may be a decimal mark
_NO_SEPARATOR = "\x1f"  # for a file of one column
_HINT = re.compile(rb'"?sep=([ -~\t])"?[\t;, ]*[\r\n]', re.IGNORECASE)  # Excel obeys this line
_START = 2**20  # bytes that stand for the file

csv.field_size_limit(MAX_BYTES)


def find_separator(content: bytes, expected: Sequence[str]) -> str:
    """The separator that shows the expected names, or else gives most rows the same width."""
    if hint := _HINT.match(content):
        return hint[1].decode()

    def fit(separator: str) -> tuple[int, float]:
        reader = csv.reader(lines_of(content[:_START]), delimiter=separator, skipinitialspace=True)
        head = list(itertools.islice(filter(count_filled, reader), HEAD))
        names = max((count_names(cells, expected) for cells in head), default=0)
        if names == len(expected) == 1 and count_names([separator.join(head[0])], expected):
            return names, 0  # the one column's name, which no separator may cut
        widths = Counter(len(cells) for cells in head if len(cells) > 1)
        return names, max(widths.values(), default=0) / max(len(head), 1)

    scores = {separator: fit(separator) for separator in _SEPARATORS}
    best = max(scores, key=scores.__getitem__)
    if scores[best] >= (0, 0.3):
        return best
    return " " if fit(" ")[1] > 0.9 else _NO_SEPARATOR


def find_quote(content: bytes, separator: str) -> str | None:
    return None if separator == "\t" and _has_bare_quotes(content) else '"'


def rows(
    name: str, content: bytes, separator: str, quote: str | None, above: int = 0, width: int = 0
) -> Iterator[Row]:
    """Each row with the number of its first line.

    Of a later part of a file, `above` lines and rows of `width` cells came before.
    """
    _check_length(name, content, separator)
    raw: list[str] = []

    def remembered() -> Iterator[str]:
        for line in lines_of(content):
            raw.append(line)
            yield line

    reader = csv.reader(remembered(), delimiter=separator, quotechar=quote, skipinitialspace=True)
    if not above and _HINT.match(content):
        next(reader)
        raw.clear()
    number = above + reader.line_num + 1
    for cells in reader:
        if len(raw) > 1:
            _check_quotes(name, number, raw, separator)
        elif len(cells) == 1 and width > 2:
            # A spreadsheet that took each line for one cell saves some of them in quotes.
            inner = next(csv.reader(cells, delimiter=separator, skipinitialspace=True))
            cells = inner if len(inner) == width else cells
        width = max(width, len(cells))
        yield number, cells
        number += len(raw)
        raw.clear()


def lines_of(content: bytes) -> Iterator[str]:
    return io.TextIOWrapper(io.BytesIO(content), "utf-8", "replace", newline="")


def _has_bare_quotes(content: bytes) -> bool:
    """Many tab-separated files quote nothing, so a text in them may start with a quote."""
    if b'"' not in content:
        return False
    tabs = Counter(line.count("\t") for line in lines_of(content) if line.strip("\r\n"))
    if len(tabs) > 1:
        return False
    try:
        return sum(map(bool, _strictly(lines_of(content), "\t"))) < tabs.total()
    except csv.Error:
        return True


def _check_length(name: str, content: bytes, separator: str) -> None:
    """Refuse by the count of lines, if the file's start shows that each line is a row."""
    lines = list(itertools.islice(lines_of(content[:_START]), 10 * HEAD))
    start = list(csv.reader(lines, delimiter=separator, skipinitialspace=True))
    if start and len(start) == len(lines) and all(map(count_filled, start[HEAD:])):
        width = count_filled(start[len(start) // 2])
        if not is_within_limits(
            1.25 * len(content) * len(lines) / sum(map(len, lines)), width
        ):  # about
            check_shape(name, max(content.count(b"\n"), content.count(b"\r")) - HEAD, width)


def _check_quotes(name: str, number: int, lines: list[str], separator: str) -> None:
    """A quote that is never closed would swallow the rows below it without a sound."""
    try:
        list(_strictly(lines, separator))
    except csv.Error:
        raise unclosed_quote(name, number) from None


def unclosed_quote(name: str, number: int) -> InputError:
    return InputError(
        f"{name}, row {number}: a quote opens and is not closed; "
        'inside a quoted cell, write a quote as ""'
    )


def _strictly(lines: Iterable[str], separator: str) -> Iterator[list[str]]:
    """Raises csv.Error where anything but spaces follows a closing quote."""
    tidy = lines if separator == " " else (re.sub('" +', '"', line) for line in lines)
    return csv.reader(tidy, delimiter=separator, skipinitialspace=True, strict=True)


# JOINED: The rows of a regular CSV file, split by pyarrow, which is many times faster than Python.
# JOINED:
# JOINED: The cells and row numbers are exactly those of `delimited.rows`. Where the two readers mig
# JOINED: differ, there is no result, and the caller goes on row by row.

BLOCK_BYTES = 2**20  # for up to 64 columns; a longer row is irregular


def regular_columns(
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
        cells = arrow_csv.read_csv(
            rest,
            arrow_csv.ReadOptions(block_size=block, column_names=names),
            arrow_csv.ParseOptions(
                delimiter=separator,
                quote_char=quote or False,
                newlines_in_values=has_breaks,
                ignore_empty_lines=False,
            ),
            arrow_csv.ConvertOptions(
                check_utf8=False, column_types=dict.fromkeys(names, pa.large_string())
            ),
        )
    except pa.ArrowInvalid:
        return None
    if not is_within_limits(first + len(cells), width):
        return None
    if may_be_padded and content.find(b" ", start) >= 0:
        cells = pa.table([map_in_threads(_unpadded, column) for column in cells.columns], names)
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
