"""Where the classes and functions now live that pickles and traced evaluators name by module.

Users load their own pickles, of an estimator or a whole network, so we cannot give them an
unpickler. Instead an import that finds no file falls back on this table.
"""

import importlib
from importlib.machinery import ModuleSpec
from types import ModuleType

# The old module, below trialyard -> each name in it -> its module now, and any new name.
MOVED = {
    "estimators.tabular": dict.fromkeys(
        ["TabularClassifier", "TabularRegressor"], ".tune.estimators"
    ),
    "evaluators.checkpoints": {"LastEpoch": ".evaluators.callbacks"},
    "evaluators.device": {"DeviceLine": ".evaluators.callbacks"},
    "evaluators.progress": dict.fromkeys(["Progress", "StepLines"], ".evaluators.callbacks"),
    "models.convnet": {"ConvNet": ".models.architectures"},
    "models.residual": dict.fromkeys(["ResidualConvNet", "_Residual"], ".models.architectures"),
    "models.se_resnext": dict.fromkeys(["Block", "SEResNeXt"], ".models.architectures"),
    "networks.saving": {"save_model": ".models.bundles.networks.saving"},
    "patches.nas.lightning_package": dict.fromkeys(
        ["_unpickle", "_unpickle_traced"], ".evaluators.packages"
    ),
    "patches.retiarii.evaluator": {"FunctionalEvaluator": ".engine.nni_fixes.retiarii.classes"},
    "patches.retiarii.space": {"_Space": ".engine.nni_fixes.retiarii.classes"},
    "results.frame": {"load_results": ".results.formats"},
    "sweep.result": {
        "Best": ".sweep.function_search:BestTrial",
        "Result": ".sweep.function_search",
    },
    "training.parameters": {"resolve": ".training.settings"},
}


class MovedNames:
    """An import finder and loader for the old modules of `MOVED`, and for their packages."""

    @classmethod
    def find_spec(cls, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        package, _, old = name.partition(".")
        if package == "trialyard" and any(f"{one}.".startswith(f"{old}.") for one in MOVED):
            return ModuleSpec(name, cls, is_package=True)  # type: ignore[arg-type]
        return None

    @staticmethod
    def create_module(spec: ModuleSpec) -> None:
        return None

    @staticmethod
    def exec_module(module: ModuleType) -> None:
        for name, place in MOVED.get(module.__name__.partition(".")[2], {}).items():
            home, _, new_name = place.partition(":")
            setattr(
                module, name, getattr(importlib.import_module(home, "trialyard"), new_name or name)
            )
