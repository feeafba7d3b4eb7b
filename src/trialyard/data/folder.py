"""Image folders: one subfolder per class, with or without train/, val/ and test/ above them."""

import contextlib
import functools
import hashlib
import os
import sys
from pathlib import Path

from PIL import Image

from trialyard.data import images
from trialyard.data.cache import Entry, cached
from trialyard.data.images import Labelled
from trialyard.errors import InputError, suggest

SPLIT_FOLDERS = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("val", "valid", "validation"), "validation"),
    **dict.fromkeys(("test", "testing"), "test"),
}
SUFFIXES = {
    ".bmp",
    ".gif",
    ".jfif",
    ".jpeg",
    ".jpg",
    ".pgm",
    ".png",
    ".ppm",
    ".tif",
    ".tiff",
    ".webp",
}
GREY_MODES = {"1", "L", "LA", "I", "I;16", "I;16B"}
LARGEST_KEPT_SIDE = 128  # where no size is asked for, larger or mixed images become DEFAULT_SIDE
DEFAULT_SIDE = 64


def read_folder(root: Path, size: int | None) -> Entry:
    try:
        classes, splits = _scan(root)
        files = [path for examples in splits.values() for path, _ in examples]
        states = [(stat.st_size, stat.st_mtime_ns) for stat in map(os.stat, files)]
    except OSError as error:
        raise InputError(f"cannot read {error.filename}: {error.strerror}") from None

    def make() -> Entry:
        shape = _choose_shape(files, size)
        return {"classes": classes, "shape": shape, "splits": images.decode(splits, shape)}

    # One entry for each folder and size, replaced when a file is added, removed or changed.
    entry = cached(f"folder-{_digest(str(root), size)}", make, stamp=_digest(splits, states))
    # Neither the root nor the times, which a copy changes. The names decide the splits.
    names = [path.removeprefix(str(root)) for path in files]
    digest = _digest(names, [length for length, _ in states])
    return {**entry, "contents": f"{len(files)} images with digest {digest}"}


def _scan(root: Path) -> tuple[list[str], dict[str, Labelled]]:
    """The class names, and each split's files."""
    folders = _split_folders(root)
    found = {split: _images_by_class(folder) for split, folder in folders.items()}
    classes = sorted(found["train"])
    if len(classes) < 2:
        raise InputError(
            f"{folders['train']} needs a subfolder of images for each of two or more classes; "
            f"found {len(classes)}"
        )
    splits: dict[str, Labelled] = {}
    for split, by_class in found.items():
        for name, paths in by_class.items():
            if name not in classes:
                raise InputError(
                    f"{folders[split] / name} is a class with no training images; "
                    + suggest(name, classes)
                )
            label = classes.index(name)
            splits.setdefault(split, []).extend((path, label) for path in paths)
    missing = ["validation"] if len(splits) > 1 else ["validation", "test"]
    _hold_out(splits, [split for split in missing if split not in splits], root)
    if "validation" not in splits:
        raise InputError(f"{root} has too few images to hold some out for validation")
    return classes, splits


def _split_folders(root: Path) -> dict[str, Path]:
    """For each split that is given, the folder that holds its classes."""
    subfolders = _subfolders(root)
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
        _say_ignored(other)
    return folders


@functools.cache  # a script may load its data several times
def _say_ignored(folder: Path) -> None:
    print(f"warning: ignoring {folder}: the splits are train, val and test", file=sys.stderr)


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


def _hold_out(splits: dict[str, Labelled], wanted: list[str], root: Path) -> None:
    """Move a tenth of each class from train to each wanted split, the same files every time."""
    by_class: dict[int, Labelled] = {}
    for example in splits["train"]:
        by_class.setdefault(example[1], []).append(example)
    splits["train"] = []
    for examples in by_class.values():
        examples.sort(key=lambda example: _digest(example[0].removeprefix(str(root))))
        count = max(1, len(examples) // 10)
        for split in wanted:
            if len(examples) > count:
                splits.setdefault(split, []).extend(examples.pop() for _ in range(count))
        splits["train"] += examples


def _subfolders(folder: Path) -> list[Path]:
    return [path for path in sorted(folder.iterdir()) if path.is_dir() and _is_visible(path.name)]


def _holds_images(folder: Path) -> bool:
    return any(one.suffix.lower() in SUFFIXES and _is_visible(one.name) for one in folder.iterdir())


def _images_by_class(folder: Path) -> dict[str, list[str]]:
    found = {
        subfolder.name: [
            str(path)
            for path in sorted(subfolder.rglob("*"))
            if path.suffix.lower() in SUFFIXES
            and all(map(_is_visible, path.relative_to(subfolder).parts))
            and path.is_file()
        ]
        for subfolder in _subfolders(folder)
    }
    return {name: paths for name, paths in found.items() if paths}


def _is_visible(name: str) -> bool:
    return not name.startswith(".") and name != "__MACOSX"


def _choose_shape(files: list[str], size: int | None) -> tuple[int, int, int]:
    modes, sizes = set(), set()
    for path in files:
        # An unreadable file is reported when it is decoded.
        with contextlib.suppress(*images.UNREADABLE), Image.open(path) as image:
            modes.add(image.mode)
            sizes.add(image.size)
    channels = 1 if modes <= GREY_MODES else 3
    if size is None and len(sizes) == 1:
        width, height = sizes.pop()
        if max(width, height) <= LARGEST_KEPT_SIDE:
            return channels, height, width
    return channels, size or DEFAULT_SIDE, size or DEFAULT_SIDE


def _digest(*values: object) -> str:
    return hashlib.sha256(ascii(values).encode()).hexdigest()[:16]
