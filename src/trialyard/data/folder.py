"""An image folder as a cache entry."""

import contextlib
import math
import os
from pathlib import Path

from PIL import ExifTags, Image

from trialyard.data import images
from trialyard.data.cache import Entry, cached
from trialyard.data.layout import digest, scan
from trialyard.errors import InputError
from trialyard.image_files import UNREADABLE

GREY_MODES = {"1", "L", "LA", "I", "I;16", "I;16B", "F"}
LARGEST_KEPT_SIDE = 128  # where no size is asked for, larger or mixed images become DEFAULT_SIDE
DEFAULT_SIDE = 64
MOST_CROPPED = 1.5  # times as long as wide; a square would lose too much of longer images


def read_folder(root: Path, size: int | None, within: float = math.inf) -> Entry:
    try:
        classes, splits = scan(root)
        files = [path for examples in splits.values() for path, _ in examples]
        states = [(stat.st_size, stat.st_mtime_ns) for stat in map(os.stat, files)]
    except OSError as error:
        raise InputError(f"cannot read {error.filename}: {error.strerror}") from None

    def make() -> Entry:
        shape = _choose_shape(files, size)
        return {"classes": classes, "shape": shape, **images.decode(splits, shape, within)}

    # One entry for each folder and size, replaced when a file is added, removed or changed.
    entry = cached(f"folder-{digest(str(root), size)}", make, stamp=digest(splits, states))
    # Neither the root nor the times, which a copy changes. The names decide the splits.
    names = [path.removeprefix(str(root)) for path in files]
    contents = digest(names, [length for length, _ in states])
    return {**entry, "contents": f"{len(files)} images with digest {contents}"}


def _choose_shape(files: list[str], size: int | None) -> tuple[int, int, int]:
    modes, sizes = set(), set()
    for path in files:
        # An unreadable file is reported when it is decoded.
        with contextlib.suppress(*UNREADABLE), Image.open(path) as image:
            modes.add(image.mode)
            sizes.add(_upright_size(image))
        if not modes <= GREY_MODES and (size or len(sizes) > 1):
            break  # no further file can change the answer
    channels = 1 if modes <= GREY_MODES else 3
    if size is None and len(sizes) == 1:
        width, height = sizes.pop()
        if max(width, height) <= LARGEST_KEPT_SIDE:
            return channels, height, width
        if max(width, height) > MOST_CROPPED * min(width, height):
            scale = LARGEST_KEPT_SIDE / max(width, height)
            return channels, max(1, round(height * scale)), max(1, round(width * scale))
    return channels, size or DEFAULT_SIDE, size or DEFAULT_SIDE


def _upright_size(image: Image.Image) -> tuple[int, int]:
    # A PNG without EXIF ahead of its pixels would be decoded in the search for it.
    exif = image.getexif() if "exif" in image.info else {}
    on_its_side = exif.get(ExifTags.Base.Orientation) in (5, 6, 7, 8)
    return (image.height, image.width) if on_its_side else image.size
