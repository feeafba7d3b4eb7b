"""The named data sets, and `load`, which turns a name or a folder into splits."""

import gzip
import math
import pickle
import re
import struct
import tarfile
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch

from trialyard.core.errors import InputError, plain_name, suggest
from trialyard.core.files import atomic_write
from trialyard.data import download
from trialyard.data.cache import Entry, cached, decode
from trialyard.data.folder import Size, as_sides, read_folder, read_listed, warn
from trialyard.data.image_files import Listing
from trialyard.data.splits import Data, ImageFiles, Split, unreadable_images

DIGITS = tuple("0123456789")
CLOTHES = (
    *("T-shirt/top", "Trouser", "Pullover", "Dress", "Coat"),
    *("Sandal", "Shirt", "Sneaker", "Bag", "Ankle boot"),
)

Arrays = tuple[np.ndarray, np.ndarray]  # inputs and targets


def mnist() -> Entry:
    """Read MNIST from its published files."""
    return _read_idx_set(download.MNIST, DIGITS)


def fashion_mnist() -> Entry:
    """Read Fashion-MNIST from its published files."""
    return _read_idx_set(download.FASHION_MNIST, CLOTHES)


def cifar_10() -> Entry:
    """Read CIFAR-10 from its published archive."""
    files = {}
    with tarfile.open(download.CIFAR_10.fetch("cifar-10-python.tar.gz")) as archive:
        for member in archive:
            if "batch" in Path(member.name).name and (file := archive.extractfile(member)):
                # Published as pickles; fetch() has verified the archive.
                files[Path(member.name).name] = pickle.load(file, encoding="latin1")

    def join(*names: str) -> Arrays:
        pixels = np.concatenate([files[name]["data"] for name in names]).reshape(-1, 3, 32, 32)
        return pixels, np.concatenate([files[name]["labels"] for name in names])

    train = join(*(f"data_batch_{number}" for number in range(1, 6)))
    return _with_validation_split(files["batches.meta"]["label_names"], train, join("test_batch"))


def flowers_102(size: int) -> Entry:
    """Read Flowers-102 from its published files, with images of `size` pixels a side."""
    from scipy.io import loadmat

    source = download.FLOWERS_102
    labels = loadmat(source.fetch("imagelabels.mat"))["labels"].ravel().tolist()
    ids = loadmat(source.fetch("setid.mat"))
    with tarfile.open(source.fetch("102flowers.tgz")) as archive:
        (source.folder / "jpg").mkdir(exist_ok=True)
        for member in archive:
            is_new_image = (
                re.fullmatch(r"jpg/image_\d+\.jpg", member.name)
                and not (source.folder / member.name).exists()
            )
            if is_new_image and (file := archive.extractfile(member)):
                with atomic_write(source.folder / member.name) as copy:
                    copy.write(file.read())
    # The published "test" split is by far the largest, so it is the one to train on.
    splits = {
        split: [
            (str(source.folder / f"jpg/image_{number:05d}.jpg"), labels[number - 1] - 1)
            for number in ids[key].ravel().tolist()
        ]
        for split, key in (("train", "tstid"), ("validation", "valid"), ("test", "trnid"))
    }
    shape = (3, size, size)
    classes = [str(label) for label in range(1, max(labels) + 1)]
    return {"classes": classes, "shape": shape, **decode(splits, shape)}


def digits() -> Entry:
    """Read scikit-learn's handwritten digits, and split them at random with a fixed seed."""
    from sklearn.datasets import load_digits

    rows, labels = load_digits(return_X_y=True)
    pixels = (rows / 16).astype(np.float32).reshape(-1, 1, 8, 8)
    order = np.random.RandomState(0).permutation(len(labels))  # the rows come sorted by writer
    parts = {"train": order[:-600], "validation": order[-600:-300], "test": order[-300:]}
    return _entry(DIGITS, **{name: (pixels[part], labels[part]) for name, part in parts.items()})


def diabetes() -> Entry:
    """Read scikit-learn's diabetes table, and hold out its last fifth for validation."""
    from sklearn.datasets import load_diabetes

    rows, targets = (array.astype(np.float32) for array in load_diabetes(return_X_y=True))
    cut = int(0.8 * len(rows))
    targets = targets[:, None]
    return _entry((), train=(rows[:cut], targets[:cut]), validation=(rows[cut:], targets[cut:]))


# These are cached at their own size, and resized batch by batch.
READERS = {
    "fashion-mnist": fashion_mnist,
    "mnist": mnist,
    "cifar-10": cifar_10,
    "digits": digits,
    "diabetes": diabetes,
}
NAMES = (*READERS, "flowers-102")


