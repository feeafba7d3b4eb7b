"""Saves an evaluator's trained model as a bundle, with what the loaders tell about it."""

import contextlib
import math
from typing import Any

import numpy as np
import pytorch_lightning as pl
import torch
from nni.nas.evaluator.pytorch import ClassificationModule, Lightning, RegressionModule
from torch import Tensor

from trialyard.core.objective import SCORE
from trialyard.evaluators.loaders import Batches
from trialyard.evaluators.report import is_one_shot
from trialyard.evaluators.tasks import ClassificationTask, Task
from trialyard.models.bundles.manifest import by_split
from trialyard.models.bundles.networks.metadata import ModelInfo, attach_info
from trialyard.models.bundles.networks.saving import autosave_once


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
