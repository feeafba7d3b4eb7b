"""Decodes images, and caches decoded data sets on disk.

Trials memory-map the same file, so they share one copy of a data set.
"""

import math
import pickle
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
import torch
from filelock import FileLock

from trialyard.core.errors import InputError, TrialyardError
from trialyard.core.files import atomic_write
from trialyard.core.process import cache_folder
from trialyard.data.image_files import read_image

VERSION = 1  # of an entry's layout; each version has a folder of its own

# "classes": names; "shape": of one input; "splits": name -> (tensor or image paths, targets)
Entry = dict[str, Any]

RESIDENT_BYTES = 2 << 30  # a set with more pixels than this streams from its files
PACE_SECONDS, PACE_FILES = 1.0, 30  # how much to decode before extrapolating the total time

LabelledFiles = list[
    tuple[str, Any]
]  # image files, each with the number of its class, or any float


def cached(key: str, make: Callable[[], Entry], stamp: str = "") -> Entry:
    """Return the entry under `key`. Make it anew if it is missing, damaged or has another stamp."""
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
    """Write `content` with `torch.save`, atomically. Raise the OSError that torch would wrap."""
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


class DecodingTooSlow(InputError):
    """Decoding a data set would take longer than its caller allows."""

    def __init__(self, count: int, seconds: float) -> None:
        super().__init__(f"decoding {count:,} images would take about {seconds:,.0f} s")
        self.seconds = seconds


def decode(
    splits: dict[str, LabelledFiles], shape: tuple[int, ...], within: float = math.inf
) -> dict[str, Any]:
    """Decode image files into a cache entry's `splits` and `unreadable`.

    A split holds pixels if the data set fits in memory, and otherwise paths. `unreadable` maps each
    file that was left out to the reason. Raise DecodingTooSlow as soon as it is clear that decoding
    takes more than `within` seconds.
    """
    count = sum(map(len, splits.values()))
    resident = count * math.prod(shape) <= RESIDENT_BYTES
    started, done = time.monotonic(), 0

    def read_or_explain(example: tuple[str, Any]) -> np.ndarray | str:
        try:
            return read_image(example[0], shape)
        except InputError as error:
            return str(error)

    entries, unreadable = {}, {}
    with ThreadPoolExecutor(torch.get_num_threads()) as pool:
        for name, examples in splits.items():
            pixels = np.empty((len(examples) if resident else 0, *shape), np.uint8)
            kept: LabelledFiles = []
            for example, image in zip(examples, pool.map(read_or_explain, examples), strict=True):
                if isinstance(image, str):
                    unreadable[example[0]] = image
                else:
                    if resident:
                        pixels[len(kept)] = image
                    kept.append(example)
                spent, done = time.monotonic() - started, done + 1
                if spent > PACE_SECONDS and done >= PACE_FILES and spent * count / done > within:
                    pool.shutdown(cancel_futures=True)
                    raise DecodingTooSlow(count, spent * count / done)
            if not kept:
                reason = unreadable[examples[-1][0]]
                raise InputError(f"none of the {name} images can be read; {reason}")
            paths, labels = zip(*kept, strict=True)
            inputs = torch.from_numpy(pixels[: len(kept)]) if resident else list(paths)
            targets = torch.from_numpy(np.array(labels))  # numbers stay doubles
            entries[name] = (inputs, targets[:, None] if targets.is_floating_point() else targets)
    return {"splits": entries, "unreadable": unreadable}
