"""Turns an image folder, or the images that a table lists, into a cache entry.

A folder has a subfolder for each class, perhaps below `train/`, `val/` and `test/`.
"""

import contextlib
import functools
import hashlib
import math
import os
from collections.abc import Iterator
from pathlib import Path

from PIL import ExifTags, Image

from trialyard.core.errors import InputError, suggest
from trialyard.core.text import counted, say
from trialyard.data.cache import Entry, LabelledFiles, cached, decode
from trialyard.data.image_files import (
    SPLIT_FOLDERS,
    SUFFIXES,
    UNREADABLE,
    Listing,
    find_copies,
    is_visible,
    visible_files,
)
from trialyard.data.sheets.cell_text import fold
from trialyard.data.splits import File

GREY_MODES = {"1", "L", "LA", "I", "I;16", "I;16B", "F"}
MAX_KEPT_SIDE = 128  # where no size is asked for, larger or mixed images become DEFAULT_SIDE
DEFAULT_SIDE = 64
MAX_CROPPED_ASPECT = 1.5  # cropping a longer image to a square would lose too much
SPLITS = ("train", "validation", "test")
DECODER_VERSION = 2  # raising it makes earlier cache entries stale

Size = int | tuple[int, int] | None  # to fit images to: a side, or a height and a width


def read_folder(root: Path, size: Size, within: float = math.inf) -> Entry:
    """Return the cache entry of the image folder `root`, decoding it if it has changed."""
    try:
        classes, given = scan(root)
    except OSError as error:
        raise InputError(f"cannot read {error.filename}: {error.strerror}") from None
    # The first of several copies is the original, so training comes first.
    found = {path: _size_and_mtime(path) for split in SPLITS for path, _ in given.get(split, ())}
    key, stamp = f"copies-{digest(str(root))}", digest(found)
    copies = cached(key, lambda: {"copies": find_copies(found)}, stamp)["copies"]
    splits = complete_splits(given, copies, root)
    files = [path for examples in splits.values() for path, _ in examples]
    states = [found[path] for path in files]

    def make() -> Entry:
        shape = _choose_shape(files, size)
        return {"classes": classes, "shape": shape, **decode(splits, shape, within)}

    # One entry for each folder and size, replaced when a file is added, removed or changed.
    entry = cached(
        f"folder-{digest(str(root), size)}", make, digest(DECODER_VERSION, splits, states)
    )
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


def read_listed(root: Path, listing: Listing, size: Size, within: float) -> Entry:
    """Return the cache entry of the images that `listing` names, with its splits."""
    files = {
        split: [File(os.path.join(root, path), name) for path, name, _ in rows]
        for split, rows in listing.splits.items()
    }
    splits = {
        split: [(file.path, row[2]) for file, row in zip(files[split], rows, strict=True)]
        for split, rows in listing.splits.items()
    }
    states = [_size_and_mtime(file.path) for some in files.values() for file in some]

    def make() -> Entry:
        seen = [file.path for file in (*files["train"], *files["validation"])]
        shape = _choose_shape(seen, size)  # the test images have no say in it
        return {"shape": shape, **decode(splits, shape, within)}

    key = f"table-{digest(listing.table, listing.image, listing.target, size)}"
    entry = cached(key, make, digest(DECODER_VERSION, splits, states))
    return {**entry, "classes": list(map(str, listing.classes)), "files": files}


def _size_and_mtime(path: str) -> tuple[int, int]:
    try:
        stat = os.stat(path)
    except OSError:
        return 0, 0  # it is reported when it is decoded
    return stat.st_size, stat.st_mtime_ns


