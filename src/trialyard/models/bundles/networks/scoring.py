"""A network's outputs on a split, and their scores as `trialyard.core.metrics` defines them."""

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


@torch.no_grad()
@full_precision()
def predict_split(model: nn.Module, split: Split, least_batch: int = 4) -> Predictions:
    batches = split.batches(batch_size(split.shape, least_batch))
    return torch.cat([model(as_input_of(model, inputs)) for inputs, _ in batches]), split.targets


def loss_of(outputs: Tensor, targets: Tensor, smoothing: float = 0) -> Tensor:
    """Integer targets are classes; float targets are numbers to predict."""
    if targets.is_floating_point():
        return functional.mse_loss(outputs, targets.to(outputs.dtype))
    return functional.cross_entropy(outputs, targets, label_smoothing=smoothing)


def top_k(outputs: Tensor, targets: Tensor, k: int) -> float:
    """The share of examples that have their class among the `k` highest outputs."""
    highest = outputs.topk(min(k, outputs.shape[1])).indices
    return float(metrics.accuracy(targets.cpu().numpy()[:, None], highest.cpu().numpy()))


def epoch_scores(outputs: Tensor, targets: Tensor) -> dict[str, float]:
    """What `fit` reports: the loss, and for classes the top-1 and top-5 accuracy."""
    scores = {"loss": loss_of(outputs, targets.to(outputs.device)).item()}
    if not targets.is_floating_point():
        scores |= {"accuracy": top_k(outputs, targets, 1), "top5": top_k(outputs, targets, 5)}
    return scores


def search_scores(pair: Predictions, metric: str) -> dict[str, float]:
    """What an image trial reports: `metric` and the usual ones. All NaN if training diverged."""
    if pair[1].is_floating_point():
        outputs, numbers = pair[0].cpu().double().numpy(), pair[1].cpu().double().flatten().numpy()
        found = {name: metrics.score(name, numbers, outputs, 0) for name in metrics.FOR_NUMBERS}
        return found | {"loss": found["rmse"] ** 2}
    logits, actual = pair[0].cpu().double(), pair[1].cpu().numpy()
    chosen, loss = logits.argmax(1).numpy(), metrics.log_loss(actual, logits.log_softmax(1).numpy())
    known = {
        "accuracy": lambda: float(metrics.accuracy(actual, chosen)),
        "balanced-accuracy": lambda: metrics.balanced_accuracy(actual, chosen),
        "f1": lambda: metrics.f1(actual, chosen, np.union1d(actual, chosen)),
        "log-loss": lambda: loss,
    }
    scores = {metric: known[metric](), "accuracy": known["accuracy"](), "loss": loss}
    return scores if math.isfinite(loss) else dict.fromkeys(scores, math.nan)


def bundle_scores(pair: Predictions, manifest: Manifest) -> dict[str, float | None]:
    """By the same reading of the outputs that a loaded bundle has."""
    values, targets = decode_outputs(as_numpy(pair[0]), manifest).astype(float), pair[1].cpu()
    if manifest.classes:
        labels = targets.long().flatten().numpy()
        loss = metrics.log_loss(labels, np.log(values.clip(sys.float_info.min)))
        return {"accuracy": float(metrics.accuracy(labels, values.argmax(1))), "loss": loss}
    actual = targets.double().reshape(values.shape).numpy()
    measures = {"mse": metrics.mse, "mae": metrics.mae, "r2": metrics.r2}
    with np.errstate(all="ignore"):  # a diverged model's outputs overflow
        scores = {name: float(measure(actual, values)) for name, measure in measures.items()}
    return {"rmse": math.sqrt(scores["mse"]), **scores}


def actual_and_predicted(pair: Predictions, manifest: Manifest) -> Predictions:
    values, targets = torch.from_numpy(decode_outputs(as_numpy(pair[0]), manifest)), pair[1].cpu()
    if not manifest.classes:
        return targets.double(), values
    labels = targets.argmax(1) if targets.shape == values.shape else targets.flatten().round()
    counted = (labels >= 0) & (labels < len(manifest.classes))  # a loss may ignore some labels
    return labels[counted], values.argmax(1)[counted]


# JOINED: What puts a network's scores in proportion: their intervals, and a constant guess's scores

Scorer = Callable[[np.ndarray], float]  # from a mask of the examples to their score


def add_intervals_and_baseline(
    manifest: Manifest,
    split: str,
    values: np.ndarray,
    actual: np.ndarray,
    trained: np.ndarray,
    clusters: np.ndarray | None,
) -> None:
    """Complete the manifest's scores of a split.

    `values` are the model's probabilities or numbers, `actual` the split's targets, and `trained`
    those of training. Examples that share a number in `clusters` are not independent.
    """
    manifest.examples[split], classes = len(values), len(manifest.classes)
    if actual.size != len(values) or not np.isfinite(values).all():
        return  # several numbers for each example, or a model that diverged
    actual, trained = (x.ravel().astype(int if classes else float) for x in (actual, trained))
    clusters = np.arange(len(actual)) if clusters is None else clusters
    scores, intervals, constant = manifest.scores[split], {}, dict[str, float | None]()
    for name, (metric, scorer) in _scorers(manifest, values, actual).items():
        scores.setdefault(name, scorer(clusters >= 0))
        if interval := metrics.interval(metric, scorer, clusters):
            intervals[name] = interval
        guessed = metrics.constant_score(metric, actual, classes, None, learnt_from=trained)
        constant[name] = guessed if math.isfinite(guessed) else None
    manifest.intervals[split] = intervals
    manifest.baselines.setdefault(CONSTANT, {})[split] = constant


def _scorers(
    manifest: Manifest, values: np.ndarray, actual: np.ndarray
) -> dict[str, tuple[str, Scorer]]:
    """By each score's name in the manifest: the metric, and how to compute it."""
    if not manifest.classes:

        def of_numbers(metric: str, kept: np.ndarray) -> float:
            return metrics.score(metric, actual[kept], values[kept].astype(float), None)

        return {name: (name, partial(of_numbers, name)) for name in metrics.FOR_NUMBERS}
    # With many classes, going through all probabilities for each part would take seconds.
    chosen, losses = values.argmax(1), -np.log(values[np.arange(len(actual)), actual].clip(1e-15))

    def of_decisions(metric: str, kept: np.ndarray) -> float:
        counts = metrics.confusion(actual[kept], chosen[kept])
        return metrics.score_from_confusion(metric, counts, np.unique(actual[kept]))

    scorers: dict[str, tuple[str, Scorer]] = {
        "accuracy": ("accuracy", lambda kept: float((chosen == actual)[kept].mean())),
        "loss": ("log-loss", lambda kept: float(losses[kept].mean())),
    }
    if (tuned := manifest.tuned_metric) in metrics.OF_DECISIONS:
        scorers.setdefault(tuned, (tuned, partial(of_decisions, tuned)))
    return scorers
