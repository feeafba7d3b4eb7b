"""Finds, lists and reads image files, for training and for predicting. It needs no torch."""

import contextlib
import hashlib
import json
import os
import struct
import warnings
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image, ImageOps

from trialyard.core.errors import InputError
from trialyard.core.files import atomic_write

SPLIT_FOLDERS = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("val", "valid", "validation"), "validation"),
    **dict.fromkeys(("test", "testing"), "test"),
}
SUFFIXES = {
    *(".avif", ".bmp", ".gif", ".jfif", ".jpe", ".jpeg", ".jpg"),
    *(".pbm", ".pgm", ".png", ".pnm", ".ppm", ".tif", ".tiff", ".webp"),
}

# Pillow's decoders and its EXIF parser raise all of these on damaged files.
UNREADABLE = (
    *(OSError, ValueError, SyntaxError, EOFError, IndexError, TypeError, struct.error),
    Image.DecompressionBombError,  # over 178,956,970 pixels, as its header says
)

# A phone's 108 megapixels are within the limit, and no cause for alarm.
warnings.filterwarnings("ignore", category=Image.DecompressionBombWarning)
warnings.filterwarnings("ignore", "(Possibly c|C)orrupt EXIF", module="PIL")  # it names no file

LISTING_VERSION = 2  # version 1 had no groups

Row = tuple[str, str, float]  # a path below the images' folder, the table's cell, and the target


def visible_files(root: Path, **walk_options: Any) -> Iterator[str]:
    """Yield the files under `root` that are not hidden, as strings: Paths are slow to make."""
    entered = set()
    for folder, subfolders, names in os.walk(root, **walk_options):
        if (real := os.path.realpath(folder)) in entered:  # a link that leads back
            subfolders.clear()
            continue
        entered.add(real)
        subfolders[:] = sorted(filter(is_visible, subfolders))
        yield from (os.path.join(folder, name) for name in names if is_visible(name))


def is_visible(name: str) -> bool:
    return not name.startswith(".") and name != "__MACOSX"


def read_image(path: str, shape: Sequence[int]) -> np.ndarray:
    """Return a file's pixels as `fit_image` does. Raise InputError if it is unreadable."""
    try:
        with Image.open(path) as file:
            file.draft(None, (2 * max(shape[1:]),) * 2)  # JPEG decodes faster at a fraction
            return _fitted(_turn_upright(file), shape)
    except Image.DecompressionBombError:
        limit = 2 * (Image.MAX_IMAGE_PIXELS or 0)
        raise InputError(f"the image {path} has more than {limit:,} pixels") from None
    except UNREADABLE as error:
        raise InputError(f"cannot read the image {path}: {error}") from None


def upright(image: Image.Image) -> Image.Image:
    """Return a copy of `image`, rotated as its EXIF orientation says."""
    return _turn_upright(image.copy())


def _turn_upright(image: Image.Image) -> Image.Image:
    image.load()
    # Pillow turns the image and then rewrites its EXIF, which fails on some cameras' odd tags.
    with contextlib.suppress(*UNREADABLE):
        ImageOps.exif_transpose(image, in_place=True)
    return image


def fit_image(image: Image.Image, shape: Sequence[int]) -> np.ndarray:
    """Return upright pixels of `shape`: the image is scaled to cover it, and centre-cropped."""
    return _fitted(upright(image), shape)


def _fitted(image: Image.Image, shape: Sequence[int]) -> np.ndarray:
    """Fit an upright image to `shape`, converting only where needed, since that copies it."""
    channels, height, width = shape
    if image.mode.startswith(("I", "F")):
        image = _in_8_bits(image)
    if image.has_transparency_data:
        image = Image.alpha_composite(
            Image.new("RGBA", image.size, "white"), _converted(image, "RGBA")
        )
    # Grey is scaled as grey, which gives the same pixels in a quarter of the memory.
    is_grey = channels == 1 or image.mode in ("1", "L")
    image = _converted(image, "L" if is_grey else "RGB")
    image = ImageOps.fit(image, (width, height), Image.Resampling.BILINEAR)
    image = _converted(image, "L" if channels == 1 else "RGB")
    return np.asarray(image).reshape(height, width, channels).transpose(2, 0, 1)


def _converted(image: Image.Image, mode: str) -> Image.Image:
    return image if image.mode == mode else image.convert(mode)


def _in_8_bits(image: Image.Image) -> Image.Image:
    """Scale a wider image to 8 bits. Pillow would clip 16 bits to white, and floats to black."""
    values: np.ndarray = np.nan_to_num(np.asarray(image, np.float32))
    if image.mode == "F" and values.max() <= 1:
        values = values * 255
    elif values.max() > 255:  # else 8 bits were saved in a wider type
        values = values / 256
    return Image.fromarray(values.clip(0, 255).astype(np.uint8))


def find_copies(paths: Iterable[str]) -> dict[str, str]:
    """Map each file that has the same bytes as an earlier one to the first of them."""
    by_size: dict[int, list[str]] = defaultdict(list)
    for path in dict.fromkeys(paths):
        with contextlib.suppress(OSError):  # it is reported when it is decoded
            by_size[os.path.getsize(path)].append(path)
    firsts: dict[bytes, str] = {}
    copies = {}
    for path in (path for size, some in by_size.items() if size and len(some) > 1 for path in some):
        with contextlib.suppress(OSError), open(path, "rb") as file:
            first = firsts.setdefault(hashlib.file_digest(file, "sha256").digest(), path)
            if first != path:
                copies[path] = first
    return copies


@dataclass(frozen=True)
class Listing:
    """The images that a table lists, with their labels and splits, as `tune` stores them."""

    table: str  # its path
    image: str  # the names of its two columns
    target: str
    classes: Sequence[str | float]  # a target is an index into these, or a number if there are none
    splits: dict[str, list[Row]]
    group: str | None = None  # the column of `--group`
    groups: dict[str, dict[str, int]] = field(default_factory=dict)  # by split, and by cell


def write_listing(listing: Listing, path: Path) -> None:
    """Write `listing` as JSON, atomically."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with atomic_write(path) as file:
        file.write(json.dumps({"version": LISTING_VERSION, **vars(listing)}).encode())


def read_listing(path: Path) -> Listing:
    """Read what `write_listing` wrote. Raise InputError if it is damaged or too new."""
    try:
        fields = json.loads(path.read_bytes())
        if fields.pop("version") > LISTING_VERSION:
            raise InputError(f"{path} is from a newer trialyard; upgrade to use it")
        return Listing(**fields)
    except OSError as error:
        problem = error.strerror
    except (json.JSONDecodeError, UnicodeError, KeyError, TypeError, AttributeError):
        problem = "it is no list of images from trialyard tune"
    raise InputError(f"cannot read {path}: {problem}; run trialyard tune on the table again")
