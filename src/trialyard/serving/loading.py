"""`load_model`: from a bundle's folder to something that predicts."""

import os
from pathlib import Path
from typing import TYPE_CHECKING

from trialyard.bundles.manifest import NAME, read_manifest
from trialyard.bundles.model import Model
from trialyard.bundles.replacement import current_bundle
from trialyard.errors import InputError

if TYPE_CHECKING:
    from torch import nn


def load_model(
    folder: str | Path, model: "nn.Module | None" = None, *, onnx: bool = False
) -> Model:
    """Load a bundle, running no code from it.

    A built-in network is rebuilt. For a class of your own, `model` is a module to load the weights
    into, or with `onnx`, the bundle's ONNX file runs in its place.
    """
    folder = current_bundle(Path(folder).expanduser())
    manifest = read_manifest(folder)
    if manifest.kind == "table":
        if model is not None or onnx:
            raise InputError(f"{folder} holds a table's model, which takes neither model nor onnx")
        from trialyard.tables.model import TableModel  # each kind is spared the other's imports

        return TableModel(folder, manifest)
    from trialyard.networks.model import NetworkModel

    return NetworkModel(folder, manifest, model, onnx)


def load_standalone(folder: Path) -> Model:
    """For a command, which has no class of the user's to load weights into."""
    manifest = read_manifest(current_bundle(folder.expanduser()), verify=False)
    return load_model(folder, onnx=manifest.network.get("kind") == "own")


def refuse_overwriting(output: Path | None, bundle: Path, source: Path) -> None:
    manifest = read_manifest(current_bundle(bundle), verify=False)
    read = [source, *(bundle / name for name in (NAME, *manifest.files))]
    if output and os.path.realpath(output) in map(os.path.realpath, read):
        raise InputError(f"{output} is the input or a part of the bundle; choose another output")
