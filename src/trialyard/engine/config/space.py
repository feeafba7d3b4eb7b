"""Checks a search space in NNI's format."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from trialyard.core import space as distributions
from trialyard.core.space import (
    CONDITION,
    EXAMPLE,
    SHAPES,
    Choice,
    Normal,
    Numeric,
    RandInt,
    is_number,
)
from trialyard.engine.config.files import Findings


@dataclass(frozen=True)
class SpaceRules:
    """The kinds of search space that a tuner can search."""

    types: Sequence[str] = tuple(SHAPES)
    nested: bool = True  # options of a choice with parameters of their own
    free_form: bool = False  # constants and plain groups beside the parameters
    text: bool = True  # options other than numbers
    conditions: bool = False  # parameters with an `_if`


@dataclass
class SpaceCheck:
    """Checks a search space against the rules of the named tuner."""

    tuner: str
    rules: SpaceRules
    findings: Findings

    def check(self, space: Any) -> None:
        """Report every problem. Bounds given as text, such as "1e-3", become numbers in place."""
        if isinstance(space, dict) and space and not distributions.has_type(space):
            self._group(space, "")
        else:
            self.findings.error("search space", f'must name parameters, as in "size": {EXAMPLE}')

    def _group(self, group: dict[Any, Any], prefix: str) -> None:
        for name, spec in group.items():
            where = f"{prefix}{name}"
            if name == "_name":
                continue
            if distributions.is_meant_as_parameter(spec):
                self._parameter(spec, where)
                if CONDITION in spec:
                    self._condition(spec, where, group if not prefix else {})
            elif not self.rules.free_form:
                self.findings.error(where, f"must be a parameter such as {EXAMPLE}")
            elif isinstance(spec, dict):
                self._group(spec, f"{where}.")

    def _parameter(self, spec: dict[str, Any], where: str) -> None:
        problems, found = list(distributions.syntax_problems(spec)), distributions.parse(spec)
        for problem in problems:
            self.findings.error(where, problem)
        if problems or found is None:
            return
        spec |= distributions.to_nni(found)
        if found.kind not in self.rules.types:
            remedy = f"use TPE, or {', '.join(self.rules.types)}"
            self.findings.error(where, f"{self.tuner} cannot search {found.kind}; {remedy}")
        elif isinstance(found, Choice):
            self._options(found.options, where)
        else:
            self._range(found, where)

    def _condition(self, spec: dict[str, Any], where: str, space: dict[Any, Any]) -> None:
        """Check a parameter's `_if`. `space` is empty for one within a nested choice."""
        name, values = distributions.condition_of(spec) or (None, [])
        earlier = list(space)[: list(space).index(where)] if where in space else []
        if not self.rules.conditions:
            self.findings.error(where, f"{self.tuner} ignores {CONDITION}; use a nested choice")
        elif name not in earlier:
            example = '{"optimizer": ["sgd"]}'
            problem = f"must name one top-level parameter that comes before it, as in {example}"
            self.findings.error(where, f"{CONDITION} {problem}")
        elif outside := [one for one in values if not distributions.contains(space[name], one)]:
            self.findings.error(where, f"{CONDITION}: {name} is never {outside[0]!r}")

    def _options(self, options: list[Any], where: str) -> None:
        if not self.rules.text and not all(map(is_number, options)):
            self.findings.error(where, f"{self.tuner} takes only numbers as options; use TPE")
            return
        named = list(filter(distributions.is_nested, options))
        if any(map(_holds_parameter, options)):
            if not self.rules.nested:
                self.findings.error(where, f"{self.tuner} cannot search nested choices; use TPE")
                return
            if len(named) < len(options) and not self.rules.free_form:
                self.findings.error(where, 'each option of a nested choice needs a "_name"')
                return
        if self.rules.free_form:
            named = [option for option in options if isinstance(option, dict)]
        if self.rules.nested and (len(named) == len(options) or self.rules.free_form):
            for index, option in enumerate(named):
                self._group(option, f"{where}.{option.get('_name', index)}.")

    def _range(self, found: Numeric, where: str) -> None:
        (low, high), given = found.bounds, found.numbers[:2]
        if isinstance(found, Normal):
            if found.sigma < 0:
                self.findings.error(where, f"sigma cannot be negative, got {found.sigma}")
        elif given[0] > given[1]:
            self.findings.error(where, f"low is above high; write {given[::-1]} for the bounds")
        elif isinstance(found, RandInt):
            if low > high:
                self.findings.error(where, f"randint leaves out high, so {given} is empty")
        elif found.step and found.step > high - low:
            self.findings.warn(where, f"the step {found.step} is wider than the range {given}")
        if found.log and not isinstance(found, Normal) and min(given) <= 0:
            self.findings.error(where, f"{found.kind} needs bounds above 0, got {given}")
        if found.step is not None and found.step <= 0:
            self.findings.error(where, f"the step must be above 0, got {found.step}")


def _holds_parameter(value: Any) -> bool:
    if isinstance(value, dict):
        return distributions.has_type(value) or any(map(_holds_parameter, value.values()))
    return isinstance(value, list) and any(map(_holds_parameter, value))
