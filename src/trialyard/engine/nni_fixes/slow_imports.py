"""`import nni` spends two thirds of its time on scipy.stats and pandas, which most runs never use.

While the modules that import them and the like load, stand-ins take their place.
"""

import importlib
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from types import ModuleType
from typing import Any

# NNI's module -> the library that it imports, and the functions that it takes from there.
DEFERRED = {
    "nni.mutable.mutable": ("scipy.stats", ["norm", "lognorm", "uniform", "loguniform"]),
    "nni.algorithms.hpo.gridsearch_tuner": ("scipy.special", ["erfinv"]),
    "nni.tools.nnictl.nnictl": ("pkg_resources", ["get_distribution"]),
    "nni.experiment.config.utils.internal": ("typeguard", []),
    "nni.experiment.rest": ("requests", []),
    "nni.tools.nnictl.rest_utils": ("requests", []),
    "nni.runtime.command_channel.http": ("requests", []),
    "nni.common.serializer": ("pandas", []),  # json_tricks only asks whether it is installed
}


def _attribute(library: str, name: str) -> Any:
    return getattr(importlib.import_module(library), name)


def _call(library: str, function: str, *args: Any, **kwargs: Any) -> Any:
    return _attribute(library, function)(*args, **kwargs)


@contextmanager
def deferring(module: str) -> Iterator[None]:
    library, functions = DEFERRED.get(module, ("sys", []))
    if library in sys.modules:
        yield
        return
    stand_in = sys.modules[library] = ModuleType(library)
    for function in functions:
        setattr(stand_in, function, partial(_call, library, function))
    try:
        yield
    finally:
        del sys.modules[library]
        vars(stand_in)["__getattr__"] = partial(_attribute, library)
