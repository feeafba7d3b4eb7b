"""The Lightning callback that reports to NNI."""

import atexit
import statistics
import warnings
from typing import Any

import nni
import pytorch_lightning as pl

from trialyard.core.objective import SCORE
from trialyard.errors import InputError, suggest
from trialyard.evaluators.sharding import gather, repeated_rows


def is_one_shot(module: pl.LightningModule) -> bool:
    """A one-shot strategy wraps the module, and trains a supernet that has no score of its own."""
    return hasattr(module, "training_module")


def _over_processes(trainer: pl.Trainer, result: dict[str, float]) -> dict[str, float]:
    """The mean of the shards' values, which changes none that was logged with `sync_dist`."""
    if trainer.is_global_zero and (count := repeated_rows(trainer.val_dataloaders)):
        warnings.warn(
            f"to fill its shards, Lightning repeats {count} of the validation rows, which bends "
            f"the result; use a number of rows that {trainer.world_size} divides",
            stacklevel=1,
        )
    results = gather(result)
    return {name: statistics.mean(one[name] for one in results if name in one) for name in result}


class Report(pl.Callback):
    """Reports a logged metric after each validation, and once more as the final result.

    `others` are logged metrics to show beside it. `optimize_mode` is for architecture search.
    """

    kept_from_workers = ("_result", "_finished", "_lone_result")

    def __init__(self, metric: str, *others: str, optimize_mode: str | None = None) -> None:
        self.metric, self.others, self.optimize_mode = metric, others, optimize_mode
        self._result: dict[str, float] | None = None
        self._finished = False
        self._lone_result: dict[str, float] | None = None  # of a `validate` with no `fit` so far

    def setup(self, trainer: pl.Trainer, module: pl.LightningModule, stage: str) -> None:
        if stage == "fit":
            self._finished, self._lone_result = False, None
        elif getattr(trainer.strategy.launcher, "_already_fit", False):  # in workers, now gone
            self._finished = True

    def on_train_start(self, trainer: pl.Trainer, module: pl.LightningModule) -> None:
        if not trainer.enable_validation and not is_one_shot(module):
            raise InputError(f"there is no validation data, so {self.metric} cannot be reported")

    def on_validation_end(self, trainer: pl.Trainer, module: pl.LightningModule) -> None:
        if is_one_shot(module) or self._finished:
            return
        result = self._read(trainer)  # in the sanity check too, to find a misspelt name early
        if trainer.sanity_checking:
            return
        if trainer.world_size > 1:
            result = _over_processes(trainer, result)
        if trainer.is_global_zero:
            nni.report_intermediate_result(result)
        if trainer.state.fn == "fit":
            self._result = result
        elif trainer.is_global_zero:  # only the first final result counts, and a fit may follow
            self._lone_result = result
            atexit.register(self._report_lone_validation)

    def on_fit_end(self, trainer: pl.Trainer, module: pl.LightningModule) -> None:
        if is_one_shot(module):
            return
        if self._result is None:
            raise InputError(f"training ended before any validation, so {self.metric} is unknown")
        self._finished = True
        if trainer.is_global_zero:
            nni.report_final_result(self._result)

    def state_dict(self) -> dict[str, Any]:
        return {"result": self._result}  # a run resumed after its last epoch validates no more

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._result = state["result"]

    def _read(self, trainer: pl.Trainer) -> dict[str, float]:
        logged = trainer.callback_metrics
        if self.metric not in logged:
            hint = suggest(self.metric, logged) if logged else "call self.log in validation_step"
            raise InputError(f"validation logs no metric {self.metric!r}; {hint}")
        shown = {
            name: float(logged[name]) for name in (self.metric, *self.others) if name in logged
        }
        return {SCORE: shown[self.metric], **shown}

    def _report_lone_validation(self) -> None:
        """Called when no fit can follow: as an evaluator returns, or else as the process ends."""
        result, self._lone_result = self._lone_result, None
        if result is not None:
            nni.report_final_result(result)
