"""Passes what a Lightning module logs to the sweep that runs it.

Every Trainer asks the entry points below for callbacks. Outside a sweep they import nothing.
"""

import importlib
import os
from typing import Any

CHANNEL_VARIABLE = "TRIALYARD_SWEEP_CHANNEL"
LOGGED = "logged"  # the type of its commands on that channel


def for_lightning() -> list[Any]:
    return [_callback("lightning.pytorch")] if os.environ.get(CHANNEL_VARIABLE) else []


def for_pytorch_lightning() -> list[Any]:
    return [_callback("pytorch_lightning")] if os.environ.get(CHANNEL_VARIABLE) else []


def _callback(package: str) -> Any:
    base = importlib.import_module(package).Callback
    return type("SweepMetrics", (_Hooks, base), {"package": package})()


class _Hooks:
    """Lightning keeps every metric's last value, so each is sent only after its own stage."""

    package: str

    def __init__(self) -> None:
        self._stages: dict[str, str] = {}  # by metric

    def __reduce__(self) -> tuple[Any, ...]:
        return _callback, (self.package,)  # for strategies that spawn processes

    def on_validation_start(self, trainer: Any, module: Any) -> None:
        self._logged_in("train", trainer)

    def on_validation_end(self, trainer: Any, module: Any) -> None:
        self._send("validation", trainer)

    def on_train_epoch_start(self, trainer: Any, module: Any) -> None:
        self._send("train", trainer)  # the epoch before: a module's own hook logs after ours

    def on_train_end(self, trainer: Any, module: Any) -> None:
        self._send("train", trainer)

    def on_test_end(self, trainer: Any, module: Any) -> None:
        self._send("test", trainer)

    def _logged_in(self, stage: str, trainer: Any) -> dict[str, float]:
        logged = trainer.callback_metrics.items()
        return {
            name: float(x) for name, x in logged if self._stages.setdefault(name, stage) == stage
        }

    def _send(self, stage: str, trainer: Any) -> None:
        from trialyard.patches.reporting import exchange

        metrics = self._logged_in(stage, trainer)  # on every rank, since it may synchronise them
        if metrics and trainer.is_global_zero and not trainer.sanity_checking:
            exchange(os.environ[CHANNEL_VARIABLE], "PUT", {"type": LOGGED, "metrics": metrics})
