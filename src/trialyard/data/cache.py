"""Decoded data sets on disk. Trials map the same file, so they share one copy in memory."""

import pickle
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from filelock import FileLock

from trialyard.core.errors import TrialyardError
from trialyard.core.files import atomic_write
from trialyard.core.process import cache_folder

VERSION = 1  # of an entry's layout; each version has a folder of its own

# "classes": names; "shape": of one input; "splits": name -> (tensor or image paths, targets)
Entry = dict[str, Any]


def cached(key: str, make: Callable[[], Entry], stamp: str = "") -> Entry:
    """The entry under `key`, made anew if it is missing, damaged or has another `stamp`."""
    path = cache_folder() / f"v{VERSION}" / f"{key}.pt"
    if entry := _read(path, stamp):
        return entry
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(path.with_suffix(".lock")):  # of trials that start together, one decodes
            if entry := _read(path, stamp):
                return entry
            entry = {**make(), "stamp": stamp}
            save_tensors(path, entry)
    except OSError as error:
        raise TrialyardError(
            f"cannot fill the data cache {path.parent}: {error}; TRIALYARD_DATA moves it"
        ) from None
    return _read(path, stamp) or entry


def save_tensors(path: Path, content: dict[str, Any]) -> None:
    """An atomic `torch.save`, which raises the OSError that torch would wrap."""
    try:
        with atomic_write(path) as file:
            torch.save(content, file)
    except RuntimeError as error:
        raise error.__context__ if isinstance(error.__context__, OSError) else error from None


def _read(path: Path, stamp: str) -> Entry | None:
    try:
        entry = torch.load(path, mmap=True, weights_only=True)
    except (OSError, RuntimeError, pickle.UnpicklingError):
        return None
    return entry if isinstance(entry, dict) and entry.get("stamp") == stamp else None
