"""Remembers the weights of the best validation, where a Trainer's callbacks watch for one."""

import copy
import math
from typing import Any, ClassVar

import pytorch_lightning as pl
from torch import Tensor

from trialyard.evaluators.hooks.logged import by_name, numbers_logged

# With these, the weights that a validation scored are no longer in the model when it ends.
AVERAGING = {"StochasticWeightAveraging", "WeightAveraging"}


class KeepsBest(pl.Callback):
    """The best validation is that by the metric which ModelCheckpoint or EarlyStopping monitors."""

    kept_from_workers: ClassVar[tuple[str, ...]] = ("_best", "_is_latest")
    _best: dict[str, Any] | None = None  # its `monitor`, `loss`, `result` and `weights`
    _is_latest = False  # the model still has those weights

    def forget_best(self) -> None:
        self._best, self._is_latest = None, False

    def consider(
        self, trainer: pl.Trainer, logged: dict[str, float], result: dict[str, float]
    ) -> None:
        """Keep the weights if the validation that has just given `result` is the best so far."""
        if not (watcher := _watcher(trainer, logged)):
            return
        sign = 1 if watcher.mode == "min" else -1
        loss = trainer.strategy.broadcast(sign * logged[watcher.monitor])
        best = self._best if self._best and self._best["monitor"] == watcher.monitor else None
        if loss < (best["loss"] if best else math.inf):
            weights = _copied(trainer.lightning_module.state_dict())
            self._best = {"monitor": watcher.monitor, "loss": loss, "result": result}
            self._best["weights"], self._is_latest = weights, True

    def restore_best(self, module: pl.LightningModule) -> dict[str, float] | None:
        """Put the best weights back if training went on after them, and return their result."""
        if not self._best or self._is_latest:
            return None
        module.load_state_dict(self._best["weights"])
        self._is_latest = True
        return self._best["result"]

    def on_train_batch_start(self, *_: Any, **__: Any) -> None:
        self._is_latest = False

    def on_save_checkpoint(self, trainer: pl.Trainer, module: Any, checkpoint: Any) -> None:
        if self._best:  # a file of the best weights does not hold them twice
            best = self._best | ({"weights": None} if self._is_latest else {})
            checkpoint.setdefault("trialyard_best", {})[self.state_key] = best

    def on_load_checkpoint(self, trainer: pl.Trainer, module: Any, checkpoint: Any) -> None:
        best = checkpoint.get("trialyard_best", {}).get(self.state_key)
        if best and any(one.monitor == best["monitor"] for one in _watchers(trainer)):
            self._is_latest = best["weights"] is None
            self._best = best | {"weights": _copied(best["weights"] or checkpoint["state_dict"])}


class RestoresBest(KeepsBest):
    """Ends a fit of NNI's own Classification or Regression with the best weights."""

    def on_validation_end(self, trainer: pl.Trainer, module: Any) -> None:
        if trainer.state.fn == "fit" and not trainer.sanity_checking:
            self.consider(trainer, numbers_logged(trainer), module._get_result_for_report())

    def on_fit_end(self, trainer: pl.Trainer, module: Any) -> None:
        module._best_result = self.restore_best(module)


def _watchers(trainer: Any) -> list[Any]:
    kinds = {kind.__name__ for callback in trainer.callbacks for kind in type(callback).__mro__}
    callbacks = *trainer.checkpoint_callbacks, *trainer.early_stopping_callbacks
    return [] if kinds & AVERAGING else [one for one in callbacks if getattr(one, "monitor", None)]


def _watcher(trainer: Any, logged: dict[str, float]) -> Any:
    """The first that monitors a metric of this validation."""
    validated = {
        name for name, (_, item) in by_name(trainer._results).items() if not item.has_reset
    }
    return next((one for one in _watchers(trainer) if one.monitor in validated & set(logged)), None)


def _copied(weights: dict[str, Any]) -> dict[str, Any]:
    copies = copy.copy(weights)  # with the versions of its layers, which loading reads
    for name, one in weights.items():
        copies[name] = one.to("cpu", copy=True) if isinstance(one, Tensor) else copy.deepcopy(one)
    return copies
