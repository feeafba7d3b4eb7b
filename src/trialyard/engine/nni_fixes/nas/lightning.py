"""Repairs of NNI's Lightning evaluator and Trainer.

They take NNI 2's call shapes and either Lightning package, train on several devices, and can be
used many times in one process.
"""

import copy
import importlib
import signal
from types import ModuleType
from typing import Any

from trialyard.core.errors import InputError
from trialyard.engine.nni_fixes.hook import Function, replace, wrap
from trialyard.evaluators.packages import add_bases, adopt, missing_counterparts


def execute_any_model(module: ModuleType) -> None:
    """`_execute` took the model itself; now it takes only a sampled model space."""

    @wrap(module.Evaluator)
    def _execute(original: Function, self: Any, model: Any) -> Any:
        return original(self, model) if hasattr(model, "executable_model") else self.evaluate(model)


def fit_any_model(module: ModuleType) -> None:
    """`fit` refuses a model class or a function that returns a model, and warns when called."""

    @wrap(module.LightningModule)
    def set_model(original: Function, self: Any, model: Any) -> None:
        builds_a_model = callable(model) and not isinstance(model, module.nn.Module)
        original(self, model() if builds_a_model else model)

    @replace(module.Lightning.__wrapped__)
    def fit(self: Any, model: Any) -> Any:
        return self.evaluate(model)


def infer_classes(module: ModuleType) -> None:
    """`num_classes` is required, though accuracy over all samples does not depend on it."""

    @wrap(module.ClassificationModule.__wrapped__)
    def __init__(
        original: Function, self: Any, *args: Any, num_classes: int | None = None, **options: Any
    ) -> None:
        original(self, *args, num_classes=num_classes or 2, **options)
        if num_classes is None:
            accuracy = module.torchmetrics.classification.MulticlassAccuracy
            self.metrics["acc"] = accuracy(average="micro")


def translate_trainer_arguments(module: ModuleType) -> None:
    """Lightning 2 removed Trainer arguments that most NNI 2 scripts pass."""

    @wrap(module.Trainer)
    def __init__(original: Function, self: Any, **options: Any) -> None:
        if "gpus" in options:
            gpus = options.pop("gpus")
            if gpus in (None, 0, "0", []):
                options.setdefault("accelerator", "cpu")
            else:
                options.update(accelerator="gpu", devices=gpus)
        if (rate := options.pop("progress_bar_refresh_rate", None)) is not None:
            options["enable_progress_bar"] = rate > 0
        if "weights_summary" in options:
            options["enable_model_summary"] = options.pop("weights_summary") is not None
        if "checkpoint_callback" in options:
            options["enable_checkpointing"] = bool(options.pop("checkpoint_callback"))
        for without_successor in ("auto_select_gpus", "flush_logs_every_n_steps"):
            options.pop(without_successor, None)
        original(self, **options)


def survive_missing_onnx(module: ModuleType) -> None:
    """A failed `export_onnx` is meant to be a warning, but a missing package ends the training."""

    @wrap(module.LightningModule)
    def to_onnx(original: Function, self: Any, *args: Any, **options: Any) -> Any:
        try:
            return original(self, *args, **options)
        except ImportError as error:
            raise RuntimeError(str(error)) from error  # the kind that NNI turns into a warning


def accept_both_packages(module: ModuleType) -> None:
    """Objects of the package `lightning` fail with "Expected a parent", or are refused."""

    @wrap(module.Trainer, "__init__")
    def init_trainer(original: Function, self: Any, **options: Any) -> None:
        adopt(list(options.values()))
        original(self, **options)

    @wrap(module.Lightning.__wrapped__)
    def __init__(
        original: Function,
        self: Any,
        lightning_module: Any,
        trainer: Any,
        *args: Any,
        **options: Any,
    ) -> None:
        if module.pl.Trainer in missing_counterparts(type(trainer)):
            if not module.is_traceable(trainer):
                raise InputError(
                    "a trial must be able to build the Trainer anew: make it with "
                    "nni.trace(Trainer)(...), or use trialyard.evaluators.Trainer"
                )
            trainer = module.Trainer(**trainer.trace_kwargs)
        kind = type(lightning_module)
        if module.pl.LightningModule in (*kind.__mro__, *missing_counterparts(kind)):
            add_bases(lightning_module, module.LightningModule)  # which brings `self.model`
        adopt([*args, *options.values()])
        original(self, lightning_module, trainer, *args, **options)


def evaluators_module(name: str) -> ModuleType:
    """Import a module of `trialyard.evaluators` late, since the repairs may not load torch."""
    return importlib.import_module(f"trialyard.evaluators.{name}")


