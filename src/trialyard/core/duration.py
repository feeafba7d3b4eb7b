"""Durations as people type them. NNI's own parser takes only one number and one letter."""

import re

from trialyard.core.errors import InputError

_UNITS = {
    **dict.fromkeys(("s", "sec", "secs", "second", "seconds"), 1),
    **dict.fromkeys(("m", "min", "mins", "minute", "minutes"), 60),
    **dict.fromkeys(("h", "hr", "hrs", "hour", "hours"), 3600),
    **dict.fromkeys(("d", "day", "days"), 86400),
}
_PART = r"([0-9]{1,9}(?:\.[0-9]{1,20})?|\.[0-9]{1,20}) *([a-z]+) *"


def parse_duration(flag: str, typed: str) -> float:
    """Seconds from `90`, `90s`, `2m`, `1.5 hours` or `1h30m`."""
    text = typed.strip().lower()
    text += "s" if re.fullmatch(r"[0-9.]+", text) else ""
    parts = re.findall(_PART, text) if re.fullmatch(f"(?:{_PART})+", text) else []
    if not parts or any(unit not in _UNITS for _, unit in parts):
        raise InputError(f"{flag} {typed!r} is no duration; write 30s, 2m or 1.5h")
    if not (seconds := sum(float(number) * _UNITS[unit] for number, unit in parts)):
        raise InputError(f"{flag} must be above 0")
    return seconds


def stored_seconds(value: str | float) -> float:
    """A duration in a config that NNI has accepted: seconds, or text such as `1.5h`."""
    text = str(value).strip().lower()
    unit = _UNITS.get(text[-1:])
    return float(text[:-1]) * unit if unit else float(text)
