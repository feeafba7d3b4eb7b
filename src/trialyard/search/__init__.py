"""A tuner and an assessor for NNI, and what they know of search spaces and scores."""

import importlib
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from trialyard.search.assessor import Assessor
    from trialyard.search.tuner import Tuner

__all__ = ["Assessor", "Tuner"]


def __getattr__(name: str) -> object:
    # Lazy, since NNI's repairs import this package's light modules while NNI itself loads.
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{name.lower()}"), name)
