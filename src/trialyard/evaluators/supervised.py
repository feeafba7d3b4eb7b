"""Classification and Regression: Lightning evaluators for a user's own model and data."""

import inspect
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any, Self

import nni
import pytorch_lightning as pl
from nni.nas.evaluator.pytorch import Lightning, Trainer
from pytorch_lightning.callbacks import Checkpoint, ProgressBar
from pytorch_lightning.utilities.exceptions import MisconfigurationException
from pytorch_lightning.utilities.model_helpers import is_overridden
from torch import nn, optim

from trialyard.core.errors import InputError, suggest
from trialyard.core.text import say
from trialyard.data import load
from trialyard.evaluators.autosave import autosave_task_model
from trialyard.evaluators.callbacks import (
    LastEpoch,
    Progress,
    StepLines,
    lightning_silenced,
    validation_result,
)
from trialyard.evaluators.loaders import Batches, as_loaders, count_classes, identity_of
from trialyard.evaluators.packages import adopt
from trialyard.evaluators.report import Report
from trialyard.evaluators.tasks import ClassificationTask, RegressionTask, Task
from trialyard.evaluators.workers import results_relayed
from trialyard.training.device import pick_device, say_device, why_unusable
from trialyard.training.settings import Settings


class Supervised(Lightning):
    """What the two evaluators share. The first six arguments are in NNI's order."""

    optimize_mode: str | None  # of the class's usual metric, and on an evaluator, of its own

    def __init__(
        self,
        criterion: Any,
        learning_rate: float,
        weight_decay: float,
        optimizer: Callable[..., optim.Optimizer],
        train_dataloaders: Any,
        val_dataloaders: Any,
        *,
        train_dataloader: Any = None,  # NNI 2's name
        test_dataloaders: Any = None,
        datamodule: pl.LightningDataModule | None = None,
        batch_size: int = 64,
        metric: str | None = None,
        target: str | None = None,
        lr_scheduler: Callable[..., Any] | None = None,
        compile: bool = False,
        checkpoints: str | Path | None = None,
        export_onnx: bool = False,
        **trainer_options: Any,
    ) -> None:
        if not callable(optimizer):
            raise InputError(
                "optimizer must be a class, or a function of the parameters and lr, since each "
                f"model needs its own; got {type(optimizer).__name__} object"
            )
        train = train_dataloader if train_dataloaders is None else train_dataloaders
        self.train_dataloaders = as_loaders(train, batch_size, shuffle=True)
        self.val_dataloaders = as_loaders(val_dataloaders, batch_size)
        self.test_dataloaders = as_loaders(test_dataloaders, batch_size)
        self.datamodule = datamodule
        self.checkpoints = Path(checkpoints).expanduser() if checkpoints else None
        task = self._task(
            criterion=criterion,
            metric=metric,
            target=target,
            optimizer=optimizer,
            learning_rate=learning_rate,
            weight_decay=weight_decay,
            lr_scheduler=lr_scheduler,
            compile=compile,
            export_onnx=export_onnx,
        )
        progress = Progress()
        callbacks: list[pl.Callback] = [progress]
        if self.checkpoints:
            identity = identity_of(self.train_dataloaders, self.val_dataloaders)
            callbacks.append(LastEpoch(self.checkpoints, progress, identity))
        with lightning_silenced(), _as_input_errors():
            trainer = _trainer(trainer_options, callbacks)
            data = self.train_dataloaders, self.val_dataloaders
            super().__init__(task, trainer, *data, datamodule=datamodule)
        # A Report's final result comes first, so it is the one that a search ranks.
        reports = (one for one in self.trainer.callbacks if isinstance(one, Report))
        self.optimize_mode = task.optimize_mode = next(reports, task).optimize_mode

    def _task(self, **options: Any) -> Task:
        raise NotImplementedError

    @classmethod
    def from_settings(cls, settings: Settings, shuffle: bool = True, **overrides: Any) -> Self:
        """The evaluator that a trial script's flags describe, on its named data set or folder."""
        classifies = cls.optimize_mode == ClassificationTask.optimize_mode
        return cls(**{**arguments_for(settings, classifies, shuffle), **overrides})

    def evaluate(self, model: Any) -> dict[str, float]:
        """Train a module, or what a class or function returns. Report and return its scores."""
        self._check_validation_data()
        for callback in self.trainer.callbacks:
            if isinstance(callback, LastEpoch):
                self.fit_kwargs["ckpt_path"] = callback.find()
        [progress] = (one for one in self.trainer.callbacks if isinstance(one, Progress))
        progress.forget_best()
        progress.has_reported_all = False
        with lightning_silenced(), _as_input_errors():
            super().evaluate(model)
            trainer, task = self.trainer, self.module
            if progress.owes_validation:
                self._validate()
            if progress.restore_best(task):
                if trainer.is_global_zero:
                    say("going back to the weights of the best validation")
                progress.has_reported_all = True
                self._validate()
            result = validation_result(trainer, task)
            if not result:
                raise InputError("the validation data is empty")
            if self.test_dataloaders is not None:
                with results_relayed(trainer, task):
                    trainer.test(task, self.test_dataloaders, verbose=False)
                scores = task.result(trainer.callback_metrics, "test")
                result |= {f"test_{name}": value for name, value in scores.items()}
        if trainer.is_global_zero:
            autosave_task_model(trainer, task, self.val_dataloaders, result)
            nni.report_final_result(result)
        return result

    def fit(self, model: Any) -> dict[str, float]:
        return self.evaluate(model)

    def _validate(self) -> None:
        loaders = None if self.datamodule else self.val_dataloaders
        with results_relayed(self.trainer, self.module):
            self.trainer.validate(self.module, loaders, verbose=False, datamodule=self.datamodule)

    def _check_validation_data(self) -> None:
        if self.datamodule is not None:
            if not is_overridden("val_dataloader", self.datamodule):
                raise InputError(
                    "there is no validation data: give the datamodule a val_dataloader"
                )
        elif self.val_dataloaders is None:
            raise InputError("there is no validation data: pass val_dataloaders")
        elif hasattr(self.val_dataloaders, "__len__") and _is_empty(self.val_dataloaders):
            raise InputError("the validation data is empty")
        if not self.trainer.limit_val_batches:
            raise InputError("there is no validation data: limit_val_batches is 0")


