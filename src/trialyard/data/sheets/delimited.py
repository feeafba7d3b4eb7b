"""The rows of a CSV or TSV file."""

import csv
import io
import itertools
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence

from trialyard.core.errors import InputError
from trialyard.data.sheets.body import Row, filled
from trialyard.data.sheets.layout import HEAD, matches
from trialyard.data.sheets.limits import MAX_BYTES, check_shape, fits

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
        head = list(itertools.islice(filter(filled, reader), HEAD))
        names = max((matches(cells, expected) for cells in head), default=0)
        if names == len(expected) == 1 and matches([separator.join(head[0])], expected):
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
    if start and len(start) == len(lines) and all(map(filled, start[HEAD:])):
        width = filled(start[len(start) // 2])
        if not fits(1.25 * len(content) * len(lines) / sum(map(len, lines)), width):  # about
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
