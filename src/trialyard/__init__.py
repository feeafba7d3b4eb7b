"""Tune your own script, function or data on NNI."""

import sys

from trialyard.core.imports import MovedNames, export_lazily

TYPE_CHECKING = False  # every import of NNI loads this module, so it does not even import typing
if TYPE_CHECKING:
    from trialyard.models.bundles.networks.saving import save_model
    from trialyard.results.formats import load_results
    from trialyard.serving.loading import load_model
    from trialyard.sweep.functions.search import optimize
    from trialyard.tune.estimators import TabularClassifier, TabularRegressor

__all__ = [
    "TabularClassifier",
    "TabularRegressor",
    "load_model",
    "load_results",
    "optimize",
    "save_model",
]

export_lazily(
    __name__,
    {
        "TabularClassifier": ".tune.estimators",
        "TabularRegressor": ".tune.estimators",
        "load_model": ".serving.loading",
        "load_results": ".results.formats",
        "optimize": ".sweep.functions.search",
        "save_model": ".models.bundles.networks.saving",
    },
)
sys.meta_path.append(MovedNames)
