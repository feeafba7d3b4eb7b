"""`save_model`, and the saving that `fit` and the evaluators do by themselves in a search."""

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
import torch
from torch import Tensor, nn

from trialyard.core.errors import InputError
from trialyard.core.files import WHY_NO_MODEL
from trialyard.data.splits import Data
from trialyard.models.bundles.manifest import Manifest, Scores, Task
from trialyard.models.bundles.networks.metadata import ModelInfo, attached_info
from trialyard.models.bundles.networks.packing import pack
from trialyard.models.bundles.networks.scoring import Pair
from trialyard.models.bundles.writing import output_folder, refuse_existing
from trialyard.results.retention import trial_model_folder

_saved_by_script: set[Path] = set()  # the folders that this process has written
_autosaved: set[Path] = set()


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
    """Save `model` as a bundle, and return its folder. A later call replaces it.

    By default that is the trial's own, for `trialyard export`, or in a plain run one under `runs`.
    The model is scored on `data`. Without it, `example` is a batch of inputs, `classes` names the
    outputs, and `mean` and `std` say how the script normalises pixels from 0..1.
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
    # The ranks of one training may all save it, so they take turns: `pack` waits for the folder.
    is_rank = torch.distributed.is_available() and torch.distributed.is_initialized()
    with contextlib.nullcontext() if is_rank or own_folder else output_folder(path):
        if is_first and not (own_folder or overwrite):
            refuse_existing(path, "pass overwrite=True")
        manifest = pack(model, path, info)
    _saved_by_script.add(path.absolute())
    if is_first:
        _say_saved(path, manifest, guessed=info.data is None and info.example is None)
    return path


def autosave(model: nn.Module, predictions: dict[str, Pair], scores: Scores | None = None) -> None:
    """In a search, save the model that was just trained, unless the script saves one itself."""
    folder, info = trial_model_folder(), attached_info(model)
    if not folder or not info or folder.absolute() in _saved_by_script:
        return
    try:
        pack(model, folder, info, predictions, scores)
        _autosaved.add(folder)
    except Exception as error:  # nobody asked for it, so it must not cost the trial its score
        print(f"warning: the model was not saved for export: {error}", file=sys.stderr)
        with contextlib.suppress(OSError):
            folder.with_name(WHY_NO_MODEL).write_text(str(error), errors="replace")


def autosave_once(model: Any, predictions: dict[str, Pair], scores: Scores | None = None) -> None:
    """For an evaluator that has a final result. A trial's first one counts, so its model stays."""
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
