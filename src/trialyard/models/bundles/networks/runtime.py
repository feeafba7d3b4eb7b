"""What running a network needs without torch: batch sizes, decoding outputs, and ONNX Runtime."""

import math
import os
from collections.abc import Callable
from typing import Any

import numpy as np

from trialyard.core.errors import TrialyardError
from trialyard.core.process import compute_threads
from trialyard.models.bundles.manifest import Manifest

Runner = Callable[[np.ndarray], np.ndarray]

_TYPES = {"float": np.float32, "double": np.float64, "float16": np.float16, "int32": np.int32}


def batch_size(shape: tuple[int, ...], minimum: int = 4) -> int:
    """Return a batch size at which the feature maps of inputs of `shape` fit in memory."""
    return max(minimum, min(512, 2**18 // math.prod(shape)))


def as_numpy(tensor: Any) -> np.ndarray:
    """Return a tensor as an array. NumPy has no bfloat16, so that becomes float32."""
    tensor = tensor.detach().cpu()
    return (tensor.float() if str(tensor.dtype) == "torch.bfloat16" else tensor).numpy()


def decode_outputs(outputs: np.ndarray, manifest: Manifest) -> np.ndarray:
    """Return class probabilities or numbers, a row an input. One output can serve two classes."""
    values = outputs.reshape(len(outputs), -1)
    if not manifest.classes:
        return values if values.dtype == np.float64 else values.astype(np.float32)
    values, are_logits = values.astype(np.float64), manifest.outputs == "logits"
    with np.errstate(all="ignore"):  # a diverged model's outputs overflow
        if values.shape[1] == 1:
            second = 1 / (1 + np.exp(-values)) if are_logits else values
            return np.hstack([1 - second, second])
        if not are_logits:
            return values
        powers = np.exp(values - values.max(1, keepdims=True))
        return powers / powers.sum(1, keepdims=True)


class OnnxExportError(TrialyardError):
    """No exporter gives a file with the network's outputs."""


def onnx_runner(content: bytes) -> Runner:
    """Return a function that runs an ONNX file. Given only bytes, it cannot read other files."""
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")  # else it reports its use to its maker
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = compute_threads()
    options.log_severity_level = 4  # errors are raised, so they need no log
    session = onnxruntime.InferenceSession(content, options, providers=["CPUExecutionProvider"])
    [given] = session.get_inputs()
    kind = _TYPES.get(given.type.removeprefix("tensor(").removesuffix(")"), np.int64)
    return lambda inputs: session.run(None, {given.name: np.ascontiguousarray(inputs, kind)})[0]
