"""A trial's length in reports: from its own progress, or from what finished trials have shown."""

import itertools
import math
import re
from typing import Any, NamedTuple, TypeGuard

from trialyard.core.space import Keys, Numeric, distributions_of, is_number, point_key

MOST_FACTORS = 3  # such as epochs, batch size and accumulation steps
TOLERANCE = 0.05  # of a length, beyond the one report that rounding may add or drop
_NAMES_A_LENGTH = re.compile(r"epoch|step|iter|round|batch|frac|time", re.IGNORECASE)

Settings = dict[Keys, Any]  # the parameters of one trial that may set its length
Law = tuple[tuple[Keys, int], ...]  # a length is proportional to these parameters' powers


def settings_of(space: Any, point: Any) -> Settings:
    """Return all parameters but the continuous ones, such as a rate, which count nothing."""
    settings = {}
    for keys, distribution in distributions_of(space, point):
        is_continuous = isinstance(distribution, Numeric) and distribution.step is None
        if not is_continuous or _NAMES_A_LENGTH.search(".".join(map(str, keys))):
            value = point
            for key in keys:
                value = value[key]
            settings[keys] = value.get("_name", value) if isinstance(value, dict) else value
    return settings


def length_from_progress(earlier: tuple[int, float], later: tuple[int, float]) -> int | None:
    """Extrapolate two pairs of a report's number, from 1, and the share that was done by then."""
    (first, start), (latest, share) = earlier, later
    step = share / latest if latest == first else (share - start) / (latest - first)
    return latest + math.floor((1 - share) / step + 0.5) if step > 0 else None


class _Finished(NamedTuple):
    settings: Settings
    length: int


class Lengths:
    """Predicts the length of a trial that does not tell its progress."""

    def __init__(self) -> None:
        self._finished: list[_Finished] = []
        self._varied: set[Keys] = set()  # the parameters whose effect could have shown
        self._are_equal = True
        self._laws: list[Law] | None = None  # that fit every finished trial

    def add(self, settings: Settings, length: int) -> None:
        """Learn from a trial that ran to its end."""
        if self._finished:
            self._varied |= self._differences(settings, least_change=1 / length)
            self._are_equal &= length == self._finished[0].length
        self._finished.append(_Finished(settings, length))
        self._laws = None

    def predict(self, settings: Settings) -> int | None:
        """Return the length, or None if the finished trials do not settle it."""
        if not self._finished or self._differences(settings) - self._varied:
            return None
        if self._laws is None:
            self._laws = self._fitting_laws()
        longest = max(self._finished, key=lambda one: one.length)
        lengths = [_scaled(longest, settings, law) for law in self._laws]
        agree = lengths and all(_is_near(length, lengths[0]) for length in lengths)
        return max(1, round(lengths[0])) if agree else None

    def _differences(self, settings: Settings, least_change: float = 0) -> set[Keys]:
        """Return the parameters that differ from the first finished trial's."""
        first, names = self._finished[0].settings, set()
        for name in first.keys() | settings.keys():
            one, other = first.get(name), settings.get(name)
            if _is_factor(one) and _is_factor(other):
                if one != other and max(one, other) / min(one, other) - 1 >= least_change:
                    names.add(name)
            elif point_key(one) != point_key(other):
                names.add(name)
        return names

    def _fitting_laws(self) -> list[Law]:
        """Return the laws that fit, the simplest first. Each of its factors needs one more trial.

        The others count too: twice the epochs at twice the batch size give an equal length.
        """
        finished = self._finished
        longest = max(finished, key=lambda one: one.length)
        names = sorted(self._varied, key=str)
        names = [name for name in names if all(_is_factor(t.settings.get(name)) for t in finished)]
        laws: list[Law] = [()] if self._are_equal else []
        for count in range(1 + self._are_equal, MOST_FACTORS + 1):
            laws += (
                law
                for chosen in itertools.combinations(names, count)
                for law in itertools.product(*(((name, 1), (name, -1)) for name in chosen))
                if all(_is_near(_scaled(longest, t.settings, law), t.length) for t in finished)
            )
        is_settled = self._are_equal or (laws and len(laws[0]) <= len(finished) - 2)
        return laws if is_settled else []


def _is_factor(value: Any) -> TypeGuard[float]:
    return is_number(value) and 0 < value < 2**53


def _scaled(known: _Finished, settings: Settings, law: Law) -> float:
    if not all(_is_factor(settings.get(name)) for name, _ in law):
        return math.nan
    ratios = ((settings[name] / known.settings[name]) ** power for name, power in law)
    return float(known.length * math.prod(ratios))


def _is_near(length: float, other: float) -> bool:
    return abs(length - other) <= 1 + TOLERANCE * other
