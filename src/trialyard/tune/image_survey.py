"""Counts some images and looks at a sample of them, before any is decoded."""

import contextlib
import math
import statistics
from dataclasses import dataclass
from pathlib import Path

from PIL import Image

from trialyard.data import load
from trialyard.data.catalog import known_name
from trialyard.data.folder import MAX_CROPPED_ASPECT, MAX_KEPT_SIDE, scan, upright_size
from trialyard.data.image_files import UNREADABLE, Listing

FLOWERS = "flowers-102"  # the one named set that is photos
SAMPLE = 50


@dataclass(frozen=True)
class Survey:
    """How many images there are, and how large."""

    count: int  # of training images
    scored: int  # validation and test images
    side: int  # of a square with as many pixels as the median image has, once it is cropped
    is_small: bool = False  # they share a size that is kept as it is
    aspect: float | None = None  # width over height, if they are too long to be cropped square


def survey(dataset: str, listing: Listing | None) -> Survey:
    """Survey a named set, a folder, or the images that a table lists in a folder."""
    if listing:
        splits = {
            name: [Path(dataset, row[0]) for row in rows] for name, rows in listing.splits.items()
        }
    elif dataset == FLOWERS:
        return Survey(count=6149, scored=2040, side=500)
    elif known_name(dataset):
        data = load(dataset)
        scored = len(data.validation) + len(data.test or ())
        return Survey(len(data.train), scored, min(data.shape[1:]), is_small=True)
    else:
        try:
            found = scan(Path(dataset))[1]
        except OSError:
            return Survey(0, 0, 0)  # loading it will say what is wrong
        splits = {name: [Path(path) for path, _ in files] for name, files in found.items()}
    files, total = splits["train"], sum(map(len, splits.values()))
    tenths = 0 if "validation" in splits else 1 if "test" in splits else 2  # will be held out
    count = len(files) - tenths * len(files) // 10

    sizes = []
    for file in files[:: 1 + len(files) // SAMPLE]:
        with contextlib.suppress(*UNREADABLE), Image.open(file) as image:
            sizes.append(upright_size(image))
    if len(set(sizes)) == 1:
        width, height = sizes[0]
        is_small = max(width, height) <= MAX_KEPT_SIDE
        if is_small or max(width, height) > MAX_CROPPED_ASPECT * min(width, height):
            side = math.isqrt(width * height)
            return Survey(count, total - count, side, is_small, round(width / height, 4))
    return Survey(count, total - count, statistics.median_low([*map(min, sizes)] or [0]))
