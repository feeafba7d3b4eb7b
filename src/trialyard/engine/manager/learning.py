"""Learns a search space from the parameters that trials ask for, as Optuna's objectives do.

The space only guides the tuner. A trial draws for itself whatever value the tuner's point lacks or
has outside the range that it asks for, so a wrong guess here costs no wrong result.
"""

from collections.abc import Mapping
from typing import Any, NamedTuple

from trialyard.core.space import (
    CONDITION,
    Choice,
    Distribution,
    Numeric,
    RandInt,
    Uniform,
    is_active,
    is_number,
    parse,
    point_key,
    to_nni,
    values_of,
)

MOST_OPTIONS = 32  # of a parameter on which another depends; more would fit by chance

Point = dict[str, Any]  # in the order in which the trial asked


class Asked(NamedTuple):
    """The values that a trial has asked for."""

    point: Point
    is_complete: bool  # it has reported, so what it has not asked for is inactive


class SpaceLearner:
    """Widens a space to all that its trials ask for, and finds which option each one needs."""

    def __init__(self, earlier: Mapping[str, Asked]) -> None:
        self._trials = dict(earlier)

    def learn(
        self, space: dict[str, Any], trial_id: str, asked: Asked, specs: Mapping[str, Any]
    ) -> dict[str, Any]:
        """Return the space once it has taken in a trial, which asked with the ranges in `specs`."""
        self._trials[trial_id] = asked
        known = {name: found for name, spec in space.items() if (found := parse(spec))}
        wider = known | {
            name: _covering(known.get(name, found), found)
            for name, spec in specs.items()
            if (found := parse(spec))
        }
        active = {name for name in space if is_active(space, name, asked.point)}
        was_foreseen = active == set(asked.point) if asked.is_complete else active >= set(specs)
        if was_foreseen and wider == known:
            return space
        return {name: to_nni(one) | self._condition(name, wider) for name, one in wider.items()}

    def _condition(self, name: str, space: Mapping[str, Distribution]) -> dict[str, Any]:
        """Return the `_if` of the parameter whose value best tells whether `name` is asked for."""
        having = [one.point for one in self._trials.values() if name in one.point]
        lacking = [point for point, ends in self._trials.values() if ends and name not in point]
        if not having or not lacking:
            return {}
        earlier = set(_before(name, space)).intersection(*(_before(name, one) for one in having))
        fitting = []
        for parent in (one for one in reversed(list(space)) if one in earlier):
            options = values_of(space[parent], MOST_OPTIONS)
            on = {point_key(point[parent]) for point in having}
            off = {point_key(point[parent]) for point in lacking if parent in point}
            if options and off and on.isdisjoint(off):
                # An option that has not run yet may need the parameter, so it gets a value.
                values = [option for option in options if point_key(option) not in off]
                fitting.append((len(options), {CONDITION: {parent: values}}))
        return min(fitting, key=lambda one: one[0])[1] if fitting else {}


def _before(name: str, names: Mapping[str, Any]) -> list[str]:
    listed = list(names)
    return listed[: listed.index(name)]


def _covering(known: Distribution, new: Distribution) -> Distribution:
    """Return a distribution that holds the values of both, since a range may vary by trial."""
    if isinstance(known, Choice) and isinstance(new, Choice):
        return Choice(list({point_key(one): one for one in known.options + new.options}.values()))
    options = [x for one in (known, new) if isinstance(one, Choice) for x in one.options]
    if known == new or not all(map(is_number, options)):
        return known
    ranges = [one for one in (known, new) if isinstance(one, Numeric)]
    ends = [*known.bounds, *new.bounds]
    low, high, step = min(ends), max(ends), ranges[0].step
    if step and (ranges[-1].step != step or any(option % step for option in options)):
        is_whole = all(one.is_whole for one in ranges) and not any(x % 1 for x in options)
        step = 1 if is_whole else None
    log = low > 0 and all(one.log for one in ranges)
    if step == 1 and not log and type(low) is type(high) is int:
        return RandInt(low, high + 1)
    return Uniform(low, high, step=step, log=log)
