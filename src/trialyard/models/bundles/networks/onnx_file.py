"""Exports a network to ONNX, and checks the file's outputs against the network's."""

import contextlib
import io
import warnings
from importlib.util import find_spec
from typing import Any

import torch
from torch import Tensor, nn

from trialyard.core.errors import TrialyardError, install_command
from trialyard.models.bundles.networks.metadata import as_input_of, eval_mode
from trialyard.models.bundles.networks.runtime import OnnxExportError, as_numpy, onnx_runner

TOLERANCE = 1e-4  # as a share of the largest output
GPU_TOLERANCE = 1e-2  # TF32 keeps ten bits

Samples = dict[str, Tensor]  # "input N" and "output N" of the model itself, and a "tolerance"

_NAMES: dict[str, Any] = {"input_names": ["input"], "output_names": ["output"]}
_TO_PYTHON = {
    "__bool__",
    "__int__",
    "__float__",
    "__index__",
    "__array__",
    "item",
    "tolist",
    "numpy",
}


def require(*packages: str) -> None:
    """Raise unless the `packages` of the `onnx` extra are installed."""
    if missing := [name for name in packages if not find_spec(name)]:
        raise TrialyardError(f"ONNX needs {' and '.join(missing)}; run: {install_command('onnx')}")


def samples_of(model: nn.Module, example: Tensor, any_size: bool) -> Samples:
    """Return inputs and outputs to check a file by, at other batch sizes than the traced one."""
    batches = [_batch(model, example, 1), _batch(model, example, 3)]
    if any_size:
        batches.append(batches[0].repeat(1, 1, 2, 2))
    samples = {"tolerance": torch.tensor(TOLERANCE if batches[0].is_cpu else GPU_TOLERANCE)}
    for number, batch in enumerate(batches):
        samples[f"input {number}"] = batch.cpu().contiguous()
        samples[f"output {number}"] = model(batch).cpu().contiguous().clone()
    return samples


def to_onnx(model: nn.Module, example: Tensor, any_size: bool, samples: Samples | None) -> bytes:
    """Export `model` for batches of any size. The file must reproduce `samples`, if given."""
    require("onnx", *(["onnxruntime"] if samples else []))
    axes = {0: "batch", 2: "height", 3: "width"} if any_size else {0: "batch"}
    problem = ""
    # The first takes a tenth of a second and the second several, but it knows more operators.
    for export in (_export_by_tracing, _export_by_dynamo):
        try:
            with warnings.catch_warnings(action="ignore"):
                content = export(model, _batch(model, example, 2), axes)
        except Exception as error:  # each exporter has kinds of its own
            problem = problem or _first_line(error)
            continue
        if not (difference := samples and onnx_mismatch(content, samples)):
            return content
        problem = problem or difference
    raise OnnxExportError(f"{type(model).__name__} cannot be written as ONNX: {problem}")


def onnx_mismatch(content: bytes, samples: Samples) -> str | None:
    """Describe how the file's outputs differ from those in `samples`, if they do."""
    require("onnxruntime")
    try:
        run = onnx_runner(content)
        inputs = [samples[f"input {number}"] for number in range(len(samples) // 2)]
        results = [torch.from_numpy(run(as_numpy(batch))) for batch in inputs]
    except Exception as error:  # the runtime's errors have no common base
        return _first_line(error)
    for number, outputs in enumerate(results):
        expected = samples[f"output {number}"].double()
        if outputs.shape != expected.shape:
            return "its outputs have another shape than the model's"
        difference = (outputs - expected).abs().max()
        if not difference <= samples["tolerance"] * expected.abs().max().clamp(min=1):
            return f"its outputs differ from the model's by {difference:.3g}"
    return None


def _reads_values(model: nn.Module, example: Tensor) -> bool:
    """Return whether `forward` turns anything computed from its input into a Python value."""
    called = set()

    class Watched(Tensor):
        @classmethod
        def __torch_function__(
            cls, func: Any, types: Any, args: Any = (), kwargs: Any = None
        ) -> Any:
            called.add(getattr(func, "__name__", ""))
            return super().__torch_function__(func, types, args, kwargs)

    with eval_mode(model), contextlib.suppress(Exception):  # some operators take no subclass
        model(example.clone().as_subclass(Watched))
    return bool(called & _TO_PYTHON)


def _export_by_tracing(model: nn.Module, example: Tensor, axes: dict[int, str]) -> bytes:
    if _reads_values(model, example):  # a trace would give every input the example's
        raise OnnxExportError(
            "its forward branches on its input's values, or reads them into Python"
        )
    file: Any = io.BytesIO()
    dynamic = {"input": axes, "output": {0: "batch"}}
    torch.onnx.export(model, (example,), file, dynamo=False, dynamic_axes=dynamic, **_NAMES)
    return file.getvalue()


def _export_by_dynamo(model: nn.Module, example: Tensor, axes: dict[int, str]) -> bytes:
    with contextlib.redirect_stderr(io.StringIO()):  # a failure prints the whole graph
        program = torch.onnx.export(
            model, (example,), dynamo=True, dynamic_shapes=(axes,), verbose=False, **_NAMES
        )
    assert program is not None
    return program.model_proto.SerializeToString()


def _batch(model: nn.Module, example: Tensor, length: int) -> Tensor:
    return as_input_of(model, example[torch.arange(length) % len(example)])


def _first_line(error: Exception) -> str:
    return (str(error).strip() or repr(error)).splitlines()[0][:300]
