"""Image files to pixels: all at once where they fit in memory, else batch by batch."""

import math
import sys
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
UNREADABLE = (OSError, ValueError, SyntaxError, Image.DecompressionBombError)

Labelled = list[tuple[str, int]]  # image files, each with the number of its class


def read_image(path: str, shape: Sequence[int]) -> np.ndarray:
    """Upright pixels of `shape`, scaled to cover it and cropped at the centre."""
    channels, height, width = shape
    try:
        with Image.open(path) as file:
            file.draft(None, (2 * max(height, width),) * 2)  # JPEG decodes faster at a fraction
            image = ImageOps.exif_transpose(file)
        if image.mode.startswith("I"):  # 16 bits, which convert() would clip to white
            image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
        if image.has_transparency_data:
            white = Image.new("RGBA", image.size, "white")
            image = Image.alpha_composite(white, image.convert("RGBA"))
        image = image.convert("L" if channels == 1 else "RGB")
        image = ImageOps.fit(image, (width, height), Image.Resampling.BILINEAR)
    except UNREADABLE as error:
        raise InputError(f"cannot read the image {path}: {error}") from None
    return np.asarray(image).reshape(height, width, channels).transpose(2, 0, 1)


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


def decode(splits: dict[str, Labelled], shape: tuple[int, ...]) -> dict[str, Any]:
    """Cache entries for `splits`: pixels if they fit, else the paths of the readable files."""
    resident = sum(map(len, splits.values())) * math.prod(shape) <= RESIDENT_BYTES

    def read_or_skip(example: tuple[str, int]) -> np.ndarray | None:
        try:
            return read_image(example[0], shape)
        except InputError as error:
            print(f"warning: {error}; skipped", file=sys.stderr)
            return None

    entries = {}
    with ThreadPoolExecutor(torch.get_num_threads()) as pool:
        for name, examples in splits.items():
            pixels = np.empty((len(examples) if resident else 0, *shape), np.uint8)
            kept: Labelled = []
            for example, image in zip(examples, pool.map(read_or_skip, examples), strict=True):
                if image is not None:
                    if resident:
                        pixels[len(kept)] = image
                    kept.append(example)
            if not kept:
                raise InputError(f"none of the {name} images can be read")
            paths, labels = zip(*kept, strict=True)
            inputs = torch.from_numpy(pixels[: len(kept)]) if resident else list(paths)
            entries[name] = (inputs, torch.tensor(labels))
    return entries
