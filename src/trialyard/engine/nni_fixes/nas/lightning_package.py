"""Lets NNI's evaluators take objects of the package `lightning`."""

from types import ModuleType
from typing import Any

from trialyard.core.errors import InputError
from trialyard.engine.nni_fixes.tools import Function, wrap
from trialyard.evaluators.hooks.packages import add_bases, adopt, missing_twins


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
        if module.pl.Trainer in missing_twins(type(trainer)):
            if not module.is_traceable(trainer):
                raise InputError(
                    "a trial must be able to build the Trainer anew: make it with "
                    "nni.trace(Trainer)(...), or use trialyard.evaluators.Trainer"
                )
            trainer = module.Trainer(**trainer.trace_kwargs)
        kind = type(lightning_module)
        if module.pl.LightningModule in (*kind.__mro__, *missing_twins(kind)):
            add_bases(lightning_module, module.LightningModule)  # which brings `self.model`
        adopt([*args, *options.values()])
        original(self, lightning_module, trainer, *args, **options)
