"""A bundle's network, ready to predict. Through ONNX it needs no torch."""

from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from trialyard.core.errors import InputError, TrialyardError
from trialyard.models.bundles.manifest import NAME, ONNX, WEIGHTS, Manifest, damaged
from trialyard.models.bundles.model import Batch, Model
from trialyard.models.bundles.networks.inputs import input_batches
from trialyard.models.bundles.networks.runtime import Runner, as_numpy, decode_outputs, onnx_runner

if TYPE_CHECKING:
    from torch import nn


class NetworkModel(Model):
    """A bundle's network, as `trialyard.load_model` returns it. See `Model` for its methods.

    Attributes
    ----------
    module : torch.nn.Module or None
        The network in eval mode, or None if the ONNX file runs in its place.
    """

    def __init__(
        self, folder: Path, manifest: Manifest, model: "nn.Module | None", onnx: bool
    ) -> None:
        super().__init__(folder, manifest)
        if manifest.preprocessing is None or WEIGHTS not in manifest.files:
            raise damaged(folder, f"{NAME} lacks the preprocessing or the weights")
        if onnx and model is not None:
            raise InputError("give load_model either model or onnx, not both")
        self.preprocessing = manifest.preprocessing
        self.module: nn.Module | None = None
        if onnx:
            self._run_onnx = _onnx_runner(folder, manifest)
        else:
            from trialyard.models.bundles.networks.description import load_module

            self.module = load_module(folder, manifest, model)

    def __call__(self, inputs: Any) -> Any:
        """Return the network's raw outputs, without any preprocessing.

        Parameters
        ----------
        inputs : Tensor or numpy.ndarray
            A batch in the shape and scale that the network takes.

        Returns
        -------
        Tensor or numpy.ndarray
            The outputs, such as logits, of the same kind as `inputs`.
        """
        is_array = isinstance(inputs, np.ndarray)
        if self.module is not None:
            from trialyard.models.bundles.networks.description import run_module

            outputs = run_module(self.module, inputs)
            return as_numpy(outputs) if is_array else outputs
        if is_array:
            return self._run_onnx(inputs)
        import torch

        return torch.from_numpy(self._run_onnx(as_numpy(inputs)))

    def batches(self, inputs: Any) -> Iterator[Batch]:
        done = 0
        for batch, files in input_batches(inputs, self.preprocessing, self.dialect):
            try:
                values = decode_outputs(self(batch), self._manifest)
            except Exception as error:  # torch, the ONNX runtime and a user's class have their own
                shape = "x".join(map(str, batch.shape[1:]))
                raise InputError(f"the model cannot take inputs of {shape}: {error}") from error
            if len(values) != len(batch) or len(self.classes) not in (0, values.shape[1]):
                raise InputError("the model's outputs do not match the inputs or the classes")
            if not (finite := np.isfinite(values).all(1)).all():
                number = done + int(finite.argmin()) + 1
                raise TrialyardError(f"the model's output for input {number} is not finite")
            done += len(batch)
            yield Batch(values, files)


def _onnx_runner(folder: Path, manifest: Manifest) -> Runner:
    if ONNX not in manifest.files:
        why = manifest.network.get("why_no_onnx", "export it with --onnx")
        raise InputError(f"the bundle {folder} has no ONNX file: {why}")
    try:
        return onnx_runner((folder / ONNX).read_bytes())
    except ModuleNotFoundError:
        raise
    except Exception as error:  # the runtime's errors have no common base
        raise damaged(folder, f"{ONNX} cannot be run ({error})") from None
