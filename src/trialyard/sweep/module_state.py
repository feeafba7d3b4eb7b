"""Carries to a trial what the caller has set in its own modules, such as `config.EPOCHS = 3`.

A trial imports those modules afresh, and then takes over each value that differs from the caller's.
"""

import contextlib
import importlib
from collections.abc import Callable, Iterable, Iterator
from types import FunctionType, ModuleType
from typing import Any, NamedTuple

from trialyard.sweep.fingerprint import Fingerprint, variables_of


class Variable(NamedTuple):
    module: str
    owner: str  # the name of its class in the module, if it is a class's
    name: str
    value: Any


def variables_in(modules: Iterable[ModuleType], can_send: Callable[[Any], bool]) -> list[Variable]:
    """Return the modules' and their classes' variables. A lock or a connection is left out."""
    return [one for module in modules for one in _variables(module) if can_send(one.value)]


def _variables(module: ModuleType) -> Iterator[Variable]:
    for name, value in variables_of(module).items():
        if not _is_defined_as(value, module, name):
            yield Variable(module.__name__, "", name, value)
        elif isinstance(value, type):
            for member, held in variables_of(value).items():
                is_method = hasattr(type(held), "__get__") and not isinstance(held, FunctionType)
                if not is_method and not _is_defined_as(held, module, f"{name}.{member}"):
                    yield Variable(module.__name__, name, member, held)


def _is_defined_as(value: Any, module: ModuleType, name: str) -> bool:
    """Whether importing the module makes the value, as far as its own name tells."""
    if isinstance(value, ModuleType):
        return True
    is_definition = isinstance(value, FunctionType | type)
    return is_definition and (value.__module__, value.__qualname__) == (module.__name__, name)


def restore(variables: Iterable[Variable]) -> None:
    """Equal values stay as they are, since other objects may know them by their identity."""
    for module, owner, name, value in variables:
        holder = importlib.import_module(module)
        holder = getattr(holder, owner, holder) if owner else holder
        fresh = vars(holder).get(name, restore)
        if fresh is not value and Fingerprint(fresh).digest != Fingerprint(value).digest:
            with contextlib.suppress(AttributeError, TypeError):  # as for an enum's members
                setattr(holder, name, value)
