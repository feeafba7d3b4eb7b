"""The wall time that the whole command may take."""

import math
import time
from dataclasses import dataclass, field

from trialyard.core.errors import InputError
from trialyard.core.text import parse_duration

SHORTEST, LONGEST = 10, 30 * 86400  # NNI, the trials and the report need seconds to start
WRAP_UP_SECONDS = 2.0  # to stop the search, export the model and write the report


def parse_budget(typed: str) -> float:
    seconds = parse_duration("--budget", typed)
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
