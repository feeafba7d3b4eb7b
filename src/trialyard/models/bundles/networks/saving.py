"""Saves a network as a bundle: through `save_model`, or by itself at the end of a trial."""

import contextlib
import dataclasses
import functools
import os
import sys
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, get_args

import numpy as np
import safetensors.torch
import torch
from torch import Tensor, nn

from trialyard.core.errors import InputError, TrialyardError
from trialyard.core.files import MODEL_FOLDER, WHY_NO_MODEL
from trialyard.data.splits import Data
from trialyard.models.bundles.diagnostics import write_diagnostics
from trialyard.models.bundles.folder import new_bundle, output_folder, refuse_existing
from trialyard.models.bundles.manifest import ONNX, ONNX_SAMPLES, WEIGHTS, Manifest, Scores, Task
from trialyard.models.bundles.networks import scoring
from trialyard.models.bundles.networks.description import describe
from trialyard.models.bundles.networks.metadata import (
    ModelInfo,
    as_input_of,
    attached_info,
    eval_mode,
    find_inputs,
    unwrap_model,
)
from trialyard.models.bundles.networks.onnx_file import samples_of, to_onnx
from trialyard.models.bundles.networks.runtime import as_numpy, decode_outputs
from trialyard.models.bundles.networks.scoring import Predictions, add_intervals_and_baseline
from trialyard.results.retention import trial_model_folder

_saved_by_script: set[Path] = set()  # the folders that this process has written
_autosaved: set[Path] = set()

NO_SHAPE = "its input's shape is unknown; pass save_model a batch of inputs as example="


def save_model(
    model: nn.Module,
    folder: str | Path | None = None,
    *,
    data: Data | None = None,
    example: Tensor | np.ndarray | None = None,
    classes: Sequence[Any] | None = None,
    task: Task | None = None,
    mean: float | Sequence[float] | None = None,
    std: float | Sequence[float] | None = None,
    parameters: Mapping[str, Any] | None = None,
    overwrite: bool = False,
) -> Path:
    """Save a network as a bundle, which `load_model`, `predict` and `export` take.

    Call it before reporting the final result, or after each best epoch. A later call with the same
    folder replaces the bundle.

    Parameters
    ----------
    model : torch.nn.Module
        The network. It must take one tensor and return one.
    folder : str or Path, optional
        Where to save. By default this is the trial's own folder, or outside a search a new one
        below ``runs/``.
    data : Data, optional
        The data set from `trialyard.data.load`, which describes the inputs and scores the model.
        By default it is the one that `fit` trained the model on, if any.
    example : Tensor or numpy.ndarray, optional
        A batch of inputs, if there is no `data`. Without either, usual shapes are tried.
    classes : sequence, optional
        The label of each output. Two labels make a single output a binary classifier. By default
        they are those of `data`, or else 0, 1, 2 and so on.
    task : {"classification", "regression"}, optional
        By default, several outputs are classes and a single one is a number.
    mean, std : float or sequence of float, optional
        How the script normalises pixels from 0..1, so that predictions do the same.
    parameters : mapping, optional
        The hyperparameters to record. An export fills in the trial's.
    overwrite : bool, default False
        Allow a `folder` that is not empty. Only the files of an earlier bundle are replaced.

    Returns
    -------
    Path
        The bundle's folder.

    Raises
    ------
    InputError
        If an argument is of the wrong kind, if the model does not fit `example` or `classes`, or
        if `folder` is not empty or cannot be created. It is a ValueError.
    TrialyardError
        If writing fails. An earlier bundle in the folder stays intact.

    Examples
    --------
    >>> import numpy as np
    >>> import trialyard
    >>> from torch import nn
    >>> folder = trialyard.save_model(nn.Linear(4, 2), "iris-model", classes=["setosa", "other"])
    >>> trialyard.load_model(folder).predict_proba(np.zeros((3, 4))).shape
    (3, 2)
    """
    if not isinstance(model, nn.Module):
        raise InputError(f"save_model takes a torch.nn.Module, got {type(model).__name__}")
    if not isinstance(folder, str | os.PathLike | None):
        raise InputError("save_model's second argument is a folder; pass inputs as example=")
    if not isinstance(data, Data | None):
        raise InputError("data must come from trialyard.data.load; pass other inputs as example=")
    if task not in (None, *get_args(Task)):
        raise InputError(f"task must be classification or regression, got {task!r}")
    if (mean is None) != (std is None):
        raise InputError("mean and std go together")
    given: dict[str, Any] = {
        "data": data,
        "example": None if example is None else torch.as_tensor(example).detach().cpu(),
        "classes": None if classes is None else list(classes),
        "task": task,
        "mean": None if mean is None else np.ravel(mean).tolist(),
        "std": None if std is None else np.ravel(std).tolist(),
        "parameters": None if parameters is None else dict(parameters),
    }
    known = {name: value for name, value in given.items() if value is not None}
    info = dataclasses.replace(attached_info(model) or ModelInfo(), **known)

    own_folder = None if folder else trial_model_folder()
    path = own_folder or Path(folder or _plain_run_folder(os.getpid())).expanduser()
    is_first = path.absolute() not in _saved_by_script
    # The ranks of one training may all save it, so they take turns at the folder's lock.
    is_rank = torch.distributed.is_available() and torch.distributed.is_initialized()
    with contextlib.nullcontext() if is_rank or own_folder else output_folder(path):
        if is_first and not (own_folder or overwrite):
            refuse_existing(path, "pass overwrite=True")
        manifest = write_bundle(model, path, info)
    _saved_by_script.add(path.absolute())
    if is_first:
        _say_saved(path, manifest, guessed=info.data is None and info.example is None)
    return path