def score_every_row(module: ModuleType) -> None:
    """Each process logs the mean of its own padded shard, and that of the first is reported."""

    @wrap(module.SupervisedLearningModule)
    def setup(original: Function, self: Any, stage: str) -> None:
        original(self, stage)
        if self.trainer.world_size > 1:
            evaluators_module("loaders").shard_loaders(self.trainer)

    @wrap(module.SupervisedLearningModule)
    def log(original: Function, self: Any, *args: Any, **options: Any) -> None:
        trainer = self._trainer
        is_shared = trainer and trainer.world_size > 1 and not trainer.training
        batch = getattr(trainer._results, "batch", None) if is_shared else None
        if batch is not None and not options.keys() & {"reduce_fx", "rank_zero_only"}:
            rows = options.get("batch_size") or module.pl.utilities.data.extract_batch_size(batch)
            options.update(
                sync_dist=True, batch_size=evaluators_module("loaders").row_weight(trainer, rows)
            )
        original(self, *args, **options)


def report_from_one_process(module: ModuleType) -> None:
    """What `ddp_fork` and `ddp_spawn` report stays in their workers if the engine is in this
    process, and is numbered from 0 again by each new set of workers.
    """

    @wrap(module.Lightning.__wrapped__)
    def evaluate(original: Function, self: Any, model: Any) -> Any:
        if self.trainer.strategy.launcher is None:
            return original(self, model)
        with evaluators_module("report").results_relayed(self.trainer, self.module):
            return original(self, model)


def _note_callbacks(trainer: Any) -> None:
    """Remember how the callbacks that declare a state, such as EarlyStopping, were before use."""
    if not hasattr(trainer, "_unused_callbacks"):
        given = trainer.trace_kwargs.get("callbacks") or []
        trainer._unused_callbacks = [
            (callback, copy.deepcopy(vars(callback)))
            for callback in (given if isinstance(given, list) else [given])
            if callback.state_dict()
        ]


def _new_trainer(old: Any) -> Any:
    _note_callbacks(old)
    for callback, attributes in old._unused_callbacks:
        vars(callback).update(copy.deepcopy(attributes))
    trainer = type(old)(**old.trace_kwargs)
    trainer._unused_callbacks = old._unused_callbacks
    return trainer


def _renew_module(evaluator: Any) -> None:
    used = evaluator.module
    if "_model" not in used._modules:
        return
    if hasattr(used, "trace_kwargs"):  # built anew, as in a trial, so its own weights start anew
        evaluator.module = type(used)(*used.trace_args, **used.trace_kwargs)
    else:
        vars(used).pop("log", None)  # a one-shot strategy redirects it


def start_each_use_fresh(module: ModuleType) -> None:
    """The Trainer is kept, so on a second use it has already reached `max_epochs`:
    it trains nothing and ends in KeyError.
    """

    @wrap(module.Lightning.__wrapped__)
    def evaluate(original: Function, self: Any, model: Any) -> Any:
        if self.trainer.state.fn is not None:
            self.trainer = _new_trainer(self.trainer)
        _note_callbacks(self.trainer)
        _renew_module(self)
        return original(self, model)


def spare_the_evaluator(module: ModuleType) -> None:
    """A one-shot search takes over the evaluator's Trainer and rewires its data module,
    so the same evaluator cannot then train the architecture that was found.
    """

    @wrap(module.OneShotStrategy)
    def mutate_evaluator(original: Function, self: Any, evaluator: Any) -> Any:
        if not isinstance(evaluator, module.Lightning):
            raise InputError(f"{type(self).__name__} needs a Lightning evaluator, not a function")
        _renew_module(evaluator)
        trainer, datamodule = evaluator.trainer, evaluator.datamodule
        evaluator.trainer, evaluator.datamodule = _new_trainer(trainer), copy.copy(datamodule)
        try:
            return original(self, evaluator)
        finally:
            evaluator.trainer, evaluator.datamodule = trainer, datamodule


def pass_on_interrupts(module: ModuleType) -> None:
    """On Ctrl-C, Lightning now exits with code 1 and ignores SIGINT from then on.
    NNI expects KeyboardInterrupt, and counts the model as failed.
    """

    @wrap(module.Lightning.__wrapped__)
    def evaluate(original: Function, self: Any, model: Any) -> Any:
        handler = signal.getsignal(signal.SIGINT)
        try:
            return original(self, model)
        except SystemExit as stop:
            if not isinstance(stop.__context__, KeyboardInterrupt):
                raise
            signal.signal(signal.SIGINT, handler)
            if self.detect_interrupt:
                raise KeyboardInterrupt from None
            return None
