"""Writes a network as ONNX, and runs such a file."""

import contextlib
import io
import warnings
from collections.abc import Callable
from importlib.util import find_spec
from typing import Any

import torch
from torch import Tensor, nn

from trialyard.bundles.facts import as_input_of
from trialyard.errors import TrialyardError

EXTRA = "pip install 'trialyard[onnx]'"
TOLERANCE = 1e-4  # as a share of the largest output
GPU_TOLERANCE = 1e-2  # TF32 keeps ten bits


def require(*packages: str) -> None:
    if missing := [name for name in packages if not find_spec(name)]:
        raise TrialyardError(f"ONNX needs {' and '.join(missing)}: {EXTRA}")


def to_onnx(model: nn.Module, example: Tensor, any_size: bool = False) -> bytes:
    """A file for batches of any length, whose outputs were checked against the model's."""
    require("onnx", "onnxruntime")
    # Checked at other lengths than the traced one, which an exporter may have fixed.
    traced, *checked = (
        as_input_of(model, example[torch.arange(length) % len(example)]) for length in (2, 1, 3)
    )
    if any_size:
        checked.append(traced.repeat(1, 1, 2, 2))
    axes = {0: "batch", 2: "height", 3: "width"} if any_size else {0: "batch"}
    problem = ""
    # The first takes a tenth of a second and the second several, but it knows more operators.
    for export in (_by_tracing, _by_dynamo):
        try:
            with warnings.catch_warnings(action="ignore"):
                content = export(model, traced, axes)
            run = runner(content)
            for inputs in checked:
                _compare(run(inputs), model(inputs))
        except Exception as error:  # each exporter and the runtime have kinds of their own
            problem = problem or (str(error).strip() or repr(error)).splitlines()[0][:300]
        else:
            return content
    raise TrialyardError(f"{type(model).__name__} cannot be written as ONNX: {problem}")


def runner(content: bytes) -> Callable[[Tensor], Tensor]:
    """Given bytes and no path, the runtime has no folder to read a file's external data from."""
    require("onnxruntime")
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    options.log_severity_level = 4  # errors are raised, so they need no log
    session = onnxruntime.InferenceSession(content, options, providers=["CPUExecutionProvider"])
    [given] = session.get_inputs()
    types = {"tensor(float)": torch.float32, "tensor(double)": torch.float64}
    types |= {"tensor(float16)": torch.float16, "tensor(int32)": torch.int32}

    def run(inputs: Tensor) -> Tensor:
        array = inputs.to("cpu", types.get(given.type, torch.int64)).contiguous().numpy()
        return torch.from_numpy(session.run(None, {given.name: array})[0])

    return run


_NAMES: dict[str, Any] = {"input_names": ["input"], "output_names": ["output"]}


def _by_tracing(model: nn.Module, example: Tensor, axes: dict[int, str]) -> bytes:
    file: Any = io.BytesIO()
    dynamic = {"input": axes, "output": {0: "batch"}}
    torch.onnx.export(model, (example,), file, dynamo=False, dynamic_axes=dynamic, **_NAMES)
    return file.getvalue()


def _by_dynamo(model: nn.Module, example: Tensor, axes: dict[int, str]) -> bytes:
    with contextlib.redirect_stderr(io.StringIO()):  # a failure prints the whole graph
        program = torch.onnx.export(
            model, (example,), dynamo=True, dynamic_shapes=(axes,), verbose=False, **_NAMES
        )
    assert program is not None
    return program.model_proto.SerializeToString()


def _compare(outputs: Tensor, expected: Tensor) -> None:
    tolerance = TOLERANCE if expected.is_cpu else GPU_TOLERANCE
    expected = expected.detach().cpu().double()
    if outputs.shape != expected.shape:
        raise ValueError("its outputs have another shape than the model's")
    difference = (outputs - expected).abs().max().item()
    if not difference <= tolerance * max(1, expected.abs().max().item()):
        raise ValueError(f"its outputs differ from the model's by {difference:.3g}")
