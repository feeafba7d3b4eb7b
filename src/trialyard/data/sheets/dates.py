"""Parse dates and times as people write them, such as 1/2/24, 1 Feb 2024, 14:30 or 2:30 pm."""

import contextlib
import warnings
from collections import Counter

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from trialyard.data.sheets.arrays import TEXT, fullmatch, replace_texts, to_arrow

_CLOCK = r"([0-9]{1,3}):([0-5][0-9])(?::([0-5][0-9](?:\.[0-9]+)?))?(?: ?([ap])\.?m\.?)?"
DOTTED_CLOCK = r"([01]?[0-9]|2[0-4])\.([0-5][0-9])\.([0-5][0-9])"
_DAY_NUMBER, _MONTH_NUMBER = "(0?[1-9]|[12][0-9]|3[01])", "(0?[1-9]|1[0-2])"


def are_times(texts: pd.Series) -> bool:
    """Tell whether most folded texts that are not blank are times.

    10.03.04 may be a date too, so some such cells must be none. Or they are on the minute, and
    dates only with the month first, which hardly anyone writes with dots.
    """
    most = 0.8 * (texts != "").sum()
    if fullmatch(texts, _CLOCK).sum() > most:
        return True
    dotted = texts[fullmatch(texts, DOTTED_CLOCK)]
    if len(dotted) <= most:
        return False
    are_dates = dotted.str.match(rf"{_DAY_NUMBER}\.{_MONTH_NUMBER}\.")
    if not dotted.str.endswith(".00").all():
        are_dates |= dotted.str.match(rf"{_MONTH_NUMBER}\.{_DAY_NUMBER}\.")
    return bool(are_dates.mean() < 0.9)


def hours_of(texts: pd.Series, dotted: bool = False) -> np.ndarray:
    """Parse times as hours, with NaN for what is no time. With `dotted`, 18.00.00 is a time."""
    if dotted:
        texts = texts.str.replace(f"^{DOTTED_CLOCK}$", r"\1:\2:\3", regex=True)
    found = np.full(len(texts), np.nan)
    if (is_time := fullmatch(texts, _CLOCK)).any():
        parts = texts[is_time].str.extract(f"^{_CLOCK}$")
        hours, minutes, seconds = (parts[at].astype(float) for at in range(3))
        hours = hours.mask(parts[3].notna(), hours % 12 + 12 * (parts[3] == "p"))
        found[is_time] = hours + minutes / 60 + seconds.fillna(0) / 3600
    return found


# Dates as people write them: 2024-02-01, 1/2/24, 01.02.2024 or 1 Feb 2024, and their times.

DAY_FIRST, MONTH_FIRST = "day-first", "month-first"

