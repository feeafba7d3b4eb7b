"""The options for reading a table's file, and the limits on its size. This is cheap to import."""

import codecs
from dataclasses import dataclass

from trialyard.core.errors import InputError, one_of

_SEPARATORS = {"tab": "\t", "\\t": "\t", "comma": ",", "semicolon": ";", "space": " "}
_DECIMALS = {".": "point", ",": "comma"}


@dataclass
class Dialect:
    """How a file is written. What is None is worked out from the file."""

    separator: str | None = None
    encoding: str | None = None
    decimal: str | None = None
    date_order: str | None = None
    sheet: str | None = None
    header_row: int | None = None
    missing: tuple[str, ...] = ()
    not_missing: tuple[str, ...] = ()

    def __post_init__(self) -> None:
        if self.separator is not None:
            self.separator = _SEPARATORS.get(self.separator.lower(), self.separator)
            if len(self.separator) != 1 or self.separator in '"\r\n':
                raise InputError(f"--separator takes one character or tab, got {self.separator!r}")
        if self.encoding is not None:
            try:
                "a".encode(self.encoding)
            except (LookupError, ValueError):
                raise InputError(f"--encoding {self.encoding!r} is not known") from None
            self.encoding = codecs.lookup(self.encoding).name
        if self.header_row is not None and self.header_row < 0:
            raise InputError(f"--header-row counts from 1, or is 0 for none; got {self.header_row}")
        decimal = _DECIMALS.get(self.decimal or "", self.decimal)
        self.decimal = one_of("--decimal", decimal, _DECIMALS.values())
        self.date_order = one_of("--date-order", self.date_order, ("day-first", "month-first"))
        self.missing, self.not_missing = tuple(self.missing or ()), tuple(self.not_missing or ())


# The largest table that is read.

MAX_ROWS = 2_000_000
MAX_COLUMNS = 4_000
MAX_CELLS = 100_000_000
MAX_BYTES = 2**30  # unpacked, for a file that is compressed


def is_within_limits(rows: float, columns: int) -> bool:
    return rows <= MAX_ROWS and columns <= MAX_COLUMNS and rows * columns <= MAX_CELLS


def check_shape(name: str, rows: int, columns: int) -> None:
    for count, limit, what in (
        (rows, MAX_ROWS, "rows"),
        (columns, MAX_COLUMNS, "columns"),
        (rows * columns, MAX_CELLS, "cells"),
    ):
        if count > limit:
            raise InputError(
                f"{name} has more {what} than the limit of {limit:,}; use a part of it"
            )


def check_bytes(name: str, size: int) -> None:
    if size > MAX_BYTES:
        raise InputError(f"{name} holds more than the limit of 1 GiB; use a part of it")
