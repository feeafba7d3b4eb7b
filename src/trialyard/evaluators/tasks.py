"""The Lightning modules of Classification and Regression: their losses, scores and checks."""

from typing import Any, ClassVar

import nni
import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional
from torchmetrics import R2Score

from trialyard.core import metrics
from trialyard.core.errors import InputError
from trialyard.evaluators.base_task import Rows, Task


def _mismatch(outputs: Tensor, targets: Tensor) -> InputError:
    return InputError(
        f"the model's outputs have shape {tuple(outputs.shape)}, "
        f"but the targets have shape {tuple(targets.shape)}"
    )


@nni.trace
class ClassificationTask(Task):
    """One output a class, or a single one for two classes."""

    optimize_mode = metrics.direction_of("accuracy").value
    usual: ClassVar = {"accuracy": "acc", "loss": "loss"}
    of_all_rows, rising = metrics.FOR_CLASSES[1:], "acc"
    kept_from_workers = (*Task.kept_from_workers, "threshold")

    def __init__(self, classes: int | None, **options: Any) -> None:
        super().__init__(**options)
        self.classes = classes
        self.threshold: float | None = None  # between the two classes of a single output
        loss = getattr(self.criterion, "func", self.criterion)  # of a partial
        self.needs_a_column_a_class = isinstance(loss, nn.CrossEntropyLoss | nn.NLLLoss) or (
            loss in (functional.cross_entropy, functional.nll_loss)
        )

    def align(self, outputs: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
        if outputs.numel() == targets.numel() == len(targets) and not self.needs_a_column_a_class:
            self._check_classes(targets, count=2, outputs=1)
            return outputs.reshape(-1), targets.reshape(-1).to(outputs.dtype)
        if outputs.ndim > 1 and outputs.shape == targets.shape and outputs.shape[1] > 1:
            return outputs, targets.to(outputs.dtype)  # class probabilities
        labels = targets.squeeze(1) if targets.shape[1:2] == (1,) else targets
        if outputs.ndim < 2 or labels.shape != outputs.shape[:1] + outputs.shape[2:]:
            raise _mismatch(outputs, targets)
        if labels.is_floating_point() and not labels.equal(labels.round()):
            raise InputError("the targets are not class numbers; use Regression")
        self._check_classes(labels, count=outputs.shape[1], outputs=outputs.shape[1])
        return outputs, labels.long()

    def _check_classes(self, labels: Tensor, count: int, outputs: int) -> None:
        if self.classes not in (None, count):
            hint = f"; pass num_classes={count} if that is meant" if count > self.classes else ""
            raise InputError(
                f"the model has {outputs} outputs, but the data has {self.classes} classes{hint}"
            )
        wrong = ((labels < 0) | (labels >= count)) & self._counted(labels)
        if wrong.any():
            raise InputError(
                f"the model has {outputs} outputs, but the data has label {int(labels[wrong][0])}"
            )

    def _counted(self, labels: Tensor) -> Tensor:
        return labels != getattr(self.criterion, "ignore_index", -100)

    def counted(self, outputs: Tensor, targets: Tensor) -> int:
        return len(targets) if targets.is_floating_point() else int(self._counted(targets).sum())

    def rows_of(self, outputs: Tensor, targets: Tensor) -> Rows:
        outputs, targets = outputs.cpu().double(), targets.cpu()
        is_binary_loss = isinstance(self.criterion, nn.BCELoss | nn.BCEWithLogitsLoss)
        if outputs.ndim > 2 or (outputs.ndim == 2 and is_binary_loss):
            raise InputError(f"metric {self.metric} needs one class for each example")
        if outputs.ndim == 1:
            positive = outputs if self.threshold else outputs.sigmoid()
            return (targets > 0.5).long().numpy(), torch.stack([1 - positive, positive], 1).numpy()
        labels = targets.argmax(1) if targets.shape == outputs.shape else targets
        counted = self._counted(labels)
        return labels[counted].numpy(), outputs[counted].numpy()

    def score_rows(self, actual: np.ndarray, outputs: np.ndarray) -> float:
        if not (outputs.min(initial=0) >= 0 and np.allclose(outputs.sum(1), 1, atol=0.01)):
            outputs = torch.from_numpy(outputs).softmax(1).numpy()  # they are logits
        return super().score_rows(actual, outputs)

    def scores(self, outputs: Tensor, targets: Tensor) -> dict[str, Tensor]:
        if outputs.ndim == 1:
            if self.threshold is None:
                # Any function may be the loss, so ask it: as a probability, 0 is a sure class 0
                # and costs nothing; as a logit, it is undecided.
                zeros = torch.zeros_like(outputs)
                self.threshold = 0 if self.criterion(zeros, zeros) > 1e-3 else 0.5
            accuracy = metrics.accuracy(targets > 0.5, outputs > self.threshold)
        else:
            labels = targets.argmax(1) if targets.shape == outputs.shape else targets
            counted = self._counted(labels).sum().clamp(min=1)
            accuracy = metrics.accuracy(labels, outputs.argmax(1), counted)
        # A diverged model's NaN would count as class 0, and that as a score.
        return {"acc": accuracy.masked_fill(outputs.isnan().any(), torch.nan)}


@nni.trace
class RegressionTask(Task):
    """One output a target."""

    optimize_mode = metrics.direction_of("mse").value
    usual: ClassVar = {"mse": "mse", "mae": "mae", "r2": "r2", "loss": "loss"}
    of_all_rows, rising = ("rmse",), "r2"

    def __init__(self, **options: Any) -> None:
        super().__init__(**options)
        self.r2: dict[str, Any] = {}  # by logged name; R² sums over batches and devices

    def align(self, outputs: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
        if outputs.squeeze().shape != targets.squeeze().shape:
            raise _mismatch(outputs, targets)
        outputs = torch.atleast_1d(outputs)
        return outputs, targets.reshape(outputs.shape).to(outputs.dtype)

    def scores(self, outputs: Tensor, targets: Tensor) -> dict[str, Tensor]:
        return {"mse": metrics.mse(targets, outputs), "mae": metrics.mae(targets, outputs)}

    def rows_of(self, outputs: Tensor, targets: Tensor) -> Rows:
        return targets.cpu().double().flatten().numpy(), outputs.cpu().double().reshape(
            -1, 1
        ).numpy()

    def score_batch(self, batch: Any, pattern: str) -> tuple[Tensor, Tensor]:
        outputs, targets = super().score_batch(batch, pattern)
        exact = torch.float32 if outputs.is_mps else torch.float64  # R² subtracts large sums
        name = pattern.format("r2")
        if name not in self.r2:
            self.r2[name] = R2Score().set_dtype(exact).to(outputs.device)
        self.r2[name].update(*(one.reshape(len(one), -1).to(exact) for one in (outputs, targets)))
        return outputs, targets

    def on_validation_epoch_end(self) -> None:
        super().on_validation_epoch_end()
        for name, metric in self.r2.items():
            self.record(name, metric.compute().float() if int(metric.total) > 1 else torch.nan)
        self.r2.clear()
