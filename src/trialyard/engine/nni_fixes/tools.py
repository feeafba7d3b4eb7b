"""Decorators that swap one of NNI's functions, and fail loudly if it is missing."""

import functools
from collections.abc import Callable
from typing import Any

Function = Callable[..., Any]


def _original(owner: Any, name: str) -> Function:
    if not hasattr(owner, name):
        raise ImportError(
            f"trialyard cannot patch {owner.__name__}.{name}, which is missing. It needs nni==3.0; "
            "set TRIALYARD_PATCHES=0 to run another version unrepaired."
        )
    return getattr(owner, name)


def replace(owner: Any) -> Callable[[Function], Function]:
    """Put the decorated function in the place of the owner's function of the same name."""

    def install(function: Function) -> Function:
        _original(owner, function.__name__)
        setattr(owner, function.__name__, function)
        return function

    return install


def wrap(owner: Any, name: str = "") -> Callable[[Function], Function]:
    """Replace a function as `replace` does, and give the new one the original as first argument."""

    def install(function: Function) -> Function:
        target = name or function.__name__
        original = _original(owner, target)

        @functools.wraps(original)
        def wrapper(*args: Any, **kwargs: Any) -> Any:
            return function(original, *args, **kwargs)

        setattr(owner, target, wrapper)
        return wrapper

    return install
