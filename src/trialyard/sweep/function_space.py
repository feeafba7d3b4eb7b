"""The search space of `optimize`: distributions as text, lists of options, or NNI's own form."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

from trialyard.core.distributions import Choice, is_meant_as_parameter, to_nni
from trialyard.errors import InputError
from trialyard.sweep.distributions import is_distribution, parse

EXAMPLE = '{"lr": "loguniform(1e-5, 1e-1)", "opt": ["adam", "sgd"]}'


@dataclass
class Space:
    specs: dict[str, Any] = field(default_factory=dict)  # in NNI's form
    start: dict[str, Any] = field(default_factory=dict)
    # Options that JSON cannot hold, such as classes and tuples: by parameter, and then by label.
    objects: dict[str, dict[str, Any]] = field(default_factory=dict)

    def values(self, parameters: Mapping[str, Any]) -> dict[str, Any]:
        """The parameters as the function gets them."""
        return {
            name: self.objects.get(name, {}).get(value, value) if isinstance(value, str) else value
            for name, value in parameters.items()
        }

    def _add(self, name: str, given: Any) -> None:
        if is_meant_as_parameter(given):
            self.specs[name] = dict(given)
        elif isinstance(given, str) and is_distribution(given):
            parameter = parse(given)
            self.specs[name] = parameter.spec
            if parameter.start:
                [self.start[name]] = parameter.start
        elif (
            isinstance(given, tuple) and [type(one) in (int, float) for one in given] == [True] * 2
        ):
            raise InputError(
                f'write "uniform{given}" for a range, or {list(given)} for two options'
            )
        else:
            is_several = isinstance(given, Iterable) and not isinstance(given, str | Mapping)
            options = self._labelled(name, list(given) if is_several else [given])
            if not options:
                raise InputError("it has no options")
            self.specs[name] = to_nni(Choice(options))

    def _labelled(self, name: str, given: list[Any]) -> list[Any]:
        """The options as JSON. An object's label is no other's, and none of the text options."""
        # A shape of () marks a number of NumPy's or torch's.
        options = [one.item() if getattr(one, "shape", None) == () else one for one in given]
        texts = {option for option in options if type(option) is str}
        for place, option in enumerate(options):
            if not _is_json(option):
                labels = self.objects.setdefault(name, {})
                label = _name_of(option)
                while label in labels or label in texts:
                    label += f" #{len(labels) + 1}"
                options[place], labels[label] = label, option
        return options


def read_space(given: Any) -> Space:
    if not isinstance(given, Mapping) or not all(isinstance(name, str) for name in given):
        raise InputError(f"the space must be a dict by name, such as {EXAMPLE}")
    space = Space()
    for name, value in given.items():
        try:
            space._add(name, value)
        except InputError as error:
            raise InputError(f"space[{name!r}] = {value!r:.80}: {error}") from None
    if all(_is_fixed(value) for value in given.values()):
        raise InputError(f"the space has no distribution and no list of options, as in {EXAMPLE}")
    return space


def _name_of(option: Any) -> str:
    return getattr(option, "__name__", None) or repr(option).partition(" at 0x")[0][:80]


def _is_fixed(given: Any) -> bool:
    if isinstance(given, str):
        return not is_distribution(given)
    return not isinstance(given, Iterable)


def _is_json(value: Any) -> bool:
    if type(value) is list:
        return all(map(_is_json, value))
    if type(value) is float:
        return math.isfinite(value)
    return value is None or type(value) in (bool, int, str)
