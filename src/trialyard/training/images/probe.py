"""The linear probe: fits a pretrained network's last layer to features that are computed once."""

import math
import time

import torch
from torch import Tensor
from torch.nn import functional

from trialyard.data.splits import Split
from trialyard.models.architectures import Pretrained
from trialyard.training.device import autocast
from trialyard.training.images.recipe import Recipe

MAX_EXAMPLES = 50_000  # whose features are held in memory
BATCH_PIXELS = {"cpu": 2**19}  # so that the feature maps stay in the processor's cache
ACCELERATOR_BATCH_PIXELS = 2**22
RIDGE_PENALTIES = torch.logspace(0, 6, 13)
LOGISTIC_PENALTIES, USUAL_PENALTY = (100, 30, 10, 3, 1), 5
MIN_TO_HOLD_OUT = 10

Layer = tuple[Tensor, Tensor]  # the weight and the bias


def batch_size_for(model: Pretrained) -> int:
    """Return the number of images at which the network predicts fastest."""
    pixels = BATCH_PIXELS.get(model.head.weight.device.type, ACCELERATOR_BATCH_PIXELS)
    return max(2, pixels // math.prod(model.sides))


def fit_head(model: Pretrained, split: Split, recipe: Recipe, until: float) -> None:
    """Fit the last layer by logistic or ridge regression, on the images that pass by `until`.

    Fine-tuning starts with this too. From a random last layer, the first gradients would undo what
    the network has learnt.
    """
    head, batches, started = model.head, [], time.time()
    order = torch.randperm(len(split), generator=torch.Generator().manual_seed(recipe.seed))
    count = max(2, round(recipe.share * min(MAX_EXAMPLES, len(split))))
    with torch.no_grad(), autocast(head.weight.device, recipe.precision):
        for inputs, targets in split.batches(batch_size_for(model), order[:count]):
            features = model.eval().features(inputs.to(head.weight))
            batches.append((features.to(head.weight), targets))
            if time.time() > until:
                break
    features, targets = (
        torch.cat(part).to(head.weight.device) for part in zip(*batches, strict=True)
    )
    centre = features.mean(0)
    scale = (features - centre).square().mean().sqrt().clamp(min=1e-6)
    features = (features - centre) / scale
    if targets.is_floating_point():
        weight, bias = (one.to(features) for one in _ridge(features.cpu(), targets.cpu()))
    else:
        until += max(1, (until - started) / 20)  # since the features may have taken all the time
        weight, bias = _logistic(features, targets, head.out_features, recipe.smoothing, until)
    with torch.no_grad():
        head.weight.copy_(weight / scale)
        head.bias.copy_(bias - head.weight @ centre)


def _logistic(
    features: Tensor, targets: Tensor, classes: int, smoothing: float, until: float
) -> Layer:
    """Fit logistic regression, with the penalty of least loss on a held-out quarter.

    The examples must be in random order. The search for the penalty ends at `until`.
    """
    layer = features.new_zeros(classes, features.shape[1]), features.new_zeros(classes)
    held, chosen, least = len(targets) // 4, USUAL_PENALTY, math.inf
    for penalty in LOGISTIC_PENALTIES if held >= MIN_TO_HOLD_OUT else ():
        if time.time() > until:
            chosen = min(chosen, USUAL_PENALTY)
            break
        layer = _refined(layer, features[held:], targets[held:], penalty, smoothing)
        outputs = functional.linear(features[:held], *layer)
        if (loss := functional.cross_entropy(outputs, targets[:held]).item()) > least:
            break
        chosen, least = penalty, loss
    return _refined(layer, features, targets, chosen, smoothing)


def _refined(
    start: Layer, features: Tensor, targets: Tensor, penalty: float, smoothing: float
) -> Layer:
    weight, bias = (one.clone().requires_grad_() for one in start)
    solver = torch.optim.LBFGS(
        [weight, bias], max_iter=50, history_size=10, line_search_fn="strong_wolfe"
    )

    def loss() -> Tensor:
        solver.zero_grad()
        outputs = functional.linear(features, weight, bias)
        value = functional.cross_entropy(outputs, targets, label_smoothing=smoothing)
        value = value + penalty * weight.square().sum() / len(targets)
        value.backward()
        return value

    solver.step(loss)
    return weight.detach(), bias.detach()


def _ridge(features: Tensor, targets: Tensor) -> Layer:
    """Fit ridge regression to centred features, with the penalty of least leave-one-out error."""
    bias = targets.mean(0)
    left, values, right = torch.linalg.svd(features.double(), full_matrices=False)
    projected = left.T @ (targets - bias).double()
    kept = values[:, None] ** 2 / (values[:, None] ** 2 + RIDGE_PENALTIES)  # a column for each
    leverages = left.square() @ kept + 1 / len(targets)
    errors = (targets - bias - left @ (kept * projected)) / (1 - leverages)
    penalty = RIDGE_PENALTIES[errors.square().sum(0).argmin()]
    return (projected.T * values / (values**2 + penalty)) @ right, bias
