"""The largest table that is read."""

from trialyard.core.errors import InputError

MAX_ROWS = 2_000_000
MAX_COLUMNS = 4_000
MAX_CELLS = 100_000_000
MAX_BYTES = 2**30  # unpacked, for a file that is compressed


def fits(rows: float, columns: int) -> bool:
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
