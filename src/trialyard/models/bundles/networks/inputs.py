"""Turns images, arrays and files into a network's batches, preprocessed as in training."""

import math
import os
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from trialyard.core.errors import InputError
from trialyard.core.process import compute_threads
from trialyard.data.image_files import (
    SUFFIXES,
    UNREADABLE,
    fit_image,
    read_image,
    upright,
    visible_files,
)
from trialyard.data.sheets.dialect import Dialect
from trialyard.models.bundles.manifest import Preprocessing
from trialyard.models.bundles.model import note
from trialyard.models.bundles.networks.runtime import as_numpy, batch_size

MIN_FLAT_SIDE = 8  # a shorter row is unlikely to be a flattened square image

ROUNDING = 1e-3  # by which resized pixels may leave 0..1

Inputs = Iterator[tuple[np.ndarray, list[str] | None]]  # batches, each with the names of its files


@dataclass
class SkippableFiles:
    """Image files. Those that cannot be read are skipped, and added to `unreadable`."""

    paths: list[str]
    unreadable: set[str] = field(default_factory=set)


def image_shape(preprocessing: Preprocessing) -> tuple[int, ...] | None:
    """Return the channels, height and width of the network's images, if it takes images."""
    shape = preprocessing.shape
    if preprocessing.input == "numbers" or not shape or len(shape) > 3:
        return None
    if len(shape) > 1:
        shape = (1, *shape)[-3:]
        return shape if shape[0] in (1, 3) else None
    for channels in (1, 3):
        side = math.isqrt(shape[0] // channels)
        if side >= MIN_FLAT_SIDE and channels * side**2 == shape[0]:
            return channels, side, side
    return None


def note_assumed_scale(preprocessing: Preprocessing) -> None:
    """Warn that pixels go in as 0..1, if the script may have normalised them unseen."""
    if preprocessing.input == "unknown":
        note("Pixels go in as 0..1. If training normalised them, give save_model mean= and std=.")


def preprocess_images(images: np.ndarray, preprocessing: Preprocessing) -> np.ndarray:
    """Scale, resize and normalise decoded images, given as bytes or as floats in 0..1."""
    shape = tuple(images.shape[1:]) if preprocessing.any_size else image_shape(preprocessing)
    assert shape is not None
    assert preprocessing.shape is not None
    if images.dtype == np.uint8:
        images = images.astype(np.float32) / np.float32(255)
    if images.shape[1:] != shape:
        images = resize_bilinear(images, *shape[1:])
    if preprocessing.mean and preprocessing.std:
        mean, std = (
            np.array(one, np.float32).reshape(-1, 1, 1)
            for one in (preprocessing.mean, preprocessing.std)
        )
        images = (images - mean) / std
    return images if preprocessing.any_size else images.reshape(-1, *preprocessing.shape)


def resize_bilinear(images: np.ndarray, height: int, width: int) -> np.ndarray:
    """Resize as torch did in training: bilinearly, and antialiased if the width shrinks."""
    antialias = images.shape[3] > width

    def weights(before: int, after: int) -> np.ndarray:
        step = before / after
        distances = abs((np.arange(after)[:, None] + 0.5) * step - (np.arange(before) + 0.5))
        triangles = (1 - distances / (max(step, 1) if antialias else 1)).clip(0)
        return (triangles / triangles.sum(1, keepdims=True)).astype(np.float32)

    return weights(images.shape[2], height) @ images @ weights(images.shape[3], width).T


def image_batches(
    images: Sequence[Any],
    preprocessing: Preprocessing,
    folder: Path | None = None,
    unreadable: set[str] | None = None,
) -> Iterator[tuple[np.ndarray, list[str]]]:
    """Yield batches of image files or PIL images, each with the images' names.

    An unreadable file raises InputError. It is skipped instead if it was found in a `folder`, or if
    there is a set of `unreadable` files to add it to.
    """
    if not (shape := image_shape(preprocessing)):
        raise InputError(
            "this model takes numbers, not image files; if it was trained on images, give "
            "save_model an example batch of them, with the mean and std that normalised them"
        )
    shape = preprocessing.decoded_shape or shape
    note_assumed_scale(preprocessing)

    def read(image: Any) -> np.ndarray | InputError:
        try:
            wanted = (shape[0], *_own_size(image)) if preprocessing.any_size else shape
            if isinstance(image, Image.Image):
                return fit_image(image, wanted)
            return read_image(str(Path(image).expanduser()), wanted)
        except InputError as error:
            return error

    size, any_read = (
        1 if preprocessing.any_size else batch_size(preprocessing.shape or shape),
        False,
    )
    with ThreadPoolExecutor(compute_threads()) as pool:
        for start in range(0, len(images), size):
            some, decoded, names = images[start : start + size], [], []
            for image, result in zip(some, pool.map(read, some), strict=True):
                if not isinstance(result, InputError):
                    decoded.append(result)
                    names.append(str(image.relative_to(folder) if folder else image))
                elif folder:
                    note(f"warning: {result}; skipped")
                elif unreadable is not None:
                    unreadable.add(image)
                else:
                    raise result
            if decoded:
                any_read = True
                yield preprocess_images(np.stack(decoded), preprocessing), names
    if not any_read:
        raise InputError(f"none of the images in {folder or 'the table'} can be read")


def _own_size(image: Any) -> tuple[int, ...]:
    if isinstance(image, Image.Image):
        return upright(image).size[::-1]
    try:
        with Image.open(Path(image).expanduser()) as file:
            return _own_size(file)
    except UNREADABLE as error:
        raise InputError(f"cannot read the image {image}: {error}") from None


def array_batches(
    array: np.ndarray, preprocessing: Preprocessing, is_table: bool = False
) -> Iterator[np.ndarray]:
    """Yield an array's inputs a few at a time, so that a memory-mapped one stays on disk.

    `is_table` says that the array holds a table's cells, so that its dtype means nothing.
    """
    if array.dtype.kind not in "buif" or not array.ndim:
        raise InputError("the inputs must be a path, images, a DataFrame or an array of numbers")
    if not array.size:
        raise InputError("there are no inputs to predict from: the array is empty")
    shape = image_shape(preprocessing)
    # Of a model whose preprocessing is unknown, only bytes are taken for pixels.
    if shape and (preprocessing.input == "image" or array.dtype == np.uint8):
        images = _as_images(array, shape, preprocessing.decoded_shape or shape)
        white = _white_level(images, preprocessing, is_table)
        note_assumed_scale(preprocessing)
        for some in _chunks(images, preprocessing):
            yield preprocess_images(_decoded(some, white, shape, preprocessing), preprocessing)
        return
    array = _as_inputs(array, preprocessing)
    _ranges(array, preprocessing)
    for some in _chunks(array, preprocessing):
        if preprocessing.dtype == "int64" and (some % 1).any():
            raise InputError("this model takes whole numbers, and the inputs have fractions")
        yield np.array(some, np.int64 if preprocessing.dtype == "int64" else np.float64)


def _chunks(array: np.ndarray, preprocessing: Preprocessing) -> Iterator[np.ndarray]:
    size = min(batch_size(array.shape[1:]), batch_size(preprocessing.shape or ()))
    return (array[start : start + size] for start in range(0, len(array), size))


def _as_inputs(array: np.ndarray, preprocessing: Preprocessing) -> np.ndarray:
    """Reshape `array` to a batch of inputs in the network's shape."""
    shape = preprocessing.shape
    if shape is None:
        return np.atleast_2d(array)
    if len(shape) == 3 and array.ndim > 2:
        array = _as_images(array, shape, shape)
        if array.shape[1:] == shape or (preprocessing.any_size and array.shape[1] == shape[0]):
            return array
    elif math.prod(array.shape[1:]) == math.prod(shape) or array.shape == shape:
        return array.reshape(-1, *shape)
    elif len(shape) == 3 and array.shape == shape[1:] and shape[0] == 1:
        return array[None, None]
    raise _shape_error(array, shape)


def _as_images(array: np.ndarray, shape: tuple[int, ...], decoded: tuple[int, ...]) -> np.ndarray:
    """Return `array` in NCHW layout, whichever of those axes it had and in whatever order."""
    for known in (decoded, shape):
        if array.ndim <= 2 and array.shape[-1] == math.prod(known):
            return array.reshape(-1, *known)
    if array.ndim == 2 and array.shape in (decoded[1:], shape[1:]):
        return array[None, None]
    if array.ndim == 3:
        is_one = array.shape[2] in (1, 3, 4) or array.shape[0] == shape[0]
        array = array[None] if is_one else array[:, None]
    if array.ndim == 4 and array.shape[1] in (shape[0], 1, 3):
        return array
    if array.ndim == 4 and array.shape[3] in (shape[0], 1, 3, 4):
        return array.transpose(0, 3, 1, 2)
    raise _shape_error(array, shape)


def _shape_error(array: np.ndarray, shape: tuple[int, ...]) -> InputError:
    wanted = ", ".join(map(str, shape))
    return InputError(f"the inputs have shape {array.shape}, and the model takes (N, {wanted})")


def _ranges(array: np.ndarray, preprocessing: Preprocessing) -> tuple[np.ndarray, np.ndarray]:
    """Return each input's minimum and maximum. Refuse NaN before any result is written."""
    rows = (some.reshape(len(some), -1) for some in _chunks(array, preprocessing))
    low, high = np.hstack([np.array([some.min(1), some.max(1)], float) for some in rows])
    if not (finite := np.isfinite(low) & np.isfinite(high)).all():
        raise InputError(f"input {finite.argmin() + 1} holds NaN or infinity")
    return low, high


def _white_level(images: np.ndarray, preprocessing: Preprocessing, is_table: bool) -> int:
    """Return the value of a white pixel: 1 for floats, and the training data's for integers.

    An image that is too bright for that has the next scale that holds it. Other images can get it
    refused, but never change its scale.
    """
    low, high = _ranges(images, preprocessing)
    scales = np.array(
        [preprocessing.white, 255] if images.dtype.kind in "ui" else [1, preprocessing.white, 255]
    )
    holds = high[:, None] <= scales + ROUNDING
    if (is_outside := (low < -ROUNDING) | ~holds.any(1)).any():
        index = is_outside.argmax()
        raise InputError(
            f"the pixels of input {index + 1} run from {low[index]:g} to {high[index]:g}; "
            "give them in 0..1 or 0..255, not normalised"
        )
    if is_table or (images.dtype.kind in "ui" and images.dtype != np.uint8):
        for index in np.flatnonzero(high == 1):
            if not (images[index] % 1).any():
                raise InputError(
                    f"input {index + 1} has only the pixels 0 and 1, so 1 may be white or nearly "
                    "black; give an array of floats for white, or of uint8 for nearly black"
                )
    whites, is_lit = scales[holds.argmax(1)], high > ROUNDING  # black is black on every scale
    white = int(whites.max())
    if (is_dimmer := is_lit & (whites < white)).any():
        index = is_dimmer.argmax()
        raise InputError(
            f"the pixels of input {index + 1} fit 0..{whites[index]}, and those of input "
            f"{whites.argmax() + 1} need 0..{white}; give them all as floats in 0..1"
        )
    return white


def _decoded(
    images: np.ndarray, white: int, shape: tuple[int, ...], preprocessing: Preprocessing
) -> np.ndarray:
    """Scale images to 0..1. If their size differs, fit them as an image file would be fitted."""
    floats = np.array(images, np.float32) / np.float32(white)
    if preprocessing.any_size:
        shape = (shape[0], *images.shape[2:])
    if images.shape[1:] in (shape, preprocessing.decoded_shape):
        return floats
    pixels = (floats * 255).round().clip(0, 255).astype(np.uint8).transpose(0, 2, 3, 1)
    pixels = pixels[..., 0] if pixels.shape[3] == 1 else pixels
    fitted = [
        fit_image(Image.fromarray(one), preprocessing.decoded_shape or shape) for one in pixels
    ]
    return np.stack(fitted)


def input_batches(source: Any, preprocessing: Preprocessing, dialect: Dialect) -> Inputs:
    """Return the batches of anything that `predict` takes, each with the names of its files."""
    is_table = False
    if isinstance(source, str | os.PathLike):
        path = Path(os.path.expanduser(source))
        if os.path.isdir(path):
            return image_batches(_images_in(path), preprocessing, folder=path)
        if path.suffix.lower() in SUFFIXES:
            return image_batches([path], preprocessing)
        is_table = not _is_numpy(path)
        array = _read_table(path, preprocessing, dialect) if is_table else _read_array(path)
    elif isinstance(source, SkippableFiles):
        return image_batches(source.paths, preprocessing, unreadable=source.unreadable)
    elif isinstance(source, Image.Image):
        return image_batches([source], preprocessing)
    elif isinstance(source, list | tuple) and source and all(map(_is_image, source)):
        return image_batches(source, preprocessing)
    elif hasattr(source, "columns"):  # a DataFrame
        array, is_table = _read_table(source, preprocessing, dialect), True
    else:
        array = _as_array(source)
    return ((batch, None) for batch in array_batches(array, preprocessing, is_table))


def _is_image(item: Any) -> bool:
    return isinstance(item, str | os.PathLike | Image.Image)


def _images_in(root: Path) -> list[Path]:
    """Return the image files in `root` and its subfolders, sorted by path."""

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
    """Return a NumPy file's arrays by name. That of an .npy file is memory-mapped and named ""."""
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


def _read_table(source: Any, preprocessing: Preprocessing, dialect: Dialect) -> np.ndarray:
    # Imported here because it loads pandas, which images do not need.
    from trialyard.models.bundles.networks.rows import numbers_in

    return numbers_in(source, preprocessing, dialect)


def _as_array(source: Any) -> np.ndarray:
    if hasattr(source, "detach"):  # a tensor
        return as_numpy(source)
    try:
        return np.asarray(source)
    except (ValueError, TypeError):
        raise InputError("the inputs differ in shape; give images as files or PIL images") from None
