"""Hands an evaluator's trained model to its bundle, with what the loaders tell about it."""

import math
from typing import Any

import numpy as np
import pytorch_lightning as pl
from torch import Tensor

from trialyard.bundles.facts import Facts, remember
from trialyard.bundles.manifest import by_split
from trialyard.bundles.saving import keep_for_export
from trialyard.evaluators.loaders import Batches
from trialyard.evaluators.tasks import ClassificationTask, Task


def keep_model(trainer: pl.Trainer, task: Task, loaders: Any, result: dict[str, float]) -> None:
    seen, scores = task.outputs_and_targets(), None
    facts = Facts(task="classification" if isinstance(task, ClassificationTask) else "regression")
    if isinstance(task, ClassificationTask) and task.threshold is not None:
        facts.outputs = "probabilities" if task.threshold else "logits"
    if isinstance(loaders, Batches):
        facts.data = loaders.data
        if trainer.precision != "32-true":  # a bundle predicts in full precision
            seen = {}
    else:
        facts.example = task.example.detach().cpu() if isinstance(task.example, Tensor) else None
        facts.classes = _class_names(loaders) if isinstance(task, ClassificationTask) else None
        scores = by_split({name: value for name, value in result.items() if name != "default"})
    remember(task.model, facts)
    if math.isfinite(result["default"]):
        keep_for_export(task.model, seen, scores)


def _class_names(loader: Any) -> list[Any] | None:
    source = loader[0] if isinstance(loader, list) else loader
    while hasattr(source, "dataset"):  # through loaders and subsets
        source = source.dataset
    names = getattr(source, "classes", None)
    relabels = getattr(source, "target_transform", None) is not None
    return list(names) if isinstance(names, list | tuple | np.ndarray) and not relabels else None
