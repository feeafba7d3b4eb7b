"""The callbacks of Classification and Regression: reports, progress, checkpoints and bundles."""

import contextlib
import logging
import math
import time
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, cast

import nni
import numpy as np
import pytorch_lightning as pl
import torch
from nni.nas.evaluator.pytorch import ClassificationModule, Lightning, RegressionModule
from pytorch_lightning.plugins.io import TorchCheckpointIO
from torch import Tensor

from trialyard.core.objective import SCORE
from trialyard.core.process import set_progress
from trialyard.core.text import say
from trialyard.evaluators.loaders import Batches
from trialyard.evaluators.report import KeepsBest, is_one_shot
from trialyard.evaluators.tasks import ClassificationTask, Task
from trialyard.evaluators.trainer_state import numbers_logged, share_after, share_done
from trialyard.models.bundles.manifest import by_split
from trialyard.models.bundles.networks.description import architecture_change
from trialyard.models.bundles.networks.metadata import ModelInfo, attach_info
from trialyard.models.bundles.networks.saving import autosave_once
from trialyard.training.checkpoints import (
    EVALUATOR_FORMAT,
    VERSION,
    Checkpoint,
    cannot_resume,
    prepare_folder,
    read_checkpoint,
    say_resuming,
    write_checkpoint,
)
from trialyard.training.curves import add_to_curves
from trialyard.training.device import random_state, say_device, set_random_state
from trialyard.training.fitting import say_epoch

Curve = list[tuple[int, dict[str, float]]]  # at which step each result was reported


def validation_result(trainer: pl.Trainer, task: Any) -> dict[str, float]:
    """Return the latest validation's metrics, with the first of them as the score."""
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
            add_to_curves(len(self.curve), result)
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


