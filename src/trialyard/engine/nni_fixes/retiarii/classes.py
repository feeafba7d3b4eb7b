"""NNI 2's model space decorators, FunctionalEvaluator and experiment, built on NNI 3's classes."""

import copy
import functools
import json
from pathlib import Path
from typing import Any

from nni.mutable import label_scope
from nni.nas import evaluator
from nni.nas.experiment import NasExperiment, NasExperimentConfig
from nni.nas.experiment.config import ExecutionEngineConfig
from nni.nas.nn.pytorch import base
from nni.nas.space import model_context

from trialyard.core.errors import InputError


class _NumberedLabels(base.strict_label_scope):
    """Keeps a given label as it is, and names the other choices `model_1` and so on."""

    def next_label(self) -> str:
        return f"model_{label_scope.next_label(self)}"


class _Space(base.ModelSpace, disable_init_wrapper=True):  # type: ignore[call-arg]
    def __new__(cls, *args: Any, **options: Any) -> Any:
        space = super().__new__(cls, *args, **options)
        space._label_scope = _NumberedLabels("model")
        return space


def model_wrapper(kind: type) -> type:
    """Make a module class a model space."""
    return _derive(kind, _Space)


def basic_unit(kind: type, basic_unit_tag: bool = True) -> type:
    """Make a module class a layer whose arguments may be choices."""
    return _derive(kind, base.ParametrizedModule)


def _derive(kind: Any, parent: type) -> type:
    """Add `parent` to a class in place: in a subclass, `super(Net, self)` would never end."""
    if not issubclass(kind, base.nn.Module):
        raise TypeError(f"{kind.__name__} must be a subclass of torch.nn.Module")
    if kind.__module__.startswith("torch."):  # others use that class too
        return type(kind.__name__, (parent, kind), {}, wraps=kind)
    if not issubclass(kind, parent):
        kind.__bases__ = (*(one for one in kind.__bases__ if one is not base.nn.Module), parent)
        super(kind, kind).__init_subclass__()
    return kind


def fixed_arch(fixed_arch: str | Path | dict[str, Any], verbose: bool = True) -> Any:
    """Return a context in which a space builds this architecture, from a dict or a JSON file."""
    is_file = isinstance(fixed_arch, str | Path)
    return model_context(json.loads(Path(str(fixed_arch)).read_bytes()) if is_file else fixed_arch)


class FunctionalEvaluator(evaluator.FunctionalEvaluator):
    """Gives its function something that builds the model, where NNI 3 gives the model."""

    _traced = True

    def evaluate(self, model: Any) -> Any:
        is_built = hasattr(model, "state_dict") and not isinstance(model, type)
        return super().evaluate(functools.partial(copy.deepcopy, model) if is_built else model)

    def _execute(self, model: Any) -> Any:
        return super().evaluate(getattr(model, "executable_model", model))


def RetiariiExeConfig(
    training_service_platform: str | None = None, execution_engine: str = "py", **options: Any
) -> Any:
    """Return an experiment's config, from NNI 2's arguments."""
    config = NasExperimentConfig("ts", "simplified", training_service_platform, **options)
    config.execution_engine = execution_engine  # scripts also set it later, so `run` reads it
    return config


class RetiariiExperiment(NasExperiment):
    """NNI 2's experiment, which is given its config when it runs."""

    def __init__(
        self, base_model: Any, evaluator: Any, applied_mutators: Any = None, strategy: Any = None
    ) -> None:
        if applied_mutators:
            raise InputError("mutators are not offered: put LayerChoice and the like in the model")
        if strategy is None:
            raise InputError("pass a strategy, such as nni.retiarii.strategy.Random()")
        super().__init__(base_model, evaluator, strategy)

    def run(self, config: Any = None, port: int = 8080, debug: bool = False) -> bool | None:
        engine = "oneshot" if config is None else config.execution_engine
        if engine in ("py", "base"):  # they differ in how a model is sent, not in the model
            config.execution_engine = ExecutionEngineConfig(name="ts")
        elif isinstance(engine, str) and engine != "oneshot":
            raise InputError(f"execution engine {engine!r} is not offered; use 'py' or 'oneshot'")
        if engine != "oneshot":  # for which NNI has made the config
            self.config = config
        return super().run(port, debug=debug)

    def export_top_models(
        self, top_k: int = 1, optimize_mode: str | None = None, formatter: str = "dict"
    ) -> list[Any]:
        return super().export_top_models(top_k, optimize_mode=optimize_mode, formatter=formatter)
