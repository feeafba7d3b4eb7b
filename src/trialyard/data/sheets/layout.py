"""Finds the table among a file's rows: below its title, above its totals and footnotes."""

import itertools
import re
from collections import Counter
from collections.abc import Callable, Iterator, Sequence

import pandas as pd

from trialyard.core.errors import InputError
from trialyard.core.text import counted
from trialyard.data.sheets import body
from trialyard.data.sheets.body import Columns, Oddities, Row, filled
from trialyard.data.sheets.cell_text import NO_NUMBER, loose, quoted
from trialyard.data.sheets.headings import without_units

# From a row's number and the count of columns: all rows from there on, if they are regular.
ReadRest = Callable[[int, int], Columns | None]

HEAD = 100  # rows in which the header is looked for
TAIL = 5_000  # rows that show whether the last ones are totals
_TOTAL = re.compile(r"(grand |sub)?(totals?|sum|summe|gesamt|totaal|totale)\b[ :]*", re.IGNORECASE)
_NUMBER = re.compile(r"[+-]?[0-9]*[.,]?[0-9]+(e[+-]?[0-9]+)?", re.IGNORECASE)


def matches(cells: list[str], expected: Sequence[str]) -> int:
    """How many of the expected column names this row has."""
    return len({*map(loose, cells)} & {*map(loose, expected)}) if expected else 0


