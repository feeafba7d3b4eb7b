"""A bundle's network, ready to predict."""

from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import Tensor, nn

from trialyard.bundles.manifest import NAME, ONNX, WEIGHTS, Manifest, damaged
from trialyard.bundles.model import Batch, Model
from trialyard.errors import InputError, TrialyardError
from trialyard.networks import onnx_file
from trialyard.networks.description import architecture_change, rebuild
from trialyard.networks.inputs import input_batches
from trialyard.networks.metadata import as_input_of, unwrapped
from trialyard.networks.scoring import values_of


class NetworkModel(Model):
    """`module` is the torch module, in eval mode, or None if the ONNX file runs in its place."""

    def __init__(
        self, folder: Path, manifest: Manifest, model: nn.Module | None, onnx: bool
    ) -> None:
        super().__init__(folder, manifest)
        if manifest.preprocessing is None or WEIGHTS not in manifest.files:
            raise damaged(folder, f"{NAME} lacks the preprocessing or the weights")
        if onnx and model is not None:
            raise InputError("give load_model either model or onnx, not both")
        self.preprocessing = manifest.preprocessing
        self.module = None if onnx else load_module(folder, manifest, model)
        self._run = self._run_module if self.module is not None else _onnx_runner(folder, manifest)

    def __call__(self, inputs: Tensor) -> Tensor:
        """The network's own outputs, for a batch that is already as it takes it."""
        return self._run(inputs)

    def batches(self, inputs: Any) -> Iterator[Batch]:
        done = 0
        for batch, files in input_batches(inputs, self.preprocessing, self.spelling):
            try:
                values = values_of(self(batch), self._manifest)
            except Exception as error:  # torch, the ONNX runtime and a user's class have their own
                shape = "x".join(map(str, batch.shape[1:]))
                raise InputError(f"the model cannot take inputs of {shape}: {error}") from error
            if len(values) != len(batch) or len(self.classes) not in (0, values.shape[1]):
                raise InputError("the model's outputs do not match the inputs or the classes")
            if not (finite := values.isfinite().all(1)).all():
                number = done + int(finite.int().argmin()) + 1
                raise TrialyardError(f"the model's output for input {number} is not finite")
            done += len(batch)
            yield Batch(values.numpy(), files)

    @torch.no_grad()
    def _run_module(self, inputs: Tensor) -> Tensor:
        assert self.module is not None
        return self.module(as_input_of(self.module, inputs))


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


def _onnx_runner(folder: Path, manifest: Manifest) -> Callable[[Tensor], Tensor]:
    if ONNX not in manifest.files:
        why = manifest.network.get("why_no_onnx", "export it with --onnx")
        raise InputError(f"the bundle {folder} has no ONNX file: {why}")
    onnx_file.require("onnxruntime")
    try:
        return onnx_file.runner((folder / ONNX).read_bytes())
    except Exception as error:  # the runtime's errors have no common base
        raise damaged(folder, f"{ONNX} cannot be run ({error})") from None