@contextmanager
def _as_input_errors() -> Iterator[None]:
    """Lightning finds some wrong arguments only once it has the data."""
    try:
        yield
    except MisconfigurationException as error:
        raise InputError(" ".join(str(error).split())) from error


def _is_empty(loaders: Any) -> bool:
    try:
        return len(loaders) == 0
    except TypeError:  # a loader of a stream
        return False


def _trainer(options: dict[str, Any], ours: list[pl.Callback]) -> pl.Trainer:
    """A Trainer on one device that writes no file and draws no bar, unless `options` ask for it."""
    given = options.get("callbacks") or []
    callbacks = [*(given if isinstance(given, list) else [given]), *ours]
    callbacks.append(DeviceLine(str(options.get("accelerator", "auto"))))
    adopt(callbacks)
    has_folder = "default_root_dir" in options
    defaults = {
        "logger": has_folder,
        "enable_checkpointing": has_folder or any(isinstance(one, Checkpoint) for one in callbacks),
        "enable_progress_bar": any(isinstance(one, ProgressBar) for one in callbacks),
        "enable_model_summary": False,
        "devices": "auto" if "strategy" in options else 1,
    }
    try:
        return Trainer(
            **{**defaults, **options, **fallback_options(options), "callbacks": callbacks}
        )
    except TypeError as error:
        known = [*inspect.signature(pl.Trainer).parameters, "learning_rate", "val_dataloaders"]
        if unknown := [name for name in options if name not in known and repr(name) in str(error)]:
            raise InputError(
                f"unknown argument {unknown[0]!r}; {suggest(unknown[0], known)}"
            ) from error
        raise


