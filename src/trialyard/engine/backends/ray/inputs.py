"""On a node: gets data from the manager's machine, once."""

import contextlib
import os
import shutil
import tempfile
import time
from collections.abc import Callable
from itertools import islice
from pathlib import Path
from typing import Any

from filelock import FileLock

from trialyard.core.process import cache_folder
from trialyard.engine.backends.ray.transfer import contents, digest, state_of, write_batch
from trialyard.engine.backends.ray.uploads import MAX_DATA_FILES, Input

KEPT_SECONDS = 14 * 86400  # since a trial last asked for a copy

Ask = Callable[..., Any]


def download(ask: Ask, folder: Path, offer: str, *arguments: str) -> None:
    ask(offer, *arguments)
    while batch := ask("next_batch"):
        write_batch(folder, batch)


def local_copy(wanted: Input, ask: Ask, scratch: Path) -> Path:
    """Where this node has the input. `scratch` is a folder that the experiment's trials share."""
    store = cache_folder() / "shipped"
    copy, is_shared = store / wanted.digest, scratch / f"shared-{wanted.digest}"
    if is_shared.exists() or (not copy.exists() and _is_on_shared_disk(wanted)):
        is_shared.touch()
        return wanted.path
    store.mkdir(parents=True, exist_ok=True)
    with FileLock(copy.with_suffix(".lock")):  # of trials that start together, one asks
        if not copy.exists():
            _drop_unused(store)
            draft = copy.with_suffix(".draft")
            shutil.rmtree(draft, ignore_errors=True)
            draft.mkdir()
            download(ask, draft, "offer_input", wanted.digest)
            if not (draft / wanted.path.name).exists():
                (draft / wanted.path.name).mkdir()  # an empty folder
            draft.rename(copy)
        os.utime(copy)
    return copy / wanted.path.name


def _is_on_shared_disk(wanted: Input) -> bool:
    with contextlib.suppress(OSError):
        files = islice(contents(wanted.path), MAX_DATA_FILES + 1)
        return wanted.path.exists() and digest(wanted.path, files) == wanted.digest
    return False


def _drop_unused(store: Path) -> None:
    for entry in store.iterdir():
        with contextlib.suppress(OSError):
            if time.time() - entry.stat().st_mtime > KEPT_SECONDS:
                shutil.rmtree(entry) if entry.is_dir() else entry.unlink()


def fetch_original(ask: Ask, source: str, path: Path) -> None:
    """Put a published file at `path`, if the manager's machine can get it."""
    path.parent.mkdir(parents=True, exist_ok=True)
    before = state_of(path)
    with FileLock(path.with_name(".lock")), tempfile.TemporaryDirectory(dir=path.parent) as draft:
        if state_of(path) != before:
            return  # another trial has got it meanwhile
        download(ask, Path(draft), "offer_original", source, path.name)
        with contextlib.suppress(FileNotFoundError):
            Path(draft, path.name).replace(path)
