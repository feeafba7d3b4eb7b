"""One step of training by autograd: the path that serves every network."""

from typing import Any, Protocol

import torch
from torch import Tensor, nn

from trialyard.training.device import autocast
from trialyard.training.metrics import loss_of
from trialyard.training.settings import Settings

OptimizerState = dict[int, dict[str, Any]]  # by parameter number, as torch.optim has it


class Stepper(Protocol):
    def __call__(self, inputs: Tensor, targets: Tensor, lr: float) -> tuple[Tensor, Tensor]:
        """Update the model on one batch. Return the loss and the outputs from before the update."""

    def state(self) -> OptimizerState: ...

    def restore(self, state: OptimizerState) -> None: ...


class AutogradStepper:
    def __init__(self, model: nn.Module, settings: Settings) -> None:
        weight = next(model.parameters())
        self.device, self.dtype, self.precision = weight.device, weight.dtype, settings.precision
        self.forward = torch.compile(model) if settings.compile else model
        options: dict[str, Any] = {"weight_decay": settings.weight_decay, "fused": True}
        self.optimizer: torch.optim.Optimizer
        if settings.optimizer == "sgd":
            self.optimizer = torch.optim.SGD(
                model.parameters(), settings.lr, settings.momentum, **options
            )
        else:
            adam = torch.optim.AdamW if settings.optimizer == "adamw" else torch.optim.Adam
            self.optimizer = adam(
                model.parameters(), settings.lr, capturable=weight.is_cuda, **options
            )

    def __call__(self, inputs: Tensor, targets: Tensor, lr: float) -> tuple[Tensor, Tensor]:
        self.optimizer.param_groups[0]["lr"] = lr
        self.optimizer.zero_grad()
        with autocast(self.device, self.precision):
            outputs = self.forward(inputs.to(self.dtype))
        loss = loss_of(outputs.to(self.dtype), targets)
        loss.backward()
        self.optimizer.step()
        return loss.detach(), outputs.detach()

    def state(self) -> OptimizerState:
        return self.optimizer.state_dict()["state"]

    def restore(self, state: OptimizerState) -> None:
        # The learning rate and the like stay those of this run.
        self.optimizer.load_state_dict({**self.optimizer.state_dict(), "state": state})
        for parameter, values in self.optimizer.state.items():
            for key, value in values.items():
                if value is not None and value.dim():  # fused kernels need the parameter's layout
                    values[key] = torch.empty_like(parameter).copy_(value)
