"""The engine that trains each model in the search's own process."""

import dataclasses
from types import ModuleType
from typing import Any

from trialyard.engine.nni_fixes.tools import Function, wrap

_FAILURES_ALLOWED = 10  # as in the manager


def keep_first_final_result(module: ModuleType) -> None:
    """A second final result replaces the first here, while under the manager the first counts."""

    @wrap(module.SequentialTrialCommandChannel)
    def send_metric(original: Function, self: Any, type: str, *args: Any, **options: Any) -> None:
        if type != "FINAL" or self.model.metric is None:
            original(self, type, *args, **options)


def give_up_on_failures(module: ModuleType) -> None:
    """With `continue_on_failure`, a search in which every model fails burns its whole budget."""

    @wrap(module.SequentialExecutionEngine)
    def budget_available(original: Function, self: Any) -> bool:
        failed = self.list_models(module.ModelStatus.Failed)
        all_failed = len(failed) == len(self._history) >= _FAILURES_ALLOWED
        return not all_failed and original(self)


def limit_the_whole_search(module: ModuleType) -> None:
    """The engine takes its time limit from `max_trial_duration`, and ignores the experiment's."""

    @wrap(module.SequentialEngineConfig)
    def _canonicalize(original: Function, self: Any, parents: list[Any]) -> None:
        limit = parents[0].max_experiment_duration
        if self.max_duration is None and limit is not None:
            self.max_duration = float(module.parse_time(limit))
        original(self, parents)


def drop_unused_service(module: ModuleType) -> None:
    """NNI's own default config for one-shot strategies draws a dozen warnings from NNI,
    about the local training service that it put there.
    """

    @wrap(module.NasExperimentConfig)
    def _canonicalize(original: Function, self: Any, parents: list[Any]) -> None:
        local = getattr(self.training_service, "platform", None) == "local"
        if local and isinstance(self.execution_engine, module.SequentialEngineConfig):
            self.training_service = dataclasses.MISSING
        original(self, parents)
