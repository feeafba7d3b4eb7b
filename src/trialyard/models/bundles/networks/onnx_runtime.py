"""Runs a network's ONNX file. It needs no torch."""

import os
from collections.abc import Callable

import numpy as np

from trialyard.core.errors import TrialyardError
from trialyard.core.process import compute_threads

Runner = Callable[[np.ndarray], np.ndarray]

_TYPES = {"float": np.float32, "double": np.float64, "float16": np.float16, "int32": np.int32}


class NoOnnx(TrialyardError):
    """No exporter gives a file with the network's outputs."""


def runner(content: bytes) -> Runner:
    """Given bytes and no path, the runtime has no folder to read a file's external data from."""
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")  # else it reports its use to its maker
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = compute_threads()
    options.log_severity_level = 4  # errors are raised, so they need no log
    session = onnxruntime.InferenceSession(content, options, providers=["CPUExecutionProvider"])
    [given] = session.get_inputs()
    kind = _TYPES.get(given.type.removeprefix("tensor(").removesuffix(")"), np.int64)
    return lambda inputs: session.run(None, {given.name: np.ascontiguousarray(inputs, kind)})[0]
