"""The wall time that the whole command may take."""

import math
import re
import time
from dataclasses import dataclass, field

from trialyard.errors import InputError

UNITS = {
    **dict.fromkeys(("s", "sec", "secs", "second", "seconds"), 1),
    **dict.fromkeys(("m", "min", "mins", "minute", "minutes"), 60),
    **dict.fromkeys(("h", "hr", "hrs", "hour", "hours"), 3600),
    **dict.fromkeys(("d", "day", "days"), 86400),
}
SHORTEST, LONGEST = 10, 30 * 86400  # NNI, the trials and the report need seconds to start
WRAP_UP_SECONDS = 2.0  # to stop the search, export the model and write the report


def parse_budget(typed: str) -> float:
    """Seconds from `90`, `90s`, `2m`, `1.5 hours` or `1h30m`."""
    text = typed.strip().lower()
    part = r"([0-9]{1,9}(?:\.[0-9]{1,20})?|\.[0-9]{1,20}) *([a-z]+) *"
    text += "s" if re.fullmatch(r"[0-9.]+", text) else ""
    parts = re.findall(part, text) if re.fullmatch(f"(?:{part})+", text) else []
    if not parts or any(unit not in UNITS for _, unit in parts):
        raise InputError(f"--budget {typed!r} is no duration; write 30s, 2m or 1.5h")
    seconds = sum(float(number) * UNITS[unit] for number, unit in parts)
    if not SHORTEST <= seconds <= LONGEST:
        raise InputError(f"--budget must be from {SHORTEST}s to 30d, got {typed.strip()}")
    return seconds


@dataclass(frozen=True)
class Budget:
    seconds: float
    started: float = field(default_factory=time.time)

    @property
    def deadline(self) -> float:
        """When the search should end, as `time.time()`."""
        return self.started + self.seconds - WRAP_UP_SECONDS

    @property
    def left(self) -> float:
        return self.deadline - time.time()

    def too_small(self, cause: str, needed: float = 0) -> InputError:
        enough = max(needed, 2 * self.seconds)
        advice = f"{math.ceil(enough / 60)}m" if enough > 60 else f"{10 * math.ceil(enough / 10)}s"
        return InputError(f"the budget is too small: {cause}; try --budget {advice}")
