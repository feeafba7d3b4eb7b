"""Checks a search space in NNI's format."""

import contextlib
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from trialyard.config.findings import Findings
from trialyard.core.space import SHAPES, is_number
from trialyard.errors import suggest

EXAMPLE = '{"_type": "choice", "_value": [16, 32]}'


@dataclass(frozen=True)
class SpaceRules:
    """What a tuner can search."""

    types: Sequence[str] = tuple(SHAPES)
    nested: bool = True  # options of a choice with parameters of their own
    free_form: bool = False  # constants and plain groups beside the parameters
    text: bool = True  # options other than numbers


@dataclass
class SpaceCheck:
    tuner: str
    rules: SpaceRules
    findings: Findings

    def check(self, space: Any) -> None:
        """Report every problem. Bounds given as text, such as "1e-3", become numbers in place."""
        if isinstance(space, dict) and space and "_type" not in space:
            self._group(space, "")
        else:
            self.findings.error("search space", f'must name parameters, as in "size": {EXAMPLE}')

    def _group(self, group: dict[Any, Any], prefix: str) -> None:
        for name, spec in group.items():
            where = f"{prefix}{name}"
            if name == "_name":
                continue
            if _looks_like_parameter(spec):
                self._parameter(spec, where)
            elif not self.rules.free_form:
                self.findings.error(where, f"must be a parameter such as {EXAMPLE}")
            elif isinstance(spec, dict):
                self._group(spec, f"{where}.")

    def _parameter(self, spec: dict[str, Any], where: str) -> None:
        missing = [key for key in ("_type", "_value") if key not in spec]
        for key in missing:
            typed = [str(other) for other in spec if str(other).lower().strip("_s") == key[1:]]
            hint = f"write {key} for {typed[0]}" if typed else f"write it as in {EXAMPLE}"
            self.findings.error(where, f"has no {key}; {hint}")
        if missing:
            return
        kind, values = spec["_type"], spec["_value"]
        if kind not in list(SHAPES):
            self.findings.error(where, f"unknown _type {kind!r}; {suggest(kind, SHAPES)}")
        elif kind not in self.rules.types:
            allowed = ", ".join(self.rules.types)
            self.findings.error(where, f"{self.tuner} cannot search {kind}; use TPE, or {allowed}")
        elif kind == "choice" and isinstance(values, list) and values:
            self._options(values, where)
        elif kind == "choice":
            self.findings.error(where, f"a choice needs a list of options, not {values!r:.60}")
        else:
            self._range(kind, values, where)

    def _options(self, options: list[Any], where: str) -> None:
        if not self.rules.text and not all(map(is_number, options)):
            self.findings.error(where, f"{self.tuner} takes only numbers as options; use TPE")
            return
        named = [option for option in options if isinstance(option, dict) and "_name" in option]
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

    def _range(self, kind: str, values: Any, where: str) -> None:
        shape = SHAPES[kind]
        numbers = [_number(value) for value in values] if isinstance(values, list) else []
        if len(numbers) != len(shape) or not all(map(math.isfinite, numbers)):
            expected = f"[{', '.join(shape)}]"
            self.findings.error(where, f"{kind} needs the numbers {expected}, not {values!r:.60}")
            return
        values[:] = numbers
        first, second, *step = numbers
        if "normal" in kind:
            if second < 0:
                self.findings.error(where, f"sigma cannot be negative, got {second}")
        elif first > second:
            self.findings.error(
                where, f"low is above high; write [{second}, {first}] for the bounds"
            )
        elif kind == "randint" and math.ceil(first) == math.ceil(second):
            self.findings.error(where, f"randint leaves out high, so {values} is empty")
        elif step and step[0] > second - first:
            self.findings.warn(where, f"the step {step[0]} is wider than the range {values[:2]}")
        if "loguniform" in kind and min(first, second) <= 0:
            self.findings.error(where, f"{kind} needs bounds above 0, got {values[:2]}")
        if step and step[0] <= 0:
            self.findings.error(where, f"the step must be above 0, got {step[0]}")


def _number(value: Any) -> float:
    with contextlib.suppress(ValueError, OverflowError):
        if isinstance(value, str) or is_number(value):
            number = float(value)
            return value if is_number(value) else int(number) if number % 1 == 0 else number
    return math.nan


def _looks_like_parameter(spec: Any) -> bool:
    if not isinstance(spec, dict):
        return False
    misspelt = "value" in spec or "values" in spec
    return "_type" in spec or "_value" in spec or ("type" in spec and misspelt)


def _holds_parameter(value: Any) -> bool:
    if isinstance(value, dict):
        return "_type" in value or any(map(_holds_parameter, value.values()))
    return isinstance(value, list) and any(map(_holds_parameter, value))
