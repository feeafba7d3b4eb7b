"""Replaces the bundle in a folder, so that a kill at any instant leaves one that loads.

The folder may hold other files, or be a mount point, so it cannot be swapped whole. Instead one
rename makes a finished draft its `READY` subfolder, which is the bundle until all its files are
also in the folder itself. If a kill comes between, the folder's next writer completes the move.
"""

import contextlib
import json
import os
import shutil
from collections.abc import Iterable
from pathlib import Path

from trialyard.core.errors import InputError
from trialyard.core.text import say
from trialyard.models.bundles.guide import is_foreign
from trialyard.models.bundles.manifest import GUIDE, NAME, read_manifest

DRAFT, READY = ".trialyard-draft", ".trialyard-ready"
_OBSOLETE = ".obsolete.json"  # in READY: the names that go with the earlier bundle


def current_bundle(folder: Path) -> Path:
    """Where to read the bundle of `folder`."""
    return folder / READY if os.path.isdir(folder / READY) else folder


def bundle_stamp(folder: Path) -> bytes | None:
    """Changes when another bundle arrives."""
    with contextlib.suppress(OSError):
        return (current_bundle(folder) / NAME).read_bytes()
    return None


def replace_bundle(folder: Path, draft: Path, obsolete: Iterable[str] = ()) -> None:
    """Move what `draft` holds into the locked `folder`. `obsolete` goes with the earlier bundle."""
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
    """Finish what was cut short in the locked `folder`, and remove its draft."""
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
            _twin(path).replace(folder / path.name)
    _remove(ready.rename(folder / DRAFT))


def _twin(file: Path) -> Path:
    twin = file.with_name(".twin")
    twin.unlink(missing_ok=True)
    try:
        twin.hardlink_to(file)
    except OSError:  # FAT and some network drives have no hard links
        shutil.copyfile(file, twin)
    return twin


def _visible(folder: Path) -> list[Path]:
    return [path for path in folder.iterdir() if not path.name.startswith(".")]


def _remove(path: Path) -> None:
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)
