"""Scores a model's outputs by the same reading of them that a loaded bundle has."""

import torch
from torch import Tensor, nn

from trialyard.bundles.manifest import Manifest
from trialyard.data.splits import Split
from trialyard.networks.metadata import as_input_of

Pair = tuple[Tensor, Tensor]  # a model's outputs, and the targets


def batch_size(shape: tuple[int, ...]) -> int:
    """Small enough for the feature maps of large images to fit in memory."""
    return max(4, min(512, 2**18 // torch.Size(shape).numel()))


def run(model: nn.Module, split: Split) -> Pair:
    batches = split.batches(batch_size(split.shape))
    return torch.cat([model(as_input_of(model, inputs)) for inputs, _ in batches]), split.targets


def values_of(outputs: Tensor, manifest: Manifest) -> Tensor:
    """A row for each input: class probabilities, or numbers. One output serves two classes."""
    values = outputs.detach().cpu().reshape(len(outputs), -1)
    if not manifest.classes:
        return values if values.dtype == torch.float64 else values.float()
    values = values.double()
    if values.shape[1] == 1:
        second = values.sigmoid() if manifest.outputs == "logits" else values
        return torch.cat([1 - second, second], dim=1)
    return values.softmax(1) if manifest.outputs == "logits" else values


def score(pair: Pair, manifest: Manifest) -> dict[str, float | None]:
    values, targets = values_of(pair[0], manifest).double(), pair[1].cpu()
    if manifest.classes:
        labels = targets.long().reshape(-1, 1)
        right = (values.argmax(1, keepdim=True) == labels).sum().item()
        loss = -values.gather(1, labels).clamp(min=torch.finfo(values.dtype).tiny).log().mean()
        return {"accuracy": right / len(labels), "loss": loss.item()}
    targets = targets.double().reshape(values.shape)
    errors = values - targets
    r2 = 1 - errors.square().mean(0) / targets.var(0, correction=0)
    scores = {"mse": errors.square(), "mae": errors.abs(), "r2": r2}
    return {name: each.mean().item() for name, each in scores.items()}


def actual_and_predicted(pair: Pair, manifest: Manifest) -> Pair:
    values, targets = values_of(pair[0], manifest), pair[1].cpu()
    if not manifest.classes:
        return targets.double(), values
    labels = targets.argmax(1) if targets.shape == values.shape else targets.flatten().round()
    counted = (labels >= 0) & (labels < len(manifest.classes))  # a loss may ignore some labels
    return labels[counted], values.argmax(1)[counted]
