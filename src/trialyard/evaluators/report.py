"""The Lightning callback that reports to NNI."""

import atexit
import math
from typing import Any

import nni
import pytorch_lightning as pl

from trialyard.core.errors import InputError, suggest
from trialyard.core.objective import SCORE
from trialyard.core.process import set_progress
from trialyard.evaluators.best import KeepsBest
from trialyard.evaluators.hooks.logged import numbers_logged
from trialyard.evaluators.hooks.progress import has_fitted_in_workers, share_done
from trialyard.evaluators.hooks.ranks import AllRows


def is_one_shot(module: pl.LightningModule) -> bool:
    """A one-shot strategy wraps the module, and trains a supernet that has no score of its own."""
    return hasattr(module, "training_module")


class Report(KeepsBest):
    """Reports a logged metric after each validation, and once more as the final result.

    If ModelCheckpoint or EarlyStopping monitors a validation metric, the final result is that of
    the best validation, whose weights the module gets back.

    `others` are logged metrics to show beside it. `optimize_mode` is for architecture search.
    """

    kept_from_workers = ("_result", "_finished", "_lone_result")

    def __init__(self, metric: str, *others: str, optimize_mode: str | None = None) -> None:
        self.metric, self.others, self.optimize_mode = metric, others, optimize_mode
        self._result: dict[str, float] | None = None
        self._finished = False
        self._lone_result: dict[str, float] | None = None  # of a `validate` with no `fit` so far

    def setup(self, trainer: pl.Trainer, module: pl.LightningModule, stage: str) -> None:
        if trainer.world_size > 1:
            AllRows.of(trainer)
        if stage == "fit":
            self._finished, self._lone_result = False, None
            self.forget_best()
        elif has_fitted_in_workers(trainer):
            self._finished = True

    def on_train_start(self, trainer: pl.Trainer, module: pl.LightningModule) -> None:
        if not trainer.enable_validation and not is_one_shot(module):
            raise InputError(f"there is no validation data, so {self.metric} cannot be reported")

    def on_validation_end(self, trainer: pl.Trainer, module: pl.LightningModule) -> None:
        if is_one_shot(module) or self._finished:
            return
        logged = self._logged(trainer)
        result = self._result_in(logged)  # in the sanity check too, to find a misspelt name early
        if trainer.sanity_checking:
            return
        if trainer.is_global_zero:
            set_progress(share_done(trainer))
            nni.report_intermediate_result(result)
        if trainer.state.fn == "fit":
            self._result = result
            self.consider(trainer, logged, result)
        elif trainer.is_global_zero:  # only the first final result counts, and a fit may follow
            self._lone_result = result
            atexit.register(self._report_lone_validation)

    def on_fit_end(self, trainer: pl.Trainer, module: pl.LightningModule) -> None:
        if is_one_shot(module):
            return
        if self._result is None:
            raise InputError(f"training ended before any validation, so {self.metric} is unknown")
        self._result, self._finished = self.restore_best(module) or self._result, True
        if trainer.is_global_zero:
            nni.report_final_result(self._result)

    def state_dict(self) -> dict[str, Any]:
        return {"result": self._result}  # a run resumed after its last epoch validates no more

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._result = state["result"]

    def _logged(self, trainer: pl.Trainer) -> dict[str, float]:
        if trainer.world_size == 1:
            return numbers_logged(trainer)
        logged, refused = AllRows.of(trainer).read(trainer)
        for name in (self.metric, *self.others):
            if name in refused and not trainer.sanity_checking:
                raise InputError(refused[name])
        return dict.fromkeys(refused, math.nan) | logged

    def _result_in(self, logged: dict[str, float]) -> dict[str, float]:
        if self.metric not in logged:
            hint = suggest(self.metric, logged) if logged else "call self.log in validation_step"
            raise InputError(f"validation logs no metric {self.metric!r}; {hint}")
        shown = {name: logged[name] for name in (self.metric, *self.others) if name in logged}
        return {SCORE: shown[self.metric], **shown}

    def _report_lone_validation(self) -> None:
        """Called when no fit can follow: as an evaluator returns, or else as the process ends."""
        result, self._lone_result = self._lone_result, None
        if result is not None:
            nni.report_final_result(result)
