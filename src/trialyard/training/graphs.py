"""CUDA graphs. A small model's step is mostly kernel launches, and a graph replays them as one."""

import torch
from torch import Tensor, nn

from trialyard.training.settings import Settings
from trialyard.training.steps import AutogradStepper, make_optimizer

MOST_PARAMETERS = 5_000_000
WARM_UP_STEPS = 3  # the optimiser and the libraries allocate their state in these


class GraphStepper(AutogradStepper):
    @staticmethod
    def suits(model: nn.Module, settings: Settings) -> bool:
        return (
            next(model.parameters()).is_cuda
            and not settings.compile
            and sum(parameter.numel() for parameter in model.parameters()) <= MOST_PARAMETERS
            # A forward() of the user's own may branch on its data, and a graph would not follow.
            and all(type(module).__module__.startswith("torch.nn.") for module in model.modules())
        )

    def __init__(self, model: nn.Module, settings: Settings) -> None:
        super().__init__(model, make_optimizer(model, settings), settings.precision)
        self.batch_size = settings.batch_size
        self.warm_steps = 0
        self.captured_lr: float | None = None

    def __call__(self, inputs: Tensor, targets: Tensor, lr: float) -> tuple[Tensor, Tensor]:
        if len(inputs) != self.batch_size:  # an epoch's last batch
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

    def _warm_up(self, inputs: Tensor, targets: Tensor, lr: float) -> tuple[Tensor, Tensor]:
        """A real step, on a side stream as capture demands."""
        self.warm_steps += 1
        torch.cuda.synchronize()
        with torch.cuda.stream(torch.cuda.Stream()):
            result = super().__call__(inputs, targets, lr)
        torch.cuda.synchronize()
        return result
