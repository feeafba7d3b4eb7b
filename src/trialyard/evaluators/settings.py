"""A trial script's settings, as an evaluator's arguments."""

from functools import partial
from typing import Any

from torch import optim

from trialyard.core.errors import InputError
from trialyard.data import load
from trialyard.evaluators.loaders import Batches
from trialyard.evaluators.progress import StepLines
from trialyard.training import Settings
from trialyard.training.device import pick_device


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
