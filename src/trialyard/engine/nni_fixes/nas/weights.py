"""The trained weights that a search throws away."""

import functools
from pathlib import Path
from types import ModuleType
from typing import Any

from trialyard.engine.nni_fixes.nas.distributed import evaluators_module
from trialyard.engine.nni_fixes.tools import Function, wrap
from trialyard.results.retention import is_in_a_trial, trial_in_process


def keep_the_scored_model(module: ModuleType) -> None:
    """A Lightning evaluator reports a score, and drops the weights that earned it."""

    @wrap(module.Lightning.__wrapped__)
    def evaluate(original: Function, self: Any, model: Any) -> Any:
        from nni.runtime.trial_command_channel import get_default_trial_command_channel

        if not is_in_a_trial():
            return original(self, model)
        channel, sent = get_default_trial_command_channel(), []
        send = channel.send_metric

        def note(**metric: Any) -> None:
            sent.append(metric["type"])
            send(**metric)

        channel.send_metric = note
        try:
            result = original(self, model)
        finally:
            channel.send_metric = send
        if "FINAL" in sent:  # else this training is only a step towards the trial's result
            evaluators_module("autosave").autosave_foreign_model(self)
        return result


def keep_the_best_model(module: ModuleType) -> None:
    """The sequential engine gives its trials no folder, so none has a place for its model."""

    def run_as_a_trial(run: Function, experiment: Path, model: Any) -> None:
        if model.sample is None:  # a supernet
            return run(model)
        with trial_in_process(experiment):
            run(model)

    @wrap(module.NasExperiment)
    def execution_engine_factory(original: Function, self: Any, config: Any) -> Any:
        engine = original(self, config)
        if isinstance(engine, module.SequentialExecutionEngine):
            run, folder = engine._run_single_model, self._checkpoint_directory.parent
            engine._run_single_model = functools.partial(run_as_a_trial, run, folder)
        return engine
