"""Writes, replaces and finds the bundle in a folder. A kill at any instant leaves one that loads.

A folder has one writer at a time. It may hold other files, or be a mount point, so it cannot be
swapped whole. Instead one rename makes a finished draft its `READY` subfolder, which is the bundle
until all its files are also in the folder itself. If a kill comes between, the folder's next writer
completes the move.
"""

import contextlib
import json
import os
import re
import shutil
import time
import zipfile
from collections.abc import Iterable, Iterator, Mapping
from contextvars import ContextVar
from dataclasses import dataclass
from importlib import metadata
from pathlib import Path
from typing import Any

from trialyard.core.errors import NO_ROOM, InputError, TrialyardError
from trialyard.core.files import LOCK_FILE, FolderInUse, FolderLock
from trialyard.core.text import say
from trialyard.models.bundles.manifest import (
    GUIDE,
    NAME,
    ONNX,
    README,
    REQUIREMENTS,
    Manifest,
    read_manifest,
    write_manifest,
)

DRAFT, READY = ".trialyard-draft", ".trialyard-ready"
_OBSOLETE = ".obsolete.json"  # in READY: the names that go with the earlier bundle

USE_FORCE = "pass --force to replace the model in it"

_held: ContextVar[tuple[Path, ...]] = ContextVar("folders that this thread has locked", default=())


def current_bundle(folder: Path) -> Path:
    """Return the folder to read the bundle of `folder` from."""
    return folder / READY if os.path.isdir(folder / READY) else folder


def bundle_stamp(folder: Path) -> bytes | None:
    """Return a value that changes when the bundle in `folder` is replaced."""
    with contextlib.suppress(OSError):
        return (current_bundle(folder) / NAME).read_bytes()
    return None


def replace_bundle(folder: Path, draft: Path, obsolete: Iterable[str] = ()) -> None:
    """Move a draft into the locked `folder`, and delete the old bundle's files and `obsolete`."""
    earlier = set(obsolete)
    with contextlib.suppress(InputError):
        earlier |= set(read_manifest(folder, verify=False).files)
    for name in GUIDE:
        if not is_foreign(folder / name):
            earlier.add(name)
        elif (draft / name).exists():
            (draft / name).unlink()
            say(f"{folder / name} stays; export the model to a new folder to get its own {name}.")
    new = _visible(draft)
    for path in filter(Path.is_file, new):
        if (folder / path.name).is_dir():
            raise InputError(f"cannot write a bundle to {folder}: its {path.name} is a folder")
    (draft / _OBSOLETE).write_text(json.dumps(sorted(earlier - {path.name for path in new})))
    for path in (*new, draft / _OBSOLETE):
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
    draft.rename(folder / READY)
    complete_replacement(folder)


def complete_replacement(folder: Path) -> None:
    """Finish an interrupted replacement in the locked `folder`, and remove its draft."""
    _remove(folder / DRAFT)
    if not (ready := folder / READY).is_dir():
        return
    obsolete = json.loads((ready / _OBSOLETE).read_bytes())
    for path in _visible(folder):
        if path.name in obsolete:
            _remove(path)
    for path in sorted(_visible(ready), key=lambda path: path.name == NAME):
        if path.is_dir():  # no part of a bundle, so it need not stay
            _remove(folder / path.name)
            path.rename(folder / path.name)
        else:
            _link_or_copy(path).replace(folder / path.name)
    _remove(ready.rename(folder / DRAFT))


def _link_or_copy(file: Path) -> Path:
    link = file.with_name(".twin")
    link.unlink(missing_ok=True)
    try:
        link.hardlink_to(file)
    except OSError:  # FAT and some network drives have no hard links
        shutil.copyfile(file, link)
    return link


def _visible(folder: Path) -> list[Path]:
    return [path for path in folder.iterdir() if not path.name.startswith(".")]


def _remove(path: Path) -> None:
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)


def refuse_existing(folder: Path, remedy: str) -> None:
    """Raise unless `folder` is missing or empty."""
    try:
        taken = any(not path.name.startswith((DRAFT, LOCK_FILE)) for path in folder.iterdir())
    except FileNotFoundError:
        return
    except OSError as error:
        raise _unwritable(folder, error, InputError) from None
    if taken:
        raise InputError(f"{folder} already exists; choose another folder, or {remedy}")


@contextlib.contextmanager
def output_folder(folder: Path, *, wait: bool = False) -> Iterator[None]:
    """Create `folder` and lock it. Remove the folders that this created, if they stay empty.

    If another writer has it, raise FolderInUse, or `wait` for it. Uses of one folder may nest.
    """
    if folder.resolve() in _held.get():
        yield
        return
    with contextlib.ExitStack() as undo:
        try:
            for one in reversed((folder, *folder.parents)):
                if not one.exists():
                    undo.callback(_remove_if_empty, one)
                    one.mkdir(exist_ok=True)
            undo.enter_context(_lock(folder, wait))
            complete_replacement(folder)
        except OSError as error:
            raise _unwritable(folder, error, InputError) from None
        undo.callback(_held.reset, _held.set((*_held.get(), folder.resolve())))
        try:
            yield
        finally:
            with contextlib.suppress(OSError):  # the bundle loads, and the next writer tries again
                complete_replacement(folder)


@contextlib.contextmanager
def new_bundle(folder: Path, manifest: Manifest) -> Iterator[Path]:
    """Yield an empty folder for the model's files, which then move into `folder`.

    They replace an earlier bundle there, and other files stay. A failure changes nothing.
    """
    with output_folder(folder, wait=True):
        try:
            (draft := folder / DRAFT).mkdir()
            yield draft
            manifest.versions.setdefault("trialyard", metadata.version("trialyard"))
            write_manifest(draft, manifest)
            write_guide(draft, manifest)
            replace_bundle(folder, draft)
        except OSError as error:
            raise _unwritable(folder, error, TrialyardError) from None


def _lock(folder: Path, wait: bool) -> FolderLock:
    while wait:
        with contextlib.suppress(FolderInUse):
            return FolderLock(folder)
        time.sleep(0.05)
    return FolderLock(folder)


def _remove_if_empty(folder: Path) -> None:
    with contextlib.suppress(OSError):
        folder.rmdir()


def _unwritable(folder: Path, error: OSError, kind: type[TrialyardError]) -> TrialyardError:
    problem = f"cannot write a bundle to {folder}: {error.strerror}"
    if error.errno in NO_ROOM:
        return TrialyardError(f"{problem}. Nothing is lost: make room, and try again")
    return kind(problem)


@dataclass(frozen=True)
class Exported:
    """The bundle that `trialyard tune` made of an experiment."""

    folder: Path  # as `trialyard predict` takes it
    files: Path  # where its files lie now, which differs while they are moved in
    manifest: Manifest


def find_exported(experiment_id: str, config: Mapping[str, Any]) -> Exported | None:
    """Return the bundle in the experiment's code folder, unless another search made it."""
    if not isinstance(place := config.get("trialCodeDirectory"), str):
        return None
    files = current_bundle(Path(place))
    try:
        manifest = read_manifest(files, verify=False)
    except InputError:
        return None
    made_by = (manifest.table or {}).get("experiment")
    made_by = made_by or (manifest.trial and manifest.trial.experiment)
    return Exported(Path(place), files, manifest) if made_by == experiment_id else None


# A bundle's `README.md` and `requirements.txt`, the two files that users may edit.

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
    *("fastapi", "prometheus-client", "python-multipart", "uvicorn"),  # to serve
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
