"""`load`: from a name or a folder to its splits."""

import math
from pathlib import Path

from trialyard.core.errors import InputError, plain_name, suggest
from trialyard.data import named
from trialyard.data.cache import Entry, cached
from trialyard.data.folder import read_folder, read_listed
from trialyard.data.images import ImageFiles
from trialyard.data.layout import warn
from trialyard.data.listing import Listing
from trialyard.data.splits import Data, Split, unreadable

# These are cached at their own size, and resized batch by batch.
READERS = {
    "fashion-mnist": named.fashion_mnist,
    "mnist": named.mnist,
    "cifar-10": named.cifar_10,
    "digits": named.digits,
    "diabetes": named.diabetes,
}
NAMES = (*READERS, "flowers-102")


def known_name(typed: str) -> str | None:
    return next((name for name in NAMES if plain_name(name) == plain_name(typed)), None)


def load(source: str | Path, *, size: int | None = None) -> Data:
    """Load a named data set or an image folder, with images fitted to `size` pixels a side."""
    return load_listed(source, size, None)


def load_listed(source: str | Path, size: int | None, listing: Listing | None) -> Data:
    """`load`, but with a `listing`, of the images in the folder `source` that it names."""
    data = load_within(math.inf, source, size, listing)
    for reason in unreadable(data):
        warn(f"{reason}; skipped")
    return data


def load_within(
    seconds: float, source: str | Path, size: int | None, listing: Listing | None = None
) -> Data:
    """Raises TooSlow rather than decode for more than `seconds`, and warns of no image."""
    if size is not None and size < 1:
        raise InputError(f"size must be at least 1, got {size}")
    name = known_name(source) if isinstance(source, str) else None
    if listing:
        name = listing.table
        entry = read_listed(Path(source).expanduser(), listing, size, seconds)
    elif name in READERS:
        entry = cached(name, READERS[name])
    elif name == "flowers-102":
        side = size or 224
        entry = cached(f"{name}-{side}", lambda: named.flowers_102(side))
    elif source and (folder := Path(source).expanduser()).is_dir():
        name = str(folder.resolve())
        entry = read_folder(Path(name), size, seconds)
    else:
        raise InputError(
            f"dataset {str(source)!r} is neither a name nor a folder; {suggest(source, NAMES)}"
        )
    return _as_data(str(name), entry, size)


def _as_data(name: str, entry: Entry, size: int | None) -> Data:
    shape = tuple(entry["shape"])
    if size is not None:
        if len(shape) != 3:
            raise InputError(f"dataset {name!r} is a table, and images are needed here")
        shape = (shape[0], size, size)
    files, broken = entry.get("files", {}), entry.get("unreadable", {})
    splits = {
        split: Split(
            ImageFiles(inputs, shape) if isinstance(inputs, list) else inputs,
            targets,
            shape,
            [file for file in files.get(split, ()) if file.path not in broken],
        )
        for split, (inputs, targets) in entry["splits"].items()
    }
    classes, reasons = tuple(entry["classes"]), tuple(broken.values())
    return Data(name, classes, _contents=entry.get("contents"), _unreadable=reasons, **splits)
