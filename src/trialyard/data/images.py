"""Image files to pixels: all at once where they fit in memory, else batch by batch."""

import contextlib
import math
import struct
import time
import warnings
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from PIL import Image, ImageOps
from torch import Tensor

from trialyard.errors import InputError

RESIDENT_BYTES = 2 << 30  # a set with more pixels than this streams from its files
# Pillow's decoders and its EXIF parser raise all of these on damaged files.
UNREADABLE = (
    *(OSError, ValueError, SyntaxError, EOFError, IndexError, TypeError, struct.error),
    Image.DecompressionBombError,  # over 178,956,970 pixels, as its header says
)
PACE_SECONDS, PACE_FILES = 1.0, 30  # of decoding, before its pace is trusted

# A phone's 108 megapixels are within the limit, and no cause for alarm.
warnings.filterwarnings("ignore", category=Image.DecompressionBombWarning)
warnings.filterwarnings("ignore", "(Possibly c|C)orrupt EXIF", module="PIL")  # it names no file

Labelled = list[tuple[str, int]]  # image files, each with the number of its class


def read_image(path: str, shape: Sequence[int]) -> np.ndarray:
    try:
        with Image.open(path) as file:
            file.draft(None, (2 * max(shape[1:]),) * 2)  # JPEG decodes faster at a fraction
            return fit_image(file, shape)
    except Image.DecompressionBombError:
        limit = 2 * (Image.MAX_IMAGE_PIXELS or 0)
        raise InputError(f"the image {path} has more than {limit:,} pixels") from None
    except UNREADABLE as error:
        raise InputError(f"cannot read the image {path}: {error}") from None


def upright(image: Image.Image) -> Image.Image:
    """A copy, turned as its EXIF tag says."""
    image = image.copy()
    # Pillow turns the image and then rewrites its EXIF, which fails on some cameras' odd tags.
    with contextlib.suppress(*UNREADABLE):
        ImageOps.exif_transpose(image, in_place=True)
    return image


def fit_image(image: Image.Image, shape: Sequence[int]) -> np.ndarray:
    """Upright pixels of `shape`, scaled to cover it and cropped at the centre."""
    channels, height, width = shape
    image = upright(image)
    if image.mode.startswith(("I", "F")):
        image = _in_8_bits(image)
    if image.has_transparency_data:
        white = Image.new("RGBA", image.size, "white")
        image = Image.alpha_composite(white, image.convert("RGBA"))
    image = image.convert("L" if channels == 1 else "RGB")
    image = ImageOps.fit(image, (width, height), Image.Resampling.BILINEAR)
    return np.asarray(image).reshape(height, width, channels).transpose(2, 0, 1)


def _in_8_bits(image: Image.Image) -> Image.Image:
    """convert() would clip 16 bits to white, and round floats from 0 to 1 to black."""
    values: np.ndarray = np.nan_to_num(np.asarray(image, np.float32))
    if image.mode == "F" and values.max() <= 1:
        values = values * 255
    elif values.max() > 255:  # else 8 bits were saved in a wider type
        values = values / 256
    return Image.fromarray(values.clip(0, 255).astype(np.uint8))


@dataclass(frozen=True)
class ImageFiles:
    """Images that stay in their files."""

    paths: Sequence[str]
    shape: tuple[int, ...]

    def stream(self, chunks: Iterable[Tensor]) -> Iterator[Tensor]:
        """Yield the images at each chunk of indices, decoding one chunk ahead."""
        with ThreadPoolExecutor(torch.get_num_threads()) as pool:
            ahead = None
            for chunk in chunks:
                ready = ahead
                ahead = pool.map(lambda i: read_image(self.paths[i], self.shape), chunk.tolist())
                if ready is not None:
                    yield torch.from_numpy(np.stack(list(ready)))
            if ahead is not None:
                yield torch.from_numpy(np.stack(list(ahead)))


class TooSlow(InputError):
    def __init__(self, count: int, seconds: float) -> None:
        super().__init__(f"decoding {count:,} images would take about {seconds:,.0f} s")
        self.seconds = seconds


def decode(
    splits: dict[str, Labelled], shape: tuple[int, ...], within: float = math.inf
) -> dict[str, Any]:
    """A cache entry's `splits` (pixels if they fit, else paths), and why files were `skipped`.

    Raises TooSlow as soon as it is clear that this takes more than `within` seconds.
    """
    count = sum(map(len, splits.values()))
    resident = count * math.prod(shape) <= RESIDENT_BYTES
    started, done = time.monotonic(), 0

    def read_or_explain(example: tuple[str, int]) -> np.ndarray | str:
        try:
            return read_image(example[0], shape)
        except InputError as error:
            return str(error)

    entries, skipped = {}, []
    with ThreadPoolExecutor(torch.get_num_threads()) as pool:
        for name, examples in splits.items():
            pixels = np.empty((len(examples) if resident else 0, *shape), np.uint8)
            kept: Labelled = []
            for example, image in zip(examples, pool.map(read_or_explain, examples), strict=True):
                if isinstance(image, str):
                    skipped.append(image)
                else:
                    if resident:
                        pixels[len(kept)] = image
                    kept.append(example)
                spent, done = time.monotonic() - started, done + 1
                if spent > PACE_SECONDS and done >= PACE_FILES and spent * count / done > within:
                    pool.shutdown(cancel_futures=True)
                    raise TooSlow(count, spent * count / done)
            if not kept:
                raise InputError(f"none of the {name} images can be read; {skipped[-1]}")
            paths, labels = zip(*kept, strict=True)
            inputs = torch.from_numpy(pixels[: len(kept)]) if resident else list(paths)
            entries[name] = (inputs, torch.tensor(labels))
    return {"splits": entries, "skipped": skipped}