def _choose_shape(files: list[str], size: Size) -> tuple[int, int, int]:
    """Return the channels, height and width to decode `files` to."""
    modes, sizes = set(), set()
    for path in files:
        # An unreadable file is reported when it is decoded.
        with contextlib.suppress(*UNREADABLE), Image.open(path) as image:
            modes.add(image.mode)
            sizes.add(upright_size(image))
        if not modes <= GREY_MODES and (size or len(sizes) > 1):
            break  # no further file can change the answer
    channels = 1 if modes <= GREY_MODES else 3
    if size is None and len(sizes) == 1:
        width, height = sizes.pop()
        if max(width, height) <= MAX_KEPT_SIDE:
            return channels, height, width
        if max(width, height) > MAX_CROPPED_ASPECT * min(width, height):
            scale = MAX_KEPT_SIDE / max(width, height)
            return channels, max(1, round(height * scale)), max(1, round(width * scale))
    return channels, *as_sides(size or DEFAULT_SIDE)


def as_sides(size: int | tuple[int, int]) -> tuple[int, int]:
    """Return the height and the width that a size stands for."""
    return size if isinstance(size, tuple) else (size, size)


def upright_size(image: Image.Image) -> tuple[int, int]:
    """Return an image's width and height, once it is turned as its EXIF says."""
    # A PNG without EXIF ahead of its pixels would be decoded in the search for it.
    exif = image.getexif() if "exif" in image.info else {}
    on_its_side = exif.get(ExifTags.Base.Orientation) in (5, 6, 7, 8)
    return (image.height, image.width) if on_its_side else image.size


def scan(root: Path) -> tuple[list[str], dict[str, LabelledFiles]]:
    """Return the class names, and the labelled files of each split that the folder has."""
    folders = _split_folders(root)
    found = {split: _images_by_class(folder) for split, folder in folders.items()}
    classes = sorted(found["train"])
    if len(classes) < 2:
        raise InputError(
            f"{folders['train']} needs a subfolder of images for each of two or more classes; "
            f"found {len(classes)}. Images end in {', '.join(sorted(SUFFIXES))}"
        )
    labels = {fold(name): label for label, name in enumerate(classes)}
    labels |= {name: label for label, name in enumerate(classes)}
    if found.get("test") and not any(fold(name) in labels for name in found["test"]):
        warn(f"ignoring {folders['test']}: its images are not sorted into the classes")
        del found["test"]
    splits: dict[str, LabelledFiles] = {}
    for split, by_class in found.items():
        for name, paths in by_class.items():
            if (label := labels.get(name, labels.get(fold(name)))) is None:
                raise InputError(
                    f"{folders[split] / name} is a class with no training images; "
                    + suggest(name, classes)
                )
            splits.setdefault(split, []).extend((path, label) for path in paths)
    return classes, splits


def complete_splits(
    given: dict[str, LabelledFiles], copies: dict[str, str], root: Path
) -> dict[str, LabelledFiles]:
    """Hold out the splits that are not `given`. An image and its copies share a split."""
    splits = {}
    for split, examples in given.items():
        own = {path for path, _ in examples}
        if kept := [one for one in examples if copies.get(one[0], one[0]) in own]:
            splits[split] = kept
        if left := [path for path, _ in examples if copies.get(path, path) not in own]:
            count, first = counted(len(left), f"{split} image"), left[0]
            warn(f"left out {count} that another split has; {first} copies {copies[first]}")
    missing = ["validation"] if len(splits) > 1 else ["validation", "test"]
    _hold_out(splits, [split for split in missing if split not in splits], copies, root)
    if "validation" not in splits:
        raise InputError(f"{root} has too few images to hold some out for validation")
    return splits


def stray_files(root: Path) -> list[str]:
    """Return the visible files under `root` that are not images, or belong to no class."""
    used = {path for examples in scan(root)[1].values() for path, _ in examples}
    found = visible_files(root, followlinks=True)  # `scan` enters no link within a class
    return sorted(os.path.relpath(path, root) for path in found if path not in used)


