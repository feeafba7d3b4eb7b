"""What an evaluator says while it trains: results to NNI, and plain lines on stderr."""

import logging
import time
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import nni
import pytorch_lightning as pl

from trialyard.core.objective import SCORE
from trialyard.core.process import set_progress
from trialyard.core.text import say
from trialyard.evaluators.best import KeepsBest
from trialyard.evaluators.hooks.logged import numbers_logged
from trialyard.evaluators.hooks.progress import share_after, share_done
from trialyard.evaluators.report import is_one_shot
from trialyard.training.progress import say_epoch

Curve = list[tuple[int, dict[str, float]]]  # at which step each result was reported


def validation_result(trainer: pl.Trainer, task: Any) -> dict[str, float]:
    result = task.result(trainer.callback_metrics, "val")
    return {SCORE: next(iter(result.values())), **result} if result else {}


class Progress(KeepsBest):
    """Reports each validation, and remembers the step whose weights it scored."""

    kept_from_workers = (*KeepsBest.kept_from_workers, "owes_validation", "has_reported_all")

    def __init__(self) -> None:
        self.validated_step: int | None = None
        self.replayed_step: int | None = None
        self.curve: Curve = []
        self.started = time.perf_counter()
        self.owes_validation = False  # training ended between two validations
        self.has_reported_all = False  # so a further validation is no new point of the curve

    def on_fit_start(self, trainer: pl.Trainer, task: pl.LightningModule) -> None:
        self.validated_step = self.replayed_step = None
        self.curve, self.started = [], time.perf_counter()

    def on_fit_end(self, trainer: pl.Trainer, task: pl.LightningModule) -> None:
        self.owes_validation = self.validated_step != trainer.global_step
        self.has_reported_all = self.replayed_step == trainer.global_step

    def replay(self, trainer: pl.Trainer, curve: Curve, steps_per_epoch: float) -> None:
        """Report a resumed run's earlier validations again: NNI numbers them from the start."""
        self.curve = curve
        for step, result in curve:
            self.replayed_step = step
            if trainer.is_global_zero:
                set_progress(share_after(trainer, step / steps_per_epoch, step))
                nni.report_intermediate_result(result)

    def on_validation_end(self, trainer: pl.Trainer, task: pl.LightningModule) -> None:
        if trainer.sanity_checking or is_one_shot(task):
            return
        self.validated_step = trainer.global_step
        result = validation_result(trainer, task)
        if self.has_reported_all or self.validated_step == self.replayed_step:
            return
        self.consider(trainer, numbers_logged(trainer), result)
        if trainer.is_global_zero and result:
            self.curve.append((trainer.global_step, result))
            set_progress(share_done(trainer))
            nni.report_intermediate_result(result)
            self._say(trainer, result)

    def on_train_epoch_end(self, trainer: pl.Trainer, task: pl.LightningModule) -> None:
        if is_one_shot(task):
            self._say(trainer, {"train_loss": float(trainer.callback_metrics["train_loss"])})

    def _say(self, trainer: pl.Trainer, result: dict[str, float]) -> None:
        if trainer.progress_bar_callback is None and trainer.is_global_zero:
            epoch = trainer.current_epoch + (trainer.state.fn == "fit")
            now = time.perf_counter()
            say_epoch(epoch, max(epoch, trainer.max_epochs or 0), result, now - self.started)
            self.started = now


class StepLines(pl.Callback):
    """Prints the loss of every `every`th batch."""

    def __init__(self, every: int) -> None:
        self.every = every

    def on_train_batch_end(self, trainer: pl.Trainer, *_: Any) -> None:
        if trainer.global_step % self.every == 0 and trainer.is_global_zero:
            say(f"step {trainer.global_step}  loss {trainer.callback_metrics['train_loss']:.4f}")


@contextmanager
def lightning_silenced() -> Iterator[None]:
    """Without Lightning's banners and tips, or advice that does not apply to an evaluator."""
    loggers = [logging.getLogger(name) for name in ("pytorch_lightning", "lightning_fabric")]
    levels = [logger.level for logger in loggers]
    with warnings.catch_warnings():
        for noise in (
            "When using training service",  # a search checks this itself, and names the loader
            ".*does not have many workers",
            ".*LeafSpec",
            ".*is smaller than the logging interval",
            "Checkpoint directory .* exists",
            "Using `DistributedSampler` with the dataloaders",  # its padding is removed
        ):
            warnings.filterwarnings("ignore", noise)
        for logger in loggers:
            logger.setLevel(logging.WARNING)
        try:
            yield
        finally:
            for logger, level in zip(loggers, levels, strict=True):
                logger.setLevel(level)
