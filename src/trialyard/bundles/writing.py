"""Puts a bundle into a folder only once all its files are written."""

import contextlib
import os
import shutil
import tempfile
from collections.abc import Iterator
from importlib import metadata
from pathlib import Path

from trialyard.bundles.manifest import NAME, Manifest, read_manifest, write_manifest
from trialyard.errors import InputError, TrialyardError

DRAFT = ".trialyard-draft-"


def refuse_existing(folder: Path, remedy: str) -> None:
    """Raise unless `folder` is missing or empty."""
    try:
        taken = any(not path.name.startswith(DRAFT) for path in folder.iterdir())
    except FileNotFoundError:
        return
    except OSError as error:
        raise InputError(f"cannot write a bundle to {folder}: {error.strerror}") from None
    if taken:
        raise InputError(f"{folder} already exists; choose another folder, or {remedy}")


@contextlib.contextmanager
def new_bundle(folder: Path, manifest: Manifest) -> Iterator[Path]:
    """Yield an empty folder for the model's files, which then move into `folder`.

    They replace an earlier bundle there, and other files stay. A failure changes nothing.
    """
    is_new, draft = not folder.exists(), None
    try:
        folder.mkdir(parents=True, exist_ok=True)
        draft = Path(tempfile.mkdtemp(prefix=DRAFT, dir=folder))
        yield draft
        manifest.versions.setdefault("trialyard", metadata.version("trialyard"))
        write_manifest(draft, manifest)
        _move(draft, folder, list(manifest.files))
    except OSError as error:
        kind = TrialyardError if draft else InputError  # the disk is full, or the place is wrong
        raise kind(f"cannot write a bundle to {folder}: {error.strerror}") from None
    finally:
        if draft:
            shutil.rmtree(draft, ignore_errors=True)
        if is_new:
            with contextlib.suppress(OSError):
                folder.rmdir()  # only if nothing arrived


def _move(draft: Path, folder: Path, names: list[str]) -> None:
    earlier: set[str] = set()
    with contextlib.suppress(InputError):
        earlier = set(read_manifest(folder, verify=False).files)
    for name in [*names, NAME]:
        with (draft / name).open("rb") as file:
            os.fsync(file.fileno())
    for name in [*names, NAME]:
        (draft / name).replace(folder / name)
    for name in earlier - {*names, NAME}:
        (folder / name).unlink(missing_ok=True)
