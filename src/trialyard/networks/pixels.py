"""Images to a network's inputs, by the steps that its training images took."""

import math
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from trialyard.bundles.manifest import Preprocessing
from trialyard.data.splits import Split
from trialyard.errors import InputError
from trialyard.image_files import UNREADABLE, fit_image, read_image, upright
from trialyard.networks.scoring import batch_size
from trialyard.text import say

SMALLEST_FLAT_IMAGE = 8  # a side; a shorter row of a square's length is hardly an image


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
        say("Pixels go in as 0..1. If training normalised them, give save_model mean= and std=.")


def finish(images: Tensor, steps: Preprocessing) -> Tensor:
    """From bytes or floats in 0..1 at the decoded size, to what the network takes."""
    shape = tuple(images.shape[1:]) if steps.any_size else image_shape(steps)
    assert shape is not None
    assert steps.shape is not None
    images = Split(images, torch.empty(len(images)), shape).tensors()[0]  # as training resized them
    if steps.mean and steps.std:
        mean, std = (torch.tensor(one).view(-1, 1, 1) for one in (steps.mean, steps.std))
        images = (images - mean) / std
    return images if steps.any_size else images.reshape(-1, *steps.shape)


def image_batches(
    images: Sequence[Any], steps: Preprocessing, folder: Path | None = None
) -> Iterator[tuple[Tensor, list[str]]]:
    """Paths or PIL images, with their names. A `folder`'s unreadable files are left out."""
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
    with ThreadPoolExecutor(torch.get_num_threads()) as pool:
        for start in range(0, len(images), size):
            some, decoded, names = images[start : start + size], [], []
            for image, result in zip(some, pool.map(read, some), strict=True):
                if not isinstance(result, InputError):
                    decoded.append(result)
                    names.append(str(image.relative_to(folder) if folder else image))
                elif folder:
                    say(f"warning: {result}; skipped")
                else:
                    raise result
            if decoded:
                any_read = True
                yield finish(torch.from_numpy(np.stack(decoded)), steps), names
    if not any_read:
        raise InputError(f"none of the images in {folder} can be read")


def _own_size(image: Any) -> tuple[int, ...]:
    if isinstance(image, Image.Image):
        return upright(image).size[::-1]
    try:
        with Image.open(Path(image).expanduser()) as file:
            return _own_size(file)
    except UNREADABLE as error:
        raise InputError(f"cannot read the image {image}: {error}") from None
