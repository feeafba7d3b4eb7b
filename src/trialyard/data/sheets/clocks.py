"""Times of day and durations, such as 14:30, 2:30 pm, 26:05:10 or 18.00.00, as hours."""

import numpy as np
import pandas as pd

_CLOCK = r"([0-9]{1,3}):([0-5][0-9])(?::([0-5][0-9](?:\.[0-9]+)?))?(?: ?([ap])\.?m\.?)?"
DOTTED_CLOCK = r"([01]?[0-9]|2[0-4])\.([0-5][0-9])\.([0-5][0-9])"
_DAY, _MONTH = "(0?[1-9]|[12][0-9]|3[01])", "(0?[1-9]|1[0-2])"


def are_times(texts: pd.Series) -> bool:
    """Whether most folded texts that are not blank are times.

    10.03.04 may be a date too, so some such cells must be none. Or they are on the minute, and
    dates only with the month first, which hardly anyone writes with dots.
    """
    most = 0.8 * (texts != "").sum()
    if texts.str.fullmatch(_CLOCK).sum() > most:
        return True
    dotted = texts[texts.str.fullmatch(DOTTED_CLOCK)]
    if len(dotted) <= most:
        return False
    are_dates = dotted.str.match(rf"{_DAY}\.{_MONTH}\.")
    if not dotted.str.endswith(".00").all():
        are_dates |= dotted.str.match(rf"{_MONTH}\.{_DAY}\.")
    return bool(are_dates.mean() < 0.9)


def hours_of(texts: pd.Series, dotted: bool = False) -> np.ndarray:
    """With NaN for what is no time. With `dotted`, 18.00.00 is one."""
    if dotted:
        texts = texts.str.replace(f"^{DOTTED_CLOCK}$", r"\1:\2:\3", regex=True)
    found = np.full(len(texts), np.nan)
    if (is_time := texts.str.fullmatch(_CLOCK).to_numpy()).any():
        parts = texts[is_time].str.extract(f"^{_CLOCK}$")
        hours, minutes, seconds = (parts[at].astype(float) for at in range(3))
        hours = hours.mask(parts[3].notna(), hours % 12 + 12 * (parts[3] == "p"))
        found[is_time] = hours + minutes / 60 + seconds.fillna(0) / 3600
    return found
