"""An evaluator's `last.ckpt`: Lightning's checkpoint, and what that lacks for an exact resume."""

import math
import warnings
from pathlib import Path
from typing import Any, cast

import pytorch_lightning as pl
from pytorch_lightning.plugins.io import TorchCheckpointIO

from trialyard.core.objective import SCORE
from trialyard.core.text import say
from trialyard.evaluators.loaders import Batches
from trialyard.evaluators.progress import Progress
from trialyard.models.bundles.networks.description import architecture_change
from trialyard.training.checkpoints import (
    EVALUATOR_FORMAT,
    VERSION,
    Checkpoint,
    cannot_resume,
    prepare_folder,
    read,
    say_resuming,
    write,
)
from trialyard.training.device import random_state, set_random_state


class LastEpoch(pl.callbacks.Checkpoint):
    """Saves each whole epoch, and goes on from it with this run's optimiser settings."""

    kept_from_workers = ("saved",)

    def __init__(self, folder: Path, progress: Progress, data: str | None) -> None:
        self.path, self.progress, self.data = folder / "last.ckpt", progress, data
        self.saved: Checkpoint | None = None
        self.losses: list[float] = []  # the validation loss that each epoch ended with
        self.monitored: list[float] = []  # and the metric that ReduceLROnPlateau watches
        self.to_restore: tuple[list[dict[str, Any]], int] | None = None

    def find(self) -> Path | None:
        """The file for Lightning to resume from."""
        prepare_folder(self.path.parent, self.path.name)
        self.saved, self.losses, self.to_restore = read(self.path, EVALUATOR_FORMAT), [], None
        self.monitored = []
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
        """Why this run cannot go on from `saved`."""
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
    """Lightning's own moves the file in from /tmp, which is not atomic across file systems."""

    def __init__(self, extras: Checkpoint) -> None:
        self.extras = extras

    def save_checkpoint(
        self, checkpoint: Checkpoint, path: Any, storage_options: Any = None
    ) -> None:
        write(Path(path), checkpoint | self.extras)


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
