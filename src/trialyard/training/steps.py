"""The training loop, and the three steppers that can update a model on a batch for it.

`AutogradStepper` serves every network. The other two give the same updates sooner: `GraphStepper`
for small networks on CUDA, and `DenseStepper` for multilayer perceptrons on a CPU.
"""

import os
from collections.abc import Iterable, Iterator
from typing import Any, Protocol

import torch
from torch import Tensor, nn
from torch.nn import functional

from trialyard.data.splits import Augmentation, Batch
from trialyard.models.bundles.networks.scoring import loss_of
from trialyard.training.device import autocast
from trialyard.training.settings import Settings

OptimizerState = dict[int, dict[str, Any]]  # by parameter number, as torch.optim has it

GRAPHS_VARIABLE = "TRIALYARD_CUDA_GRAPHS"
MAX_GRAPH_PARAMETERS = 5_000_000
WARM_UP_STEPS = 3  # the optimiser and the libraries allocate their state in these

# A replay runs no Python. These layers launch the same kernels whatever the data and the step.
REPLAYABLE = (
    *(nn.Sequential, nn.Identity, nn.Flatten, nn.Unflatten, nn.Linear, nn.Conv1d, nn.Conv2d),
    *(nn.MaxPool1d, nn.MaxPool2d, nn.AvgPool1d, nn.AvgPool2d, nn.AdaptiveAvgPool2d),
    *(nn.BatchNorm1d, nn.BatchNorm2d, nn.LayerNorm, nn.GroupNorm, nn.Dropout),
    *(nn.ReLU, nn.LeakyReLU, nn.ELU, nn.GELU, nn.SiLU, nn.Tanh, nn.Sigmoid),
)

MIN_SCALE = 1e-6  # keeps the stored velocities far from overflow
_relu_backward = torch.ops.aten.threshold_backward.default


class Stepper(Protocol):
    """Updates a model on one batch at a time, and owns the optimiser's state."""

    device: torch.device

    def __call__(self, inputs: Tensor, targets: Tensor, lr: float) -> tuple[Tensor, Tensor]:
        """Update the model on one batch. Return the loss and the outputs from before the update."""

    def start_epoch(self) -> None:
        """Prepare for an epoch. The script may have changed the model since the last."""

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
    """Return whether a step runs a hook: on a layer, on all layers, or on a weight."""
    holders = (nn.modules.module, *model.modules())
    return any(
        hooks
        for holder in holders
        for name, hooks in vars(holder).items()
        if name.endswith("_hooks")
    ) or any(p._backward_hooks or p._post_accumulate_grad_hooks for p in model.parameters())


class AutogradStepper:
    """Steps by autograd, with a torch optimiser or an object that acts like one."""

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
        """Give thawed layers a momentum buffer: fused SGD makes them only in step one."""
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


def can_replay(model: nn.Module) -> bool:
    """Return whether a CUDA graph of the model's step would do what the step does."""
    return not has_hooks(model) and all(
        type(module) in REPLAYABLE
        and "forward" not in vars(module)
        and getattr(module, "momentum", 0) is not None  # such a batch norm counts steps in Python
        for module in model.modules()
    )


