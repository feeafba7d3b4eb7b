"""The packages that a bundle needs to predict, evaluate and serve, and no others."""

import re
import zipfile
from importlib import metadata
from pathlib import Path

from trialyard.models.bundles.manifest import ONNX, Manifest

_OF_ALL = (
    *("numpy", "pydantic"),
    *("chardet", "pandas", "pyarrow", "python-calamine"),  # to read tables
    *("jinja2", "rich", "typer"),  # for the commands
    *("fastapi", "python-multipart", "uvicorn"),  # to serve
)
_READERS = {".lightgbm.txt": "lightgbm", ".catboost.cbm": "catboost"}  # of a table's members


def requirements_of(folder: Path, manifest: Manifest) -> list[str]:
    """Lines for pip, with the versions that trialyard itself allows."""
    own = _of_table(folder, manifest) if manifest.kind == "table" else _of_network(manifest)
    declared = (line.partition(";")[0].strip() for line in metadata.requires("trialyard") or ())
    bounded = {_name(line): line for line in declared}
    return [bounded.get(name, name) for name in sorted({*_OF_ALL, *own})]


def not_installed(lines: list[str]) -> list[str]:
    return [line for line in lines if not any(metadata.distributions(name=_name(line)))]


def _name(line: str) -> str:
    return re.split(r"[^\w.-]", line)[0]


def _of_table(folder: Path, manifest: Manifest) -> list[str]:
    names = ["safetensors", "scipy"]
    for file in manifest.files:
        if file.endswith(".skops"):  # which another version of scikit-learn may not read
            saved = manifest.versions.get("scikit-learn", "")
            names += ["skops", "scikit-learn" + f"=={saved}" * bool(re.fullmatch(r"[\w.]+", saved))]
        elif file.endswith(".zip"):
            with zipfile.ZipFile(folder / file) as archive:
                models = archive.namelist()
            names += [name for end, name in _READERS.items() if models[-1].endswith(end)]
    return names


def _of_network(manifest: Manifest) -> list[str]:
    if ONNX in manifest.files:
        return ["onnxruntime", "pillow"]
    is_pretrained = manifest.network.get("name") == "pretrained"
    return ["pillow", "safetensors", "torch", *["timm"] * is_pretrained]
