"""Whatever a user gives a network to predict from, as batches that are ready for it."""

import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from trialyard.core.errors import InputError
from trialyard.data.image_files import SUFFIXES, visible_files
from trialyard.data.sheets.spelling import Spelling
from trialyard.models.bundles.manifest import Preprocessing
from trialyard.models.bundles.networks import pixels
from trialyard.models.bundles.networks.arrays import array_batches
from trialyard.models.bundles.networks.outputs import as_numpy
from trialyard.models.bundles.notes import note

Inputs = Iterator[tuple[np.ndarray, list[str] | None]]  # batches, each with the names of its files


def input_batches(source: Any, steps: Preprocessing, spelling: Spelling) -> Inputs:
    is_table = False
    if isinstance(source, str | os.PathLike):
        path = Path(os.path.expanduser(source))
        if os.path.isdir(path):
            return pixels.image_batches(_images_in(path), steps, folder=path)
        if path.suffix.lower() in SUFFIXES:
            return pixels.image_batches([path], steps)
        is_table = not _is_numpy(path)
        array = _read_table(path, steps, spelling) if is_table else _read_array(path)
    elif isinstance(source, pixels.Skippable):
        return pixels.image_batches(source.paths, steps, unreadable=source.unreadable)
    elif isinstance(source, Image.Image):
        return pixels.image_batches([source], steps)
    elif isinstance(source, list | tuple) and source and all(map(_is_image, source)):
        return pixels.image_batches(source, steps)
    elif hasattr(source, "columns"):  # a DataFrame
        array, is_table = _read_table(source, steps, spelling), True
    else:
        array = _as_array(source)
    return ((batch, None) for batch in array_batches(array, steps, is_table))


def _is_image(item: Any) -> bool:
    return isinstance(item, str | os.PathLike | Image.Image)


def _images_in(root: Path) -> list[Path]:
    """Those in subfolders too, in the order of their paths."""

    def refuse(error: OSError) -> None:
        raise InputError(f"cannot read {error.filename!r}: {error.strerror}")

    files = list(map(Path, visible_files(root, onerror=refuse, followlinks=True)))
    images = sorted(path for path in files if path.suffix.lower() in SUFFIXES)
    if not images:
        raise InputError(f"{root} holds no images: no file ends in {', '.join(sorted(SUFFIXES))}")
    if strays := sorted(set(files) - set(images)):
        note(f"Files that are no images, and are left out: {len(strays):,}, such as {strays[0]}")
    return images


def _is_numpy(path: Path) -> bool:
    if not os.path.exists(path):
        raise InputError(f"there is no file or folder {str(path)!r}")
    return path.suffix.lower() in (".npy", ".npz")


def read_arrays(path: Path) -> dict[str, np.ndarray]:
    """By name. That of an .npy file has none, and stays on the disk."""
    try:
        stored = np.load(path, mmap_mode="r", allow_pickle=False)
        if isinstance(stored, np.ndarray):
            return {"": stored}
        with stored:
            return dict(stored)
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror or error}") from None
    except Exception:  # NumPy and zipfile raise many kinds, by where the bytes stop making sense
        raise InputError(f"{path} is damaged, or is no array of numbers from numpy.save") from None


def _read_array(path: Path) -> np.ndarray:
    if len(arrays := [*read_arrays(path).values()]) != 1:
        raise InputError(
            f"{path} holds {len(arrays)} arrays; save the inputs alone, with numpy.save"
        )
    return arrays[0]


def _read_table(source: Any, steps: Preprocessing, spelling: Spelling) -> np.ndarray:
    from trialyard.models.bundles.networks.rows import (
        numbers_in,  # with pandas, which images can spare
    )

    return numbers_in(source, steps, spelling)


def _as_array(source: Any) -> np.ndarray:
    if hasattr(source, "detach"):  # a tensor
        return as_numpy(source)
    try:
        return np.asarray(source)
    except (ValueError, TypeError):
        raise InputError("the inputs differ in shape; give images as files or PIL images") from None
