"""One step of training by autograd: the path that serves every network."""

from typing import Any, Protocol

import torch
from torch import Tensor, nn

from trialyard.models.bundles.networks.scoring import loss_of
from trialyard.training.device import autocast
from trialyard.training.settings import Settings

OptimizerState = dict[int, dict[str, Any]]  # by parameter number, as torch.optim has it


class Stepper(Protocol):
    device: torch.device

    def __call__(self, inputs: Tensor, targets: Tensor, lr: float) -> tuple[Tensor, Tensor]:
        """Update the model on one batch. Return the loss and the outputs from before the update."""

    def start_epoch(self) -> None:
        """The script has had its turn, and may have changed the model."""

    def state(self) -> OptimizerState: ...

    def restore(self, state: OptimizerState) -> None: ...


def make_optimizer(model: nn.Module, settings: Settings) -> torch.optim.Optimizer:
    weights = list(model.parameters())
    options: dict[str, Any] = {"weight_decay": settings.weight_decay, "fused": True}
    if settings.optimizer == "sgd":
        return torch.optim.SGD(weights, settings.lr, settings.momentum, **options)
    adam = torch.optim.AdamW if settings.optimizer == "adamw" else torch.optim.Adam
    return adam(weights, settings.lr, capturable=weights[0].is_cuda, **options)


def has_hooks(model: nn.Module) -> bool:
    """Whether a step runs anyone's Python: a hook on a layer, on all layers or on a weight."""
    holders = (nn.modules.module, *model.modules())
    return any(
        hooks
        for holder in holders
        for name, hooks in vars(holder).items()
        if name.endswith("_hooks")
    ) or any(p._backward_hooks or p._post_accumulate_grad_hooks for p in model.parameters())


class AutogradStepper:
    """`optimizer` is one of torch's, or has their `param_groups`, `zero_grad` and `step`."""

    def __init__(
        self, model: Any, optimizer: Any, precision: str = "fp32", smoothing: float = 0
    ) -> None:
        weight = next(model.parameters())
        self.device, self.dtype, self.precision = weight.device, weight.dtype, precision
        self.model, self.optimizer, self.smoothing = model, optimizer, smoothing

    def __call__(self, inputs: Tensor, targets: Tensor, lr: float) -> tuple[Tensor, Tensor]:
        self.optimizer.param_groups[0]["lr"] = lr
        self.optimizer.zero_grad()
        with autocast(self.device, self.precision):
            outputs = self.model(inputs.to(self.dtype))
        loss = loss_of(outputs.to(self.dtype), targets, self.smoothing)
        loss.backward()
        self.optimizer.step()
        return loss.detach(), outputs.detach()

    def start_epoch(self) -> None:
        """Fused SGD makes momentum buffers only in its first step, so a thawed layer has none."""
        for group in self.optimizer.param_groups:
            for weight in group["params"] if group.get("momentum") else ():
                if weight.requires_grad and "momentum_buffer" not in self.optimizer.state[weight]:
                    self.optimizer.state[weight]["momentum_buffer"] = torch.zeros_like(weight)

    def state(self) -> OptimizerState:
        return self.optimizer.state_dict()["state"]

    def restore(self, state: OptimizerState) -> None:
        # The learning rate and the like stay those of this run.
        self.optimizer.load_state_dict({**self.optimizer.state_dict(), "state": state})
        for parameter, values in self.optimizer.state.items():
            for key, value in values.items():
                if value is not None and value.dim():  # fused kernels need the parameter's layout
                    values[key] = torch.empty_like(parameter).copy_(value)
