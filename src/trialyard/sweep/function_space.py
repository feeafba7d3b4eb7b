"""The search space of `optimize`: distributions as text, lists of options, or NNI's own form."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from trialyard.core.errors import InputError
from trialyard.core.space import Choice, Keys, is_meant_as_parameter, is_nested, to_nni
from trialyard.sweep import TRIAL_DIR
from trialyard.sweep.distributions import first_distribution, is_distribution, parse

EXAMPLE = '{"lr": "loguniform(1e-5, 1e-1)", "opt": ["adam", "sgd"]}'
# Keys with which other tools describe a range or a set of options.
_BOUNDS = ({"min", "max"}, {"low", "high"}, {"lower", "upper"})
_RANGE_KEYS = {"distribution", "log", "step", "q", "type", "scale", "values"}.union(*_BOUNDS)
_LIBRARIES = (
    *("optuna.distributions", "scipy.stats", "ray.tune", "hyperopt", "skopt.space"),
    *("ConfigSpace", "syne_tune.config_space", "torch.distributions"),
)


@dataclass
class Space:
    """The parameters of a function, and the way from their sampled values to its argument."""

    specs: dict[str, Any] = field(default_factory=dict)  # in NNI's form
    start: dict[str, Any] = field(default_factory=dict)
    # Options that JSON cannot hold, such as classes and tuples: by parameter, and then by label.
    objects: dict[str, dict[str, Any]] = field(default_factory=dict)
    places: dict[str, Keys] = field(default_factory=dict)  # of nested parameters, by dotted name
    is_searched: bool = False

    def values(
        self, parameters: Mapping[str, Any], trial_dir: Path | None = None
    ) -> dict[str, Any]:
        """Return the parameters as the function gets them."""
        nested: dict[str, Any] = {}
        for name, value in parameters.items():
            if isinstance(value, str) and value in self.objects.get(name, ()):
                value = self.objects[name][value]
            elif isinstance(value, str) and trial_dir:
                value = value.replace(TRIAL_DIR, str(trial_dir))
            *groups, key = self.places.get(name, (name,))
            holder = nested
            for group in groups:
                holder = holder.setdefault(group, {})
            holder[key] = value
        return nested

    def add(self, keys: Keys, given: Any) -> None:
        """Add a parameter, or each of a group."""
        try:
            _refuse_other_tools(given)
            if not _is_group(given):
                return self._add_parameter(keys, given)
        except InputError as error:
            place = "".join(f"[{key!r}]" for key in keys)
            raise InputError(f"space{place} = {given!r:.80}: {error}") from None
        for key, value in given.items():
            self.add((*keys, key), value)

    def _add_parameter(self, keys: Keys, given: Any) -> None:
        if (name := ".".join(keys)) in self.specs:
            raise InputError(f"another parameter is named {name} too")
        if len(keys) > 1:
            self.places[name] = keys
        is_several = isinstance(given, Iterable) and not isinstance(given, str | Mapping | type)
        if is_meant_as_parameter(given):
            self.specs[name] = _in_nni_form(dict(given))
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
            self.specs[name] = self._choice(name, list(given) if is_several else [given])
            self.is_searched |= is_several
            return
        self.is_searched = True

    def _choice(self, name: str, options: list[Any]) -> dict[str, Any]:
        if not options:
            raise InputError("it has no options")
        if all(map(is_nested, options)) and any(map(_distribution_in, options)):
            return _in_nni_form(to_nni(Choice(options)))
        _refuse_hidden_distribution(options)
        return to_nni(Choice(self._labelled(name, options)))

    def _labelled(self, name: str, given: list[Any]) -> list[Any]:
        """Return the options as JSON, with a unique label in place of each other object."""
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
    """Return the space that a user has given as a dict, or raise `InputError`."""
    if not isinstance(given, Mapping) or not all(isinstance(name, str) for name in given):
        raise InputError(f"the space must be a dict by name, such as {EXAMPLE}")
    space = Space()
    for name, value in given.items():
        space.add((name,), value)
    if not space.is_searched:
        raise InputError(f"the space has no distribution and no list of options, as in {EXAMPLE}")
    return space


def _is_group(given: Any) -> bool:
    """Return whether a value is a dict of further parameters."""
    is_named = isinstance(given, dict) and all(isinstance(name, str) for name in given)
    return is_named and type(given) is dict and bool(given) and not is_meant_as_parameter(given)


def _in_nni_form(spec: dict[str, Any]) -> dict[str, Any]:
    """Return a parameter with the distributions of its named options in NNI's form too."""
    if spec.get("_type") != "choice" or not isinstance(spec.get("_value"), list):
        return spec

    def converted(value: Any) -> Any:
        if isinstance(value, str) and is_distribution(value):
            return parse(value).spec
        if is_meant_as_parameter(value):
            return _in_nni_form(value)
        _refuse_hidden_distribution(value)
        return value

    _refuse_hidden_distribution([option for option in spec["_value"] if not is_nested(option)])
    options = [
        {key: converted(x) for key, x in option.items()} if is_nested(option) else option
        for option in spec["_value"]
    ]
    return spec | {"_value": options}


