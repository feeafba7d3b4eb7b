"""One Lightning evaluator, used many times in one process."""

import copy
import signal
from types import ModuleType
from typing import Any

from trialyard.core.errors import InputError
from trialyard.engine.nni_fixes.tools import Function, wrap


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
