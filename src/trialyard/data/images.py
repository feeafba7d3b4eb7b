"""Image files to pixels: all at once where they fit in memory, else batch by batch."""

import math
import time
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from trialyard.core.errors import InputError
from trialyard.data.image_files import read_image

RESIDENT_BYTES = 2 << 30  # a set with more pixels than this streams from its files
PACE_SECONDS, PACE_FILES = 1.0, 30  # of decoding, before its pace is trusted

Labelled = list[tuple[str, Any]]  # image files, each with the number of its class, or any float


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
    """A cache entry's `splits` (pixels if they fit, else paths), and its `unreadable` files.

    Those are a dict from each path to the reason.

    Raises TooSlow as soon as it is clear that this takes more than `within` seconds.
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
            kept: Labelled = []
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
                    raise TooSlow(count, spent * count / done)
            if not kept:
                reason = unreadable[examples[-1][0]]
                raise InputError(f"none of the {name} images can be read; {reason}")
            paths, labels = zip(*kept, strict=True)
            inputs = torch.from_numpy(pixels[: len(kept)]) if resident else list(paths)
            targets = torch.from_numpy(np.array(labels))  # numbers stay doubles
            entries[name] = (inputs, targets[:, None] if targets.is_floating_point() else targets)
    return {"splits": entries, "unreadable": unreadable}
