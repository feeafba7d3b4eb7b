"""Gives a folder one writer, and puts a bundle into it only once all its files are written."""

import contextlib
import time
from collections.abc import Iterator
from contextvars import ContextVar
from importlib import metadata
from pathlib import Path

from trialyard.core.errors import NO_ROOM, InputError, TrialyardError
from trialyard.core.files import LOCK_FILE, FolderInUse, FolderLock
from trialyard.models.bundles.guide import write_guide
from trialyard.models.bundles.manifest import Manifest, write_manifest
from trialyard.models.bundles.replacement import DRAFT, complete_replacement, replace_bundle

USE_FORCE = "pass --force to replace the model in it"

_held: ContextVar[tuple[Path, ...]] = ContextVar("folders that this thread has locked", default=())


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
    """Make `folder` and lock it. The folders that this made go again, if they stay empty.

    Another writer is a refusal, unless we `wait` for it. Uses of one folder may nest.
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
