"""The dates of a table, in days since 1970, and the features that each becomes."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from trialyard.data.sheets.column import Column

JOINED = ""  # the name of a date that stands in columns for its year, month, day and hour


def dates_in(columns: Sequence[Column], values: Sequence[Any]) -> dict[str, np.ndarray]:
    pairs = list(zip(columns, values, strict=True))
    dates = {one.name: np.asarray(cells, float) for one, cells in pairs if one.kind == "date"}
    parts = {one.name.lower(): cells for one, cells in pairs if one.kind == "number"}
    if not dates and {"year", "month", "day"} <= set(parts):
        year, month, day, hour = (
            np.asarray(parts.get(name, 0), float).clip(-1e4, 1e4)
            for name in ("year", "month", "day", "hour")
        )
        months = 12 * (year - 1970) + month - 1
        firsts = np.nan_to_num(months).astype(int).astype("M8[M]").astype("M8[D]").astype(float)
        dates[JOINED] = np.where(np.isnan(months), np.nan, firsts) + day - 1 + hour / 24
    return dates


def calendar(days: np.ndarray, first: float, last: float) -> Iterator[np.ndarray]:
    """The time itself, held within the training period, and each cycle that the period covers.

    A cycle seen only in part would be taken for a trend, and then run on or start again.
    """
    yield days.clip(first, last)
    whole = np.floor(days)
    if last - first >= 1:
        yield (days % 1 * 24).round(3)
    if last - first >= 7:
        yield (whole + 3) % 7
    if last - first >= 90:
        dates = np.nan_to_num(whole).astype(np.int64).astype("datetime64[D]")
        yield np.where(np.isnan(days), np.nan, (dates - dates.astype("datetime64[M]")).astype(int))
    if last - first >= 500:
        season = 2 * np.pi * days / 365.2425
        yield from (np.sin(season), np.cos(season))
