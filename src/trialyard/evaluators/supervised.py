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
from trialyard.evaluators.callbacks import (
    DeviceLine,
    LastEpoch,
    Progress,
    StepLines,
    autosave_task_model,
    lightning_silenced,
    validation_result,
)
from trialyard.evaluators.loaders import Batches, as_loaders, count_classes, identity_of
from trialyard.evaluators.packages import adopt
from trialyard.evaluators.report import Report, results_relayed
from trialyard.evaluators.tasks import ClassificationTask, RegressionTask, Task
from trialyard.training.device import pick_device, why_unusable
from trialyard.training.settings import Settings

PRECISIONS = {"fp32": "32-true", "bf16": "bf16-mixed"}  # as Lightning names them


class Supervised(Lightning):
    """The base of Classification and Regression. Its first six arguments are in NNI's order."""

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
            # Lightning's own precisions, which a plugin may also bring, are left to it.
            precision="fp32" if trainer_options.keys() & {"precision", "plugins"} else "auto",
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
        """Build the evaluator that a trial script's settings describe.

        Parameters
        ----------
        settings : Settings
            They name the data set, the optimiser, the number of epochs, the device and so on.
        shuffle : bool, default True
            Whether to shuffle the training examples in each epoch.
        **overrides
            Arguments of the evaluator, which replace those from `settings`.

        Returns
        -------
        Classification or Regression
            An instance of this class.

        Raises
        ------
        InputError
            If the data set's targets suit the other evaluator, if a table is to be augmented, or if
            the device is not available.

        Examples
        --------
        >>> from trialyard.evaluators import Regression
        >>> from trialyard.training import Settings
        >>> evaluator = Regression.from_settings(Settings(dataset="diabetes"), metric="mae")
        """
        classifies = cls.optimize_mode == ClassificationTask.optimize_mode
        return cls(**{**arguments_for(settings, classifies, shuffle), **overrides})

    def evaluate(self, model: Any) -> dict[str, float]:
        """Train a model, and report and return its scores.

        Each validation is an intermediate result. In a search, it is also written to TensorBoard,
        and the model is saved for `trialyard export`. The evaluator can be used again for another
        model.

        Parameters
        ----------
        model : torch.nn.Module or callable
            The network, which is trained in place, or a class or function that returns one.

        Returns
        -------
        dict of str to float
            The validation's metrics, with the score under ``"default"``, and the test's with the
            prefix ``test_``. They are those of the best validation if a ModelCheckpoint or
            EarlyStopping monitors one, and otherwise of the last.

        Raises
        ------
        InputError
            If there is no validation data, if the outputs do not fit the targets, if the model has
            training steps of its own, or if the checkpoint belongs to another run.
        """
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
        """Train a model, and report and return its scores. It is another name for `evaluate`."""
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
    """Raise Lightning's complaints as InputError. It finds some only once it has the data."""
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
    """Build a Trainer that by default uses one device, writes no file and draws no bar."""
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
    """An evaluator that trains a classifier with Lightning, and reports its accuracy.

    Parameters
    ----------
    criterion : class, module or function, default torch.nn.CrossEntropyLoss
        The loss. With a binary loss, one output serves two classes.
    learning_rate : float, default 0.001
        The optimiser's learning rate.
    weight_decay : float, default 0
        The optimiser's weight decay.
    optimizer : callable, default torch.optim.Adam
        A class, or a partial of one, that is given the parameters and ``lr``.
    train_dataloaders : DataLoader or Dataset, optional
        The training data, whose batches are pairs or dicts. Without it the model is only validated.
    val_dataloaders : DataLoader, Dataset or list of them
        The validation data. The first gives the score, the second ``accuracy_1`` and so on.
    num_classes : int, optional
        The number of classes, which is needed only if the data lacks some.
    test_dataloaders : DataLoader, Dataset or list of them, optional
        Data that is scored once, at the end.
    datamodule : LightningDataModule, optional
        The training and validation data, in place of loaders.
    batch_size : int, default 64
        The batch size for data that is given as a Dataset.
    metric : str, default "accuracy"
        The score, which also sets the direction: ``"accuracy"``, ``"balanced-accuracy"``, ``"f1"``,
        ``"mcc"``, ``"roc-auc"``, ``"average-precision"``, ``"log-loss"`` or ``"loss"``.
    target : str, optional
        The key of the targets in dict batches, if it is not ``label``, ``labels``, ``target``,
        ``targets`` or ``y``.
    lr_scheduler : callable, optional
        A function of the optimiser that returns a scheduler, or Lightning's dict for one.
    compile : bool, default False
        Train through `torch.compile`.
    checkpoints : str or Path, optional
        A folder to save each epoch to, and to resume from.
    export_onnx : bool, default False
        Write ``model.onnx`` for NNI's web UI.
    **options
        Arguments of Lightning's Trainer, such as `max_epochs` and `callbacks`. Without a
        `precision`, images train in bf16 where that is faster. Scores are always in float32.

    Raises
    ------
    InputError
        If an argument is unknown or wrong. It is a ValueError.

    Examples
    --------
    >>> from torch import nn
    >>> from torch.utils.data import TensorDataset
    >>> from trialyard.data import load
    >>> from trialyard.evaluators import Classification
    >>> data = load("digits")
    >>> evaluator = Classification(
    ...     train_dataloaders=TensorDataset(*data.train.tensors()),
    ...     val_dataloaders=TensorDataset(*data.validation.tensors()),
    ...     learning_rate=0.03,
    ...     max_epochs=3,
    ... )
    >>> result = evaluator.fit(nn.Sequential(nn.Flatten(), nn.Linear(64, 10)))
    >>> sorted(result)
    ['accuracy', 'default', 'loss']
    """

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
    """An evaluator that trains a regressor with Lightning, and reports its MSE, MAE and R².

    Parameters
    ----------
    criterion : class, module or function, default torch.nn.MSELoss
        The loss. Targets of shape (N,) are reshaped to outputs of shape (N, 1), never broadcast.
    learning_rate : float, default 0.001
        The optimiser's learning rate.
    weight_decay : float, default 0
        The optimiser's weight decay.
    optimizer : callable, default torch.optim.Adam
        A class, or a partial of one, that is given the parameters and ``lr``.
    train_dataloaders : DataLoader or Dataset, optional
        The training data, whose batches are pairs or dicts. Without it the model is only validated.
    val_dataloaders : DataLoader, Dataset or list of them
        The validation data. The first gives the score, the second ``mse_1`` and so on.
    metric : {"mse", "rmse", "mae", "r2", "loss"}, default "mse"
        The score, which also sets the direction.
    **options
        The other keyword arguments of `Classification`, except `num_classes`, and those of
        Lightning's Trainer.

    Raises
    ------
    InputError
        If an argument is unknown or wrong. It is a ValueError.

    Examples
    --------
    >>> from torch import nn
    >>> from torch.utils.data import TensorDataset
    >>> from trialyard.data import load
    >>> from trialyard.evaluators import Regression
    >>> data = load("diabetes")
    >>> evaluator = Regression(
    ...     train_dataloaders=TensorDataset(*data.train.tensors()),
    ...     val_dataloaders=TensorDataset(*data.validation.tensors()),
    ...     max_epochs=3,
    ... )
    >>> sorted(evaluator.fit(nn.Linear(10, 1)))
    ['default', 'loss', 'mae', 'mse', 'r2']
    """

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


def _cosine(optimizer: optim.Optimizer, epochs: int) -> dict[str, Any]:
    scheduler = optim.lr_scheduler.CosineAnnealingLR(optimizer, epochs)
    return {"scheduler": scheduler, "interval": "epoch"}


def arguments_for(settings: Settings, classifies: bool, shuffle: bool) -> dict[str, Any]:
    """Return the evaluator's arguments for a trial script's settings."""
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
        **({} if settings.precision == "auto" else {"precision": PRECISIONS[settings.precision]}),
        "callbacks": [StepLines(settings.log_every)] if settings.log_every else [],
    }


def fallback_options(options: dict[str, Any]) -> dict[str, Any]:
    """Return options that pass over an unusable GPU, which Lightning's `auto` would take."""
    # A strategy may fork, and the question starts CUDA.
    if options.get("accelerator", "auto") != "auto" or "strategy" in options or not why_unusable():
        return {}
    device = pick_device("auto")
    return {"accelerator": device.type} | ({"devices": [device.index]} if device.index else {})
