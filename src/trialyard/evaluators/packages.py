"""Makes objects of the package `lightning` fit `pytorch_lightning`, which NNI uses.

The two have the same code, but neither's Trainer accepts the other's classes. So an object of the
first is given a subclass that has both as its bases, with those of `pytorch_lightning` in front.
"""

import abc
import enum
import functools
import importlib
from collections.abc import Callable
from typing import Any

_PACKAGES = {"lightning.pytorch": "pytorch_lightning", "lightning.fabric": "lightning_fabric"}


def adopt(value: Any) -> None:
    """Make `value`, or each item of a list, fit `pytorch_lightning`. It stays the same object."""
    if isinstance(value, list | tuple):
        for item in value:
            adopt(item)
    elif not isinstance(value, enum.Enum | dict) and missing_counterparts(type(value)):
        add_bases(value)
        if isinstance(value, importlib.import_module("pytorch_lightning.strategies").Strategy):
            adopt(list(vars(value).values()))  # its accelerator and plugins


def _counterpart(kind: type) -> type | None:
    if "__wrapped__" not in vars(kind):  # `nni.trace` takes on the name of what it wraps
        for theirs, ours in _PACKAGES.items():
            if kind.__module__.startswith(f"{theirs}."):
                home = importlib.import_module(kind.__module__.replace(theirs, ours, 1))
                return getattr(home, kind.__name__)
    return None


def missing_counterparts(kind: type) -> list[type]:
    """Return the classes of `pytorch_lightning` that `kind` lacks as bases."""
    return [
        other for other in map(_counterpart, kind.__mro__) if other and other not in kind.__mro__
    ]


def add_bases(value: Any, *extra: type) -> Any:
    """Change the class of `value` to a subclass with the missing counterparts and `extra`."""
    kind: type = type(value)
    value.__class__ = _subclass(kind, extra)
    return value


@functools.cache
def _subclass(kind: type, extra: tuple[type, ...]) -> type:
    added = [base for base in (*extra, *missing_counterparts(kind)) if base not in kind.__mro__]
    if not added:
        return kind
    # The user's own methods come first, then the added ones, then those that they replace.
    replaced = [
        base
        for base in kind.__mro__
        if _counterpart(base) or (extra and base in extra[0].__mro__[1:2])
    ]
    bases = (*([] if kind in replaced else [kind]), *added, *replaced)

    def __reduce_ex__(self: Any, protocol: int) -> tuple[Any, ...]:
        if hasattr(kind, "__wrapped__"):
            return _unpickle_traced, (*self.__reduce__(), extra)
        return _unpickle, (kind, extra), self.__getstate__()

    members = {
        "__module__": kind.__module__,
        "__qualname__": kind.__qualname__,  # a checkpoint keeps a callback's state under it
        "__reduce_ex__": __reduce_ex__,
    }
    # Not through the metaclass of `nni.trace`, which would strip the trace from the bases.
    create: Any = abc.ABCMeta.__new__ if isinstance(kind, abc.ABCMeta) else type.__new__
    return create(type(kind), kind.__name__, bases, members)


def _unpickle(kind: type, extra: tuple[type, ...]) -> Any:
    return object.__new__(_subclass(kind, extra))


def _unpickle_traced(
    build: Callable[..., Any], args: tuple[Any, ...], extra: tuple[type, ...]
) -> Any:
    return add_bases(build(*args), *extra)
