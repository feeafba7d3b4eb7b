"""Images to a network's inputs, by the steps that its training images took."""

import math
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from trialyard.core.errors import InputError
from trialyard.core.process import compute_threads
from trialyard.data.image_files import UNREADABLE, fit_image, read_image, upright
from trialyard.models.bundles.manifest import Preprocessing
from trialyard.models.bundles.networks.outputs import batch_size
from trialyard.models.bundles.notes import note

SMALLEST_FLAT_IMAGE = 8  # a side; a shorter row of a square's length is hardly an image


@dataclass
class Skippable:
    """Image files, of which those that cannot be read are left out, and noted here."""

    paths: list[str]
    unreadable: set[str] = field(default_factory=set)


def image_shape(steps: Preprocessing) -> tuple[int, ...] | None:
    """The channels, height and width of the images that the network takes, if it takes images."""
    shape = steps.shape
    if steps.input == "numbers" or not shape or len(shape) > 3:
        return None
    if len(shape) > 1:
        shape = (1, *shape)[-3:]
        return shape if shape[0] in (1, 3) else None
    for channels in (1, 3):
        side = math.isqrt(shape[0] // channels)
        if side >= SMALLEST_FLAT_IMAGE and channels * side**2 == shape[0]:
            return channels, side, side
    return None


def note_assumed_scale(steps: Preprocessing) -> None:
    """A script may have normalised its pixels where `save_model` could not see it."""
    if steps.input == "unknown":
        note("Pixels go in as 0..1. If training normalised them, give save_model mean= and std=.")


def finish(images: np.ndarray, steps: Preprocessing) -> np.ndarray:
    """From bytes or floats in 0..1 at the decoded size, to what the network takes."""
    shape = tuple(images.shape[1:]) if steps.any_size else image_shape(steps)
    assert shape is not None
    assert steps.shape is not None
    if images.dtype == np.uint8:
        images = images.astype(np.float32) / np.float32(255)
    if images.shape[1:] != shape:
        images = resized(images, *shape[1:])
    if steps.mean and steps.std:
        mean, std = (np.array(one, np.float32).reshape(-1, 1, 1) for one in (steps.mean, steps.std))
        images = (images - mean) / std
    return images if steps.any_size else images.reshape(-1, *steps.shape)


def resized(images: np.ndarray, height: int, width: int) -> np.ndarray:
    """As torch resized them in training: bilinearly, and antialiased if the width shrinks."""
    antialias = images.shape[3] > width

    def weights(before: int, after: int) -> np.ndarray:
        step = before / after
        distances = abs((np.arange(after)[:, None] + 0.5) * step - (np.arange(before) + 0.5))
        triangles = (1 - distances / (max(step, 1) if antialias else 1)).clip(0)
        return (triangles / triangles.sum(1, keepdims=True)).astype(np.float32)

    return weights(images.shape[2], height) @ images @ weights(images.shape[3], width).T


def image_batches(
    images: Sequence[Any],
    steps: Preprocessing,
    folder: Path | None = None,
    unreadable: set[str] | None = None,
) -> Iterator[tuple[np.ndarray, list[str]]]:
    """Paths or PIL images, with their names. A `folder`'s unreadable files are left out.

    So are any others, if there is a set of the `unreadable` to add them to.
    """
    if not (shape := image_shape(steps)):
        raise InputError(
            "this model takes numbers, not image files; if it was trained on images, give "
            "save_model an example batch of them, with the mean and std that normalised them"
        )
    shape = steps.decoded_shape or shape
    note_assumed_scale(steps)

    def read(image: Any) -> np.ndarray | InputError:
        try:
            wanted = (shape[0], *_own_size(image)) if steps.any_size else shape
            if isinstance(image, Image.Image):
                return fit_image(image, wanted)
            return read_image(str(Path(image).expanduser()), wanted)
        except InputError as error:
            return error

    size, any_read = 1 if steps.any_size else batch_size(steps.shape or shape), False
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
                yield finish(np.stack(decoded), steps), names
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
