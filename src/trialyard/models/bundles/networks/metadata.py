"""What is known about a model beside its weights, and how to run it to find out more."""

import contextlib
import weakref
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor, nn

from trialyard.data.splits import Data
from trialyard.models.bundles.manifest import Preprocessing, Task

USUAL_SIDES = (28, 32, 8, 16, 64, 96, 128, 224, 256, 299, 384)
# How scikit-learn publishes its two sets, and so how people have them in their files.
AS_PUBLISHED: dict[str, dict[str, Any]] = {
    "digits": {"white": 16},
    "diabetes": {"columns": ["age", "sex", "bmi", "bp", "s1", "s2", "s3", "s4", "s5", "s6"]},
}


@dataclass
class ModelInfo:
    """What a script or a training run says about a model, for its bundle."""

    data: Data | None = None
    example: Tensor | None = None  # a batch of inputs
    task: Task | None = None
    classes: Sequence[Any] | None = None
    outputs: Literal["logits", "probabilities"] | None = None
    mean: list[float] | None = None
    std: list[float] | None = None
    parameters: Any = field(default_factory=dict)
    settings: dict[str, Any] = field(default_factory=dict)
    torch_seed: int | None = field(default_factory=torch.initial_seed)
    clusters: dict[str, np.ndarray] = field(default_factory=dict)  # each split's groups


_attached: weakref.WeakKeyDictionary[nn.Module, ModelInfo] = weakref.WeakKeyDictionary()


def attach_info(model: nn.Module, info: ModelInfo) -> None:
    """Note what `model` is trained on, so that `save_model(model)` needs no other argument."""
    _attached[unwrap_model(model)] = info


def attached_info(model: nn.Module) -> ModelInfo | None:
    return _attached.get(unwrap_model(model))


def unwrap_model(model: nn.Module) -> nn.Module:
    """Return the module inside `torch.compile` or a parallel wrapper, which rename weights."""
    if isinstance(model, nn.DataParallel | nn.parallel.DistributedDataParallel):
        return unwrap_model(model.module)
    inner = model._modules.get("_orig_mod")
    return model if inner is None else unwrap_model(inner)


@contextlib.contextmanager
def eval_mode(model: nn.Module) -> Iterator[None]:
    """Run `model` eagerly in eval mode and fp32. Restore its modes and torch's generator after."""
    modes = [(module, module.training) for module in model.modules()]
    compiled, model._compiled_call_impl = model._compiled_call_impl, None
    try:
        with torch.no_grad(), torch.random.fork_rng(devices=[]), full_precision():
            model.eval()
            yield
    finally:
        model._compiled_call_impl = compiled
        for module, training in modes:
            module.training = training


def as_input_of(model: nn.Module, inputs: Tensor) -> Tensor:
    """Move `inputs` to the model's device, and convert floats to its dtype."""
    weight = next((one for one in model.parameters() if one.is_floating_point()), torch.empty(0))
    return inputs.to(weight) if inputs.is_floating_point() else inputs.to(weight.device)


def find_inputs(model: nn.Module, info: ModelInfo) -> tuple[Preprocessing, Tensor | None]:
    """Return the model's preprocessing, and an example batch if one is known or can be guessed."""
    if info.data is not None:
        return _preprocessing_of(info.data), next(info.data.validation.batches(3))[0]
    example = info.example if info.example is not None else _guess_example(model)
    if example is None:
        return Preprocessing(input="unknown", shape=None, mean=info.mean, std=info.std), None
    preprocessing = Preprocessing(
        input="unknown", shape=tuple(example.shape[1:]) or (1,), mean=info.mean, std=info.std
    )
    if not example.is_floating_point():
        preprocessing.input, preprocessing.dtype = "numbers", "int64"
    elif info.mean:
        preprocessing.input = "image"
    elif example.min() < 0 or example.max() > 1:  # not plain pixels, so none may be made up
        preprocessing.input = "numbers"
    if info.example is None and example.dim() == 4:
        preprocessing.any_size = _accepts(model, example.repeat(1, 1, 2, 2))
    return preprocessing, example[:3]


def _preprocessing_of(data: Data) -> Preprocessing:
    published = AS_PUBLISHED.get(data.name, {})
    if len(data.shape) != 3:
        return Preprocessing(input="numbers", shape=data.shape, **published)
    stored = data.train.inputs
    decoded = tuple(stored.shape[1:]) if isinstance(stored, Tensor) else data.shape
    return Preprocessing(input="image", shape=data.shape, decoded_shape=decoded, **published)


def _guess_example(model: nn.Module) -> Tensor | None:
    batches = (torch.rand(2, *shape) for shape in _likely_shapes(model))
    return next((batch for batch in batches if _accepts(model, batch)), None)


def _likely_shapes(model: nn.Module) -> Iterator[tuple[int, ...]]:
    layers = list(model.modules())
    convolution = next((one for one in layers if isinstance(one, nn.Conv2d)), None)
    if convolution is not None:
        for side in dict.fromkeys([*USUAL_SIDES, *range(4, 65)]):
            yield convolution.in_channels, side, side
    for layer in layers:
        if isinstance(layer, nn.Linear):
            yield (layer.in_features,)


def _accepts(model: nn.Module, batch: Tensor) -> bool:
    try:
        outputs = model(as_input_of(model, batch))
    except Exception:  # a user's forward may raise anything at a wrong shape
        return False
    # view(-1, n) lets some wrong shapes through, as a batch of another length.
    return isinstance(outputs, Tensor) and outputs.shape[:1] == batch.shape[:1]


@contextlib.contextmanager
def full_precision() -> Iterator[None]:
    """Turn off TF32, which keeps ten bits of a float32, so that scores equal a bundle's."""
    backends: Any = torch.backends
    switches = []
    if hasattr(backends.mkldnn, "matmul"):  # the newer switches, from torch 2.9 on
        switches += [backends.cuda.matmul, backends.mkldnn.matmul]
        switches += [backends.cudnn.conv, backends.cudnn.rnn]
    before = [switch.fp32_precision for switch in switches]
    # torch has two older switches as well. It raises on reading one that disagrees with the newer
    # ones, as when a script has set only those; so both kinds are set.
    matmul, cudnn = "highest", True
    with contextlib.suppress(RuntimeError):
        matmul = torch.get_float32_matmul_precision()
    with contextlib.suppress(RuntimeError):
        cudnn = backends.cudnn.allow_tf32

    def choose(matmul: str, cudnn: bool, precisions: list[str]) -> None:
        torch.set_float32_matmul_precision(matmul)
        backends.cudnn.allow_tf32 = cudnn
        for switch, precision in zip(switches, precisions, strict=True):
            switch.fp32_precision = precision

    choose("highest", False, ["ieee"] * len(switches))
    try:
        yield
    finally:
        choose(matmul, cudnn, before)
