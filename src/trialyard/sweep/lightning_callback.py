"""Passes what a Lightning module logs to the sweep that runs it.

Every Trainer asks the entry points below for callbacks. Outside a sweep they return none. In a
Python without trialyard, `hooks` loads this module, so it imports ours by relative names.
"""

import importlib
import os
import re
from typing import Any

from ..evaluators.trainer_state import numbers_logged, share_done
from .hooks.trackers import CHANNEL_VARIABLE, follow, send

CLASS_NAME = "SweepMetrics"
LOGGED = "logged"  # the type of its messages


def for_lightning() -> list[Any]:
    """Return the callbacks for a Trainer of the package `lightning`."""
    return _callbacks_for("lightning.pytorch")


def for_pytorch_lightning() -> list[Any]:
    """Return the callbacks for a Trainer of the package `pytorch_lightning`."""
    return _callbacks_for("pytorch_lightning")


def _callbacks_for(package: str) -> list[Any]:
    """Return the callbacks for a Trainer of either package."""
    return [_callback(package)] if os.environ.get(CHANNEL_VARIABLE) else []


def wrap_lightning(module: Any) -> None:
    """Give each Trainer our callback, unless the entry point of an installed trialyard has."""

    def __init__(self: Any, *_: Any, **__: Any) -> None:
        if CLASS_NAME not in (type(callback).__name__ for callback in self.callbacks):
            self.callbacks += _callbacks_for(module.__name__)

    version = re.match(r"2\.(\d+)", str(getattr(module, "__version__", "")))
    if version and int(version[1]) >= 5:  # the callback reads a Trainer's private state
        follow(module, "Trainer", __init__)


def _callback(package: str) -> Any:
    base = importlib.import_module(package).Callback
    return type(CLASS_NAME, (_Hooks, base), {"package": package})()


class _Hooks:
    """Sends each metric after its own stage only, since Lightning keeps every last value."""

    package: str

    def __init__(self) -> None:
        self._stages: dict[str, str] = {}  # by metric

    def __reduce__(self) -> tuple[Any, ...]:
        return _callback, (self.package,)  # for strategies that spawn processes

    def setup(self, trainer: Any, module: Any, stage: str) -> None:
        if trainer.world_size > 1:
            _all_rows(trainer)

    def on_validation_start(self, trainer: Any, module: Any) -> None:
        self._logged_in("train", trainer.callback_metrics)

    def on_validation_end(self, trainer: Any, module: Any) -> None:
        self._send("validation", trainer)

    def on_train_epoch_start(self, trainer: Any, module: Any) -> None:
        self._send("train", trainer)  # the epoch before: a module's own hook logs after ours

    def on_train_end(self, trainer: Any, module: Any) -> None:
        self._send("train", trainer)

    def on_test_end(self, trainer: Any, module: Any) -> None:
        self._send("test", trainer)

    def _logged_in(self, stage: str, logged: dict[str, Any]) -> dict[str, Any]:
        """Return the metrics that first appeared in this stage."""
        return {
            name: x for name, x in logged.items() if self._stages.setdefault(name, stage) == stage
        }

    def _send(self, stage: str, trainer: Any) -> None:
        refused: dict[str, str]
        logged, refused = numbers_logged(trainer), {}
        if trainer.world_size > 1:
            logged, refused = _all_rows(trainer).read(trainer)
        metrics, refused = self._logged_in(stage, logged), self._logged_in(stage, refused)
        if (metrics or refused) and trainer.is_global_zero and not trainer.sanity_checking:
            message = {
                "type": LOGGED,
                "metrics": metrics,
                "progress": share_done(trainer),
                "ranks": trainer.world_size,
            }
            if refused:
                message["refused"] = refused
            send(message)


def _all_rows(trainer: Any) -> Any:
    from ..evaluators.ranks import AllRows  # which imports `pytorch_lightning`

    return AllRows.of(trainer)