_TIME = rf"((,? |t)([0-9]{{1,2}}:[0-9]{{2}}.*|{DOTTED_CLOCK}))?"
_YEAR_FIRST = "([0-9]{4})[-/.\u5e74]([0-9]{1,2})[-/.\u6708]([0-9]{1,2})\u65e5?"
_YEAR_LAST = r"([0-9]{1,2})[-/.] ?([0-9]{1,2})[-/.] ?([0-9]{4}|[0-9]{2})"
_VERSION = r"([0-9]\.[0-9]+|[0-9]+\.[0-9])\.[0-9]{2}"  # 1.2.10
_LATE_DAY = r"(2[0-9]|3[01])\.(0?[1-9]|1[0-2])\.[0-9]{2}"
_DAY = r"[0-9]{1,2}(st|nd|rd|th|\.)?"
_MONTH = r"(jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*\.?"
_NAMED = (
    rf"([a-z]{{3,9}},? )?({_DAY}[-/ ]?{_MONTH}|{_MONTH}[-/ ]{_DAY}),?[-/ ]?([0-9]{{4}}|[0-9]{{2}})"
    rf"|{_MONTH}[- ][0-9]{{4}}|[0-9]{{4}}-{_MONTH}-[0-9]{{1,2}}"
)
_WHOLE_MONTH = r"(19|20)[0-9]{2}-(0[1-9]|1[0-2])|(0?[1-9]|1[0-2])/(19|20)[0-9]{2}"
_UNIX = rf"[a-z]{{3}} {_MONTH} {_DAY} [0-9:]{{8}} (\S+ )?[0-9]{{4}}"  # Fri Mar 1 12:00:00 2024
_ANY = rf"({_YEAR_FIRST}|{_YEAR_LAST}|{_NAMED}){_TIME}|{_WHOLE_MONTH}|{_UNIX}"
_PLAIN = r"([12][0-9]{3}-[0-9]{2}-[0-9]{2}([ t][0-9]{2}:[0-9]{2}(:[0-9]{2}(\.0{1,6})?)?)?)?"
PERIOD = r"([12][0-9]{3})[-_/ ]?([a-z]{1,4}) ?([0-9]{1,2})"  # 2024-Q1, 2024W05
_USUAL_PERIOD = r"(19|20)[0-9]{2}[-_/ ]?(q[1-4]|h[12]|m(0?[1-9]|1[0-2])|k?w([0-4]?[0-9]|5[0-3]))"
_FAR_YEAR = r"(0[0-9]|1[0-6]|2[2-9]|[3-9][0-9])[0-9]{2}-.*"
_MONTHS_OF = {"m": 1, "q": 3, "qtr": 3, "h": 6}
_DAYS_OF, _OTHER_DAYS = {"w": 7, "wk": 7, "kw": 7, "week": 7}, 3  # 99 others fit a year
_EPOCH = pd.Timestamp(0, tz="UTC").as_unit("s")
_SERIAL_OF_1970 = 25_569  # spreadsheets count days from the end of 1899


def look_like_dates(texts: pd.Series) -> np.ndarray:
    """Flag the texts that look like dates.

    1.2.10 is a version, unless the column's first numbers run as high as a month's days.
    """
    dates = fullmatch(texts, f"{_ANY}|{_USUAL_PERIOD}")
    return dates if fullmatch(texts, _LATE_DAY).any() else dates & ~fullmatch(texts, _VERSION)


def parse_iso_dates(texts: pd.Series) -> np.ndarray | None:
    """Return days since 1970 if each folded text is blank or like 2024-02-01 13:30:00."""
    if not fullmatch(texts, _PLAIN).all():
        return None
    cells = to_arrow(texts)
    try:
        stamps = pc.cast(pc.ascii_upper(replace_texts(cells, {""}, None)), pa.timestamp("us"))
    except pa.ArrowInvalid:
        return None
    return (stamps.to_numpy(zero_copy_only=False) - np.datetime64(0, "us")) / np.timedelta64(1, "D")


def periods_as_dates(texts: pd.Series) -> pd.Series:
    """Write each period like 2024-Q2 as the date on which it starts, counted from New Year."""
    is_period = fullmatch(texts, PERIOD) & ~fullmatch(texts, f".*{_MONTH}.*")
    if not is_period.any():
        return texts

    def start(year: str, unit: str, number: str) -> str:
        first, before = np.datetime64(year, "M"), int(number) - 1
        if unit in _MONTHS_OF:
            return f"{first + before * _MONTHS_OF[unit]}-01"
        return str(first.astype("M8[D]") + before * _DAYS_OF.get(unit, _OTHER_DAYS))

    parts = texts[is_period].str.extract(PERIOD)
    starts = [start(*one) for one in parts.itertuples(index=False)]
    return texts.mask(is_period, pd.Series(starts, parts.index, TEXT))


