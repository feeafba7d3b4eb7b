"""Finds the table among a file's rows: below its title, above its totals and footnotes."""

import itertools
import re
from collections import Counter
from collections.abc import Iterator, Sequence

import pandas as pd
import pyarrow as pa

from trialyard.errors import InputError
from trialyard.sheets.cell_text import NO_NUMBER, loose, quoted
from trialyard.sheets.limits import MAX_ROWS, check_shape
from trialyard.text import counted

Row = tuple[int, list[str]]  # its number in the file, and its cells

HEAD = 100  # rows in which the header is looked for
_CELLS_AT_ONCE = 50_000
_TOTAL = re.compile(r"(grand |sub)?(totals?|sum|summe|gesamt|totaal|totale)\b[ :]*", re.IGNORECASE)
_NUMBER = re.compile(r"[+-]?[0-9]*[.,]?[0-9]+(e[+-]?[0-9]+)?", re.IGNORECASE)


def filled(cells: list[str]) -> int:
    return sum(bool(cell.strip()) for cell in cells)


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


def to_frame(
    name: str,
    rows: Iterator[Row],
    header_row: int | None,
    expected: Sequence[str],
    headerless: bool,
    notes: list[str],
) -> pd.DataFrame:
    """The rows as columns of text, indexed by row number. Empty rows are left out."""
    empty: list[int] = []
    rows = _not_empty(itertools.dropwhile(lambda row: row[0] < (header_row or 0), rows), empty)
    head = list(itertools.islice(rows, HEAD))
    if not head or (header_row and head[0][0] != header_row):
        raise InputError(f"{name} has no row {header_row}" if header_row else f"{name} is empty")
    number, header = head[0] if header_row is not None else find_header(head, expected)
    if header_row is None and not matches(header, expected) and _is_data(header, head):
        if not headerless:
            raise InputError(
                f"{name}, row {number}: these are values, not column names; give the names' row "
                "with --header-row, or --header-row 0 if there is none"
            )
        header_row = 0
    above = sum(row[0] < number for row in head)
    if header_row == 0:
        if above:
            notes.append(f"The table starts in row {number}; skipped {counted(above, 'row')}.")
        number, header = number - 1, [f"column{at + 1}" for at in range(len(header))]
    elif above:
        notes.append(f"The header is row {number}; skipped {counted(above, 'row')} above it.")
    body = itertools.chain((row for row in head if row[0] > number), rows)
    frame, short = _collect(name, body, header)
    frame = _without_footer(frame, short, notes)
    last = frame.index[-1] if len(frame) else 0
    if gaps := [row for row in empty if number < row < last]:
        notes.append(f"Skipped {counted(len(gaps), 'empty row')}, first row {gaps[0]}.")
    if short := {row for row in short if row <= last}:
        notes.append(
            f"Too few cells in {counted(len(short), 'row')}, first in row {min(short)}; "
            "the last columns are taken as blank there."
        )
    unused = [at for at in frame if not header[at].strip() and (frame[at].str.strip() == "").all()]
    frame = frame.drop(columns=unused)
    return frame.set_axis(unique_names([header[at] for at in frame], notes), axis="columns")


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


def _not_empty(rows: Iterator[Row], empty: list[int]) -> Iterator[Row]:
    for number, cells in rows:
        if "".join(cells).strip():
            yield number, cells
        elif len(empty) < MAX_ROWS:
            empty.append(number)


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


def _collect(name: str, body: Iterator[Row], header: list[str]) -> tuple[pd.DataFrame, set[int]]:
    """Also returns the rows that had fewer cells than there are names."""
    width = len(header)
    named = max(at for at, cell in enumerate(header) if cell.strip()) + 1
    check_shape(name, 0, named)
    chunks: list[list[pa.Array]] = [[] for _ in header]
    numbers: list[int] = []
    short = set()
    while batch := list(itertools.islice(body, 100 + _CELLS_AT_ONCE // width)):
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
                    short.add(number)
                cells = (cells + [""] * width)[:width]
            if cells != header or width == 1:  # joined files repeat it
                numbers.append(number)
                kept.append(cells)
        check_shape(name, len(numbers), named)
        for chunk, column in zip(chunks, zip(*kept, strict=True), strict=False):
            chunk.append(pa.array(column, pa.large_string()))
    arrays = (pa.chunked_array(chunk, pa.large_string()).combine_chunks() for chunk in chunks)
    frame = pd.DataFrame({at: pd.array(array, dtype="str") for at, array in enumerate(arrays)})
    return frame.set_axis(pd.Index(numbers, dtype="int64")), short


def _without_footer(frame: pd.DataFrame, short: set[int], notes: list[str]) -> pd.DataFrame:
    end = len(frame)
    for at in range(len(frame) - 1, max(0, len(frame) - 10), -1):
        cells = [cell.strip() for cell in frame.iloc[at]]
        column, first = next((column, cell) for column, cell in enumerate(cells) if cell)
        alone = filled(cells) == 1 and len(cells) > 2 and not _NUMBER.fullmatch(first)
        apart = frame.index[at] > frame.index[at - 1] + 1 or frame.index[at] in short
        if _TOTAL.fullmatch(first) and Counter(frame[column].str.strip().iloc[-5000:])[first] == 1:
            end = at
        elif not alone:
            break
        elif apart:
            end = at
    if end < len(frame):
        notes.append(f"Skipped the totals or footnotes from row {frame.index[end]} on.")
    return frame.iloc[:end]
