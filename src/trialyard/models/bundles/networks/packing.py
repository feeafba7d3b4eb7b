"""Turns a trained network, and what is known about it, into a bundle's files."""

from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import Tensor, nn

from trialyard.core.errors import InputError, TrialyardError
from trialyard.core.files import MODEL_FOLDER
from trialyard.models.bundles.diagnostics import write_diagnostics
from trialyard.models.bundles.manifest import ONNX, ONNX_SAMPLES, WEIGHTS, Manifest, Scores
from trialyard.models.bundles.networks import scoring
from trialyard.models.bundles.networks.description import describe
from trialyard.models.bundles.networks.metadata import (
    ModelInfo,
    as_input_of,
    evaluating,
    find_inputs,
    unwrapped,
)
from trialyard.models.bundles.networks.onnx_file import samples_of, to_onnx
from trialyard.models.bundles.networks.outputs import as_numpy, values_of
from trialyard.models.bundles.networks.uncertainty import add_context
from trialyard.models.bundles.writing import new_bundle

NO_SHAPE = "its input's shape is unknown; pass save_model a batch of inputs as example="


def pack(
    model: nn.Module,
    folder: Path,
    info: ModelInfo,
    predictions: dict[str, scoring.Pair] | None = None,
    scores: Scores | None = None,
) -> Manifest:
    """`predictions` has what these weights already gave, by split, which spares a second pass."""
    model, predictions = unwrapped(model), dict(predictions or {})
    with evaluating(model):
        preprocessing, example = find_inputs(model, info)
        manifest = Manifest(
            kind="network",
            **_meaning_of_outputs(model, example, info),
            network=describe(model),
            preprocessing=preprocessing,
            dataset=info.data.name if info.data else None,
            parameters=info.parameters,
            settings=info.settings,
            torch_seed=info.torch_seed,
            scores=scores or {},
            versions={"torch": str(torch.__version__)},
        )
        for name in ("validation", "test"):
            if (split := getattr(info.data, name, None)) is not None:
                if name not in predictions or len(predictions[name][1]) != len(split):
                    predictions[name] = scoring.run(model, split)
                manifest.scores[name] = scoring.bundle_scores(predictions[name], manifest)
                _add_context(manifest, name, predictions[name], info)
        with new_bundle(folder, manifest) as draft:
            (draft / WEIGHTS).write_bytes(safetensors.torch.save(_weights(model)))
            if "validation" in predictions and predictions["validation"][0].dim() <= 2:
                pairs = scoring.actual_and_predicted(predictions["validation"], manifest)
                write_diagnostics(draft, *pairs, classes=len(manifest.classes))
            if manifest.network["kind"] == "own":  # now or never: an export will not have the class
                try:
                    _write_onnx(model, example, preprocessing.any_size, draft, folder)
                except TrialyardError as error:
                    manifest.network["why_no_onnx"] = str(error)
    return manifest


def _add_context(manifest: Manifest, split: str, pair: scoring.Pair, info: ModelInfo) -> None:
    assert info.data
    values, trained = values_of(as_numpy(pair[0]), manifest), as_numpy(info.data.train.targets)
    add_context(manifest, split, values, as_numpy(pair[1]), trained, info.clusters.get(split))


def _write_onnx(
    model: nn.Module, example: Tensor | None, any_size: bool, draft: Path, folder: Path
) -> None:
    if example is None:
        raise TrialyardError(NO_SHAPE)
    samples = samples_of(model, example, any_size)
    # A trial leaves the check to the export. Importing the runtime starts a thread, so the warm
    # server could load neither it nor anything else that the trials import as they run.
    in_trial = folder.name == MODEL_FOLDER
    (draft / ONNX).write_bytes(to_onnx(model, example, any_size, None if in_trial else samples))
    if in_trial:
        (draft / ONNX_SAMPLES).write_bytes(safetensors.torch.save(samples))


def _weights(model: nn.Module) -> dict[str, Tensor]:
    """Copies, since safetensors takes neither tied weights nor the channels-last layout."""
    weights = {}
    for name, value in model.state_dict().items():
        if not isinstance(value, Tensor) or nn.parameter.is_lazy(value):
            raise InputError(f"the model's {name} is not a tensor with values, so cannot be saved")
        weights[name] = value.to("cpu", memory_format=torch.contiguous_format, copy=True)
    return weights


def _meaning_of_outputs(
    model: nn.Module, example: Tensor | None, info: ModelInfo
) -> dict[str, Any]:
    """Unless `info` says otherwise, several outputs are classes and a single one is a number."""
    outputs = _outputs(model, example)
    width = outputs.shape[1] if outputs.dim() > 1 else 1
    names = info.classes if info.classes is not None else getattr(info.data, "classes", None)
    classifies = width > 1 if names is None else len(names) > 0
    if (info.task or ("classification" if classifies else "regression")) == "regression":
        return {"task": "regression"}
    if outputs.dim() > 2:  # a class for each pixel, say, which is no row of a table
        return {"task": "regression"}
    count = max(2, width)
    classes = [x.item() if hasattr(x, "item") else x for x in names or range(count)]
    if len(classes) != count:
        raise InputError(f"the model has {width} outputs, but there are {len(classes)} classes")
    sums_to_one = torch.allclose(outputs.sum(-1), torch.tensor(1.0))
    ends_in_softmax = width > 1 and sums_to_one and bool(outputs.min() >= 0)
    ends_in_sigmoid = width == 1 and isinstance([*model.modules()][-1], nn.Sigmoid)
    guess = "probabilities" if ends_in_softmax or ends_in_sigmoid else "logits"
    return {"task": "classification", "classes": classes, "outputs": info.outputs or guess}


def _outputs(model: nn.Module, example: Tensor | None) -> Tensor:
    if example is None:
        widths = [one.out_features for one in model.modules() if isinstance(one, nn.Linear)]
        return torch.zeros(1, widths[-1] if widths else 1)
    try:
        outputs = model(as_input_of(model, example))
    except (RuntimeError, TypeError, ValueError, IndexError) as error:
        shape = tuple(example.shape)
        raise InputError(f"the model cannot take the example batch {shape}: {error}") from None
    if not isinstance(outputs, Tensor):
        raise InputError(f"the model must return a tensor, got {type(outputs).__name__}")
    return outputs.float().cpu()
