"""The rows below a header, gathered into columns of text."""

import itertools
import re
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from trialyard.core.errors import InputError
from trialyard.core.text import counted
from trialyard.data.sheets.cell_text import NO_NUMBER, fold, listed, normalize_name, quoted
from trialyard.data.sheets.dialect import MAX_ROWS, check_shape

Row = tuple[int, list[str]]  # its number in the file, and its cells
Columns = tuple[np.ndarray, pa.Table]  # the numbers of some rows, and their cells

_CELLS_AT_ONCE = 50_000


def count_filled(cells: list[str]) -> int:
    return sum(bool(cell.strip()) for cell in cells)


@dataclass
class IrregularRows:
    """The numbers of the rows that are not plain data."""

    empty: list[int] = field(default_factory=list)
    repeated: list[int] = field(default_factory=list)  # the header again, as in joined files
    short: set[int] = field(default_factory=set)  # with fewer cells than there are names
    end: int = 0  # the last row that is more than a line break


def skip_empty(rows: Iterator[Row], odd: IrregularRows) -> Iterator[Row]:
    for number, cells in rows:
        if cells:
            odd.end = number
        if "".join(cells).strip():
            yield number, cells
        elif len(odd.empty) < MAX_ROWS:
            odd.empty.append(number)


def from_rows(name: str, rows: Iterator[Row], header: list[str], odd: IrregularRows) -> Columns:
    width = len(header)
    named = max(at for at, cell in enumerate(header) if cell.strip()) + 1
    check_shape(name, 0, named)
    chunks: list[list[pa.Array]] = [[] for _ in header]
    numbers: list[int] = []
    while batch := list(itertools.islice(rows, 100 + _CELLS_AT_ONCE // width)):
        kept = []
        for number, cells in batch:
            if len(cells) != width:
                if count_filled(cells[width:]):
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


def from_columns(columns: Columns, header: list[str], odd: IrregularRows) -> Columns:
    """What `skip_empty` and `from_rows` do, for rows that have one cell for each name."""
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


# JOINED: Rows that describe the columns and are no data: units, and names where none were expected.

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
    """Without a first row like `mm, mm, g`, which has words wherever the others have numbers."""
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
    """Whether the first row has words over most columns of numbers, or is column1, column2..."""
    first, *below = ([*map(fold, row)] for row in frame.iloc[:_BELOW].to_numpy().tolist())
    if all(re.fullmatch(r"(column|v|x|unnamed: )[0-9]+", cell) for cell in first[1:] or first):
        return not any(cell in row for row in below for cell in first if cell)
    columns = zip(first, zip(*below, strict=True), strict=False)
    over = [cell for cell, column in columns if cell not in NO_NUMBER and _are_amounts(column)]
    words = sum(not _AMOUNT.match(cell) for cell in over)
    return 2 * words > len(over) and len(set(first)) == len(first) > 1


def _is_number(cell: str) -> bool:
    """Apart from 1, which is the unit of a ratio."""
    return cell != "1" and cell.replace(".", "", 1).isdigit()


def _are_amounts(column: tuple[str, ...]) -> bool:
    cells = [cell for cell in column if cell not in NO_NUMBER]
    return sum(bool(_AMOUNT.match(cell)) for cell in cells) > 0.9 * len(cells)


# JOINED: Finds the table among a file's rows: below its title, above its totals and footnotes.

# From a row's number and the count of columns: all rows from there on, if they are regular.
ReadRest = Callable[[int, int], Columns | None]

HEAD = 100  # rows in which the header is looked for
TAIL = 5_000  # rows that show whether the last ones are totals
_TOTAL = re.compile(r"(grand |sub)?(totals?|sum|summe|gesamt|totaal|totale)\b[ :]*", re.IGNORECASE)
_NUMBER = re.compile(r"[+-]?[0-9]*[.,]?[0-9]+(e[+-]?[0-9]+)?", re.IGNORECASE)


def count_names(cells: list[str], expected: Sequence[str]) -> int:
    """How many of the expected column names this row has."""
    return len({*map(normalize_name, cells)} & {*map(normalize_name, expected)}) if expected else 0


def find_header(head: list[Row], expected: Sequence[str]) -> Row:
    """The first row that has the most expected names, and then the most distinct words."""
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
        self.odd = odd = IrregularRows()
        self.skipped = 0  # rows between the header and the last row of data; known at the end
        self._name, self._notes, self._units = name, notes, 0
        self._names: dict[int, str] | None = None  # of the columns that are used, by their places
        rows = itertools.dropwhile(lambda row: row[0] < (header_row or 0), rows)
        self._rows = skip_empty(rows, odd)
        head = list(itertools.islice(self._rows, HEAD))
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
        self._below, self._is_long = [row for row in head if row[0] > number], len(head) == HEAD

    def cells(self, read_rest: ReadRest | None = None) -> pd.DataFrame:
        """Read the rows below the header, into columns that are numbered from 0."""
        name, header, odd, below = self._name, self.header, self.odd, self._below
        rest = (
            read_rest(below[-1][0], len(header)) if read_rest and self._is_long and below else None
        )
        if rest is None:
            rows = itertools.chain(below, self._rows)
            return as_frame([from_rows(name, rows, header, odd)])
        start = from_rows(name, iter(below[:-1]), header, odd)
        return as_frame([start, from_columns(rest, header, odd)])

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
        _note_irregular_rows(
            odd, number, odd.end if len(frame) == len(whole) else last, self._notes
        )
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


def _note_irregular_rows(odd: IrregularRows, header: int, last: int, notes: list[str]) -> None:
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