class DateParser:
    """A column of folded texts, read as dates.

    `proofs` flags, for each order of day and month, the cells that can only have that one, and
    `ambiguous` those that can be read both ways. `dotted` cells are like 01.02.2024.
    """

    def __init__(self, texts: pd.Series) -> None:
        self._texts = texts.where(fullmatch(texts, _ANY), "")
        year_last = fullmatch(self._texts, _YEAR_LAST + _TIME)
        first, second = (
            self._texts.where(year_last).str.replace(f"^{_YEAR_LAST}.*", part, regex=True)
            for part in (r"\1", r"\2")
        )
        first, second = first.astype(float).to_numpy(), second.astype(float).to_numpy()
        self.dotted = (year_last & self._texts.str.match(r"[0-9]+\.")).to_numpy()
        self.proofs = {
            DAY_FIRST: (first > 12) & (second <= 12),
            MONTH_FIRST: (second > 12) & (first <= 12),
        }
        self.ambiguous = (first <= 12) & (second <= 12) & (first != second)

    def votes(self) -> Counter[str]:
        """Count the cells that show each order. Hardly anyone puts the month first with dots."""
        day_first = self.proofs[DAY_FIRST] | (self.dotted & ~self.proofs[MONTH_FIRST])
        return +Counter({DAY_FIRST: day_first.sum(), MONTH_FIRST: self.proofs[MONTH_FIRST].sum()})

    def days(self, is_day_first: np.ndarray | bool) -> np.ndarray:
        """Return days since 1970 in UTC, with NaN for what is no date."""
        flags, start = np.broadcast_to(is_day_first, len(self._texts)), rf"^{_YEAR_LAST}\b"
        texts = self._texts.where(flags, "").str.replace(start, r"\3-\2-\1", regex=True)
        texts += self._texts.mask(flags, "").str.replace(start, r"\3-\1-\2", regex=True)
        for pattern, plain in (
            (r"^([0-5][0-9]-[0-9]+-)", r"20\1"),
            (r"^([6-9][0-9]-[0-9]+-)", r"19\1"),
            (f"^{_YEAR_FIRST},?", r"\1-\2-\3"),
            (f"([0-9]{{2}},? |[0-9]t){DOTTED_CLOCK}$", r"\1\2:\3:\4"),
        ):
            texts = texts.str.replace(pattern, plain, regex=True)
        texts = texts.str.upper()
        days = _parse(texts, "ISO8601")
        # The slow, forgiving parser would turn month 13 into a day, so it gets no such date.
        rest = np.isnan(days) & (texts != "") & ~texts.str.match(r"[0-9]{4}-(1[3-9]|[2-9][0-9])-")
        if rest.any():
            days[rest] = _parse(texts[rest], "mixed")
        # pandas 2 parses a column only from 1677 to 2262, but a single date like 9999-12-31 too.
        for at in np.flatnonzero(np.isnan(days) & rest & fullmatch(texts, _FAR_YEAR)):
            with contextlib.suppress(ValueError):
                days[at] = pd.Timestamp(texts.iloc[at]).timestamp() / 864e2
        return days


def _parse(texts: pd.Series, form: str) -> np.ndarray:
    with warnings.catch_warnings(action="ignore"):  # about names of time zones
        return to_days(pd.to_datetime(texts, format=form, errors="coerce", utc=True))


def to_days(stamps: pd.Series) -> np.ndarray:
    since = pd.to_datetime(stamps, utc=True, cache=False).dt.as_unit("us") - _EPOCH
    return (since / pd.Timedelta(days=1).as_unit("s")).to_numpy(float, copy=True, na_value=np.nan)


def days_from_numbers(numbers: np.ndarray) -> np.ndarray:
    """Convert a spreadsheet's serial numbers, numbers like 20240201, and Unix times to days."""
    packed = (numbers >= 1000_01_01) & (numbers <= 2999_12_31)
    digits = pd.Series(np.where(packed, numbers, 0).astype(np.int64)).astype(TEXT)
    return np.select(
        [(numbers >= 3_000) & (numbers < 100_000), packed, numbers >= 1e11, numbers >= 1e8],
        [numbers - _SERIAL_OF_1970, _parse(digits, "%Y%m%d"), numbers / 864e5, numbers / 864e2],
        np.nan,
    )


def are_coded_dates(numbers: np.ndarray) -> bool:
    """Tell whether all, as `days_from_numbers` reads them, are blank or from 1930 to 2070."""
    days = days_from_numbers(numbers[~np.isnan(numbers)])
    return bool(len(days) and ((days > -40 * 365) & (days < 100 * 365)).all())
