"""The optimiser of networks from scratch. It needs far fewer steps than SGD or Adam alone."""

import torch
from torch import Tensor, nn

MOMENTUM = 0.8
ADAM_SHARE = 0.08  # of the learning rate, for the parameters that are not filters
NEWTON_SCHULZ = (3.4445, -4.775, 2.0315)


class Muon:
    """Moves filters along their orthogonalised momentum, and the other parameters as Adam does.

    After Keller Jordan's Muon. torch's takes only matrices and works in bfloat16, which most CPUs
    emulate, and any optimiser of torch's costs seconds of imports.
    """

    def __init__(self, model: nn.Module) -> None:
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
                ahead = weight.grad.lerp(mean, MOMENTUM).flatten(1)
                weight.sub_(_orthogonalised(ahead).view(weight.shape), alpha=lr)
            else:
                square.lerp_(weight.grad.square(), 0.01)
                scale = (square / (1 - 0.99**self.steps)).sqrt_().add_(1e-8)
                weight.addcdiv_(mean, scale, value=-lr * ADAM_SHARE)


def _orthogonalised(matrix: Tensor) -> Tensor:
    """`matrix` with its larger singular values brought near 1."""
    if len(matrix) > matrix.shape[1]:
        return _orthogonalised(matrix.T).T.contiguous()
    a, b, c = NEWTON_SCHULZ
    matrix = matrix / (matrix.norm() + 1e-7)
    for _ in range(3):
        gram = matrix @ matrix.T
        matrix = torch.addmm(matrix, torch.addmm(gram, gram, gram, beta=b, alpha=c), matrix, beta=a)
    return matrix
