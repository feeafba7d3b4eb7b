"""Repairs of NNI's own Classification and Regression, and of the weights that a search drops."""

import functools
from pathlib import Path
from types import ModuleType
from typing import Any

from trialyard.core.errors import InputError
from trialyard.core.process import set_progress
from trialyard.engine.nni_fixes.hook import Function, replace, wrap
from trialyard.engine.nni_fixes.nas.lightning import evaluators_module
from trialyard.evaluators.trainer_state import share_done
from trialyard.results.retention import is_in_a_trial, trial_in_process


def report_every_run(module: ModuleType) -> None:
    """Nothing is reported unless `get_next_parameter` was called, and a run that ends
    between two validations reports an old score, or dies with KeyError if there is none.
    """
    supervised = module.SupervisedLearningModule
    supervised._validated_step = None
    supervised._best_result = None  # that of earlier weights, if `keep_the_best` put them back
    supervised._owes_validation = False
    supervised.kept_from_workers = ("_owes_validation",)

    @replace(supervised)
    def _get_result_for_report(self: Any) -> float | dict[str, float] | None:
        logged = self.trainer.callback_metrics
        for pattern in ("val_{}", "val_{}/dataloader_idx_0", "train_{}"):
            keys = {name: pattern.format(name) for name in self.metrics}
            if keys and all(key in logged for key in keys.values()):
                values = {name: logged[key].item() for name, key in keys.items()}
                first = next(iter(values.values()))
                return first if len(values) == 1 else {"default": first, **values}
        return None

    def report(self: Any, send: Function) -> None:
        result = self._best_result
        if result is None:
            result = self._get_result_for_report()
        if result is not None and self.trainer.is_global_zero:
            send(result)

    @replace(supervised)
    def on_validation_epoch_end(self: Any) -> None:
        if not self.trainer.sanity_checking:
            self._validated_step = self.trainer.global_step
            set_progress(share_done(self.trainer))
            report(self, module.nni.report_intermediate_result)

    @replace(supervised)
    def _final_report(self: Any) -> None:
        trainer = self.trainer
        self._owes_validation = (
            trainer.lightning_module is self  # else a one-shot strategy has wrapped it
            and trainer.enable_validation
            and self._best_result is None
            and self._validated_step != trainer.global_step
        )
        if not self._owes_validation:
            report(self, module.nni.report_final_result)

    @wrap(module.Lightning.__wrapped__)
    def evaluate(original: Function, self: Any, model: Any) -> Any:
        result = original(self, model)
        if getattr(self.module, "_owes_validation", False):
            loaders = None if self.datamodule else self.val_dataloaders
            with evaluators_module("report").results_relayed(self.trainer, self.module):
                self.trainer.validate(
                    self.module, loaders, verbose=False, datamodule=self.datamodule
                )
        for callback in self.trainer.callbacks:
            if hasattr(callback, "_report_lone_validation"):  # Report: no training will follow
                callback._report_lone_validation()
        return result


def keep_the_best(module: ModuleType) -> None:
    """The last weights are scored, though ModelCheckpoint or EarlyStopping found better ones."""

    @wrap(module.SupervisedLearningModule)
    def setup(original: Function, self: Any, stage: str) -> None:
        original(self, stage)
        self._best_result = None
        if stage == "fit" and self.trainer.lightning_module is self:  # and not in a supernet
            kind, callbacks = evaluators_module("report").RestoresBest, self.trainer.callbacks
            callbacks[:] = [kind(), *(one for one in callbacks if not isinstance(one, kind))]


def refuse_own_steps(module: ModuleType) -> None:
    """A model that is a LightningModule is trained as a plain network, past its own steps."""
    supervised = module.SupervisedLearningModule

    @wrap(supervised)
    def set_model(original: Function, self: Any, model: Any) -> None:
        original(self, model)
        if type(self).training_step is supervised.training_step:  # a subclass's may call them
            evaluators_module("tasks").refuse_own_training(self.model)


def _align(_: Any, pair: tuple[Any, Any]) -> tuple[Any, Any]:
    outputs, targets = pair
    if outputs.squeeze().shape != targets.squeeze().shape:
        raise InputError(
            f"the model's outputs have shape {tuple(outputs.shape)}, "
            f"but the targets have shape {tuple(targets.shape)}"
        )
    return outputs, targets.reshape(outputs.shape)


def align_regression_targets(module: ModuleType) -> None:
    """Outputs of shape (N, 1) meet targets of shape (N,): the loss broadcasts them to (N, N),
    and the metric raises.
    """

    @wrap(module.RegressionModule.__wrapped__)
    def __init__(original: Function, self: Any, *args: Any, **options: Any) -> None:
        original(self, *args, **options)
        for compare in (self.criterion, *self.metrics.values()):
            compare.register_forward_pre_hook(_align)


def take_several_loaders(module: ModuleType) -> None:
    """A list of validation loaders is documented, but the steps take no `dataloader_idx`."""
    supervised = module.SupervisedLearningModule
    validate, test = supervised.validation_step, supervised.test_step

    # Not `wrap`: Lightning looks for the argument in the signature that `wrap` would keep.
    @replace(supervised)
    def validation_step(self: Any, batch: Any, batch_idx: int, dataloader_idx: int = 0) -> None:
        validate(self, batch, batch_idx)

    @replace(supervised)
    def test_step(self: Any, batch: Any, batch_idx: int, dataloader_idx: int = 0) -> None:
        test(self, batch, batch_idx)


def write_loadable_checkpoints(module: ModuleType) -> None:
    """Checkpoints hold the loss and optimiser classes, which `torch.load` refuses to unpickle."""

    @replace(module.SupervisedLearningModule)
    def on_save_checkpoint(self: Any, checkpoint: dict[str, Any]) -> None:
        saved = checkpoint.get("hyper_parameters", {})
        checkpoint["hyper_parameters"] = {
            name: value for name, value in saved.items() if not callable(value)
        }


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
            evaluators_module("callbacks").autosave_foreign_model(self)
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
