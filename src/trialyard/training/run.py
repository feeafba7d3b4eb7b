"""The state of one training run: what an epoch changes, and what a checkpoint holds."""

import itertools
import math
from collections.abc import Callable, Sequence
from pathlib import Path

import torch
from torch import Tensor, nn

from trialyard.core.errors import InputError
from trialyard.core.objective import SCORE
from trialyard.data.splits import AUGMENTATIONS, Data, Split, data_identity
from trialyard.models.bundles.networks import scoring
from trialyard.models.bundles.networks.description import architecture_change
from trialyard.training.checkpoints import Checkpoint, cannot_resume
from trialyard.training.device import (
    choose_precision,
    flush_denormals,
    pick_device,
    prepare_model,
    random_state,
    set_random_state,
)
from trialyard.training.settings import Settings
from trialyard.training.steps import (
    AutogradStepper,
    DenseStepper,
    GraphStepper,
    Loop,
    OptimizerState,
    Stepper,
    make_optimizer,
)

# It is given the step's number, loss, outputs and targets.
StepCallback = Callable[[int, Tensor, Tensor, Tensor], None]

DIVERGENCE_CHECK_STEPS = 50  # reading a loss waits for the GPU, so it is not done every step
DIVERGED_CROSS_ENTROPY = 1000  # guessing scores a few units; once ReLUs die, it never overflows


