"""Runs a network on a split, and scores its outputs as `trialyard.core.metrics` defines."""

import math
import sys
from collections.abc import Callable
from functools import partial

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from trialyard.core import metrics
from trialyard.data.splits import Split
from trialyard.models.bundles.manifest import CONSTANT, Manifest
from trialyard.models.bundles.networks.metadata import as_input_of, full_precision
from trialyard.models.bundles.networks.runtime import as_numpy, batch_size, decode_outputs

Predictions = tuple[Tensor, Tensor]  # a model's outputs, and the targets

Scorer = Callable[[np.ndarray], float]  # from a mask of the examples to their score


@torch.no_grad()
@full_precision()
def predict_split(model: nn.Module, split: Split, min_batch_size: int = 4) -> Predictions:
    """Return the model's outputs on a split, computed in full precision, and the targets."""
    batches = split.batches(batch_size(split.shape, min_batch_size))
    return torch.cat([model(as_input_of(model, inputs)) for inputs, _ in batches]), split.targets


def loss_of(outputs: Tensor, targets: Tensor, smoothing: float = 0) -> Tensor:
    """Return the cross-entropy for integer targets, and the mean squared error for floats."""
    if targets.is_floating_point():
        return functional.mse_loss(outputs, targets.to(outputs.dtype))
    return functional.cross_entropy(outputs, targets, label_smoothing=smoothing)


def top_k(outputs: Tensor, targets: Tensor, k: int) -> float:
    """Return the share of examples whose class is among the `k` highest outputs."""
    highest = outputs.topk(min(k, outputs.shape[1])).indices
    return float(metrics.accuracy(targets.cpu().numpy()[:, None], highest.cpu().numpy()))


def epoch_scores(outputs: Tensor, targets: Tensor) -> dict[str, float]:
    """Return what `fit` reports: the loss, and for classes the top-1 and top-5 accuracy."""
    scores = {"loss": loss_of(outputs, targets.to(outputs.device)).item()}
    if not targets.is_floating_point():
        scores |= {"accuracy": top_k(outputs, targets, 1), "top5": top_k(outputs, targets, 5)}
    return scores


def search_scores(predictions: Predictions, metric: str) -> dict[str, float]:
    """Return what an image trial reports: `metric` and the usual ones, or NaN if it diverged."""
    if predictions[1].is_floating_point():
        outputs, numbers = (
            predictions[0].cpu().double().numpy(),
            predictions[1].cpu().double().flatten().numpy(),
        )
        found = {name: metrics.score(name, numbers, outputs, 0) for name in metrics.FOR_NUMBERS}
        return found | {"loss": found["rmse"] ** 2}
    logits, y_true = predictions[0].cpu().double(), predictions[1].cpu().numpy()
    y_pred, loss = logits.argmax(1).numpy(), metrics.log_loss(y_true, logits.log_softmax(1).numpy())
    known = {
        "accuracy": lambda: float(metrics.accuracy(y_true, y_pred)),
        "balanced-accuracy": lambda: metrics.balanced_accuracy(y_true, y_pred),
        "f1": lambda: metrics.f1(y_true, y_pred, np.union1d(y_true, y_pred)),
        "log-loss": lambda: loss,
    }
    scores = {metric: known[metric](), "accuracy": known["accuracy"](), "loss": loss}
    return scores if math.isfinite(loss) else dict.fromkeys(scores, math.nan)


def bundle_scores(predictions: Predictions, manifest: Manifest) -> dict[str, float | None]:
    """Return the scores for a manifest, decoding the outputs as a loaded bundle does."""
    values, targets = (
        decode_outputs(as_numpy(predictions[0]), manifest).astype(float),
        predictions[1].cpu(),
    )
    if manifest.classes:
        labels = targets.long().flatten().numpy()
        loss = metrics.log_loss(labels, np.log(values.clip(sys.float_info.min)))
        return {"accuracy": float(metrics.accuracy(labels, values.argmax(1))), "loss": loss}
    y_true = targets.double().reshape(values.shape).numpy()
    measures = {"mse": metrics.mse, "mae": metrics.mae, "r2": metrics.r2}
    with np.errstate(all="ignore"):  # a diverged model's outputs overflow
        scores = {name: float(measure(y_true, values)) for name, measure in measures.items()}
    return {"rmse": math.sqrt(scores["mse"]), **scores}


def actual_and_predicted(predictions: Predictions, manifest: Manifest) -> Predictions:
    """Return the targets and the predictions, as class indices or as numbers."""
    values, targets = (
        torch.from_numpy(decode_outputs(as_numpy(predictions[0]), manifest)),
        predictions[1].cpu(),
    )
    if not manifest.classes:
        return targets.double(), values
    labels = targets.argmax(1) if targets.shape == values.shape else targets.flatten().round()
    counted = (labels >= 0) & (labels < len(manifest.classes))  # a loss may ignore some labels
    return labels[counted], values.argmax(1)[counted]


def add_intervals_and_baseline(
    manifest: Manifest,
    split: str,
    values: np.ndarray,
    y_true: np.ndarray,
    y_train: np.ndarray,
    clusters: np.ndarray | None,
) -> None:
    """Add confidence intervals and a constant guess's scores to a split's scores.

    `values` are the model's probabilities or numbers. Examples that share a number in `clusters`
    are not independent.
    """
    manifest.examples[split], classes = len(values), len(manifest.classes)
    if y_true.size != len(values) or not np.isfinite(values).all():
        return  # several numbers for each example, or a model that diverged
    y_true, y_train = (x.ravel().astype(int if classes else float) for x in (y_true, y_train))
    clusters = np.arange(len(y_true)) if clusters is None else clusters
    scores, intervals, constant = manifest.scores[split], {}, dict[str, float | None]()
    for name, (metric, scorer) in _scorers(manifest, values, y_true).items():
        scores.setdefault(name, scorer(clusters >= 0))
        if interval := metrics.interval(metric, scorer, clusters):
            intervals[name] = interval
        guessed = metrics.constant_score(metric, y_true, classes, None, learnt_from=y_train)
        constant[name] = guessed if math.isfinite(guessed) else None
    manifest.intervals[split] = intervals
    manifest.baselines.setdefault(CONSTANT, {})[split] = constant


def _scorers(
    manifest: Manifest, values: np.ndarray, y_true: np.ndarray
) -> dict[str, tuple[str, Scorer]]:
    """Return the metric and the scoring function for each score's name in the manifest."""
    if not manifest.classes:

        def regression_score(metric: str, mask: np.ndarray) -> float:
            return metrics.score(metric, y_true[mask], values[mask].astype(float), None)

        return {name: (name, partial(regression_score, name)) for name in metrics.FOR_NUMBERS}
    # With many classes, going through all probabilities for each part would take seconds.
    y_pred, losses = values.argmax(1), -np.log(values[np.arange(len(y_true)), y_true].clip(1e-15))

    def decision_score(metric: str, mask: np.ndarray) -> float:
        counts = metrics.confusion(y_true[mask], y_pred[mask])
        return metrics.score_from_confusion(metric, counts, np.unique(y_true[mask]))

    scorers: dict[str, tuple[str, Scorer]] = {
        "accuracy": ("accuracy", lambda mask: float((y_pred == y_true)[mask].mean())),
        "loss": ("log-loss", lambda mask: float(losses[mask].mean())),
    }
    if (tuned := manifest.tuned_metric) in metrics.OF_DECISIONS:
        scorers.setdefault(tuned, (tuned, partial(decision_score, tuned)))
    return scorers