def find_header(head: list[Row], expected: Sequence[str]) -> Row:
    """The first row that has the most expected names, and then the most distinct words."""
    widths = sorted(filled(cells) for _, cells in head)
    usual = widths[len(widths) * 3 // 4]
    wide = [row for row in head if 2 * filled(row[1]) > usual]
    uncommented = [row for row in wide if not row[1][0].startswith("# ")] or wide

    def word_count(row: Row) -> int:
        texts = {cell.strip().lower() for cell in row[1]} - NO_NUMBER
        return sum(bool(re.match(r"[\W_]*[^\W\d_]", text)) for text in texts)

    named = max(wide, key=lambda row: (matches(row[1], expected), filled(row[1]) >= usual))
    if matches(named[1], expected):
        return named
    best = max(uncommented, key=word_count)
    # One more word does not make a row of data the header, if a full row stands above it.
    return next(row for row in uncommented if row is best or filled(row[1]) >= usual > 2)


class Layout:
    """Where a file's table starts, and what is no data in it.

    Empty rows, units, repeated headers and footers are left out, each with a note.
    """

    def __init__(
        self,
        name: str,
        rows: Iterator[Row],
        header_row: int | None,
        expected: Sequence[str],
        headerless: bool,
        notes: list[str],
    ) -> None:
        self.odd = odd = Oddities()
        self.skipped = 0  # rows between the header and the last row of data; known at the end
        self._name, self._notes, self._units = name, notes, 0
        self._names: dict[int, str] | None = None  # of the columns that are used, by their places
        rows = itertools.dropwhile(lambda row: row[0] < (header_row or 0), rows)
        self._rows = body.not_empty(rows, odd)
        head = list(itertools.islice(self._rows, HEAD))
        if not head or (header_row and head[0][0] != header_row):
            raise InputError(
                f"{name} has no row {header_row}" if header_row else f"{name} is empty"
            )
        number, header = head[0] if header_row is not None else find_header(head, expected)
        if header_row is None and not matches(header, expected) and _is_data(header, head):
            if not headerless:
                raise InputError(
                    f"{name}, row {number}: these are values, not column names; give the names' "
                    "row with --header-row, or --header-row 0 if there is none"
                )
            header_row = 0
        made_up = [f"column{at + 1}" for at in range(len(header))]
        if header_row == 0 and header == made_up:
            header_row = number
        above = sum(row[0] < number for row in head)
        if header_row == 0:
            if above:
                notes.append(f"The table starts in row {number}; skipped {counted(above, 'row')}.")
            number, header = number - 1, made_up
        elif above:
            notes.append(f"The header is row {number}; skipped {counted(above, 'row')} above it.")
        self.header, self.has_header, self._number = header, header_row != 0, number
        self._below, self._is_long = [row for row in head if row[0] > number], len(head) == HEAD

    def cells(self, read_rest: ReadRest | None = None) -> pd.DataFrame:
        """Read the rows below the header, into columns that are numbered from 0."""
        name, header, odd, below = self._name, self.header, self.odd, self._below
        rest = (
            read_rest(below[-1][0], len(header)) if read_rest and self._is_long and below else None
        )
        if rest is None:
            rows = itertools.chain(below, self._rows)
            return body.as_frame([body.from_rows(name, rows, header, odd)])
        start = body.from_rows(name, iter(below[:-1]), header, odd)
        return body.as_frame([start, body.from_columns(rest, header, odd)])

    def tidied(self, cells: pd.DataFrame, is_last: bool = True) -> pd.DataFrame:
        """The data among `cells`, with the columns' names. The cells may come in parts."""
        frame = cells
        if self._names is None and self.has_header:
            frame = without_units(cells, self._notes)
            self._units = len(cells) - len(frame)
        if is_last:
            frame = self._ended(frame)
        if self._names is None:
            header = self.header
            used = [at for at in frame if header[at].strip() or (frame[at].str.strip() != "").any()]
            names = unique_names([header[at] for at in used], self._notes)
            self._names = dict(zip(used, names, strict=True))
        return frame[list(self._names)].set_axis(list(self._names.values()), axis="columns")

    def _ended(self, whole: pd.DataFrame) -> pd.DataFrame:
        odd, number = self.odd, self._number
        frame = _without_footer(whole, odd.short, self._notes)
        last = frame.index[-1] if len(frame) else 0
        _note_oddities(odd, number, odd.end if len(frame) == len(whole) else last, self._notes)
        self.skipped = self._units + sum(number < row < last for row in (*odd.empty, *odd.repeated))
        return frame


def unique_names(names: Sequence[object], notes: list[str]) -> list[str]:
    unique: dict[str, None] = {}
    for at, given in enumerate(names):
        name = first = " ".join(str(given).split()) or f"column{at + 1}"
        count = itertools.count(2)
        while name in unique:
            name = f"{first} ({next(count)})"
        if name != first:
            notes.append(f"The name {quoted(first)} repeats; column {at + 1} is {quoted(name)}.")
        unique[name] = None
    return list(unique)


def _note_oddities(odd: Oddities, header: int, last: int, notes: list[str]) -> None:
    for what, numbers in (("empty row", odd.empty), ("repeated header", odd.repeated)):
        if among := [row for row in numbers if header < row <= last]:
            notes.append(f"Skipped {counted(len(among), what)}, first row {among[0]}.")
    if short := {row for row in odd.short if row <= last}:
        notes.append(
            f"Too few cells in {counted(len(short), 'row')}, first in row {min(short)}; "
            "the last columns are taken as blank there."
        )


def _is_data(cells: list[str], head: list[Row]) -> bool:
    """Whether a would-be header is mostly numbers, or words that other rows have there too.

    Numbers that count up like 0, 1, 2 are names.
    """
    numbers = [cell.strip() for cell in cells if _NUMBER.fullmatch(cell.strip())]
    whole = [int(number) for number in numbers if number.isdigit() and len(number) < 10]
    steps = {second - first for first, second in itertools.pairwise(whole)}
    counts_up = len(whole) == len(numbers) and steps == {1}
    others = {pair for _, row in head if row != cells for pair in enumerate(row)}
    recurring = [cell.strip() for at, cell in enumerate(cells) if (at, cell) in others]
    values = sum(bool(cell) and not _NUMBER.fullmatch(cell) for cell in recurring)
    return 2 * (values + (0 if counts_up else len(numbers))) >= filled(cells)


def _without_footer(frame: pd.DataFrame, short: set[int], notes: list[str]) -> pd.DataFrame:
    end = len(frame)
    for at in range(len(frame) - 1, max(0, len(frame) - 10), -1):
        cells = [cell.strip() for cell in frame.iloc[at]]
        column, first = next((column, cell) for column, cell in enumerate(cells) if cell)
        alone = filled(cells) == 1 and len(cells) > 2 and not _NUMBER.fullmatch(first)
        apart = frame.index[at] > frame.index[at - 1] + 1 or frame.index[at] in short
        if _TOTAL.fullmatch(first) and Counter(frame[column].str.strip().iloc[-TAIL:])[first] == 1:
            end = at
        elif not alone:
            break
        elif apart:
            end = at
    if end < len(frame):
        notes.append(f"Skipped the totals or footnotes from row {frame.index[end]} on.")
    return frame.iloc[:end]
