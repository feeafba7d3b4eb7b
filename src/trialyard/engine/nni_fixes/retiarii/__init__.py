"""`nni.retiarii` and `nni.runtime.platform.test`, which NNI 3 removed, made from its new names."""

import functools
import importlib
from importlib.abc import Loader
from importlib.machinery import ModuleSpec
from importlib.util import spec_from_file_location
from pathlib import Path
from types import ModuleType
from typing import Any

_TEST_PLATFORM = "nni.runtime.platform.test"
_LIGHTNING = "nni.nas.evaluator.pytorch.lightning"
_EVALUATORS = ["nni.nas.evaluator:Evaluator", ".classes:FunctionalEvaluator"]
_DECORATORS = [".classes:basic_unit,model_wrapper", "nni.nas.utils:serialize,serialize_cls"]
_LAYERS = [f"nni.nas.nn.pytorch.{name}" for name in ("layers", "choice", "repeat", "cell")]

# NNI 2's module -> where its names are now, as "module" for all of them or "module:one,another".
_ALIASES: dict[str, list[str]] = {
    "nni.retiarii": [*_DECORATORS, ".classes:fixed_arch", "nni.nas.evaluator:Evaluator"],
    "nni.retiarii.evaluator": _EVALUATORS,
    "nni.retiarii.evaluator.functional": _EVALUATORS,
    "nni.retiarii.evaluator.pytorch": [_LIGHTNING],
    "nni.retiarii.evaluator.pytorch.lightning": [_LIGHTNING],
    "nni.retiarii.experiment": [],
    "nni.retiarii.experiment.pytorch": [".classes:RetiariiExeConfig,RetiariiExperiment"],
    "nni.retiarii.fixed": [".classes:fixed_arch"],
    "nni.retiarii.nn": [],
    "nni.retiarii.nn.pytorch": _LAYERS,
    "nni.retiarii.serializer": _DECORATORS,
    "nni.retiarii.strategy": ["nni.nas.strategy"],
    "nni.runtime.platform": [],
}


def find_spec(name: str) -> ModuleSpec | None:
    if name == _TEST_PLATFORM:
        return spec_from_file_location(name, Path(__file__).with_name("last_metric.py"))
    if name not in _ALIASES:  # each alias is a package, so `from ... import Missing` ends here too
        raise ImportError(_missing(name), name=name)
    return ModuleSpec(name, _AliasLoader(), is_package=True)


def _missing(name: str) -> str:
    return (
        f"{name} is not among the names of NNI 2 that trialyard offers; "
        'see "From NNI 2" in its docs/reference/training.md for what to use'
    )


class _AliasLoader(Loader):
    def exec_module(self, module: ModuleType) -> None:
        for source in _ALIASES[module.__name__]:
            home, _, listed = source.partition(":")
            found = importlib.import_module(home, __name__)
            names = listed.split(",") if listed else [n for n in vars(found) if n[0] != "_"]
            vars(module).update({name: getattr(found, name) for name in names})
        vars(module)["__getattr__"] = functools.partial(_submodule, module.__name__)
        if module.__name__ in ("nni.retiarii", "nni.runtime.platform"):
            importlib.import_module(_TEST_PLATFORM)  # NNI 2's tests use it without an import


def _submodule(package: str, name: str) -> Any:
    if f"{package}.{name}" not in _ALIASES:
        raise AttributeError(_missing(f"{package}.{name}"))
    return importlib.import_module(f"{package}.{name}")
