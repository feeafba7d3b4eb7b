"""Tune your own script, function or data on NNI."""

import importlib

TYPE_CHECKING = False  # every import of NNI loads this module, so it does not even import typing
if TYPE_CHECKING:
    from trialyard.models.bundles.networks.saving import save_model
    from trialyard.results.frame import load_results
    from trialyard.serving.loading import load_model
    from trialyard.sweep.function_search import optimize
    from trialyard.tune.estimators.tabular import TabularClassifier, TabularRegressor

__all__ = [
    "TabularClassifier",
    "TabularRegressor",
    "load_model",
    "load_results",
    "optimize",
    "save_model",
]

_HOMES = {
    "TabularClassifier": "estimators.tabular",
    "TabularRegressor": "estimators.tabular",
    "load_model": "serving.loading",
    "load_results": "results.frame",
    "optimize": "sweep.function_search",
    "save_model": "networks.saving",
}


def __getattr__(name: str) -> object:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)
