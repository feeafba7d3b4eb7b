"""How an image network learns: by Muon from scratch, or by a linear probe and then fine-tuning."""

import time

import torch
from torch import Tensor, nn
from torch.nn import functional

from trialyard.data.splits import Split
from trialyard.models.pretrained import Pretrained

MOMENTUM = 0.8
ADAM_SHARE = 0.08  # of the learning rate, for the parameters that are not filters
NEWTON_SCHULZ = (3.4445, -4.775, 2.0315)

MAX_EXAMPLES = 20_000  # whose features are held in memory
BATCH_SIZE = 16
PENALTIES = torch.logspace(0, 6, 13)


class Muon:
    """Moves filters along their orthogonalised momentum, and the other parameters as Adam does.

    It follows Keller Jordan's Muon, and needs far fewer steps than SGD or Adam alone. torch's own
    takes only matrices and works in bfloat16, which most CPUs emulate, and any optimiser of torch's
    costs seconds of imports.
    """

    def __init__(self, model: nn.Module, precision: str = "fp32") -> None:
        self.dtype = torch.bfloat16 if precision == "bf16" else torch.float32  # of Newton-Schulz
        self.parameters = list(model.parameters())
        self.means = [torch.zeros_like(one) for one in self.parameters]
        self.squares = [torch.zeros_like(one) for one in self.parameters]
        self.steps = 0
        self.param_groups = [{"lr": 0.0}]
        self.zero_grad = model.zero_grad

    @torch.no_grad()
    def step(self) -> None:
        lr = self.param_groups[0]["lr"]
        self.steps += 1
        for weight, mean, square in zip(self.parameters, self.means, self.squares, strict=True):
            assert weight.grad is not None
            mean.lerp_(weight.grad, 1 - MOMENTUM)
            if weight.dim() == 4:
                # Batch norm ignores a filter's scale. Fixing it stands in for weight decay.
                weight.mul_(len(weight) ** 0.5 / weight.norm())
                nesterov = weight.grad.lerp(mean, MOMENTUM).flatten(1).to(self.dtype)
                weight.sub_(_orthogonalised(nesterov).view(weight.shape), alpha=lr)
            else:
                square.lerp_(weight.grad.square(), 0.01)
                scale = (square / (1 - 0.99**self.steps)).sqrt_().add_(1e-8)
                weight.addcdiv_(mean, scale, value=-lr * ADAM_SHARE)


def _orthogonalised(matrix: Tensor) -> Tensor:
    """Bring the larger singular values of `matrix` near 1, by Newton-Schulz iteration."""
    if len(matrix) > matrix.shape[1]:
        return _orthogonalised(matrix.T).T.contiguous()
    a, b, c = NEWTON_SCHULZ
    matrix = matrix / (matrix.norm() + 1e-7)
    for _ in range(3):
        gram = matrix @ matrix.T
        matrix = torch.addmm(matrix, torch.addmm(gram, gram, gram, beta=b, alpha=c), matrix, beta=a)
    return matrix


def fit_head(model: Pretrained, split: Split, smoothing: float, seed: int, until: float) -> None:
    """Fit the last layer by logistic or ridge regression, on the images that pass by `until`.

    From a random last layer, the first gradients would undo what the network has learnt.
    """
    head, batches = model.head, []
    order = torch.randperm(len(split), generator=torch.Generator().manual_seed(seed))
    with torch.no_grad():
        for inputs, targets in split.batches(BATCH_SIZE, order[:MAX_EXAMPLES]):
            batches.append((model.eval().features(inputs.to(head.weight)), targets))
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
        weight, bias = _logistic(features, targets, head.out_features, smoothing)
    with torch.no_grad():
        head.weight.copy_(weight / scale)
        head.bias.copy_(bias - head.weight @ centre)


def _logistic(
    features: Tensor, targets: Tensor, classes: int, smoothing: float
) -> tuple[Tensor, Tensor]:
    weight = features.new_zeros(classes, features.shape[1], requires_grad=True)
    bias = features.new_zeros(classes, requires_grad=True)
    solver = torch.optim.LBFGS([weight, bias], max_iter=50, line_search_fn="strong_wolfe")

    def loss() -> Tensor:
        solver.zero_grad()
        outputs = functional.linear(features, weight, bias)
        value = functional.cross_entropy(outputs, targets, label_smoothing=smoothing)
        value = value + 5 * weight.square().sum() / len(targets)
        value.backward()
        return value

    solver.step(loss)
    return weight, bias


def _ridge(features: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
    """Fit ridge regression to centred features, with the penalty of least leave-one-out error."""
    bias = targets.mean(0)
    left, values, right = torch.linalg.svd(features.double(), full_matrices=False)
    projected = left.T @ (targets - bias).double()
    kept = values[:, None] ** 2 / (values[:, None] ** 2 + PENALTIES)  # a column for each penalty
    leverages = left.square() @ kept + 1 / len(targets)
    errors = (targets - bias - left @ (kept * projected)) / (1 - leverages)
    penalty = PENALTIES[errors.square().sum(0).argmin()]
    return (projected.T * values / (values**2 + penalty)) @ right, bias


def unfreeze(model: Pretrained, share: float) -> torch.optim.Optimizer:
    """Return an optimiser of the last layer, and of the last `share` of the others."""
    body = list(model.body.parameters())
    for frozen in body[: round((1 - share) * len(body))]:
        frozen.requires_grad_(False)
    return torch.optim.AdamW([one for one in model.parameters() if one.requires_grad])
