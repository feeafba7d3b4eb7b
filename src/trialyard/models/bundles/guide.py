"""Writes a bundle's `README.md` and `requirements.txt`, the two files that users may edit."""

import re
import zipfile
from importlib import metadata
from pathlib import Path

from trialyard.models.bundles.manifest import ONNX, README, REQUIREMENTS, Manifest

_SIGNATURE = "Written by trialyard, and replaced along with the model."

_README = """\
<!-- {signature} -->
# A trialyard model

`manifest.json` says what it takes and how well it scored.

## Install

You need Python 3.11 to 3.13 and a clone of trialyard, which is not on PyPI. Set `TRIALYARD` to the
clone's path, or to a wheel from `pip wheel --no-deps CLONE`. Then, in this folder:

```sh
python3 -m venv .venv
.venv/bin/pip install -r requirements.txt
.venv/bin/pip install --no-deps "$TRIALYARD"
```

`--no-deps` leaves out what only training needs.
{note}
## Use
{commands}
```python
import trialyard

model = trialyard.load_model({arguments})
print(model.predict("{source}"))
```
"""
_COMMANDS = """
```sh
.venv/bin/trialyard predict . {source} -o predictions.csv
.venv/bin/trialyard evaluate . {labelled}
.venv/bin/trialyard serve . --port 8000
```
"""
_WITH_TORCH = """
This model has no ONNX file, so it needs torch, which takes several GB. For a small install, run
`trialyard export . -o . --force --onnx` here, from a full install with the `onnx` extra.
"""
_WITH_OWN_CLASS = """
This model has no ONNX file, so it needs torch and the code of its class, and only Python runs it.
"""

_COMMON_PACKAGES = (
    *("numpy", "pydantic"),
    *("chardet", "pandas", "pyarrow", "python-calamine"),  # to read tables
    *("jinja2", "rich", "typer"),  # for the commands
    *("fastapi", "python-multipart", "uvicorn"),  # to serve
)
_READERS = {".lightgbm.txt": "lightgbm", ".catboost.cbm": "catboost"}  # of a table's members


def write_guide(draft: Path, manifest: Manifest) -> None:
    """Write both files into a draft of a bundle."""
    lines = [f"# {_SIGNATURE}", *requirements_of(draft, manifest)]
    (draft / REQUIREMENTS).write_text("\n".join(lines) + "\n", encoding="utf-8")
    (draft / README).write_text(_readme(manifest), encoding="utf-8")


def is_foreign(path: Path) -> bool:
    """Return whether `path` exists and trialyard did not write it, as in a project's own folder."""
    try:
        with path.open("rb") as file:
            return _SIGNATURE.encode() not in file.readline(200)
    except FileNotFoundError:
        return False
    except OSError:
        return True


def _readme(manifest: Manifest) -> str:
    takes_images = manifest.preprocessing and manifest.preprocessing.input == "image"
    source, labelled = ("images", "labelled") if takes_images else ("rows.csv", "labelled.csv")
    commands, arguments, note = _COMMANDS.format(source=source, labelled=labelled), '"."', ""
    if manifest.kind == "network" and ONNX in manifest.files:
        arguments = '".", onnx=True'
    elif manifest.network.get("kind") == "own":
        commands, arguments, note = "", '".", model=YourNetwork()', _WITH_OWN_CLASS
    elif manifest.kind == "network":
        note = _WITH_TORCH
    return _README.format(
        signature=_SIGNATURE, note=note, commands=commands, arguments=arguments, source=source
    )


def requirements_of(folder: Path, manifest: Manifest) -> list[str]:
    """Return pip's lines for the packages that a bundle needs to predict, evaluate and serve."""
    own = (
        _table_packages(folder, manifest)
        if manifest.kind == "table"
        else _network_packages(manifest)
    )
    declared = (line.partition(";")[0].strip() for line in metadata.requires("trialyard") or ())
    bounded = {_name(line): line for line in declared}
    return [bounded.get(name, name) for name in sorted({*_COMMON_PACKAGES, *own})]


def not_installed(lines: list[str]) -> list[str]:
    """Return those of the requirement `lines` whose packages are missing here."""
    return [line for line in lines if not any(metadata.distributions(name=_name(line)))]


def _name(line: str) -> str:
    return re.split(r"[^\w.-]", line)[0]


def _table_packages(folder: Path, manifest: Manifest) -> list[str]:
    names = ["safetensors", "scipy"]
    for file in manifest.files:
        if file.endswith(".skops"):  # which another version of scikit-learn may not read
            saved = manifest.versions.get("scikit-learn", "")
            names += ["skops", "scikit-learn" + f"=={saved}" * bool(re.fullmatch(r"[\w.]+", saved))]
        elif file.endswith(".zip"):
            with zipfile.ZipFile(folder / file) as archive:
                models = archive.namelist()
            names += [_READERS[end] for end in _READERS for one in models if one.endswith(end)]
    return names


def _network_packages(manifest: Manifest) -> list[str]:
    if ONNX in manifest.files:
        return ["onnxruntime", "pillow"]
    is_pretrained = manifest.network.get("name") == "pretrained"
    return ["pillow", "safetensors", "torch", *["timm"] * is_pretrained]
