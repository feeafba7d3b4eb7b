"""What a module has logged in this process."""

import math
from typing import Any


def numbers_logged(trainer: Any) -> dict[str, float]:
    """The latest value of each metric, but for those with several, such as one for each class."""
    logged = trainer.callback_metrics.items()
    return {name: float(one) for name, one in logged if getattr(one, "numel", lambda: 1)() == 1}


def by_name(results: Any) -> dict[str, tuple[str, Any]]:
    """Lightning's key and accumulator for each name that it gives in `callback_metrics`."""
    return {
        name: (key, item)
        for key, item in results.items()
        for on_step in (False, True)
        if results.training or not on_step
        for name in results._forked_name(item, on_step)
    }


# JOINED: How far a Trainer has come.

DEFAULT_EPOCHS = 1000  # what Lightning puts in place of a `max_epochs` that was not given


def share_done(trainer: Any) -> float | None:
    """The share of its training that `trainer` has done, or None if its length is unknown."""
    if trainer.state.fn != "fit" and has_fitted_in_workers(trainer):
        return share_after(trainer, math.inf, math.inf)
    return share_after(trainer, _epochs_done(trainer), trainer.global_step)


def share_after(trainer: Any, epochs_done: float | None, steps_done: float) -> float | None:
    """The share at that point. Training ends at `max_epochs` or `max_steps`, whichever is first."""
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
    """Whether `ddp_fork` or `ddp_spawn` has trained, in processes whose counters are gone."""
    return getattr(trainer.strategy.launcher, "_already_fit", False)


def _is_timed(trainer: Any) -> bool:
    """`max_time` adds a Timer."""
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
