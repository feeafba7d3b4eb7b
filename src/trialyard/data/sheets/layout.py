"""Find the table among a file's rows: below its title, and above its totals and footnotes."""

import itertools
import re
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from trialyard.core.errors import InputError
from trialyard.core.text import counted
from trialyard.data.sheets.arrays import TEXT
from trialyard.data.sheets.cell_text import NO_NUMBER, fold, listed, normalize_name, quoted
from trialyard.data.sheets.dialect import MAX_ROWS, check_shape

HEAD = 100  # rows in which the header is looked for
TAIL = 5_000  # rows that show whether the last ones are totals

_TOTAL = re.compile(r"(grand |sub)?(totals?|sum|summe|gesamt|totaal|totale)\b[ :]*", re.IGNORECASE)
_NUMBER = re.compile(r"[+-]?[0-9]*[.,]?[0-9]+(e[+-]?[0-9]+)?", re.IGNORECASE)


class Rows(NamedTuple):
    """Rows that have equally many cells, and their numbers in the file."""

    numbers: np.ndarray
    cells: pa.Table  # of text, with columns named "0", "1" and so on

    def filter(self, mask: np.ndarray) -> "Rows":
        return self if mask.all() else Rows(self.numbers[mask], self.cells.filter(mask))

    def map_columns(self, function: Callable[[pa.ChunkedArray], pa.ChunkedArray]) -> "Rows":
        columns = [function(column) for column in self.cells.columns]
        return Rows(self.numbers, pa.table(columns, self.cells.column_names))


Block = list[Rows]  # a stretch of a file, with its rows grouped by their width
Row = tuple[int, list[str]]  # its number in the file, and its cells


@dataclass
class IrregularRows:
    """The numbers of the rows that are not plain data."""

    empty: list[int] = field(default_factory=list)
    repeated: list[int] = field(default_factory=list)  # the header again, as in joined files
    short: set[int] = field(default_factory=set)  # with fewer cells than there are names


class Layout:
    """Finds a file's header, and leaves out the rows below it that are no data.

    Empty rows, units, repeated headers and footers each get a note.
    """

    def __init__(
        self,
        name: str,
        blocks: Iterator[Block],
        header_row: int | None,
        expected: Sequence[str],
        headerless: bool,
        notes: list[str],
    ) -> None:
        self.skipped = 0  # rows between the header and the last row of data; known at the end
        self._name, self._notes, self._irregular = name, notes, IrregularRows()
        self._units = self._last_row = 0
        self._names: dict[int, str] | None = None  # of the columns that are used, by their places
        blocks = ([self._drop_empty(rows, header_row or 0) for rows in one] for one in blocks)
        head, self._blocks = _peek(blocks)
        if not head or (header_row and head[0][0] != header_row):
            raise InputError(
                f"{name} has no row {header_row}" if header_row else f"{name} is empty"
            )
        number, header = head[0] if header_row is not None else find_header(head, expected)
        if header_row is None and not count_names(header, expected) and _is_data(header, head):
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
        self.width = max(at for at, cell in enumerate(header) if cell.strip()) + 1  # named columns
        check_shape(name, 0, self.width)

    def body(self) -> Iterator[Rows]:
        """Yield the rows below the header in their order, each with a cell for every name."""
        for block in self._blocks:
            block = [rows.filter(rows.numbers > self._number) for rows in block]
            check_shape(self._name, sum(len(rows.numbers) for rows in block), self.width)
            self._refuse_long_rows(block)
            rows = concatenate([self._fit_to_header(rows) for rows in block])
            if (np.diff(rows.numbers) < 0).any():
                order = np.argsort(rows.numbers)
                rows = Rows(rows.numbers[order], rows.cells.take(order))
            if len(self.header) > 1:
                repeated = _all_cells(rows.cells, lambda at, some: pc.equal(some, self.header[at]))
                self._irregular.repeated += rows.numbers[repeated].tolist()
                rows = rows.filter(~repeated)
            yield rows

    def to_frame(self, rows: Rows, is_last: bool = True) -> pd.DataFrame:
        """Return the data among these rows of the body, indexed by their numbers in the file."""
        texts = {at: pd.array(cells, TEXT) for at, cells in enumerate(rows.cells.columns)}
        frame = pd.DataFrame(texts, pd.Index(rows.numbers), copy=False)
        if self._names is None and self.has_header:
            frame = without_units(frame, self._notes)
            self._units = len(rows.numbers) - len(frame)
        if is_last:
            frame = self._finish(frame)
        if self._names is None:
            header = self.header
            used = [at for at in frame if header[at].strip() or (frame[at].str.strip() != "").any()]
            names = unique_names([header[at] for at in used], self._notes)
            self._names = dict(zip(used, names, strict=True))
        return frame[list(self._names)].set_axis(list(self._names.values()), axis="columns")

    def _drop_empty(self, rows: Rows, first_row: int) -> Rows:
        rows = rows.filter(rows.numbers >= first_row)
        self._last_row = int(rows.numbers.max(initial=self._last_row))
        is_empty = _are_empty(rows.cells)
        if len(self._irregular.empty) < MAX_ROWS:
            self._irregular.empty += rows.numbers[is_empty].tolist()
        return rows.filter(~is_empty)

    def _refuse_long_rows(self, block: Block) -> None:
        width, long = len(self.header), []
        for numbers, cells in block:
            if cells.num_columns > width:
                has_more = ~_are_empty(cells.select(range(width, cells.num_columns)))
                long += [(number, cells.num_columns) for number in numbers[has_more][:1]]
        if long:
            number, count = min(long)
            raise InputError(
                f"{self._name}, row {number}: {count} cells, but the header has {width}; "
                "put quotes around a cell that holds the separator, or give --separator "
                "or --header-row"
            )

    def _fit_to_header(self, rows: Rows) -> Rows:
        """Pad short rows with blank cells, and cut the blank cells off long ones."""
        width, (numbers, cells) = len(self.header), rows
        if cells.num_columns == width:
            return rows
        if cells.num_columns < self.width:
            self._irregular.short.update(numbers.tolist())
        blank = pa.repeat(pa.scalar("", pa.large_string()), len(numbers))
        columns = [*cells.columns, *[blank] * width][:width]
        return Rows(numbers, pa.table(columns, [str(at) for at in range(width)]))

    def _finish(self, whole: pd.DataFrame) -> pd.DataFrame:
        """Take off the footer, and note the irregular rows above it."""
        irregular, header, notes = self._irregular, self._number, self._notes
        frame = _without_footer(whole, irregular.short, notes)
        last = frame.index[-1] if len(frame) else 0
        end = self._last_row if len(frame) == len(whole) else last
        for what, rows in (("empty row", irregular.empty), ("repeated header", irregular.repeated)):
            if among := [row for row in rows if header < row <= end]:
                notes.append(f"Skipped {counted(len(among), what)}, first row {min(among)}.")
        if short := {row for row in irregular.short if row <= end}:
            notes.append(
                f"Too few cells in {counted(len(short), 'row')}, first in row {min(short)}; "
                "the last columns are taken as blank there."
            )
        skipped = (*irregular.empty, *irregular.repeated)
        self.skipped = self._units + sum(header < row < last for row in skipped)
        return frame


