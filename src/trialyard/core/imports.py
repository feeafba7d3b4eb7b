"""How the package's names are found: public ones on first use, and moved ones by a table."""

import importlib
import sys
from importlib.machinery import ModuleSpec
from types import ModuleType


def export_lazily(package: str, homes: dict[str, str]) -> None:
    """Give `package` an attribute for each name in `homes`, from the module that it maps to.

    Each is imported on first use, so that the package's light modules need no torch.
    """

    def __getattr__(name: str) -> object:
        if name not in homes:
            raise AttributeError(f"module {package!r} has no attribute {name!r}")
        return getattr(importlib.import_module(homes[name], package), name)

    namespace = vars(sys.modules[package])
    namespace.update(__getattr__=__getattr__, __dir__=lambda: sorted({*namespace, *homes}))


# The classes and functions that pickles and traced evaluators name by a module that is gone.
# The old module, below trialyard -> each name in it -> its module now, and any new name.
MOVED = {
    "data.augment": {"Augmentation": ".data.splits"},
    "estimators.tabular": dict.fromkeys(
        ["TabularClassifier", "TabularRegressor"], ".tune.estimators"
    ),
    "evaluators.checkpoints": {"LastEpoch": ".evaluators.callbacks"},
    "evaluators.device": {"DeviceLine": ".evaluators.callbacks"},
    "evaluators.progress": dict.fromkeys(["Progress", "StepLines"], ".evaluators.callbacks"),
    "evaluators.settings": {"_cosine": ".evaluators.supervised"},
    "models.convnet": {"ConvNet": ".models.architectures"},
    "models.pretrained": {"Pretrained": ".models.architectures"},
    "models.residual": dict.fromkeys(["ResidualConvNet", "_Residual"], ".models.architectures"),
    "models.se_resnext": dict.fromkeys(["Block", "SEResNeXt"], ".models.architectures"),
    "networks.saving": {"save_model": ".models.bundles.networks.saving"},
    "patches.nas.lightning_package": dict.fromkeys(
        ["_unpickle", "_unpickle_traced"], ".evaluators.packages"
    ),
    "patches.retiarii.evaluator": {"FunctionalEvaluator": ".engine.nni_fixes.retiarii.classes"},
    "patches.retiarii.space": {"_Space": ".engine.nni_fixes.retiarii.classes"},
    "results.frame": {"load_results": ".results.formats"},
    "sweep.function_search": dict.fromkeys(
        ["optimize", "Result", "BestTrial"], ".sweep.functions.search"
    ),
    "sweep.module_state": {"Variable": ".sweep.functions.pickling"},
    "sweep.pickling": {"Variable": ".sweep.functions.pickling"},
    "sweep.result": {
        "Best": ".sweep.functions.search:BestTrial",
        "Result": ".sweep.functions.search",
    },
    "training.parameters": {"resolve": ".training.settings"},
}


class MovedNames:
    """An import finder and loader for the old modules of `MOVED`, and for their packages.

    Users load their own pickles, of an estimator or a whole network, so we cannot give them an
    unpickler. Instead an import that finds no file falls back on this.
    """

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
