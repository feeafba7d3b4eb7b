"""Load a bundle's folder as a model that predicts."""

import contextlib
import gc
import os
import shlex
import sys
from collections.abc import Iterator
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING

from trialyard.core.errors import InputError, TrialyardError
from trialyard.models.bundles.folder import (
    current_bundle,
    is_foreign,
    not_installed,
    requirements_of,
)
from trialyard.models.bundles.manifest import (
    GUIDE,
    NAME,
    ONNX,
    ONNX_SAMPLES,
    REQUIREMENTS,
    Manifest,
    read_manifest,
)
from trialyard.models.bundles.model import Model

if TYPE_CHECKING:
    from torch import nn

_FROM_TUNE = ("report.html", "config.yml", "search_space.json")


def load_model(
    folder: str | Path, model: "nn.Module | None" = None, *, onnx: bool = False
) -> Model:
    """Load a trained model from its bundle, running no code from it.

    Parameters
    ----------
    folder : str or pathlib.Path
        A bundle, as `trialyard tune`, `trialyard export` or `save_model` wrote it.
    model : torch.nn.Module, optional
        A module to load the weights into, which a network of your own class needs. A built-in
        network is rebuilt without it.
    onnx : bool, default=False
        Whether to run the bundle's ONNX file in the network's place. That also happens if torch
        is not installed and `model` is not given.

    Returns
    -------
    Model
        It has `predict`, `predict_proba`, `classes` and `manifest`, and for a table `explain`.

    Raises
    ------
    InputError
        If `folder` is no bundle, is damaged or is from a newer release, if `model` does not fit
        the weights, or if `model` or `onnx` is given for a table's bundle. It is a ValueError.
    TrialyardError
        If the bundle needs a library that is not installed.

    Examples
    --------
    >>> model = trialyard.load_model("churn-model")  # doctest: +SKIP
    >>> model.predict("new.csv")  # doctest: +SKIP
    array(['no', 'yes', 'no'], dtype='<U3')
    """
    folder = current_bundle(Path(folder).expanduser())
    manifest = read_manifest(folder)
    try:
        return _load(folder, manifest, model, onnx)
    except ModuleNotFoundError as error:
        raise _missing_library(error.name or "", folder, manifest) from None


def _load(folder: Path, manifest: Manifest, model: "nn.Module | None", onnx: bool) -> Model:
    if manifest.kind == "table":
        if model is not None or onnx:
            raise InputError(f"{folder} holds a table's model, which takes neither model nor onnx")
        from trialyard.tables.model import TableModel  # each kind is spared the other's imports

        return TableModel(folder, manifest)
    from trialyard.models.bundles.networks.model import NetworkModel

    onnx = onnx or (model is None and ONNX in manifest.files and not find_spec("torch"))
    return NetworkModel(folder, manifest, model, onnx)


def _missing_library(module: str, folder: Path, manifest: Manifest) -> TrialyardError:
    package = module.partition(".")[0]
    problem = f"the bundle {folder} needs {package}, which is not installed"
    command = shlex.join(["pip", "install", *not_installed(requirements_of(folder, manifest))])
    if (listed := folder / REQUIREMENTS).is_file() and not is_foreign(listed):
        command = shlex.join(["pip", "install", "-r", str(listed)])
    if package == "torch" or (package == "safetensors" and manifest.kind == "network"):
        place = shlex.quote(str(folder))
        return TrialyardError(
            f"the bundle {folder} has no ONNX file, so it needs torch. Add one from a full "
            f"install, with `trialyard export {place} -o {place} --force --onnx`, or run: {command}"
        )
    return TrialyardError(f"{problem}; run: {command}")


def load_standalone(folder: Path) -> Model:
    """Load a bundle for a command, which has no class of the user's to load weights into.

    An ONNX file starts seconds sooner than torch, and gives the same values in every install.
    """
    manifest = read_manifest(current_bundle(folder.expanduser()), verify=False)
    is_checked = ONNX in manifest.files and ONNX_SAMPLES not in manifest.files
    prefers_onnx = is_checked and find_spec("onnxruntime") is not None
    with _quick_imports(needs_sklearn=any(name.endswith(".skops") for name in manifest.files)):
        return load_model(folder, onnx=prefers_onnx or manifest.network.get("kind") == "own")


@contextlib.contextmanager
def _quick_imports(needs_sklearn: bool) -> Iterator[None]:
    """Hide scikit-learn from LightGBM, whose import of it would take half of a command's time."""
    hides = not needs_sklearn and "sklearn" not in sys.modules
    if hides:
        sys.modules["sklearn"] = None  # type: ignore[assignment]
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()  # what was imported stays, so no collection need walk through it
        gc.enable()
        if hides:
            del sys.modules["sklearn"]


def image_column(model: Model, source: Path, typed: str | None) -> str | None:
    """Return the column of image files: the one that `--image` names, or training's."""
    manifest = model.manifest
    if manifest["kind"] == "table":
        if typed is not None:
            raise InputError("--image needs a network, and this model was trained on a table")
        return None
    from trialyard.data.image_files import SUFFIXES  # with Pillow, which a table can spare

    if source.is_dir() or source.suffix.lower() in (".npy", ".npz", *SUFFIXES):
        if typed is not None:
            raise InputError(f"--image names a column, and {source} is no table")
        return None
    if typed is None and (settings := manifest["settings"]).get("labels"):
        return settings.get("image")
    return typed


def refuse_overwriting(output: Path | None, bundle: Path, source: Path) -> None:
    manifest = read_manifest(current_bundle(bundle), verify=False)
    read = [source, *(bundle / name for name in (NAME, *manifest.files))]
    read += [path for name in (*GUIDE, *_FROM_TUNE) if (path := bundle / name).exists()]
    if output and os.path.realpath(output) in map(os.path.realpath, read):
        raise InputError(f"{output} is the input or a part of the bundle; choose another output")
