"""An array as a network's inputs: what its axes are, and what scale its pixels have."""

import math
from collections.abc import Iterator

import numpy as np
from PIL import Image

from trialyard.core.errors import InputError
from trialyard.data.image_files import fit_image
from trialyard.models.bundles.manifest import Preprocessing
from trialyard.models.bundles.networks.outputs import batch_size
from trialyard.models.bundles.networks.pixels import finish, image_shape, note_assumed_scale

ROUNDING = 1e-3  # by which resized pixels may leave 0..1


def array_batches(
    array: np.ndarray, steps: Preprocessing, is_table: bool = False
) -> Iterator[np.ndarray]:
    """A few inputs at a time, so that an array that is mapped from a file stays there.

    `is_table` says that the array holds a table's cells, so that its dtype means nothing.
    """
    if array.dtype.kind not in "buif" or not array.ndim:
        raise InputError("the inputs must be a path, images, a DataFrame or an array of numbers")
    if not array.size:
        raise InputError("there are no inputs to predict from: the array is empty")
    shape = image_shape(steps)
    # Of a model whose preprocessing is unknown, only bytes are taken for pixels.
    if shape and (steps.input == "image" or array.dtype == np.uint8):
        images = _as_images(array, shape, steps.decoded_shape or shape)
        white = _white(images, steps, is_table)
        note_assumed_scale(steps)
        for some in _pieces(images, steps):
            yield finish(_decoded(some, white, shape, steps), steps)
        return
    array = _as_inputs(array, steps)
    _ranges(array, steps)
    for some in _pieces(array, steps):
        if steps.dtype == "int64" and (some % 1).any():
            raise InputError("this model takes whole numbers, and the inputs have fractions")
        yield np.array(some, np.int64 if steps.dtype == "int64" else np.float64)


def _pieces(array: np.ndarray, steps: Preprocessing) -> Iterator[np.ndarray]:
    size = min(batch_size(array.shape[1:]), batch_size(steps.shape or ()))
    return (array[start : start + size] for start in range(0, len(array), size))


def _as_inputs(array: np.ndarray, steps: Preprocessing) -> np.ndarray:
    """With one input a row, in the network's shape."""
    shape = steps.shape
    if shape is None:
        return np.atleast_2d(array)
    if len(shape) == 3 and array.ndim > 2:
        array = _as_images(array, shape, shape)
        if array.shape[1:] == shape or (steps.any_size and array.shape[1] == shape[0]):
            return array
    elif math.prod(array.shape[1:]) == math.prod(shape) or array.shape == shape:
        return array.reshape(-1, *shape)
    elif len(shape) == 3 and array.shape == shape[1:] and shape[0] == 1:
        return array[None, None]
    raise _misfit(array, shape)


def _as_images(array: np.ndarray, shape: tuple[int, ...], decoded: tuple[int, ...]) -> np.ndarray:
    """With the axes image, channel, row and column, whichever of them it had."""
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
    raise _misfit(array, shape)


def _misfit(array: np.ndarray, shape: tuple[int, ...]) -> InputError:
    wanted = ", ".join(map(str, shape))
    return InputError(f"the inputs have shape {array.shape}, and the model takes (N, {wanted})")


def _ranges(array: np.ndarray, steps: Preprocessing) -> tuple[np.ndarray, np.ndarray]:
    """Each input's least and greatest value. Refuses NaN, before any row of a result is written."""
    rows = (some.reshape(len(some), -1) for some in _pieces(array, steps))
    low, high = np.hstack([np.array([some.min(1), some.max(1)], float) for some in rows])
    if not (finite := np.isfinite(low) & np.isfinite(high)).all():
        raise InputError(f"input {finite.argmin() + 1} holds NaN or infinity")
    return low, high


def _white(images: np.ndarray, steps: Preprocessing, is_table: bool) -> int:
    """The value of a white pixel: 1 for floats, and for integers that of the training data.

    An image that is too bright for that has the next scale that holds it. Other images can get it
    refused, but never change its scale.
    """
    low, high = _ranges(images, steps)
    scales = np.array([steps.white, 255] if images.dtype.kind in "ui" else [1, steps.white, 255])
    holds = high[:, None] <= scales + ROUNDING
    if (is_outside := (low < -ROUNDING) | ~holds.any(1)).any():
        at = is_outside.argmax()
        raise InputError(
            f"the pixels of input {at + 1} run from {low[at]:g} to {high[at]:g}; "
            "give them in 0..1 or 0..255, not normalised"
        )
    if is_table or (images.dtype.kind in "ui" and images.dtype != np.uint8):
        for at in np.flatnonzero(high == 1):
            if not (images[at] % 1).any():
                raise InputError(
                    f"input {at + 1} has only the pixels 0 and 1, so 1 may be white or nearly "
                    "black; give an array of floats for white, or of uint8 for nearly black"
                )
    whites, is_lit = scales[holds.argmax(1)], high > ROUNDING  # black is black on every scale
    white = int(whites.max())
    if (is_dimmer := is_lit & (whites < white)).any():
        at = is_dimmer.argmax()
        raise InputError(
            f"the pixels of input {at + 1} fit 0..{whites[at]}, and those of input "
            f"{whites.argmax() + 1} need 0..{white}; give them all as floats in 0..1"
        )
    return white


def _decoded(
    images: np.ndarray, white: int, shape: tuple[int, ...], steps: Preprocessing
) -> np.ndarray:
    """As they are if they fit, and else fitted as an image file would be."""
    floats = np.array(images, np.float32) / np.float32(white)
    if steps.any_size:
        shape = (shape[0], *images.shape[2:])
    if images.shape[1:] in (shape, steps.decoded_shape):
        return floats
    pixels = (floats * 255).round().clip(0, 255).astype(np.uint8).transpose(0, 2, 3, 1)
    pixels = pixels[..., 0] if pixels.shape[3] == 1 else pixels
    fitted = [fit_image(Image.fromarray(one), steps.decoded_shape or shape) for one in pixels]
    return np.stack(fitted)