def concatenate(parts: list[Rows]) -> Rows:
    numbers = np.concatenate([rows.numbers for rows in parts])
    return Rows(numbers, pa.concat_tables(rows.cells for rows in parts))


def count_filled(cells: list[str]) -> int:
    return sum(bool(cell.strip()) for cell in cells)


def _peek(blocks: Iterator[Block]) -> tuple[list[Row], Iterator[Block]]:
    """Return the first rows, and all of the blocks."""
    head: list[Row] = []
    seen = []
    for block in blocks:
        seen.append(block)
        for numbers, cells in block:
            columns = [column[:HEAD].to_pylist() for column in cells.columns]
            head += zip(numbers[:HEAD].tolist(), map(list, zip(*columns, strict=True)), strict=True)
        if len(head) >= HEAD:
            break
    return sorted(head)[:HEAD], itertools.chain(seen, blocks)


def _are_empty(cells: pa.Table) -> np.ndarray:
    return _all_cells(cells, lambda _, some: pc.equal(pc.utf8_ltrim_whitespace(some), ""))


def _all_cells(
    cells: pa.Table, test: Callable[[int, pa.ChunkedArray], pa.ChunkedArray]
) -> np.ndarray:
    """Flag the rows whose every cell passes. Each column is tested only in the rows left."""
    mask = np.array(test(0, cells[0]), bool)
    for at in range(1, cells.num_columns):
        if not mask.any():
            break
        mask[mask] = test(at, cells[at].filter(mask)).to_numpy()
    return mask


def count_names(cells: list[str], expected: Sequence[str]) -> int:
    """Count the expected column names that this row has."""
    return len({*map(normalize_name, cells)} & {*map(normalize_name, expected)}) if expected else 0


