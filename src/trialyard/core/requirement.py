"""A limit on a reported metric, such as `latency_ms <= 5`. It is parsed, never evaluated."""

import math
import operator
import re
from typing import NamedTuple

from trialyard.core.errors import InputError

_COMPARISONS = {"<=": operator.le, "<": operator.lt, ">=": operator.ge, ">": operator.gt}
_FORM = re.compile(
    r"\s*([^<>=]*[^<>=\s])\s*(<=|<|>=|>)\s*([-+]?[\d._]+(?:e[-+]?\d+)?)\s*(%?)\s*", re.I
)


class Requirement(NamedTuple):
    metric: str
    comparison: str
    bound: float

    @classmethod
    def parse(cls, text: object) -> "Requirement":
        try:
            found = _FORM.fullmatch(text) if isinstance(text, str) else None
            if found and math.isfinite(bound := float(found[3]) / (100 if found[4] else 1)):
                return cls(found[1], found[2], bound)
        except ValueError:
            pass
        raise InputError(
            f"{text!r:.80} is no limit; write a metric, one of {', '.join(_COMPARISONS)} and a "
            "number, as in 'latency_ms <= 5'"
        )

    def __str__(self) -> str:
        return f"{self.metric} {self.comparison} {self.bound:.15g}"

    def slack(self, value: float) -> float:
        """How far within the bound a value lies. It is negative beyond it."""
        return self.bound - value if "<" in self.comparison else value - self.bound

    def violation(self, value: float | None) -> float:
        """0 if the value meets it, and else its distance as a share of the bound."""
        if value is None or math.isnan(value):
            return math.inf
        if _COMPARISONS[self.comparison](value, self.bound):
            return 0
        return max(-self.slack(value) / (abs(self.bound) or 1), math.ulp(0))
