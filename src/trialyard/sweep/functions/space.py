"""The search space of `optimize`: distributions as text, lists of options, or NNI's own form."""

import math
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from trialyard.core.errors import InputError, suggest
from trialyard.core.space import Choice, Keys, contains, is_meant_as_parameter, is_nested, to_nni
from trialyard.core.text import tuple_from
from trialyard.sweep import TRIAL_DIR
from trialyard.sweep.distributions import (
    Follower,
    Parameter,
    first_distribution,
    in_context,
    is_distribution,
    parse,
    refuse_formula,
    space_of,
    starting_points,
)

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

    parameters: dict[str, Parameter] = field(default_factory=dict)
    specs: dict[str, Any] = field(default_factory=dict)  # in NNI's form
    starts: list[dict[str, Any]] = field(default_factory=list)  # the points to try first
    # What JSON cannot hold, such as classes, tuples and followers: by parameter, and then by label.
    objects: dict[str, dict[str, Any]] = field(default_factory=dict)
    places: dict[str, Keys] = field(default_factory=dict)  # of nested parameters, by dotted name
    texts: dict[str, str] = field(default_factory=dict)  # constants and followers, by name
    is_searched: bool = False

    def values(
        self, parameters: Mapping[str, Any], trial_dir: Path | None = None
    ) -> dict[str, Any]:
        """Return the parameters as the function gets them."""
        flat = dict(parameters)
        for name, value in parameters.items():
            if isinstance(value, str) and value in self.objects.get(name, ()):
                flat[name] = self.objects[name][value]
            elif (added := self._added_tuple(name, value)) is not None:
                flat[name] = added
            elif isinstance(value, str) and trial_dir:
                flat[name] = value.replace(TRIAL_DIR, str(trial_dir))
        nested: dict[str, Any] = {}
        for *groups, _ in self.places.values():  # a group stays, though none of it is active
            _group_at(nested, groups)
        for name, value in flat.items():
            *groups, key = self.places.get(name, (name,))
            if not isinstance(value, Follower):
                _group_at(nested, groups)[key] = value
            elif value.name in flat:
                _group_at(nested, groups)[key] = value.value(flat[value.name])
        return nested

    def _added_tuple(self, name: str, value: Any) -> tuple[Any, ...] | None:
        """Read the label of a tuple that an edit of the running search has put beside others."""
        has_tuples = tuple in map(type, self.objects.get(name, {}).values())
        return tuple_from(value) if has_tuples and isinstance(value, str) else None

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
        if (name := ".".join(keys)) in self.parameters:
            raise InputError(f"another parameter is named {name} too")
        if len(keys) > 1:
            self.places[name] = keys
        if isinstance(given, str) and not is_distribution(given):
            self.texts[name] = given
        is_several = isinstance(given, Iterable) and not isinstance(given, str | Mapping | type)
        if is_meant_as_parameter(given):
            self.parameters[name] = Parameter(_in_nni_form(dict(given)))
        elif follower := Follower.read(given):
            self.parameters[name] = Parameter(to_nni(Choice([given])))
            self.objects[name] = {given: follower}
            return
        elif isinstance(given, str) and is_distribution(given):
            self.parameters[name] = parse(given)
        elif (
            isinstance(given, tuple) and [type(one) in (int, float) for one in given] == [True] * 2
        ):
            raise InputError(
                f'write "uniform{given}" for a range, or {list(given)} for two options'
            )
        else:
            options = list(given) if is_several else [given]
            self.parameters[name] = Parameter(self._choice(name, options))
            self.is_searched |= is_several
            return
        self.is_searched = True

    def connect(self) -> None:
        """Once every parameter is added, settle and check what refers to another."""
        self.specs = space_of(self.parameters)
        followers = [name for name, text in self.texts.items() if Follower.read(text)]
        others = {name: spec for name, spec in self.specs.items() if name not in followers}
        for name, text in self.texts.items():
            try:
                refuse_formula(text, self.specs)
                if follower := Follower.read(text):
                    follower.check(others)
            except InputError as error:
                hint = f"(write [{text!r}] for plain text)"
                raise InputError(f"space[{name!r}] = {text!r}: {error} {hint}") from None
        self.starts = starting_points(self.parameters, self.specs)

    def add_start(self, given: Mapping[str, Any], where: str) -> None:
        """Add a point to try first, which is written as the function would get it."""
        point = dict(self._stored(given, "", where))
        whole = in_context(point, self.specs)
        if inactive := [name for name in point if name not in whole]:
            raise InputError(f"{where} has {inactive[0]}, but does not meet its condition")
        self.starts.append(whole)

    def _stored(
        self, given: Mapping[str, Any], prefix: str, where: str
    ) -> Iterator[tuple[str, Any]]:
        """Yield the dotted name and the stored form of each value of a point."""
        for key, value in given.items():
            name = f"{prefix}{key}"
            if name not in self.specs and isinstance(value, Mapping):
                yield from self._stored(value, f"{name}.", where)
                continue
            if name not in self.specs:
                raise InputError(f"{where}: the space has no {name}; {suggest(name, self.specs)}")
            if Follower.read(self.texts.get(name)):
                continue
            labels, value = self.objects.get(name, {}), plain_number(value)
            same = (label for label, one in labels.items() if _is_same(one, value))
            value = next(same, value)
            if not is_nested(value) and not contains(self.specs[name], value):
                raise InputError(f"{where}: {name}={value!r:.60} is outside the space")
            yield name, value

    def _choice(self, name: str, options: list[Any]) -> dict[str, Any]:
        if not options:
            raise InputError("it has no options")
        if all(map(is_nested, options)) and any(map(_distribution_in, options)):
            return _in_nni_form(to_nni(Choice(options)))
        _refuse_hidden_distribution(options)
        stored, objects = labelled(options)
        if objects:
            # A text that looks like a tuple stands for itself, or it would pass for an added one.
            texts = (one for one in options if type(one) is str and tuple_from(one) is not None)
            self.objects[name] = objects | {text: text for text in texts}
        return to_nni(Choice(stored))


