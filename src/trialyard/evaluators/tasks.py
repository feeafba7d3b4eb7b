"""The Lightning modules of Classification and Regression: their steps, scores and checks."""

import contextlib
import inspect
import os
import warnings
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, ClassVar

import nni
import numpy as np
import torch
from nni.nas.evaluator.pytorch import LightningModule
from torch import Tensor, nn
from torch.nn import functional
from torchmetrics import R2Score

from trialyard.core import metrics
from trialyard.core.errors import InputError, one_of
from trialyard.core.objective import Direction
from trialyard.evaluators.loaders import is_sharded, row_weight, shard_loaders, unpack
from trialyard.evaluators.ranks import gather
from trialyard.evaluators.report import is_one_shot
from trialyard.evaluators.schedules import schedule_for
from trialyard.models.bundles.networks.metadata import full_precision, unwrap_model
from trialyard.training.device import autocast, choose_precision

MAX_KEPT_OUTPUTS = 1000  # whole images, as in segmentation, would fill the memory

Rows = tuple[np.ndarray, np.ndarray]  # targets, and a row of outputs for each


class Task(LightningModule):
    """The base of both modules. It logs `train_`, `val_` and `test_` metrics, by loader."""

    usual: ClassVar[dict[str, str]]  # a result's keys -> what they are logged as
    of_all_rows: ClassVar[tuple[str, ...]]  # the other metrics, which are no mean over batches
    rising: ClassVar[str]  # the usual one that is to be maximised
    kept_from_workers: ClassVar[tuple[str, ...]] = (
        "example",
        "predictions",
        "export_onnx",
        "precision",
    )

    def __init__(
        self,
        criterion: Any,
        optimizer: Callable[..., torch.optim.Optimizer],
        learning_rate: float,
        weight_decay: float,
        lr_scheduler: Callable[..., Any] | None,
        compile: bool,
        export_onnx: bool,
        metric: str | None = None,
        target: str | None = None,
        precision: str = "fp32",
    ) -> None:
        super().__init__()
        known = [*self.usual, *self.of_all_rows]
        self.metric = one_of("metric", metric and str(metric), known) or known[0]
        key = self.metric.replace("-", "_")
        self.reported = {key: self.usual.get(key, key)} | self.usual  # the score first
        self.rises = (
            self.metric != "loss" and metrics.direction_of(self.metric) is Direction.MAXIMIZE
        )
        self.optimize_mode: str | None = "maximize" if self.rises else "minimize"
        self.target = target
        self.precision = precision  # of the model's forward pass in training, perhaps still `auto`
        self.rows: dict[str, list[Rows]] = {}  # for a metric of all rows, by its logged name
        self.criterion = criterion() if isinstance(criterion, type) else criterion
        self.make_optimizer, self.make_scheduler = optimizer, lr_scheduler
        self.learning_rate, self.weight_decay = learning_rate, weight_decay
        self.compiles, self.export_onnx = compile, export_onnx
        # For the model's bundle: some inputs, and the latest outputs and targets by stage.
        self.example: Any = None
        self.predictions: dict[str, list[tuple[Tensor, Tensor]]] = {}

    def align(self, outputs: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
        """Return the outputs and targets as the loss needs them, or refuse a mismatch."""
        raise NotImplementedError

    def scores(self, outputs: Tensor, targets: Tensor) -> dict[str, Tensor]:
        """Return the metrics that are means over a batch."""
        raise NotImplementedError

    def rows_of(self, outputs: Tensor, targets: Tensor) -> Rows:
        """Return what the metrics of all rows need to keep of a batch."""
        raise NotImplementedError

    def score_rows(self, y_true: np.ndarray, outputs: np.ndarray) -> float:
        return metrics.score(self.metric, y_true, outputs, positive=1)

    def counted(self, outputs: Tensor, targets: Tensor) -> int:
        """Return a batch's weight in the means."""
        return len(targets)

    def set_model(self, model: Any) -> None:
        super().set_model(model)
        refuse_own_training(self.model)
        self.model.train()  # Lightning keeps the mode that it finds
        if self.compiles:
            self.model.compile()

    def setup(self, stage: str) -> None:
        shard_loaders(self.trainer)

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return self.model(*args, **kwargs)

    def training_step(self, batch: Any, batch_idx: int) -> Tensor:
        if self.precision == "auto":
            self.settle_precision(batch)
        return self.step(batch, "train_{}")[0]

    def settle_precision(self, batch: Any = None, resumed: str | None = None) -> None:
        """Replace the precision `auto`, by the first batch or by the checkpoint of a resume."""
        if is_one_shot(self.trainer.lightning_module):  # its batches do not all go one way
            resumed = "fp32"
        inputs = None if resumed else next(iter(unpack(batch, self.model, self.target).args), None)
        classifies = isinstance(self, ClassificationTask)
        self.precision = choose_precision(self.precision, self.model, inputs, classifies, resumed)

    def validation_step(self, batch: Any, batch_idx: int, dataloader_idx: int = 0) -> None:
        with full_precision(), autocast(self.device, "fp32"):
            self.score_batch(batch, _pattern("val", dataloader_idx))
        if batch_idx == dataloader_idx == 0:
            self.example = next(iter(unpack(batch, self.model, self.target).args), None)
        if self.export_onnx and self.trainer.is_global_zero:
            self.export_onnx = False
            self._write_onnx(self.example)

    def test_step(self, batch: Any, batch_idx: int, dataloader_idx: int = 0) -> None:
        with full_precision(), autocast(self.device, "fp32"):
            self.score_batch(batch, _pattern("test", dataloader_idx))

    def score_batch(self, batch: Any, pattern: str) -> tuple[Tensor, Tensor]:
        _, outputs, targets = self.step(batch, pattern)
        if self.metric in self.of_all_rows:
            name = pattern.format(next(iter(self.reported)))
            self.rows.setdefault(name, []).append(self.rows_of(outputs, targets))
        return outputs, targets

    def step(self, batch: Any, pattern: str) -> tuple[Tensor, Tensor, Tensor]:
        args, kwargs, targets = unpack(batch, self.model, self.target)
        in_bf16 = self.precision == "bf16" and pattern.startswith("train")
        with autocast(self.device, "bf16") if in_bf16 else contextlib.nullcontext():
            outputs = self(*args, **kwargs)
        if isinstance(outputs, Mapping):  # as the models of `transformers` return
            outputs = outputs.get("logits", outputs)
        if not isinstance(outputs, Tensor):
            raise InputError(f"the model must return a tensor, got {type(outputs).__name__}")
        if outputs.element_size() < 4:  # half precision would round the targets
            outputs = outputs.float()
        outputs, targets = self.align(outputs, targets)
        loss = self.criterion(outputs, targets)
        weight = row_weight(self.trainer, self.counted(outputs, targets))
        for name, value in {"loss": loss, **self.scores(outputs.detach(), targets)}.items():
            self.record(pattern.format(name), value, batch_size=weight)
        if pattern in self.predictions and outputs.shape[1:].numel() <= MAX_KEPT_OUTPUTS:
            self.predictions[pattern].append((outputs, targets))
        return loss, outputs, targets

    def on_validation_epoch_start(self) -> None:
        self.predictions[_pattern("val", 0)] = []

    def on_test_epoch_start(self) -> None:
        self.predictions[_pattern("test", 0)] = []

    def on_validation_epoch_end(self) -> None:
        for name, batches in self.rows.items():
            if self.trainer.world_size > 1:  # if each has all rows, their copies change no metric
                batches = [batch for shard in gather(batches) for batch in shard]
            self.record(name, self.score_rows(*map(np.concatenate, zip(*batches, strict=True))))
        self.rows.clear()

    def on_test_epoch_end(self) -> None:
        self.on_validation_epoch_end()

    def on_fit_end(self) -> None:
        self._gather_predictions("val", self.trainer.val_dataloaders)

    def on_validation_end(self) -> None:
        if self.trainer.state.fn != "fit":
            self._gather_predictions("val", self.trainer.val_dataloaders)

    def on_test_end(self) -> None:
        self._gather_predictions("test", self.trainer.test_dataloaders)

    def _gather_predictions(self, stage: str, loaders: Any) -> None:
        pattern = _pattern(stage, 0)
        if pattern in self.predictions and self.trainer.world_size > 1 and is_sharded(loaders):
            own = [(outputs.cpu(), targets.cpu()) for outputs, targets in self.predictions[pattern]]
            self.predictions[pattern] = [pair for shard in gather(own) for pair in shard]

    def outputs_and_targets(self) -> dict[str, tuple[Tensor, Tensor]]:
        """Return those of the latest validation and test, if their batches can be joined."""
        joined = {}
        for split, stage in (("validation", "val"), ("test", "test")):
            pairs = self.predictions.get(_pattern(stage, 0), [])
            if len({(outputs.shape[1:], targets.shape[1:]) for outputs, targets in pairs}) == 1:
                outputs, targets = zip(*pairs, strict=True)
                joined[split] = torch.cat(outputs), torch.cat(targets)
        return joined

    def record(self, name: str, value: Any, **options: Any) -> None:
        shared = not name.startswith("train_")
        self.log(name, value, prog_bar=True, sync_dist=shared, add_dataloader_idx=False, **options)

    def configure_optimizers(self) -> Any:
        options = {"lr": self.learning_rate}
        if self.weight_decay or "weight_decay" in inspect.signature(self.make_optimizer).parameters:
            options["weight_decay"] = self.weight_decay
        options |= getattr(self.make_optimizer, "keywords", {})  # a partial's own values win
        optimizer = self.make_optimizer(self.parameters(), **options)
        if self.make_scheduler is None:
            return optimizer
        maximized = next(iter(self.reported.values())) if self.rises else self.rising
        schedule = schedule_for(self.make_scheduler, optimizer, self.trainer, f"val_{maximized}")
        return {"optimizer": optimizer, "lr_scheduler": schedule}

    def result(self, logged: Mapping[str, Tensor], stage: str) -> dict[str, float]:
        """Return what one stage logged, under the keys that are reported."""
        result, index = {}, 0
        while _pattern(stage, index).format("loss") in logged:
            for key, name in self.reported.items():
                value = float(logged[_pattern(stage, index).format(name)])
                result[f"{key}_{index}" if index else key] = value
            index += 1
        return result

    def _write_onnx(self, inputs: Tensor | None) -> None:
        """Write the file for the "Visualization" button of NNI's web UI."""
        try:
            self.to_onnx(Path(os.environ.get("NNI_OUTPUT_DIR", "."), "model.onnx"), inputs)
        except (RuntimeError, ValueError) as error:  # the latter without a single input
            warnings.warn(f"model.onnx was not written: {error}", stacklevel=1)


def refuse_own_training(model: nn.Module) -> None:
    """Refuse a LightningModule with steps of its own, which an evaluator would ignore."""
    model = unwrap_model(model)
    bases = [kind for kind in type(model).__mro__ if kind.__name__ == "LightningModule"]
    own = [
        name
        for name in ("training_step", "configure_optimizers", "validation_step")
        if bases and all(getattr(type(model), name) is not getattr(one, name) for one in bases)
    ]
    if own:
        raise InputError(
            f"{type(model).__name__} has its own {' and '.join(own)}, which this evaluator would "
            "ignore; train it with a Trainer and the callback trialyard.evaluators.Report, or "
            "pass only the network"
        )


def _pattern(stage: str, loader: int) -> str:
    return f"{stage}_{{}}_{loader}" if loader else f"{stage}_{{}}"


def _shape_error(outputs: Tensor, targets: Tensor) -> InputError:
    return InputError(
        f"the model's outputs have shape {tuple(outputs.shape)}, "
        f"but the targets have shape {tuple(targets.shape)}"
    )


@nni.trace
class ClassificationTask(Task):
    """Trains a model that has one output for each class, or a single one for two classes."""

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
            raise _shape_error(outputs, targets)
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

    def score_rows(self, y_true: np.ndarray, outputs: np.ndarray) -> float:
        if not (outputs.min(initial=0) >= 0 and np.allclose(outputs.sum(1), 1, atol=0.01)):
            outputs = torch.from_numpy(outputs).softmax(1).numpy()  # they are logits
        return super().score_rows(y_true, outputs)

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
    """Trains a model that has one output for each target."""

    optimize_mode = metrics.direction_of("mse").value
    usual: ClassVar = {"mse": "mse", "mae": "mae", "r2": "r2", "loss": "loss"}
    of_all_rows, rising = ("rmse",), "r2"

    def __init__(self, **options: Any) -> None:
        super().__init__(**options)
        self.r2: dict[str, Any] = {}  # by logged name; R² sums over batches and devices

    def align(self, outputs: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
        if outputs.squeeze().shape != targets.squeeze().shape:
            raise _shape_error(outputs, targets)
        outputs = torch.atleast_1d(outputs)
        return outputs, targets.reshape(outputs.shape).to(outputs.dtype)

    def scores(self, outputs: Tensor, targets: Tensor) -> dict[str, Tensor]:
        return {"mse": metrics.mse(targets, outputs), "mae": metrics.mae(targets, outputs)}

    def rows_of(self, outputs: Tensor, targets: Tensor) -> Rows:
        outputs, targets = outputs.cpu().double(), targets.cpu().double()
        return targets.flatten().numpy(), outputs.reshape(-1, 1).numpy()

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
