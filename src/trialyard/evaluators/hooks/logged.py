"""What a module has logged in this process."""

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
