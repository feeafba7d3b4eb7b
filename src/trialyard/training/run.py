"""The state of one training run: what an epoch changes, and what a checkpoint holds."""

import math
from collections.abc import Callable, Sequence
from pathlib import Path

import torch
from torch import Tensor, nn

from trialyard.data.augment import augment
from trialyard.data.splits import Data, identify
from trialyard.errors import InputError
from trialyard.networks.description import architecture_change
from trialyard.training.checkpoints import Checkpoint
from trialyard.training.dense import DenseStepper
from trialyard.training.device import (
    flushed_denormals,
    pick_device,
    prepare,
    random_state,
    set_random_state,
)
from trialyard.training.graphs import GraphStepper
from trialyard.training.metrics import evaluate
from trialyard.training.settings import Settings
from trialyard.training.steps import AutogradStepper, OptimizerState, Stepper

Watcher = Callable[[int, Tensor, Tensor, Tensor], None]  # given step, loss, outputs and targets

DIVERGENCE_CHECK_STEPS = 50  # reading a loss waits for the GPU, so it is not done every step
HOPELESS_CROSS_ENTROPY = 1000  # guessing scores a few units; once ReLUs die, it never overflows


class Run:
    def __init__(self, model: nn.Module, data: Data, settings: Settings) -> None:
        if settings.augment != "none" and len(data.shape) != 3:
            raise InputError(f"augment needs images, and {data.name} is a table")
        self.model, self.data, self.settings = model, data, settings
        self.device = pick_device(settings.device)
        prepare(model, self.device, example=next(data.train.batches(2))[0])
        self.train, self.validation = data.train.to(self.device), data.validation.to(self.device)
        self.stepper = choose_stepper(model, data, settings)
        self.optimizer_state: OptimizerState = {}
        self.generator = torch.Generator().manual_seed(settings.seed)  # order and augmentation
        self.history: list[dict[str, float]] = []  # the metrics of each finished epoch
        self.step = 0
        self.cut_short = False  # the latest epoch ended before its last batch

    @property
    def finished(self) -> bool:
        out_of_steps = self.step >= (self.settings.max_steps or math.inf)
        return len(self.history) >= self.settings.epochs or out_of_steps or self.diverged

    @property
    def diverged(self) -> bool:
        return bool(self.history) and math.isnan(self.history[-1]["default"])

    def learning_rate(self, epochs_done: int) -> float:
        if self.settings.schedule == "constant":
            return self.settings.lr
        return self.settings.lr * (1 + math.cos(math.pi * epochs_done / self.settings.epochs)) / 2

    def run_epoch(self, watchers: Sequence[Watcher]) -> dict[str, float]:
        with flushed_denormals():
            train_loss = self._train(watchers)
            # Taking the state may round it, so it is taken whether or not it will be saved.
            self.optimizer_state = self.stepper.state()
            scores = evaluate(self.model, self.validation, self.settings)
        metrics = {"default": scores.get("accuracy", scores["loss"]), "train_loss": train_loss}
        metrics |= {f"val_{name}": value for name, value in scores.items()}
        if self._exploded(train_loss) or not all(map(math.isfinite, metrics.values())):
            metrics = dict.fromkeys(metrics, math.nan)
        self.history.append(metrics)
        return metrics

    def _train(self, watchers: Sequence[Watcher]) -> float:
        """Go through the training set once, and return the mean loss of its examples."""
        settings, lr = self.settings, self.learning_rate(len(self.history))
        order = torch.randperm(len(self.train), generator=self.generator)
        if len(order) % settings.batch_size == 1 and _has_batch_norm(self.model):
            order = order[:-1]  # one example has no batch statistics
        self.model.train()
        total, seen = torch.zeros((), device=self.device), 0
        for inputs, targets in self.train.batches(settings.batch_size, order):
            if settings.augment != "none":
                inputs = augment(inputs, self.generator, flip=settings.augment == "shift_flip")
            loss, outputs = self.stepper(inputs, targets, lr)
            total.add_(loss, alpha=inputs.shape[0])
            seen += inputs.shape[0]
            self.step += 1
            for watcher in watchers:
                watcher(self.step, loss, outputs, targets)
            if self.step == settings.max_steps:
                break
            if self.step % DIVERGENCE_CHECK_STEPS == 0 and self._exploded(total.item() / seen):
                break
        self.cut_short = seen < len(order)
        return total.item() / seen

    def _exploded(self, train_loss: float) -> bool:
        return not train_loss < (HOPELESS_CROSS_ENTROPY if self.data.classes else math.inf)

    def checkpoint(self) -> Checkpoint:
        data = self.data
        return {
            "epoch": len(self.history),
            "step": self.step,
            "history": self.history,
            "model": self.model.state_dict(),
            "optimizer": self.optimizer_state,
            "lr": self.learning_rate(len(self.history) - 1),
            "random": {"batches": self.generator.get_state(), **random_state(self.device)},
            "settings": self.settings.model_dump(mode="json"),
            "data": {
                "shape": list(data.shape),
                "classes": list(data.classes),
                "id": identify(data),
            },
        }

    def restore(self, checkpoint: Checkpoint, path: Path) -> None:
        if difference := self._difference(checkpoint):
            raise InputError(f"cannot resume from {path}: {difference}; use another folder")
        self.model.load_state_dict(checkpoint["model"])
        self.stepper.restore(checkpoint["optimizer"])
        self.history, self.step = checkpoint["history"], checkpoint["step"]
        self.generator.set_state(checkpoint["random"]["batches"])
        set_random_state(checkpoint["random"], self.device)

    def _difference(self, checkpoint: Checkpoint) -> str | None:
        """Why this run cannot be the one that wrote `checkpoint`."""
        if change := architecture_change(checkpoint["model"], self.model.state_dict()):
            return change
        if (optimizer := checkpoint["settings"]["optimizer"]) != self.settings.optimizer:
            return f"the optimizer was {optimizer} and is {self.settings.optimizer}"
        then, now = checkpoint["data"], self.checkpoint()["data"]
        if (then["shape"], then["classes"]) != (now["shape"], now["classes"]):
            return "the data had other classes or another shape"
        if then.get("id", now["id"]) != now["id"]:  # the first files of version 1 have no id
            return f"the data was {then['id']} and is {now['id']}"
        return None


def choose_stepper(model: nn.Module, data: Data, settings: Settings) -> Stepper:
    if data.classes and DenseStepper.suits(model, settings):
        return DenseStepper(model, settings)
    if GraphStepper.suits(model, settings):
        return GraphStepper(model, settings)
    return AutogradStepper(model, settings)


def _has_batch_norm(model: nn.Module) -> bool:
    return any(isinstance(module, nn.BatchNorm1d | nn.BatchNorm2d) for module in model.modules())