class Run(Loop):
    """One training run of `fit`, with its model, data, optimiser state and history."""

    def __init__(self, model: nn.Module, data: Data, settings: Settings) -> None:
        if settings.augment != "none" and len(data.shape) != 3:
            raise InputError(f"augment needs images, and {data.name} is a table")
        self.model, self.data, self.asked = model, data, settings
        self.device = pick_device(settings.device)
        prepare_model(model, self.device, example=next(data.train.batches(2))[0])
        self.train, self.validation = data.train.to(self.device), data.validation.to(self.device)
        self.settings = self._settled()
        stepper = choose_stepper(model, data, self.settings)
        super().__init__(stepper, AUGMENTATIONS[settings.augment], settings.seed)
        self.weights = list(model.parameters())  # those that the stepper has
        self.optimizer_state: OptimizerState = {}
        self.history: list[dict[str, float]] = []  # the metrics of each finished epoch
        self.cut_short = False  # the latest epoch ended before its last batch

    def _settled(self, resumed: str | None = None) -> Settings:
        """Return the settings that were asked for, with the precision that `auto` stands for."""
        batch, _ = next(self.train.batches(self.asked.batch_size))
        classifies = bool(self.data.classes)
        precision = choose_precision(self.asked.precision, self.model, batch, classifies, resumed)
        return self.asked.model_copy(update={"precision": precision})

    @property
    def finished(self) -> bool:
        out_of_steps = self.step >= (self.settings.max_steps or math.inf)
        return len(self.history) >= self.settings.epochs or out_of_steps or self.diverged

    @property
    def diverged(self) -> bool:
        return bool(self.history) and math.isnan(self.history[-1][SCORE])

    def progress_after(self, epochs_done: int) -> float:
        """Return the share of the run that was done after that many finished epochs."""
        steps = self.step * epochs_done / len(self.history)
        return max(
            epochs_done / self.settings.epochs, steps / (self.settings.max_steps or math.inf)
        )

    def learning_rate(self, epochs_done: int) -> float:
        if self.settings.schedule == "constant":
            return self.settings.lr
        return self.settings.lr * (1 + math.cos(math.pi * epochs_done / self.settings.epochs)) / 2

    def run_epoch(self, callbacks: Sequence[StepCallback]) -> dict[str, float]:
        """Train for an epoch, validate, and return the metrics, which are NaN if it diverged."""
        with flush_denormals():
            self._sync_stepper()
            train_loss = self._train(callbacks)
            # Taking the state may round it, so it is taken whether or not it will be saved.
            self.optimizer_state = self.stepper.state()
            scores = scoring.epoch_scores(*self.predict(self.validation))
        metrics = {SCORE: scores.get("accuracy", scores["loss"]), "train_loss": train_loss}
        metrics |= {f"val_{name}": value for name, value in scores.items()}
        if self._exploded(train_loss) or not all(map(math.isfinite, metrics.values())):
            metrics = dict.fromkeys(metrics, math.nan)
        self.history.append(metrics)
        return metrics

    def predict(self, split: Split) -> scoring.Predictions:
        # Larger batches are faster, but of large images only the training size is known to fit.
        return scoring.predict_split(self.model.eval(), split, self.settings.batch_size)

    def _sync_stepper(self) -> None:
        """Follow what a script has done between epochs, such as freezing or replacing a layer."""
        before, self.weights = self.weights, list(self.model.parameters())
        is_same = list(map(id, before)) == list(map(id, self.weights))
        was_dense = isinstance(self.stepper, DenseStepper)  # which holds the weights' memory
        if not is_same or was_dense or _is_dense(self.model, self.data, self.settings):
            states = {before[number]: state for number, state in self.stepper.state().items()}
            self.stepper = choose_stepper(self.model, self.data, self.settings)
            self.stepper.restore(
                {number: states[one] for number, one in enumerate(self.weights) if one in states}
            )
        self.stepper.start_epoch()

    def _train(self, callbacks: Sequence[StepCallback]) -> float:
        """Go through the training set once, and return the mean loss of its examples."""
        settings, lr = self.settings, self.learning_rate(len(self.history))
        order = torch.randperm(len(self.train), generator=self.generator)
        if len(order) % settings.batch_size == 1 and _has_batch_norm(self.model):
            order = order[:-1]  # one example has no batch statistics
        self.model.train()
        total, seen = torch.zeros((), device=self.device), 0
        batches = self.train.batches(settings.batch_size, order)
        for loss, outputs, targets in self.steps(batches, itertools.repeat(lr)):
            total.add_(loss, alpha=targets.shape[0])
            seen += targets.shape[0]
            for callback in callbacks:
                callback(self.step, loss, outputs, targets)
            if self.step == settings.max_steps:
                break
            if self.step % DIVERGENCE_CHECK_STEPS == 0 and self._exploded(total.item() / seen):
                break
        self.cut_short = seen < len(order)
        return total.item() / seen

    def _exploded(self, train_loss: float) -> bool:
        return not train_loss < (DIVERGED_CROSS_ENTROPY if self.data.classes else math.inf)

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
                "id": data_identity(data),
            },
        }

    def restore(self, checkpoint: Checkpoint, path: Path) -> None:
        if difference := self._difference(checkpoint):
            raise cannot_resume(path, difference)
        self.model.load_state_dict(checkpoint["model"])
        self.settings = self._settled(resumed=checkpoint["settings"]["precision"])
        self.stepper = choose_stepper(self.model, self.data, self.settings)
        self.stepper.restore(checkpoint["optimizer"])
        self.history, self.step = checkpoint["history"], checkpoint["step"]
        self.generator.set_state(checkpoint["random"]["batches"])
        set_random_state(checkpoint["random"], self.device)

    def _difference(self, checkpoint: Checkpoint) -> str | None:
        """Return why this run cannot be the one that wrote `checkpoint`, if it cannot."""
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
    """Return the fastest stepper that supports the model and the settings."""
    if _is_dense(model, data, settings):
        return DenseStepper(model, settings)
    if GraphStepper.supports(model, settings):
        return GraphStepper(model, settings)
    forward = torch.compile(model) if settings.compile else model
    return AutogradStepper(forward, make_optimizer(model, settings), settings.precision)


def _is_dense(model: nn.Module, data: Data, settings: Settings) -> bool:
    return bool(data.classes) and DenseStepper.supports(model, settings)


def _has_batch_norm(model: nn.Module) -> bool:
    return any(isinstance(module, nn.BatchNorm1d | nn.BatchNorm2d) for module in model.modules())