@nni.trace
class Classification(Supervised):
    """Reports accuracy or `metric`, and the loss. Other arguments go to Lightning's Trainer."""

    optimize_mode = ClassificationTask.optimize_mode

    def __init__(
        self,
        criterion: Any = nn.CrossEntropyLoss,
        learning_rate: float = 0.001,
        weight_decay: float = 0.0,
        optimizer: Callable[..., optim.Optimizer] = optim.Adam,
        train_dataloaders: Any = None,
        val_dataloaders: Any = None,
        *,
        num_classes: int | None = None,
        **options: Any,
    ) -> None:
        self.num_classes = num_classes
        data = train_dataloaders, val_dataloaders
        super().__init__(criterion, learning_rate, weight_decay, optimizer, *data, **options)

    def _task(self, **options: Any) -> Task:
        found = count_classes(self.train_dataloaders, self.val_dataloaders, self.datamodule)
        return ClassificationTask(classes=self.num_classes or found, **options)


@nni.trace
class Regression(Supervised):
    """Reports MSE or `metric`, and MAE and R². Other arguments go to Lightning's Trainer."""

    optimize_mode = RegressionTask.optimize_mode

    def __init__(
        self,
        criterion: Any = nn.MSELoss,
        learning_rate: float = 0.001,
        weight_decay: float = 0.0,
        optimizer: Callable[..., optim.Optimizer] = optim.Adam,
        train_dataloaders: Any = None,
        val_dataloaders: Any = None,
        **options: Any,
    ) -> None:
        data = train_dataloaders, val_dataloaders
        super().__init__(criterion, learning_rate, weight_decay, optimizer, *data, **options)

    def _task(self, **options: Any) -> Task:
        return RegressionTask(**options)


# JOINED: A trial script's settings, as an evaluator's arguments.


def _cosine(optimizer: optim.Optimizer, epochs: int) -> dict[str, Any]:
    scheduler = optim.lr_scheduler.CosineAnnealingLR(optimizer, epochs)
    return {"scheduler": scheduler, "interval": "epoch"}


def arguments_for(settings: Settings, classifies: bool, shuffle: bool) -> dict[str, Any]:
    data = load(settings.dataset, size=settings.size)
    if bool(data.classes) != classifies:
        kind = "classes" if data.classes else "numbers"
        other = "Classification" if data.classes else "Regression"
        raise InputError(f"the targets of dataset {data.name!r} are {kind}; use {other}")
    if settings.augment != "none" and len(data.shape) != 3:
        raise InputError(f"dataset {data.name!r} is a table, and only images can be augmented")

    batches = partial(Batches, data.name, batch_size=settings.batch_size, size=settings.size)
    device = pick_device(settings.device)
    optimizers = {
        "sgd": partial(optim.SGD, momentum=settings.momentum),
        "adam": optim.Adam,
        "adamw": optim.AdamW,
    }
    cosine = partial(_cosine, epochs=settings.epochs)
    return {
        "train_dataloaders": batches("train", shuffle=shuffle, augmentation=settings.augment),
        "val_dataloaders": batches("validation"),
        "test_dataloaders": batches("test") if data.test else None,
        "optimizer": optimizers[settings.optimizer],
        "learning_rate": settings.lr,
        "weight_decay": settings.weight_decay,
        "lr_scheduler": cosine if settings.schedule == "cosine" else None,
        "compile": settings.compile,
        "checkpoints": settings.output,
        "max_epochs": settings.epochs,
        "max_steps": settings.max_steps or -1,
        # A NAS trial gets its own GPUs, so "auto" is settled there and not here.
        "accelerator": "auto" if settings.device == "auto" else device.type,
        "devices": [device.index] if device.index else 1,
        "precision": "bf16-mixed" if settings.precision == "bf16" else "32-true",
        "callbacks": [StepLines(settings.log_every)] if settings.log_every else [],
    }


# JOINED: The device of an evaluator's Trainer.


def fallback_options(options: dict[str, Any]) -> dict[str, Any]:
    """Lightning's `auto` takes a GPU that torch cannot use. These options pass over it."""
    # A strategy may fork, and the question starts CUDA.
    if options.get("accelerator", "auto") != "auto" or "strategy" in options or not why_unusable():
        return {}
    device = pick_device("auto")
    return {"accelerator": device.type} | ({"devices": [device.index]} if device.index else {})


class DeviceLine(pl.Callback):
    def __init__(self, asked: str) -> None:
        self.asked = asked

    def on_train_start(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        if trainer.is_global_zero:
            say_device(trainer.strategy.root_device, self.asked)
