"""Describes a network as JSON, and rebuilds it with a bundle's weights.

Only the built-in networks and the layers listed here are rebuilt, so loading runs no stored code.
"""

import inspect
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.torch
import torch
from torch import Tensor, fx, nn
from torch.nn.parameter import is_lazy

from trialyard.core.errors import InputError
from trialyard.models import build
from trialyard.models.bundles.manifest import ONNX, WEIGHTS, Manifest, damaged
from trialyard.models.bundles.networks.metadata import as_input_of, full_precision, unwrap_model
from trialyard.models.registry import built_as, is_built_in

Description = dict[str, Any]  # its "kind" is built-in, layer, sequence or own

_FAMILIES = (
    "Linear Conv1d Conv2d BatchNorm1d BatchNorm2d LayerNorm GroupNorm",
    "MaxPool1d MaxPool2d AvgPool1d AvgPool2d AdaptiveAvgPool1d AdaptiveAvgPool2d AdaptiveMaxPool2d",
    "ReLU ReLU6 LeakyReLU PReLU ELU SELU GELU SiLU Mish Hardswish Softplus Sigmoid Tanh",
    "Softmax LogSoftmax Dropout Dropout1d Dropout2d Flatten Unflatten Identity",
)
LAYERS: dict[str, type[nn.Module]] = {
    name: getattr(nn, name) for family in _FAMILIES for name in family.split()
}
TORCHVISION_NORMALIZE = "torchvision.transforms.transforms.Normalize"


class Normalize(nn.Module):
    """Does what torchvision's Normalize does, which would take seconds to import."""

    def __init__(self, mean: Any, std: Any) -> None:
        super().__init__()
        self.mean, self.std = mean, std

    def forward(self, images: Tensor) -> Tensor:
        mean, std = (images.new_tensor(one).view(-1, 1, 1) for one in (self.mean, self.std))
        return (images - mean) / std


class Chain(nn.Module):
    """Calls layers in turn. They sit at dotted paths, so that weights keep their names."""

    def __init__(self, layers: list[tuple[str, nn.Module]]) -> None:
        super().__init__()
        self._paths = [path for path, _ in layers]
        for path, layer in layers:
            *parents, name = path.split(".")
            holder: nn.Module = self
            for parent in parents:
                if parent not in holder._modules:
                    holder.add_module(parent, nn.Module())
                holder = holder.get_submodule(parent)
            holder.add_module(name, layer)

    def forward(self, inputs: Tensor) -> Tensor:
        for path in self._paths:
            inputs = self.get_submodule(path)(inputs)
        return inputs


def describe(model: nn.Module) -> Description:
    """Return the description of `model`. Its kind is "own" if `rebuild` could not build it."""
    own = {"kind": "own", "name": type(model).__name__}
    if any(map(_is_altered, model.modules())):
        return own
    return _describe_whole(model) or _describe_sequence(model) or own


def rebuild(description: Description) -> nn.Module:
    """Build a described network with new weights. Names are looked up, and never imported."""
    kind, name = description["kind"], description.get("name", "")
    if kind == "sequence":
        return Chain([(one["path"], rebuild(one)) for one in description["layers"]])
    options = description["options"]
    if kind == "built-in" and is_built_in(name):
        shapes = {"in_shape": description["in_shape"], "outputs": description["outputs"]}
        return build({**options, "_name": name}, **shapes)
    if kind == "layer" and (layer := (LAYERS | {"Normalize": Normalize}).get(name)):
        return layer(**{key: tuple(x) if isinstance(x, list) else x for key, x in options.items()})
    raise InputError(f"this trialyard has no network or layer {name!r}")


def _is_altered(module: nn.Module) -> bool:
    return bool(module._forward_hooks or module._forward_pre_hooks or "forward" in vars(module))


def _describe_whole(module: nn.Module) -> Description | None:
    """Describe a built-in network or a single known layer."""
    if recipe := built_as(module):
        return {"kind": "built-in", **recipe}
    kind = type(module)
    if f"{kind.__module__}.{kind.__name__}" == TORCHVISION_NORMALIZE or kind is Normalize:
        options = {
            name: torch.as_tensor(getattr(module, name), dtype=torch.float64).flatten().tolist()
            for name in ("mean", "std")
        }
    elif kind in LAYERS.values():
        options = _options(module)
    else:
        return None
    return {"kind": "layer", "name": kind.__name__, "options": options}


def _options(layer: nn.Module) -> dict[str, Any]:
    """Return a layer's arguments, which torch keeps under their names, except for `bias`."""
    names = [name for name in inspect.signature(type(layer)).parameters if hasattr(layer, name)]
    values = {name: getattr(layer, name) for name in names}
    if "bias" in values:
        values["bias"] = values["bias"] is not None
    # A search may have given NumPy's numbers.
    return {name: x.item() if hasattr(x, "item") else x for name, x in values.items()}