def known_name(typed: str) -> str | None:
    """Return the named data set that `typed` means, ignoring case and punctuation."""
    return next((name for name in NAMES if plain_name(name) == plain_name(typed)), None)


def load(source: str | Path, *, size: int | None = None) -> Data:
    """Load a named data set or an image folder.

    The first call downloads and decodes the data. Later calls map it from the cache, which is
    ``~/.cache/trialyard`` unless ``TRIALYARD_DATA`` names another folder.

    Parameters
    ----------
    source : str or Path
        ``"fashion-mnist"``, ``"mnist"``, ``"cifar-10"``, ``"flowers-102"``, ``"digits"`` or
        ``"diabetes"``; or a folder with a subfolder of images for each class, perhaps below
        ``train/``, ``val/`` and ``test/``. A Path always means a folder.
    size : int, optional
        Fit images to this many pixels a side. By default a named set keeps its own size, and
        Flowers-102 gets 224. A folder's images keep theirs if they all have the same small size.

    Returns
    -------
    Data
        The classes, and the train, validation and test splits. An image that cannot be read is
        left out with a warning.

    Raises
    ------
    InputError
        If `source` is neither a name nor a usable folder, or if `size` is below 1 or is given for
        a table. It is a ValueError.
    TrialyardError
        If a download fails, or the cache cannot be written.

    Examples
    --------
    >>> from trialyard.data import load
    >>> data = load("digits", size=16)
    >>> data.shape, data.outputs, len(data.train)
    ((1, 16, 16), 10, 1197)
    """
    return load_listed(source, size, None)


def load_listed(source: str | Path, size: Size, listing: Listing | None) -> Data:
    """Load as `load` does. With a `listing`, load the images that it names in `source`."""
    data = load_within(math.inf, source, size, listing)
    for reason in unreadable_images(data):
        warn(f"{reason}; skipped")
    return data


def load_within(
    seconds: float, source: str | Path, size: Size, listing: Listing | None = None
) -> Data:
    """Load without warning of unreadable images. Raise DecodingTooSlow beyond `seconds`."""
    if size is not None and min(as_sides(size)) < 1:
        raise InputError(f"size must be at least 1, got {size}")
    name = known_name(source) if isinstance(source, str) else None
    if listing:
        name = listing.table
        entry = read_listed(Path(source).expanduser(), listing, size, seconds)
    elif name in READERS:
        entry = cached(name, READERS[name])
    elif name == "flowers-102":
        side = max(as_sides(size or 224))
        entry = cached(f"{name}-{side}", lambda: flowers_102(side))
    elif source and (folder := Path(source).expanduser()).is_dir():
        name = str(folder.resolve())
        entry = read_folder(Path(name), size, seconds)
    else:
        raise InputError(
            f"dataset {str(source)!r} is neither a name nor a folder; {suggest(source, NAMES)}"
        )
    return _as_data(str(name), entry, size)


def _as_data(name: str, entry: Entry, size: Size) -> Data:
    shape = tuple(entry["shape"])
    if size is not None:
        if len(shape) != 3:
            raise InputError(f"dataset {name!r} is a table, and images are needed here")
        shape = (shape[0], *as_sides(size))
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


def _read_idx_set(source: download.Source, classes: Sequence[str]) -> Entry:
    def read(prefix: str) -> Arrays:
        pixels = _read_idx(source.fetch(f"{prefix}-images-idx3-ubyte.gz"))
        return pixels[:, None], _read_idx(source.fetch(f"{prefix}-labels-idx1-ubyte.gz"))

    return _with_validation_split(classes, read("train"), read("t10k"))


def _read_idx(path: Path) -> np.ndarray:
    content = gzip.decompress(path.read_bytes())
    dimensions = content[3]
    shape = struct.unpack_from(f">{dimensions}I", content, 4)
    return np.frombuffer(content, np.uint8, offset=4 + 4 * dimensions).reshape(shape)


def _with_validation_split(classes: Sequence[str], train: Arrays, test: Arrays) -> Entry:
    """Hold out the last 5,000 training images, or the last tenth if that is fewer."""
    pixels, labels = train
    cut = len(labels) - min(5000, len(labels) // 10)
    train, validation = (pixels[:cut], labels[:cut]), (pixels[cut:], labels[cut:])
    return _entry(classes, train=train, validation=validation, test=test)


def _entry(classes: Sequence[str], **splits: Arrays) -> Entry:
    target_type = torch.int64 if classes else torch.float32
    return {
        "classes": list(classes),
        "shape": splits["train"][0].shape[1:],
        "splits": {
            name: (torch.tensor(inputs), torch.tensor(targets, dtype=target_type))
            for name, (inputs, targets) in splits.items()
        },
    }