def _distribution_in(value: Any) -> Any:
    """Return the first distribution within a value, if there is one."""
    _refuse_other_tools(value)
    if isinstance(value, str):
        return first_distribution(value)
    if is_meant_as_parameter(value) and "_type" in value:
        return value
    parts = value.values() if isinstance(value, dict) else value
    is_container = isinstance(value, dict | list | tuple | set)
    return next(filter(None, map(_distribution_in, parts)), None) if is_container else None


def _refuse_hidden_distribution(value: Any) -> None:
    """Raise `InputError` for a distribution in a place where it would be a constant."""
    if found := _distribution_in(value):
        raise InputError(
            f"{found!s:.60} would not be searched there; give it a name of its own, as in "
            '{"width": "int(16, 64)"}, or put it in a named option, as in '
            '[{"_name": "adam", "lr": "loguniform(1e-5, 1e-1)"}, {"_name": "lbfgs"}]'
        )


def _refuse_other_tools(given: Any) -> None:
    """Raise `InputError` for another library's distribution, with the form to write."""
    if isinstance(given, dict) and given.keys() <= _RANGE_KEYS:
        if "values" in given and not is_meant_as_parameter(given):
            raise InputError(f"write the options as a list, {given['values']!r:.60}")
        for names in (names for names in _BOUNDS if names <= given.keys()):
            low, high = sorted(names, key=lambda name: name not in ("min", "low", "lower"))
            if all(type(given[name]) in (int, float) for name in names):
                is_log = given.get("log") or "log" in str(given.get("distribution"))
                raise InputError(f"write {_range(given[low], given[high], is_log)}")
    elif type(given).__module__.startswith(_LIBRARIES):
        bounds = [getattr(given, name, None) for name in ("low", "high")]
        kind = getattr(getattr(given, "dist", None), "name", "")  # of SciPy's
        if kind in ("uniform", "loguniform", "reciprocal", "randint"):
            bounds = [
                bound.item() if hasattr(bound, "item") else bound for bound in given.support()
            ]
        is_log = getattr(given, "log", None) is True or kind in ("loguniform", "reciprocal")
        is_range = all(type(bound) in (int, float) for bound in bounds)
        form = _range(bounds[0], bounds[1], is_log) if is_range else f"it as in {EXAMPLE}"
        raise InputError(f"another library's distribution is not searched; write {form}")


def _range(low: Any, high: Any, is_log: Any) -> str:
    kind = "int" if type(low) is type(high) is int else "uniform"
    return f'"{"log" if is_log else ""}{kind}({low}, {high})"'


def _name_of(option: Any) -> str:
    return getattr(option, "__name__", None) or repr(option).partition(" at 0x")[0][:80]


def _is_json(value: Any) -> bool:
    if type(value) is list:
        return all(map(_is_json, value))
    if type(value) is float:
        return math.isfinite(value)
    return value is None or type(value) in (bool, int, str)
