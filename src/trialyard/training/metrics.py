"""Losses and scores. Integer targets are classes; float targets are numbers to predict."""

import torch
from torch import Tensor, nn
from torch.nn import functional

from trialyard.data.splits import Split
from trialyard.training.device import autocast
from trialyard.training.settings import Settings


def loss_of(outputs: Tensor, targets: Tensor) -> Tensor:
    if targets.is_floating_point():
        return functional.mse_loss(outputs, targets.to(outputs.dtype))
    return functional.cross_entropy(outputs, targets)


def top_k(outputs: Tensor, targets: Tensor, k: int) -> Tensor:
    """How many examples have their class among the `k` highest outputs."""
    highest = outputs.topk(min(k, outputs.shape[1])).indices
    return (highest == targets[:, None]).sum()


@torch.no_grad()
def predict(model: nn.Module, split: Split, settings: Settings) -> Tensor:
    weight = next(model.parameters())
    # Larger batches are faster, but of large images only the training size is known to fit.
    size = max(settings.batch_size, min(512, 2**18 // torch.Size(split.shape).numel()))
    model.eval()
    with autocast(weight.device, settings.precision):
        outputs = [model(inputs.to(weight)) for inputs, _ in split.batches(size)]
    return torch.cat(outputs).to(weight.dtype)


def evaluate(model: nn.Module, split: Split, settings: Settings) -> dict[str, float]:
    """The loss, and for classes the top-1 and top-5 accuracy."""
    return scores_of(predict(model, split, settings), split.targets)


def scores_of(outputs: Tensor, targets: Tensor) -> dict[str, float]:
    targets = targets.to(outputs.device)
    scores = {"loss": loss_of(outputs, targets).item()}
    if not targets.is_floating_point():
        scores["accuracy"] = top_k(outputs, targets, 1).item() / len(targets)
        scores["top5"] = top_k(outputs, targets, 5).item() / len(targets)
    return scores