def autosave(
    model: nn.Module, predictions: dict[str, Predictions], scores: Scores | None = None
) -> None:
    """In a search, save the model that was just trained, unless the script saves one itself."""
    folder, info = trial_model_folder(), attached_info(model)
    if not folder or not info or folder.absolute() in _saved_by_script:
        return
    try:
        write_bundle(model, folder, info, predictions, scores)
        _autosaved.add(folder)
    except Exception as error:  # nobody asked for it, so it must not cost the trial its score
        print(f"warning: the model was not saved for export: {error}", file=sys.stderr)
        with contextlib.suppress(OSError):
            folder.with_name(WHY_NO_MODEL).write_text(str(error), errors="replace")


def autosave_once(
    model: Any, predictions: dict[str, Predictions], scores: Scores | None = None
) -> None:
    """Autosave unless the trial already has: its first final result is the one that counts."""
    if (
        isinstance(model, nn.Module)
        and attached_info(model)
        and trial_model_folder() not in _autosaved
    ):
        autosave(model, predictions, scores)


@functools.cache
def _plain_run_folder(process: int) -> Path:
    return Path("runs", f"{time.strftime('%Y%m%d-%H%M%S')}-{process}", "model")


def _say_saved(path: Path, manifest: Manifest, guessed: bool) -> None:
    lines = [f"saved the model to {path}"]
    if guessed and manifest.preprocessing and (shape := manifest.preprocessing.shape):
        lines.append(
            f"  taken for a {manifest.task} of inputs of {'x'.join(map(str, shape))}; "
            "task= and example= settle that"
        )
    if problem := manifest.network.get("why_no_onnx"):
        lines.append(f"warning: trialyard predict cannot use it without an ONNX file: {problem}")
    print(*lines, sep="\n", file=sys.stderr)


def write_bundle(
    model: nn.Module,
    folder: Path,
    info: ModelInfo,
    predictions: dict[str, scoring.Predictions] | None = None,
    scores: Scores | None = None,
) -> Manifest:
    """Score `model`, write it to `folder` as a bundle, and return the manifest.

    `predictions` holds what these weights have already given, by split, which spares a second pass.
    """
    model, predictions = unwrap_model(model), dict(predictions or {})
    with eval_mode(model):
        preprocessing, example = find_inputs(model, info)
        manifest = Manifest(
            kind="network",
            **_infer_task(model, example, info),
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
                    predictions[name] = scoring.predict_split(model, split)
                manifest.scores[name] = scoring.bundle_scores(predictions[name], manifest)
                _add_uncertainty(manifest, name, predictions[name], info)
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


def _add_uncertainty(
    manifest: Manifest, split: str, pair: scoring.Predictions, info: ModelInfo
) -> None:
    assert info.data
    values, trained = decode_outputs(as_numpy(pair[0]), manifest), as_numpy(info.data.train.targets)
    add_intervals_and_baseline(
        manifest, split, values, as_numpy(pair[1]), trained, info.clusters.get(split)
    )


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
    """Return copies of the weights, since safetensors takes neither tied nor channels-last ones."""
    weights = {}
    for name, value in model.state_dict().items():
        if not isinstance(value, Tensor) or nn.parameter.is_lazy(value):
            raise InputError(f"the model's {name} is not a tensor with values, so cannot be saved")
        weights[name] = value.to("cpu", memory_format=torch.contiguous_format, copy=True)
    return weights


def _infer_task(model: nn.Module, example: Tensor | None, info: ModelInfo) -> dict[str, Any]:
    """Return the manifest's task, classes and kind of outputs, from `info` or by guessing."""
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
