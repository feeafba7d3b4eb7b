"""CUDA graphs. A small model's step is mostly kernel launches, and a graph replays them as one."""

from typing import Any

import torch
from torch import Tensor, nn

from trialyard.training.settings import Settings
from trialyard.training.steps import AutogradStepper, OptimizerState, has_hooks, make_optimizer

MOST_PARAMETERS = 5_000_000
WARM_UP_STEPS = 3  # the optimiser and the libraries allocate their state in these

# A replay runs no Python. These layers launch the same kernels whatever the data and the step.
REPLAYABLE = (
    *(nn.Sequential, nn.Identity, nn.Flatten, nn.Unflatten, nn.Linear, nn.Conv1d, nn.Conv2d),
    *(nn.MaxPool1d, nn.MaxPool2d, nn.AvgPool1d, nn.AvgPool2d, nn.AdaptiveAvgPool2d),
    *(nn.BatchNorm1d, nn.BatchNorm2d, nn.LayerNorm, nn.GroupNorm, nn.Dropout),
    *(nn.ReLU, nn.LeakyReLU, nn.ELU, nn.GELU, nn.SiLU, nn.Tanh, nn.Sigmoid),
)


def can_replay(model: nn.Module) -> bool:
    return not has_hooks(model) and all(
        type(module) in REPLAYABLE
        and "forward" not in vars(module)
        and getattr(module, "momentum", 0) is not None  # such a batch norm counts steps in Python
        for module in model.modules()
    )


class GraphStepper(AutogradStepper):
    @staticmethod
    def suits(model: nn.Module, settings: Settings) -> bool:
        return (
            next(model.parameters()).is_cuda
            and not settings.compile
            and sum(parameter.numel() for parameter in model.parameters()) <= MOST_PARAMETERS
            and can_replay(model)
        )

    def __init__(self, model: nn.Module, settings: Settings) -> None:
        super().__init__(model, make_optimizer(model, settings), settings.precision)
        self.batch_size = settings.batch_size
        self.warm_steps = 0
        self.captured_lr: float | None = None
        self.captured_model: list[Any] = []
        self.may_have_changed = self.replayable = True

    def __call__(self, inputs: Tensor, targets: Tensor, lr: float) -> tuple[Tensor, Tensor]:
        if self.may_have_changed:
            self._follow_model()
        if len(inputs) != self.batch_size or not self.replayable:  # as an epoch's last batch
            return super().__call__(inputs, targets, lr)
        if self.warm_steps < WARM_UP_STEPS:
            return self._warm_up(inputs, targets, lr)
        if lr != self.captured_lr:
            self.graph, self.captured_lr = torch.cuda.CUDAGraph(), lr
            self.inputs, self.targets = inputs.clone(), targets.clone()
            self.optimizer.zero_grad()
            with torch.cuda.graph(self.graph):  # records the step without running it
                self.loss, self.outputs = super().__call__(self.inputs, self.targets, lr)
        self.inputs.copy_(inputs)
        self.targets.copy_(targets)
        self.graph.replay()
        return self.loss.clone(), self.outputs.clone()

    def state(self) -> OptimizerState:
        self.may_have_changed = True  # an epoch has ended, and the script has its turn
        return super().state()

    def _follow_model(self) -> None:
        """Start anew if the script has frozen a layer, changed a dropout rate or the like."""
        self.may_have_changed, self.replayable = False, can_replay(self.model)
        if (now := _fixed_by_capture(self.model)) != self.captured_model:
            self.captured_model, self.captured_lr, self.warm_steps = now, None, 0

    def _warm_up(self, inputs: Tensor, targets: Tensor, lr: float) -> tuple[Tensor, Tensor]:
        """A real step, on a side stream as capture demands."""
        self.warm_steps += 1
        torch.cuda.synchronize()
        with torch.cuda.stream(torch.cuda.Stream()):
            result = super().__call__(inputs, targets, lr)
        torch.cuda.synchronize()
        return result


def _fixed_by_capture(model: nn.Module) -> list[Any]:
    """The layers with their options, and where their tensors lie."""
    layers = [(module, module.training, module.extra_repr()) for module in model.modules()]
    tensors = (*model.parameters(), *model.buffers())
    return [*layers, *((tensor.data_ptr(), tensor.requires_grad) for tensor in tensors)]
