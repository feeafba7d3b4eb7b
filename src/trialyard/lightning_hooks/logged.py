"""What a module has logged in this process."""

from typing import Any


def numbers_logged(trainer: Any) -> dict[str, float]:
    """The latest value of each metric, but for those with several, such as one for each class."""
    logged = trainer.callback_metrics.items()
    return {name: float(one) for name, one in logged if getattr(one, "numel", lambda: 1)() == 1}