def _split_folders(root: Path) -> dict[str, Path]:
    """Return the folder that holds the classes of each split that `root` has."""
    subfolders = _subfolders(root)
    is_wrapper = len(subfolders) == 1 and subfolders[0].name.lower() not in SPLIT_FOLDERS
    if is_wrapper and len(_subfolders(subfolders[0])) > 1:  # as an archive often unpacks
        return _split_folders(subfolders[0])
    folders = {
        SPLIT_FOLDERS[name]: one
        for one in subfolders
        if (name := one.name.lower()) in SPLIT_FOLDERS
    }
    others = [one for one in subfolders if one not in folders.values()]
    # With images of its own and among other folders, "train" is a class, as "bus" and "car" are.
    is_class = set(folders) == {"train"} and others and _holds_images(folders["train"])
    if "train" not in folders or is_class:
        _refuse_splits_as_classes(subfolders)
        return {"train": root}
    for other in others:
        warn(f"ignoring {other}: the splits are train, val and test")
    return {split: _inner_split_folder(folder) for split, folder in folders.items()}


def _inner_split_folder(split: Path) -> Path:
    """Return `train/train` in place of `train`, if that holds nothing else."""
    inner = split / split.name
    return inner if _subfolders(split) == [inner] and _subfolders(inner) else split


@functools.cache  # a script may load its data several times
def warn(message: str) -> None:
    """Print a warning, once for each message."""
    say(f"warning: {message}")


def _refuse_splits_as_classes(folders: list[Path]) -> None:
    inner = {
        folder: tuple(one.name for one in _subfolders(folder))
        for folder in folders
        if not _holds_images(folder)
    }
    nested = [folder for folder, names in inner.items() if len(names) > 1]
    if len(nested) > 1 and len({inner[folder] for folder in nested}) == 1:
        raise InputError(
            f"{nested[0]} and {nested[1]} hold the same subfolders, so they look like splits: "
            "name them train, val or test, or if they are classes, move them into train/"
        )


def _hold_out(
    splits: dict[str, LabelledFiles], wanted: list[str], copies: dict[str, str], root: Path
) -> None:
    """Move a tenth of each class from train to each wanted split, the same files every time."""
    by_class: dict[int, LabelledFiles] = {}
    repeats: LabelledFiles = []
    for example in splits["train"]:
        (repeats if example[0] in copies else by_class.setdefault(example[1], [])).append(example)
    splits["train"] = []
    for examples in by_class.values():
        examples.sort(key=lambda example: digest(example[0].removeprefix(str(root))))
        count = max(1, len(examples) // 10)
        for split in wanted:
            if len(examples) > count:
                splits.setdefault(split, []).extend(examples.pop() for _ in range(count))
        splits["train"] += examples
    split_of = {path: split for split, examples in splits.items() for path, _ in examples}
    for example in repeats:
        splits[split_of[copies[example[0]]]].append(example)


def _subfolders(folder: Path) -> list[Path]:
    return [path for path in sorted(folder.iterdir()) if path.is_dir() and is_visible(path.name)]


def _holds_images(folder: Path) -> bool:
    return any(_is_image(name) and is_visible(name) for name in os.listdir(folder))


def _images_by_class(folder: Path) -> dict[str, list[str]]:
    found = {
        subfolder.name: sorted(filter(_is_image, _files(subfolder)), key=lambda p: p.split(os.sep))
        for subfolder in _subfolders(folder)
    }
    return {name: paths for name, paths in found.items() if paths}


def _files(root: Path) -> Iterator[str]:
    """Yield the files under `root`, with broken links, which are later reported as unreadable."""
    found = visible_files(root, onerror=lambda e: warn(f"ignoring {e.filename}: {e.strerror}"))
    return (path for path in found if os.path.isfile(path) or not os.path.exists(path))


def _is_image(path: str) -> bool:
    return os.path.splitext(path)[1].lower() in SUFFIXES


def digest(*values: object) -> str:
    """Return a short hash of `values` that is the same in every process."""
    return hashlib.sha256(ascii(values).encode()).hexdigest()[:16]
