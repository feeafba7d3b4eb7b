"""Builds an evaluator's scheduler, and settles whether it steps each epoch or each batch."""

import math
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import pytorch_lightning as pl
from torch.optim import Optimizer, lr_scheduler

from trialyard.core.errors import InputError
from trialyard.core.text import say

MIN_EPOCH_SHARE = 0.1  # of a schedule that a run's epochs must cover, for it to be plainly by epoch
REMEDY = 'let lr_scheduler return {"scheduler": ..., "interval": "step"}, or "epoch"'


def schedule_for(
    make: Callable[..., Any], optimizer: Optimizer, trainer: pl.Trainer, maximized: str
) -> dict[str, Any]:
    """Return Lightning's `lr_scheduler` dict. `maximized` is the logged metric to maximise."""
    made = make(optimizer, **_missing_length(make, trainer))
    config = dict(made) if isinstance(made, Mapping) else {"scheduler": made}
    scheduler = config.get("scheduler")
    if not hasattr(scheduler, "step"):
        raise InputError(f"lr_scheduler must return a scheduler, got {made!r:.100}")
    if isinstance(scheduler, lr_scheduler.ReduceLROnPlateau):
        if config.get("interval", "epoch") != "epoch":
            raise InputError("ReduceLROnPlateau steps after an epoch; leave out its interval")
        monitor = "val_loss" if scheduler.mode == "min" else maximized
        return {"monitor": monitor, "frequency": trainer.check_val_every_n_epoch or 1, **config}
    if "interval" not in config and _counts_batches(scheduler, trainer):
        config["interval"] = "step"
        if trainer.is_global_zero:
            say(f"{type(scheduler).__name__} steps after each batch")
    if config.get("interval") == "step" and isinstance(scheduler, lr_scheduler.OneCycleLR):
        steps = _steps(trainer)
        if scheduler.total_steps * config.get("frequency", 1) < steps < math.inf:
            raise InputError(
                f"OneCycleLR has {scheduler.total_steps} steps, but the training has {steps}; "
                "give partial(OneCycleLR, max_lr=...), and its length is filled in"
            )
    return config


def _missing_length(make: Callable[..., Any], trainer: pl.Trainer) -> dict[str, float]:
    is_one_cycle = getattr(make, "func", None) is lr_scheduler.OneCycleLR
    if not is_one_cycle or getattr(make, "keywords", {}).keys() & {"total_steps", "epochs"}:
        return {}
    if math.isinf(steps := _steps(trainer)):
        raise InputError("the number of steps is unknown, so OneCycleLR needs total_steps")
    return {"total_steps": steps}


def _steps(trainer: pl.Trainer) -> float:
    """Return the optimiser's steps in the whole training, or infinity if that is unknown."""
    steps = trainer.estimated_stepping_batches
    return steps if steps >= 0 else math.inf


def _counts_batches(scheduler: Any, trainer: pl.Trainer) -> bool:
    """Return whether a scheduler steps each batch, as far as its class or length tells."""
    length, epochs = _length(scheduler), trainer.max_epochs or -1
    if 0 < length <= epochs:
        return False
    if any(map(_is_made_for_batches, _parts(scheduler))):
        return True
    if not length:
        return False
    steps = _steps(trainer)
    if epochs < 0:  # `max_steps` or `max_time` ends the training
        if trainer.train_dataloader is None:
            trainer.fit_loop.setup_data()
        per_epoch = trainer.num_training_batches / trainer.accumulate_grad_batches
        if math.isinf(steps) or length <= (epochs := max(1, math.ceil(steps / per_epoch))):
            return False
    if abs(length - steps) <= epochs < steps / 2:  # a script may leave out each epoch's last batch
        return True
    if epochs < MIN_EPOCH_SHARE * length and length <= steps + epochs:
        raise InputError(
            f"{type(scheduler).__name__} has a length of {length}, which may count epochs or "
            f"batches, and this run has {epochs} epochs; {REMEDY}"
        )
    return False


def _parts(scheduler: Any) -> Iterator[Any]:
    yield scheduler
    for part in getattr(scheduler, "_schedulers", ()):  # of SequentialLR and ChainedScheduler
        yield from _parts(part)


def _is_made_for_batches(scheduler: Any) -> bool:
    """Return whether it is one of torch's two cycles, or a schedule of `transformers`."""
    functions = getattr(scheduler, "lr_lambdas", ())
    return isinstance(scheduler, lr_scheduler.OneCycleLR | lr_scheduler.CyclicLR) or any(
        "num_warmup_steps" in getattr(function, "keywords", ()) for function in functions
    )


def _length(scheduler: Any) -> int:
    """Return the steps of a scheduler's course or first cycle, or 0 if it names none."""
    if parts := getattr(scheduler, "_schedulers", None):
        if milestones := getattr(scheduler, "_milestones", None):
            return milestones[-1] + _length(parts[-1])
        return max(map(_length, parts))
    names = "total_steps", "T_max", "total_iters", "T_0"
    return max(getattr(scheduler, name, 0) for name in names)