def _may_be_sequential(module: nn.Module) -> bool:
    """Return whether to trace `module`. A NAS space is, since users cannot rebuild it."""
    is_space = any(base.__name__ == "ModelSpace" for base in type(module).__mro__)
    return is_space or type(module) in (nn.Sequential, Chain)


class _Tracer(fx.Tracer):
    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        # Found beforehand: while tracing, a mere look at a weight becomes a step of the graph.
        self.entered = {
            one for one in model.modules() if _may_be_sequential(one) and not _describe_whole(one)
        }

    def is_leaf_module(self, module: nn.Module, path: str) -> bool:
        return module not in self.entered


def _describe_sequence(model: nn.Module) -> Description | None:
    """Describe a model that only calls known layers, each on the output of the last."""
    if not _may_be_sequential(model):
        return None
    try:
        previous, *nodes = _Tracer(model).trace(model).nodes
    except Exception:  # forward looks at its input's values
        return None
    layers = []
    for node in nodes:
        if node.args != (previous,) or node.kwargs:
            return None
        if node.op != "output":
            layer = node.op == "call_module" and _describe_whole(
                model.get_submodule(str(node.target))
            )
            if not layer:
                return None
            layers.append({"path": node.target, **layer})
        previous = node
    prefixes = tuple(f"{layer['path']}." for layer in layers)
    if not all(name.startswith(prefixes) for name in model.state_dict()):
        return None
    return {"kind": "sequence", "name": type(model).__name__, "layers": layers}


def architecture_change(then: dict[str, Any], now: dict[str, Any]) -> str | None:
    """Describe the first difference in names or shapes between two state dicts."""

    def shape(state: dict[str, Any], name: str) -> object:
        return list(getattr(state[name], "shape", ())) if name in state else "absent"

    for name in {**now, **then}:
        if name in now and is_lazy(now[name]):  # it has no shape until it is loaded
            continue
        if (before := shape(then, name)) != (after := shape(now, name)):
            return f"the architecture changed: {name} was {before} and is {after}"
    return None


@torch.no_grad()
@full_precision()
def run_module(module: nn.Module, inputs: Tensor | np.ndarray) -> Tensor:
    """Return the outputs of `module`, computed in full precision."""
    if isinstance(inputs, np.ndarray):
        inputs = torch.from_numpy(np.ascontiguousarray(inputs))
    return module(as_input_of(module, inputs))


def load_module(folder: Path, manifest: Manifest, model: nn.Module | None = None) -> nn.Module:
    """Load the bundle's weights into `model`, or else the rebuilt network, in eval mode."""
    try:
        weights = safetensors.torch.load((folder / WEIGHTS).read_bytes())
    except safetensors.SafetensorError as error:
        raise damaged(folder, f"{WEIGHTS} cannot be read ({error})") from None
    if model is None:
        return _rebuilt(folder, manifest, weights).eval()
    if not isinstance(model, nn.Module):
        raise InputError(f"model must be a torch.nn.Module, such as Net(...); got {model!r}")
    if change := architecture_change(weights, unwrap_model(model).state_dict()):
        chosen = f"; the trial's parameters were {manifest.parameters}" if manifest.trial else ""
        raise InputError(f"model does not fit the weights in {folder}, since {change}{chosen}")
    unwrap_model(model).load_state_dict(weights)
    return model.eval()


def _rebuilt(folder: Path, manifest: Manifest, weights: dict[str, Tensor]) -> nn.Module:
    if manifest.network.get("kind") == "own":
        other_way = ", or onnx=True to run its ONNX file" if ONNX in manifest.files else ""
        raise InputError(
            f"{folder} holds the weights of a {manifest.network.get('name')!r}, which only your "
            f"code can build; give load_model such a module as model={other_way}"
        )
    try:
        with torch.random.fork_rng(devices=[]):  # its first weights are drawn only to be replaced
            with torch.device("meta"):  # wrong sizes are found before they take any memory
                change = architecture_change(weights, rebuild(manifest.network).state_dict())
            if change:
                raise ValueError(change)
            network = rebuild(manifest.network)
    except (LookupError, TypeError, ValueError, AttributeError, RuntimeError) as error:
        raise InputError(f"cannot rebuild the network of the bundle {folder}: {error}") from None
    network.load_state_dict(weights, assign=True)  # which keeps their type
    if any(isinstance(layer, nn.Conv2d) for layer in network.modules()):
        network.to(memory_format=torch.channels_last)  # as in training, and faster
    return network
