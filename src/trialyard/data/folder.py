"""The images of a folder, or those that a table lists, as a cache entry."""

import contextlib
import math
import os
from pathlib import Path

from PIL import ExifTags, Image

from trialyard.core.errors import InputError
from trialyard.data import images
from trialyard.data.cache import Entry, cached
from trialyard.data.copies import find_copies
from trialyard.data.image_files import UNREADABLE
from trialyard.data.layout import complete_splits, digest, scan
from trialyard.data.listing import Listing
from trialyard.data.splits import File

GREY_MODES = {"1", "L", "LA", "I", "I;16", "I;16B", "F"}
LARGEST_KEPT_SIDE = 128  # where no size is asked for, larger or mixed images become DEFAULT_SIDE
DEFAULT_SIDE = 64
MOST_CROPPED = 1.5  # times as long as wide; a square would lose too much of longer images
SPLITS = ("train", "validation", "test")
STAMP = 2  # a new one has earlier entries decoded again


def read_folder(root: Path, size: int | None, within: float = math.inf) -> Entry:
    try:
        classes, given = scan(root)
    except OSError as error:
        raise InputError(f"cannot read {error.filename}: {error.strerror}") from None
    # The first of several copies is the original, so training comes first.
    found = {path: _state(path) for split in SPLITS for path, _ in given.get(split, ())}
    key, stamp = f"copies-{digest(str(root))}", digest(found)
    copies = cached(key, lambda: {"copies": find_copies(found)}, stamp)["copies"]
    splits = complete_splits(given, copies, root)
    files = [path for examples in splits.values() for path, _ in examples]
    states = [found[path] for path in files]

    def make() -> Entry:
        shape = _choose_shape(files, size)
        return {"classes": classes, "shape": shape, **images.decode(splits, shape, within)}

    # One entry for each folder and size, replaced when a file is added, removed or changed.
    entry = cached(f"folder-{digest(str(root), size)}", make, digest(STAMP, splits, states))
    # Neither the root nor the times, which a copy changes. The names decide the splits.
    names = {path: path.removeprefix(str(root)) for path in files}
    contents = digest(list(names.values()), [length for length, _ in states])
    return {
        **entry,
        "contents": f"{len(files)} images with digest {contents}",
        "files": {
            split: [File(path, names[path].lstrip(os.sep)) for path, _ in examples]
            for split, examples in splits.items()
        },
    }


def read_listed(root: Path, listing: Listing, size: int | None, within: float) -> Entry:
    files = {
        split: [File(os.path.join(root, path), name) for path, name, _ in rows]
        for split, rows in listing.splits.items()
    }
    splits = {
        split: [(file.path, row[2]) for file, row in zip(files[split], rows, strict=True)]
        for split, rows in listing.splits.items()
    }
    states = [_state(file.path) for some in files.values() for file in some]

    def make() -> Entry:
        seen = [file.path for file in (*files["train"], *files["validation"])]
        shape = _choose_shape(seen, size)  # the test images have no say in it
        return {"shape": shape, **images.decode(splits, shape, within)}

    key = f"table-{digest(listing.table, listing.image, listing.target, size)}"
    entry = cached(key, make, digest(STAMP, splits, states))
    return {**entry, "classes": list(map(str, listing.classes)), "files": files}


def _state(path: str) -> tuple[int, int]:
    try:
        stat = os.stat(path)
    except OSError:
        return 0, 0  # it is reported when it is decoded
    return stat.st_size, stat.st_mtime_ns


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
