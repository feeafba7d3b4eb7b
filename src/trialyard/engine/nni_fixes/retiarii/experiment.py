"""NNI 2's experiment, which is given its config when it runs."""

from typing import Any

from nni.nas.experiment import NasExperiment, NasExperimentConfig
from nni.nas.experiment.config import ExecutionEngineConfig

from trialyard.core.errors import InputError


def RetiariiExeConfig(
    training_service_platform: str | None = None, execution_engine: str = "py", **options: Any
) -> Any:
    config = NasExperimentConfig("ts", "simplified", training_service_platform, **options)
    config.execution_engine = execution_engine  # scripts also set it later, so `run` reads it
    return config


class RetiariiExperiment(NasExperiment):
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
