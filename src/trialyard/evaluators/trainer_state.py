"""Reads the metrics and the progress of a running Trainer, of either Lightning package."""

import math
from typing import Any

DEFAULT_EPOCHS = 1000  # what Lightning puts in place of a `max_epochs` that was not given


def numbers_logged(trainer: Any) -> dict[str, float]:
    """Return the latest value of each logged metric that is a single number."""
    logged = trainer.callback_metrics.items()
    return {name: float(one) for name, one in logged if getattr(one, "numel", lambda: 1)() == 1}


def by_name(results: Any) -> dict[str, tuple[str, Any]]:
    """Return Lightning's key and accumulator for each name that it gives in `callback_metrics`."""
    return {
        name: (key, item)
        for key, item in results.items()
        for on_step in (False, True)
        if results.training or not on_step
        for name in results._forked_name(item, on_step)
    }


def share_done(trainer: Any) -> float | None:
    """Return the share of its training that `trainer` has done, or None if that is unknown."""
    if trainer.state.fn != "fit" and has_fitted_in_workers(trainer):
        return share_after(trainer, math.inf, math.inf)
    return share_after(trainer, _epochs_done(trainer), trainer.global_step)


def share_after(trainer: Any, epochs_done: float | None, steps_done: float) -> float | None:
    """Return the share at a given point. `max_epochs` or `max_steps` ends the training."""
    epochs, steps = trainer.max_epochs or -1, trainer.max_steps
    if (epochs, steps) == (DEFAULT_EPOCHS, -1) or max(epochs, steps) <= 0 or _is_timed(trainer):
        return None
    shares = [steps_done / steps] if steps > 0 else []
    if epochs > 0:
        if epochs_done is None:
            return None
        shares.append(epochs_done / epochs)
    return min(1.0, max(shares))


def has_fitted_in_workers(trainer: Any) -> bool:
    """Return whether `ddp_fork` or `ddp_spawn` has trained, in processes now gone."""
    return getattr(trainer.strategy.launcher, "_already_fit", False)


def _is_timed(trainer: Any) -> bool:
    """Return whether the Trainer has a Timer, which `max_time` adds."""
    timers = (callback for callback in trainer.callbacks if hasattr(callback, "time_remaining"))
    return any(timer.time_remaining() is not None for timer in timers)


def _epochs_done(trainer: Any) -> float | None:
    whole = trainer.fit_loop.epoch_progress.current.processed
    if trainer.state.fn != "fit" or not trainer.validating:
        return whole
    if trainer.is_last_batch:
        return whole + 1
    if math.isinf(trainer.num_training_batches):  # a stream
        return None
    batches = trainer.fit_loop.epoch_loop.batch_progress.current.completed
    return whole + batches / trainer.num_training_batches