def labelled(given: Iterable[Any]) -> tuple[list[Any], dict[str, Any]]:
    """Return the options as JSON, with a unique label for each other object, and those by label."""
    options, objects = list(map(plain_number, given)), dict[str, Any]()
    texts = {option for option in options if type(option) is str}
    for place, option in enumerate(options):
        if not _is_json(option):
            label = _name_of(option)
            while label in objects or label in texts:
                label += f" #{len(objects) + 1}"
            options[place], objects[label] = label, option
    return options, objects


def plain_number(value: Any) -> Any:
    """Return a number of NumPy's or torch's as Python's, and any other value as it is."""
    return value.item() if getattr(value, "shape", None) == () else value


def read_space(given: Any) -> Space:
    """Return the space that a user has given as a dict, or raise `InputError`."""
    if not isinstance(given, Mapping) or not all(isinstance(name, str) for name in given):
        raise InputError(f"the space must be a dict by name, such as {EXAMPLE}")
    space = Space()
    for name, value in given.items():
        space.add((name,), value)
    if not space.is_searched:
        raise InputError(f"the space has no distribution and no list of options, as in {EXAMPLE}")
    space.connect()
    return space


def _group_at(nested: dict[str, Any], groups: list[str]) -> dict[str, Any]:
    for group in groups:
        nested = nested.setdefault(group, {})
    return nested


def _is_same(one: Any, other: Any) -> bool:
    return one is other or (type(one) is type(other) and (one == other) is True)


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
            if (parameter := parse(value)).condition:
                raise InputError("a parameter of a named option takes no `if`")
            return parameter.spec
        if Follower.read(value):
            raise InputError(f"{value} cannot follow a parameter from within a named option")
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