def find_header(head: list[Row], expected: Sequence[str]) -> Row:
    """Return the first row that has the most expected names, and then the most distinct words."""
    widths = sorted(count_filled(cells) for _, cells in head)
    usual = widths[len(widths) * 3 // 4]
    wide = [row for row in head if 2 * count_filled(row[1]) > usual]
    uncommented = [row for row in wide if not row[1][0].startswith("# ")] or wide

    def word_count(row: Row) -> int:
        texts = {cell.strip().lower() for cell in row[1]} - NO_NUMBER
        return sum(bool(re.match(r"[\W_]*[^\W\d_]", text)) for text in texts)

    named = max(
        wide, key=lambda row: (count_names(row[1], expected), count_filled(row[1]) >= usual)
    )
    if count_names(named[1], expected):
        return named
    best = max(uncommented, key=word_count)
    # One more word does not make a row of data the header, if a full row stands above it.
    return next(row for row in uncommented if row is best or count_filled(row[1]) >= usual > 2)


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


def _is_data(cells: list[str], head: list[Row]) -> bool:
    """Tell whether a would-be header is mostly numbers, or words that other rows have there too.

    Numbers that count up like 0, 1, 2 are names.
    """
    numbers = [cell.strip() for cell in cells if _NUMBER.fullmatch(cell.strip())]
    whole = [int(number) for number in numbers if number.isdigit() and len(number) < 10]
    steps = {second - first for first, second in itertools.pairwise(whole)}
    counts_up = len(whole) == len(numbers) and steps == {1}
    others = {pair for _, row in head if row != cells for pair in enumerate(row)}
    recurring = [cell.strip() for at, cell in enumerate(cells) if (at, cell) in others]
    values = sum(bool(cell) and not _NUMBER.fullmatch(cell) for cell in recurring)
    return 2 * (values + (0 if counts_up else len(numbers))) >= count_filled(cells)


def _without_footer(frame: pd.DataFrame, short: set[int], notes: list[str]) -> pd.DataFrame:
    end = len(frame)
    for at in range(len(frame) - 1, max(0, len(frame) - 10), -1):
        cells = [cell.strip() for cell in frame.iloc[at]]
        column, first = next((column, cell) for column, cell in enumerate(cells) if cell)
        alone = count_filled(cells) == 1 and len(cells) > 2 and not _NUMBER.fullmatch(first)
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


# Rows that describe the columns: units, and names where none were expected.

_BELOW = 100  # rows that show what a column holds
_AMOUNT = re.compile(r"[^\w]{0,3}[0-9]")  # a number or a date starts so
_UNIT = re.compile(
    r"[(\[].*[)\]]|in \S+|[%#$\u2030\u20ac\u00a3\u00a5]|\u00b0 ?[cf]?|deg(rees?)? ?[cf]?"
    r"|(1|[a-z\u03bc$\u20ac]{1,4}[23]?)/(100 ?)?[a-z]{1,4}\^?[23]?"
    r"|[kcdmn\u03bc]?[mgls]\^?[23]?|[kmgh]?(wh?|hz|pa|bar|v|j|b|cal|mol)|[tkcfnha]|pp[mb]|mmhg|rpm"
    r"|(lb|hr|yr|min|sec|pc|hour|day|week|month|year|unit|inche|mile)s?|oz|ft|in|mph|psi|percent"
    r"|usd|eur|gbp|chf|count|[ydm]{2,4}[-/.][dm]{2}[-/.][ydm]{2,4}"
)
_NO_UNIT = re.compile(r"units?:?|einheit(en)?|text|string|id|name|category|label|1")


def without_units(frame: pd.DataFrame, notes: list[str]) -> pd.DataFrame:
    """Drop a first row like `mm, mm, g`, which has words wherever the others have numbers."""
    if len(frame) < 2 or any(map(_is_number, frame.iloc[0])):
        return frame
    first, *below = ([*map(fold, row)] for row in frame.iloc[:_BELOW].to_numpy().tolist())
    words: list[str] = []
    others: list[str] = []
    for cell, column in zip(first, zip(*below, strict=True), strict=True):
        if cell not in NO_NUMBER and not (cell == "1" and _are_amounts(column)):
            if cell in column or (_AMOUNT.match(cell) and not _UNIT.fullmatch(cell)):
                return frame
            (words if _are_amounts(column) else others).append(cell)
    units = [word for word in words if _UNIT.fullmatch(word)]
    is_bare = all(_UNIT.fullmatch(cell) or _NO_UNIT.fullmatch(cell) for cell in others)
    # Dashes alone say "no unit", unless they are how this file writes a blank.
    is_dashes = {*first} - {""} == {"-"} and not any("-" in row for row in below)
    is_dashes &= first.count("-") > 1
    if is_dashes or (units and is_bare) or len(units) > 1 or (len(set(words)) > 1 and is_bare):
        shown = listed((cell for cell in frame.iloc[0] if cell.strip()), 4)
        notes.append(f"Skipped row {frame.index[0]}, which holds units: {shown}.")
        return frame.iloc[1:]
    return frame


def starts_with_names(frame: pd.DataFrame) -> bool:
    """Tell whether the first row has words over most columns of numbers, or generic names."""
    first, *below = ([*map(fold, row)] for row in frame.iloc[:_BELOW].to_numpy().tolist())
    if all(re.fullmatch(r"(column|v|x|unnamed: )[0-9]+", cell) for cell in first[1:] or first):
        return not any(cell in row for row in below for cell in first if cell)
    columns = zip(first, zip(*below, strict=True), strict=False)
    over = [cell for cell, column in columns if cell not in NO_NUMBER and _are_amounts(column)]
    words = sum(not _AMOUNT.match(cell) for cell in over)
    return 2 * words > len(over) and len(set(first)) == len(first) > 1


def _is_number(cell: str) -> bool:
    """Tell whether a cell is a plain number other than 1, which is the unit of a ratio."""
    return cell != "1" and cell.replace(".", "", 1).isdigit()


def _are_amounts(column: tuple[str, ...]) -> bool:
    cells = [cell for cell in column if cell not in NO_NUMBER]
    return sum(bool(_AMOUNT.match(cell)) for cell in cells) > 0.9 * len(cells)