class DeviceLine(pl.Callback):
    """Prints the device and the precision, which the first batch settles."""

    def __init__(self, asked: str) -> None:
        self.asked = asked

    def on_train_start(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        self.is_due = trainer.is_global_zero

    def on_train_batch_end(self, trainer: pl.Trainer, *_: Any, **__: Any) -> None:
        if self.is_due:
            self.is_due = False
            say_device(trainer.strategy.root_device, self.asked, _precision(trainer))


class StepLines(pl.Callback):
    """Prints the loss of every `every`th batch."""

    def __init__(self, every: int) -> None:
        self.every = every

    def on_train_batch_end(self, trainer: pl.Trainer, *_: Any) -> None:
        if trainer.global_step % self.every == 0 and trainer.is_global_zero:
            say(f"step {trainer.global_step}  loss {trainer.callback_metrics['train_loss']:.4f}")


@contextmanager
def lightning_silenced() -> Iterator[None]:
    """Hide Lightning's banners and tips, and advice that does not apply to an evaluator."""
    loggers = [logging.getLogger(name) for name in ("pytorch_lightning", "lightning_fabric")]
    levels = [logger.level for logger in loggers]
    with warnings.catch_warnings():
        for noise in (
            "When using training service",  # a search checks this itself, and names the loader
            ".*does not have many workers",
            ".*LeafSpec",
            ".*is smaller than the logging interval",
            "Checkpoint directory .* exists",
            "The `srun` command is available",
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


class LastEpoch(pl.callbacks.Checkpoint):
    """Saves each whole epoch as `last.ckpt`, and resumes with this run's optimiser settings.

    The file is Lightning's checkpoint, with what that lacks for an exact resume.
    """

    kept_from_workers = ("saved",)

    def __init__(self, folder: Path, progress: Progress, data: str | None) -> None:
        self.path, self.progress, self.data = folder / "last.ckpt", progress, data
        self.saved: Checkpoint | None = None
        self.losses: list[float] = []  # the validation loss that each epoch ended with
        self.monitored: list[float] = []  # and the metric that ReduceLROnPlateau watches
        self.to_restore: tuple[list[dict[str, Any]], int] | None = None

    def find(self) -> Path | None:
        """Return the file for Lightning to resume from, if there is one."""
        prepare_folder(self.path.parent, self.path.name)
        self.saved = read_checkpoint(self.path, EVALUATOR_FORMAT)
        self.losses, self.monitored, self.to_restore = [], [], None
        if not self.saved:
            say(f"starting anew: no checkpoint in {self.path.parent}")
        return self.path if self.saved else None

    def setup(self, trainer: pl.Trainer, task: pl.LightningModule, stage: str) -> None:
        if not self.saved:
            return
        if change := architecture_change(self.saved["state_dict"], task.state_dict()):
            raise cannot_resume(self.path, change)
        if stage == "validate":
            say(f"scoring {self.path}")

    def on_fit_start(self, trainer: pl.Trainer, task: pl.LightningModule) -> None:
        saved, self.saved = self.saved, None
        if not saved:
            return
        if difference := self._difference(saved, trainer):
            raise cannot_resume(self.path, difference)
        cast(Any, task).settle_precision(resumed=saved.get("precision", "fp32"))
        say_resuming(self.path, saved["settings"], _settings(trainer))
        self.losses = saved["losses"]
        self.monitored = list(saved.get("monitored") or self.losses)  # the first files have none
        self.progress.replay(trainer, saved["curve"], saved["global_step"] / len(self.losses))
        _advance_schedule(trainer, self.monitored, saved["global_step"])
        set_random_state(saved["random"], trainer.strategy.root_device)
        trainer.fit_loop._combined_loader = None  # one that a schedule has opened drew too early
        # Lightning is about to load the old settings over these. And if it sees `max_steps`, it
        # takes the file for one from the middle of an epoch, and loses an epoch.
        groups = [dict(group) for group in trainer.optimizers[0].param_groups]
        self.to_restore = groups, trainer.max_steps
        trainer.fit_loop.epoch_loop.max_steps = -1

    def on_train_start(self, trainer: pl.Trainer, task: pl.LightningModule) -> None:
        if self.to_restore:
            groups, trainer.fit_loop.epoch_loop.max_steps = self.to_restore
            for group, settings in zip(trainer.optimizers[0].param_groups, groups, strict=True):
                group.update(settings)

    def on_train_epoch_end(self, trainer: pl.Trainer, task: pl.LightningModule) -> None:
        self.losses.append(float(trainer.callback_metrics.get("val_loss", math.inf)))
        monitor = next((one.monitor for one in trainer.lr_scheduler_configs), None) or "val_loss"
        self.monitored.append(float(trainer.callback_metrics.get(monitor, math.inf)))
        if not trainer.is_last_batch or math.isnan(self.losses[-1]):  # cut short, or diverged
            return
        extras = {
            "format": EVALUATOR_FORMAT,
            "version": VERSION,
            "data": self.data,
            "optimizer": type(trainer.optimizers[0]).__name__,
            "settings": _settings(trainer),
            "precision": _precision(trainer),
            "losses": self.losses,
            "monitored": self.monitored,
            "curve": self.progress.curve,
            "random": random_state(trainer.strategy.root_device),
            "lr_schedulers": [],  # a resume draws the schedule anew
        }
        strategy = trainer.strategy
        usual, strategy.checkpoint_io = strategy.checkpoint_io, _Writer(extras)
        try:
            trainer.save_checkpoint(self.path, weights_only=False)
        finally:
            strategy.checkpoint_io = usual

    def _difference(self, saved: Checkpoint, trainer: pl.Trainer) -> str | None:
        """Return why this run cannot go on from `saved`, if it cannot."""
        optimizer = type(trainer.optimizers[0]).__name__
        # The first files name only a data set of `from_settings`.
        is_named = isinstance(trainer.fit_loop.epoch_loop.val_loop._data_source.instance, Batches)
        data = saved["data"] or (None if is_named else self.data)
        metric = next(iter(cast(Any, trainer.lightning_module).reported))
        reported = [key for _, result in saved["curve"][:1] for key in result if key != SCORE]
        for name, then, now in (
            ("optimizer", saved["optimizer"], optimizer),
            ("data", data, self.data),
            ("metric", next(iter(reported), metric), metric),
        ):
            if then != now:
                return f"the {name} was {then or 'another'} and is {now or 'another'}"
        for unit, done, limit in (
            ("epoch", len(saved["losses"]), trainer.max_epochs),
            ("step", saved["global_step"], trainer.max_steps),
        ):
            if limit is not None and 0 <= limit < done:
                return f"it is from {unit} {done}, and this run ends with {unit} {limit}"
        return None


class _Writer(TorchCheckpointIO):
    """Writes a checkpoint atomically. Lightning moves it in from /tmp, across file systems."""

    def __init__(self, extras: Checkpoint) -> None:
        self.extras = extras

    def save_checkpoint(
        self, checkpoint: Checkpoint, path: Any, storage_options: Any = None
    ) -> None:
        write_checkpoint(Path(path), checkpoint | self.extras)


def _precision(trainer: pl.Trainer) -> str:
    """Return the precision of training, be it the evaluator's choice or the Trainer's."""
    module = trainer.lightning_module
    own = getattr(getattr(module, "training_module", module), "precision", "fp32")
    return "bf16" if own == "bf16" or trainer.precision.startswith("bf16") else "fp32"


def _settings(trainer: pl.Trainer) -> dict[str, float]:
    given = trainer.optimizers[0].defaults
    return {key: float(given[key]) for key in ("lr", "momentum", "weight_decay") if key in given}


def _advance_schedule(trainer: pl.Trainer, monitored: list[float], steps: int) -> None:
    with warnings.catch_warnings(action="ignore"):  # that the optimiser has not stepped yet
        for config in trainer.lr_scheduler_configs:
            scheduler: Any = config.scheduler
            points: list[Any] = [None] * steps if config.interval == "step" else monitored
            for value in points[config.frequency - 1 :: config.frequency]:
                scheduler.step(*([value] if config.reduce_on_plateau else []))


def autosave_task_model(
    trainer: pl.Trainer, task: Task, loaders: Any, result: dict[str, float]
) -> None:
    """Save the model that Classification or Regression has just trained and scored."""
    predictions, scores = task.outputs_and_targets(), None
    info = ModelInfo(
        task="classification" if isinstance(task, ClassificationTask) else "regression"
    )
    if isinstance(task, ClassificationTask) and task.threshold is not None:
        info.outputs = "probabilities" if task.threshold else "logits"
    if isinstance(loaders, Batches):
        info.data = loaders.data
        if not trainer.precision.endswith(
            ("32-true", "mixed")
        ):  # a bundle predicts in full precision
            predictions = {}
    else:
        info.example = task.example.detach().cpu() if isinstance(task.example, Tensor) else None
        info.classes = _class_names(loaders) if isinstance(task, ClassificationTask) else None
        scores = by_split({name: value for name, value in result.items() if name != SCORE})
    attach_info(task.model, info)
    if math.isfinite(result[SCORE]):
        autosave_once(task.model, predictions, scores)


def autosave_foreign_model(evaluator: Lightning) -> None:
    """Save the model of one of NNI's own evaluators, or of a user's LightningModule."""
    module, trainer = evaluator.module, evaluator.trainer
    if is_one_shot(module) or not trainer.is_global_zero:
        return
    used = trainer.val_dataloaders, trainer.train_dataloader
    given = evaluator.val_dataloaders, evaluator.train_dataloaders  # if only workers have used them
    loaders = next((one for one in (*used, *given) if one is not None), None)
    inputs, targets = _first_pair(loaders)
    info = ModelInfo(example=inputs)
    has_labels = targets is not None and not targets.is_floating_point()
    if isinstance(module, RegressionModule.__wrapped__):
        info.task = "regression"
    elif has_labels or isinstance(module, ClassificationModule.__wrapped__):
        info.task, info.classes = "classification", _class_names(loaders)
    else:
        info.task = "regression"  # so that its outputs are passed on as they are
    attach_info(module.model, info)
    autosave_once(module.model, {})


def _first_pair(loaders: Any) -> tuple[Tensor, Tensor] | tuple[None, None]:
    batch = None
    # A user's loader may raise anything, and that must not fail a trial that has its result.
    with contextlib.suppress(Exception), torch.random.fork_rng(devices=[]):
        batch = next(iter(loaders[0] if isinstance(loaders, list) else loaders))
    match batch:
        case [Tensor() as inputs, Tensor() as targets]:
            return inputs.cpu(), targets
    return None, None


def _class_names(loader: Any) -> list[Any] | None:
    source = loader[0] if isinstance(loader, list) else loader
    while hasattr(source, "dataset"):  # through loaders and subsets
        source = source.dataset
    names = getattr(source, "classes", None)
    relabels = getattr(source, "target_transform", None) is not None
    return list(names) if isinstance(names, list | tuple | np.ndarray) and not relabels else None
