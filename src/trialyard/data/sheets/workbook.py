"""The rows of an xlsx workbook's sheet."""

import io
import itertools
import re
import zipfile
from collections.abc import Iterator, Sequence

from python_calamine import CalamineError, CalamineWorkbook, SheetTypeEnum, SheetVisibleEnum

from trialyard.core.errors import InputError
from trialyard.data.sheets.body import Row, filled
from trialyard.data.sheets.cell_text import find_name, listed, quoted
from trialyard.data.sheets.layout import HEAD, matches
from trialyard.data.sheets.limits import MAX_CELLS, check_bytes, check_shape
from trialyard.data.sheets.numbers import unambiguous

_DIMENSION = re.compile(rb'<dimension ref="[A-Z0-9]+:([A-Z]{1,3})([0-9]+)"')
_FILLED_CELL = re.compile(rb'<c r="([A-Z]{1,3})([0-9]+)"[^>]*(?<!/)>')


def rows(
    name: str, content: bytes, wanted: str | None, expected: Sequence[str], notes: list[str]
) -> Iterator[Row]:
    try:
        _check_size(name, content)
        book = CalamineWorkbook.from_filelike(io.BytesIO(content))
        sheet = book.get_sheet_by_name(_pick_sheet(name, book, wanted, expected, notes))
    except (CalamineError, zipfile.BadZipFile, OSError, NotImplementedError) as error:
        raise InputError(f"{name} is not a readable xlsx workbook: {quoted(error)}") from None
    return _rows_of(sheet.iter_rows() if sheet.height else iter(()))


def _rows_of(cells: Iterator[Sequence[object]]) -> Iterator[Row]:
    return ((number, list(map(_text, row))) for number, row in enumerate(cells, 1))


def _text(cell: object) -> str:
    """A float has a spreadsheet's precision."""
    return unambiguous(f"{cell:.15g}") if isinstance(cell, float) else str(cell)


def _pick_sheet(
    name: str, book: CalamineWorkbook, wanted: str | None, expected: Sequence[str], notes: list[str]
) -> str:
    names = [sheet.name for sheet in book.sheets_metadata if sheet.typ == SheetTypeEnum.WorkSheet]
    if wanted is not None:
        by_number = {str(number): sheet for number, sheet in enumerate(names, 1)}
        if found := find_name(wanted, names) or by_number.get(wanted):
            return found
        raise InputError(f"{name} has no sheet {quoted(wanted)}; it has {listed(names)}")
    hidden = {s.name for s in book.sheets_metadata if s.visible != SheetVisibleEnum.Visible}
    names = [sheet for sheet in names if sheet not in hidden] or names
    if not names:
        raise InputError(f"{name} is empty")
    if len(names) == 1:
        return names[0]

    def fit(title: str) -> tuple[int, int]:
        sheet = book.get_sheet_by_name(title)
        head = itertools.islice(_rows_of(sheet.iter_rows()), HEAD) if sheet.height else ()
        found = (matches(cells, expected) for _, cells in head if filled(cells))
        return max(found, default=0), sheet.height * sheet.width

    fits = {title: fit(title) for title in names}
    best = max(names, key=fits.__getitem__)
    if others := [title for title in names if title != best and fits[title][1]]:
        notes.append(f"Read sheet {quoted(best)}, not {listed(others)}; --sheet picks another.")
    return best


def _check_size(name: str, content: bytes) -> None:
    """The reader makes room for every cell up to the farthest, so look at that first."""
    with zipfile.ZipFile(io.BytesIO(content)) as archive:
        check_bytes(name, sum(member.file_size for member in archive.infolist()))
        for member in archive.namelist():
            if not re.fullmatch(r"xl/worksheets/[^/]+\.xml", member):
                continue
            with archive.open(member) as file:
                stated = _DIMENSION.search(file.read(4096))
            if stated and _column(stated[1]) * int(stated[2]) <= MAX_CELLS:
                continue
            # The stated size is missing, or may count cells that are only formatted.
            height, letters = 0, set()
            for cell in _FILLED_CELL.finditer(archive.read(member)):
                height = int(cell[2])
                letters.add(cell[1])
            check_shape(name, height, max(map(_column, letters), default=0))


def _column(letters: bytes) -> int:
    return sum((letter - 64) * 26**at for at, letter in enumerate(reversed(letters)))
