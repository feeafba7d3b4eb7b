"""Rows that describe the columns and are no data: units, and names where none were expected."""

import re

import pandas as pd

from trialyard.data.sheets.cell_text import NO_NUMBER, fold, listed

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