class GraphStepper(AutogradStepper):
    """Replays a step as a CUDA graph, since a small model's step is mostly kernel launches."""

    @staticmethod
    def supports(model: nn.Module, settings: Settings) -> bool:
        return (
            os.environ.get(GRAPHS_VARIABLE) == "1"
            and next(model.parameters()).is_cuda
            and not settings.compile
            and sum(parameter.numel() for parameter in model.parameters()) <= MAX_GRAPH_PARAMETERS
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
            self._recapture_if_changed()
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

    def _recapture_if_changed(self) -> None:
        """Start anew if the script has frozen a layer, changed a dropout rate or the like."""
        self.may_have_changed, self.replayable = False, can_replay(self.model)
        if (now := _captured_state(self.model)) != self.captured_model:
            self.captured_model, self.captured_lr, self.warm_steps = now, None, 0

    def _warm_up(self, inputs: Tensor, targets: Tensor, lr: float) -> tuple[Tensor, Tensor]:
        """Take a real step, on a side stream as capture demands."""
        self.warm_steps += 1
        torch.cuda.synchronize()
        with torch.cuda.stream(torch.cuda.Stream()):
            result = super().__call__(inputs, targets, lr)
        torch.cuda.synchronize()
        return result


def _captured_state(model: nn.Module) -> list[Any]:
    """Return what a capture fixes: the layers, their options, and their tensors' addresses."""
    layers = [(module, module.training, module.extra_repr()) for module in model.modules()]
    tensors = (*model.parameters(), *model.buffers())
    return [*layers, *((tensor.data_ptr(), tensor.requires_grad) for tensor in tensors)]


class DenseStepper:
    """SGD under cross-entropy for a stack of linear layers, with a hand-coded backward pass.

    Autograd writes each weight's gradient to memory, and the optimiser reads it back to add it to
    the momentum. Here the product that makes the gradient adds it to the momentum directly, or in
    bf16 through a buffer that is used again. The updates are those of `torch.optim.SGD`, up to
    rounding. `benchmarks/throughput.py --kernels` measures the gain.
    """

    device = torch.device("cpu")

    @staticmethod
    def supports(model: nn.Module, settings: Settings) -> bool:
        if type(model) is not nn.Sequential:
            return False
        hidden_layers = len(model) // 2 - 1
        stack = [nn.Flatten, *[nn.Linear, nn.ReLU] * hidden_layers, nn.Linear]
        parameters = list(model.parameters())
        return (
            (settings.optimizer, settings.compile) == ("sgd", False)
            and [type(module) for module in model] == stack
            and len(parameters) == len(model)  # each layer has a weight and a bias of its own
            and all(p.is_cpu and p.requires_grad for p in parameters)
            and not has_hooks(model)
        )

    def __init__(self, model: nn.Module, settings: Settings) -> None:
        self.momentum, self.weight_decay = settings.momentum, settings.weight_decay
        self.parameters = [parameter.detach() for parameter in model.parameters()]
        # The momentum buffers are `scale * velocities`: one number decays, not every weight's.
        self.velocities = [torch.zeros_like(parameter) for parameter in self.parameters]
        self.scale = 1.0
        self.layers = list(zip(self.parameters[::2], self.parameters[1::2], strict=True))
        self.one_hot = torch.eye(len(self.parameters[-1]), dtype=self.parameters[-1].dtype)
        self.in_bf16 = settings.precision == "bf16"
        self.dtype = torch.bfloat16 if self.in_bf16 else self.one_hot.dtype
        # The weights as the products take them: in bf16 copies, and otherwise the same tensors.
        self.operands = [weight.to(self.dtype) for weight, _ in self.layers]

    def __call__(self, inputs: Tensor, targets: Tensor, lr: float) -> tuple[Tensor, Tensor]:
        activations = [inputs.flatten(1).to(self.dtype)]
        for operand, (_, bias) in zip(self.operands[:-1], self.layers, strict=False):
            hidden = functional.linear(activations[-1], operand, bias.to(self.dtype))
            activations.append(hidden.relu_())
        outputs = functional.linear(activations[-1].to(self.one_hot.dtype), *self.layers[-1])
        log_probabilities = outputs.log_softmax(1)
        loss = functional.nll_loss(log_probabilities, targets)

        keep = self._decay()
        share = 1 / (inputs.shape[0] * self.scale)
        gradient = log_probabilities.exp_().sub_(self.one_hot.index_select(0, targets))
        gradient = gradient.to(self.dtype)
        for layer in reversed(range(len(self.layers))):
            (weight, bias), operand = self.layers[layer], self.operands[layer]
            weight_velocity, bias_velocity = self.velocities[2 * layer : 2 * layer + 2]
            output_gradient, layer_input = gradient, activations[layer]
            if layer:  # before the weight changes
                gradient = _relu_backward(output_gradient.mm(operand), layer_input, 0)
            if keep != 1:
                weight_velocity.mul_(keep)
                bias_velocity.mul_(keep)
            if self.in_bf16:  # the copy has served, so its memory can hold the gradient
                torch.mm(output_gradient.t(), layer_input, out=operand)
                weight_velocity.add_(operand, alpha=share)
            else:
                weight_velocity.addmm_(output_gradient.t(), layer_input, alpha=share)
            bias_velocity.add_(output_gradient.sum(0), alpha=share)
            self._update(weight, weight_velocity, lr)
            self._update(bias, bias_velocity, lr)
            if self.in_bf16:
                operand.copy_(weight)
        return loss, outputs

    def _decay(self) -> float:
        """Apply the momentum to the scale. Return what the velocities are to be multiplied by."""
        self.scale *= self.momentum
        if self.scale >= MIN_SCALE:
            return 1
        keep, self.scale = self.scale, 1.0
        return keep

    def _update(self, parameter: Tensor, velocity: Tensor, lr: float) -> None:
        if self.weight_decay:
            velocity.add_(parameter, alpha=self.weight_decay / self.scale)
        parameter.add_(velocity, alpha=-lr * self.scale)

    def start_epoch(self) -> None:
        """Do nothing, since a run builds this stepper anew for each epoch."""

    def state(self) -> OptimizerState:
        for velocity in self.velocities:
            velocity.mul_(self.scale)
        self.scale = 1.0
        buffers = self.velocities if self.momentum else []
        return {number: {"momentum_buffer": buffer} for number, buffer in enumerate(buffers)}

    def restore(self, state: OptimizerState) -> None:
        for number, values in state.items():
            self.velocities[number].copy_(values["momentum_buffer"])


class Loop:
    """The one training loop. Its caller chooses the batches, the learning rates and the stepper."""

    def __init__(self, stepper: Stepper, augmentation: Augmentation, seed: int) -> None:
        self.stepper, self.augmentation = stepper, augmentation
        self.generator = torch.Generator().manual_seed(seed)  # for the batches' order too
        self.step = 0

    def steps(
        self, batches: Iterable[Batch], schedule: Iterable[float]
    ) -> Iterator[tuple[Tensor, Tensor, Tensor]]:
        """Train on each batch at the schedule's next learning rate, until either runs out.

        Yields each step's loss, outputs and targets. Reading them waits for the device.
        """
        device = self.stepper.device
        for lr, (inputs, targets) in zip(schedule, batches, strict=False):
            inputs, targets = inputs.to(device), targets.to(device)
            loss, outputs = self.stepper(self.augmentation(inputs, self.generator), targets, lr)
            self.step += 1
            yield loss, outputs, targets
