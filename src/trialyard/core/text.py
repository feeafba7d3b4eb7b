"""Values as short, harmless text, and durations as people type them."""

import ast
import json
import os
import re
import stat
import sys
from typing import Any

from trialyard.core.errors import InputError

_LIKE_JSON = re.compile(r"[Tt]rue|[Ff]alse|null|-?\d+(\.\d+)?(e[-+]?\d+)?")


def printable(text: str) -> str:
    """Spell out control characters, so that a terminal shows them and does not obey them."""
    if text.isprintable():
        return text
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)


def say(line: str) -> None:
    """Print progress or a note to stderr, since stdout holds a command's result."""
    print(printable(line), file=sys.stderr, flush=True)


def prints_to_file() -> bool:
    """Return whether stdout goes to a log, as under `nohup`, where no secret belongs."""
    try:
        return stat.S_ISREG(os.fstat(sys.stdout.fileno()).st_mode)
    except (OSError, ValueError, AttributeError):  # it is closed, or no file at all
        return False


def brief(value: Any) -> str:
    """Format a value for a person to read. A fraction has six digits at most."""
    if isinstance(value, float):
        return f"{value:.6g}" if abs(value) < 1e6 or abs(value) >= 1e15 else f"{value:.0f}"
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def literal(value: Any) -> str:
    """Format a value as `brief` does, but so that 1, 1.0, true and "1" look different."""
    text = brief(value)
    if isinstance(value, float) and text.lstrip("-").isdigit():
        return f"{text}.0"
    is_lookalike = isinstance(value, str) and _LIKE_JSON.fullmatch(value)
    return json.dumps(value, ensure_ascii=False) if is_lookalike else text


def tuple_from(text: str) -> tuple[Any, ...] | None:
    """Return the tuple that a text such as `(64, 32)` writes, if it writes one."""
    try:
        value = ast.literal_eval(text) if text.startswith("(") else None
    except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
        return None
    return value if isinstance(value, tuple) else None


def duration(seconds: float) -> str:
    """Format seconds for a person to read, as in `2 min 5 s`."""
    if seconds < 59.5:
        return f"{seconds:.1f} s" if seconds < 10 else f"{seconds:.0f} s"
    minutes, seconds = divmod(round(seconds), 60)
    hours, minutes = divmod(minutes, 60)
    return f"{hours} h {minutes} min" if hours else f"{minutes} min {seconds} s"


def counted(count: int, noun: str) -> str:
    """Return a count with its noun, as in `1 trial` or `2 trials`."""
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def spreadsheet_text(cell: Any) -> Any:
    """Keep a spreadsheet from running a cell as a formula."""
    is_formula = isinstance(cell, str) and cell.startswith(("=", "+", "-", "@", "\t", "\r"))
    return f"'{cell}" if is_formula else cell


def assignments(values: dict[str, Any]) -> str:
    """Format parameters as `name=value` pairs on one line."""
    return "  ".join(f"{name}={literal(value)}" for name, value in values.items())


_UNITS = {
    **dict.fromkeys(("s", "sec", "secs", "second", "seconds"), 1),
    **dict.fromkeys(("m", "min", "mins", "minute", "minutes"), 60),
    **dict.fromkeys(("h", "hr", "hrs", "hour", "hours"), 3600),
    **dict.fromkeys(("d", "day", "days"), 86400),
}
_PART = r"([0-9]{1,9}(?:\.[0-9]{1,20})?|\.[0-9]{1,20}) *([a-z]+) *"


def parse_duration(flag: str, typed: str) -> float:
    """Return the seconds in `90`, `90s`, `2m`, `1.5 hours` or `1h30m`.

    NNI's own parser takes only one number and one letter.
    """
    text = typed.strip().lower()
    text += "s" if re.fullmatch(r"[0-9.]+", text) else ""
    parts = re.findall(_PART, text) if re.fullmatch(f"(?:{_PART})+", text) else []
    if not parts or any(unit not in _UNITS for _, unit in parts):
        raise InputError(f"{flag} {typed!r} is no duration; write 30s, 2m or 1.5h")
    if not (seconds := sum(float(number) * _UNITS[unit] for number, unit in parts)):
        raise InputError(f"{flag} must be above 0")
    return seconds


def stored_seconds(value: str | float) -> float:
    """Return the seconds of a duration that NNI has accepted: a number, or text like `1.5h`."""
    text = str(value).strip().lower()
    unit = _UNITS.get(text[-1:])
    return float(text[:-1]) * unit if unit else float(text)
