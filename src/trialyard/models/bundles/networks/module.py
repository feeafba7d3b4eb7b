"""A bundle's network as a torch module."""

from pathlib import Path

import numpy as np
import safetensors.torch
import torch
from torch import Tensor, nn

from trialyard.core.errors import InputError
from trialyard.models.bundles.manifest import ONNX, WEIGHTS, Manifest, damaged
from trialyard.models.bundles.networks.description import architecture_change, rebuild
from trialyard.models.bundles.networks.metadata import as_input_of, unwrapped
from trialyard.models.bundles.networks.precision import full_precision


@torch.no_grad()
@full_precision()
def run_module(module: nn.Module, inputs: Tensor | np.ndarray) -> Tensor:
    if isinstance(inputs, np.ndarray):
        inputs = torch.from_numpy(np.ascontiguousarray(inputs))
    return module(as_input_of(module, inputs))


def load_module(folder: Path, manifest: Manifest, model: nn.Module | None = None) -> nn.Module:
    """`model`, or else the rebuilt network, with the bundle's weights and in eval mode."""
    try:
        weights = safetensors.torch.load((folder / WEIGHTS).read_bytes())
    except safetensors.SafetensorError as error:
        raise damaged(folder, f"{WEIGHTS} cannot be read ({error})") from None
    if model is None:
        return _rebuilt(folder, manifest, weights).eval()
    if not isinstance(model, nn.Module):
        raise InputError(f"model must be a torch.nn.Module, such as Net(...); got {model!r}")
    if change := architecture_change(weights, unwrapped(model).state_dict()):
        chosen = f"; the trial's parameters were {manifest.parameters}" if manifest.trial else ""
        raise InputError(f"model does not fit the weights in {folder}, since {change}{chosen}")
    unwrapped(model).load_state_dict(weights)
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
