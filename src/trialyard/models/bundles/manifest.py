"""`manifest.json`, which says what a bundle's model is, what it takes, and how well it scored."""

import base64
import hashlib
import json
import math
import os
import re
import zlib
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Annotated, Any, Literal

import numpy as np
from pydantic import BaseModel, Field, PositiveInt, ValidationError, field_validator

from trialyard.core.errors import InputError

FALSE_POSITIVE_RATE = 0.25  # the share of other examples that match
SIGNIFICANCE = 1e-3
MIN_OVERLAP = 0.01  # of training examples in some data, that is worth telling
_FILE_BYTES = 2**16  # with its size, these stand for a file

NAME = "manifest.json"
FORMAT = "trialyard bundle"
VERSION = 1

WEIGHTS = "model.safetensors"
ONNX = "model.onnx"
ONNX_SAMPLES = "onnx-samples.safetensors"  # what an ONNX file is yet to be checked against
README, REQUIREMENTS = GUIDE = ("README.md", "requirements.txt")  # with no checksum
CONSTANT = "constant guess"  # the baseline that every model has

Task = Literal["classification", "regression"]
Label = str | bool | int | float
Scores = dict[str, dict[str, float | None]]  # by split, "validation" or "test", and then by metric
Intervals = dict[str, dict[str, tuple[float, float]]]  # at 95%, of some of the scores
Shape = Annotated[tuple[PositiveInt, ...], Field(min_length=1)]
FileName = Annotated[str, Field(pattern=r"^\w[\w.-]*$")]  # so that it lies in the folder itself


class Fingerprint(BaseModel):
    """Estimates what share of some data a model was trained on, without holding any example.

    It is a Bloom filter with one hash and under four bits an example. A quarter of all conceivable
    examples match it by chance, so no single match shows anything, and none can be read out of it.
    Only the share of matches among many examples tells. An example that does not match is new.
    """

    bits: Annotated[str, Field(min_length=4)]  # in base64
    repeats: Annotated[float, Field(ge=0, lt=1)] = 0  # new examples that equal one by chance

    @field_validator("bits")
    @classmethod
    def _is_base64(cls, bits: str) -> str:
        base64.b64decode(bits, validate=True)
        return bits

    @classmethod
    def of(cls, hashes: np.ndarray, repeats: float = 0) -> "Fingerprint":
        """Build the fingerprint of training examples, given as one unsigned integer each."""
        distinct = np.unique(hashes)
        bits = np.zeros(
            8 * max(1, round(len(distinct) / -math.log(1 - FALSE_POSITIVE_RATE) / 8)), bool
        )
        bits[_bit_indices(distinct, len(bits))] = True
        return cls(bits=base64.b64encode(np.packbits(bits).tobytes()).decode(), repeats=repeats)

    def overlap(self, hashes: np.ndarray) -> tuple[float, np.ndarray] | None:
        """Estimate the share of training examples, and flag examples that are surely new.

        The flagged ones are a random sample of all that are new. There is no result if chance
        explains the matches.
        """
        bits = np.unpackbits(np.frombuffer(base64.b64decode(self.bits), np.uint8)).astype(bool)
        chance = float(bits.mean())
        matches = bits[_bit_indices(np.unique(hashes), len(bits))]
        expected = chance + (1 - chance) * self.repeats
        if _chernoff_bound(float(matches.mean()), expected, len(matches)) > SIGNIFICANCE:
            return None
        is_new = ~bits[_bit_indices(hashes, len(bits))]
        share = 1 - float(is_new.mean()) / (1 - chance)
        return (share, is_new) if share >= MIN_OVERLAP else None


def file_hashes(paths: Iterable[str]) -> np.ndarray:
    """Return a hash of each file's content, or 0 for a file that cannot be read."""

    def of(path: str) -> int:
        try:
            with open(path, "rb") as file:
                return os.fstat(file.fileno()).st_size << 32 | zlib.crc32(file.read(_FILE_BYTES))
        except OSError:
            return 0

    return np.array([*map(of, paths)], np.uint64)


def splitmix64(hashes: np.ndarray) -> np.ndarray:
    """Apply the finalizer of SplitMix64, which makes each bit depend on all the others."""
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB), (31, 1)):
        hashes = (hashes ^ (hashes >> np.uint64(shift))) * np.uint64(factor)
    return hashes


def _bit_indices(hashes: np.ndarray, size: int) -> np.ndarray:
    return splitmix64(hashes) % np.uint64(size)


def _chernoff_bound(share: float, expected: float, count: int) -> float:
    """Bound the probability that at least `share` of `count` Bernoulli trials succeed."""
    if share <= expected:
        return 1
    pairs = ((share, expected), (1 - share, 1 - expected))
    return math.exp(-count * sum(p * math.log(p / q) for p, q in pairs if p))


class Preprocessing(BaseModel):
    """How an input becomes what a network takes. See docs/reference/models.md."""

    input: Literal["image", "numbers", "unknown"]
    shape: Shape | None  # of one input; None if the script gave no hint of it
    dtype: Literal["float32", "int64"] = "float32"
    any_size: bool = False  # of images, so that none is resized
    decoded_shape: Shape | None = None  # images were stored at this shape, and then resized
    white: PositiveInt = 255  # the brightest value in the data set as it was published
    mean: list[float] | None = None
    std: list[float] | None = None
    columns: list[str] | None = None


class Origin(BaseModel):
    """The trial that trained the model, and the score that the search ranked it by."""

    experiment: str
    id: str
    number: int
    score: float | None


class Manifest(BaseModel):
    """The contents of `manifest.json`. docs/reference/models.md explains each field."""

    format: str = FORMAT
    version: int = VERSION
    kind: Literal["network", "table"]
    task: Task
    classes: list[Label] = []  # in the order of the probabilities; empty for a regression
    network: dict[str, Any] = {}  # what is needed to rebuild the model
    preprocessing: Preprocessing | None = None  # of a network
    outputs: Literal["logits", "probabilities", "numbers"] = "numbers"  # of a network
    table: dict[str, Any] | None = None  # a table's columns and target
    dataset: str | None = None
    parameters: Any = {}  # what the tuner chose
    settings: dict[str, Any] = {}  # every setting of the run
    torch_seed: int | None = None  # the last one given to `torch.manual_seed`, or the drawn one
    scores: Scores = {}
    intervals: Intervals = {}
    baselines: dict[str, Scores] = {}  # of simple rules, by the name that the pages show
    examples: dict[str, int] = {}  # how many each split's scores rest on
    weighted: list[str] | None = None  # the splits whose scores weigh rows; None if not recorded
    warnings: list[str] = []  # about the data or the scores
    scored_by: Literal["trialyard", "script"] = "trialyard"
    trial: Origin | None = None
    versions: dict[str, str] = {}
    files: dict[FileName, str] = {}  # the SHA-256 of each of the bundle's other files
    fingerprint: Fingerprint | None = None  # of the examples that the model learnt from

    @property
    def target(self) -> str | None:
        """The column that the model learnt to predict, if its labels came from a table."""
        name = (self.table or self.settings).get("target")
        return name if isinstance(name, str) else None

    @property
    def tuned_metric(self) -> str | None:
        """The metric that `tune` chose the model by, if it did."""
        name = (self.table or (self.settings if "recipe" in self.settings else {})).get("metric")
        return name if isinstance(name, str) else None

    @field_validator("scores")
    @classmethod
    def _without_nan(cls, scores: Scores) -> Scores:
        return _nan_to_none(scores)

    @field_validator("baselines")
    @classmethod
    def _each_without_nan(cls, baselines: dict[str, Scores]) -> dict[str, Scores]:
        return {name: _nan_to_none(scores) for name, scores in baselines.items()}


def _nan_to_none(scores: Scores) -> Scores:
    return {
        split: {name: x if x is None or math.isfinite(x) else None for name, x in some.items()}
        for split, some in scores.items()
    }


def by_split(result: Mapping[str, Any]) -> Scores:
    """Sort a final result's numbers by split: those named `test_*`, and the validation's."""
    scores: Scores = {}
    for name, value in result.items():
        if isinstance(value, int | float) and not name.startswith("train_"):
            split = "test" if name.startswith("test_") else "validation"
            scores.setdefault(split, {})[re.sub(r"^(test|val|validation)_", "", name)] = value
    return scores


def write_manifest(folder: Path, manifest: Manifest) -> None:
    """Complete a draft of a bundle: list the files that it holds, and add the manifest."""
    paths = sorted(path for path in folder.iterdir() if path.name not in (NAME, *GUIDE))
    manifest.files = {path.name: _digest(path) for path in paths}
    try:
        text = manifest.model_dump_json(indent=2)
    except ValueError as error:
        raise InputError(f"the model's parameters or classes have no JSON form: {error}") from None
    (folder / NAME).write_text(f"{text}\n", encoding="utf-8")


def read_manifest(folder: Path, *, verify: bool = True) -> Manifest:
    """Read the manifest of the bundle in `folder`. With `verify`, check every file's checksum."""
    try:
        manifest = _parse(folder, (folder / NAME).read_bytes())
        for name, digest in manifest.files.items() if verify else ():
            _verify(folder, name, digest)
    except (FileNotFoundError, NotADirectoryError):
        cause = f"it has no {NAME}" if folder.is_dir() else "there is no such folder"
        raise InputError(f"{folder} is not a bundle: {cause}; trialyard export makes one") from None
    except OSError as error:
        raise InputError(f"cannot read {error.filename}: {error.strerror}") from None
    return manifest


def damaged(folder: Path, cause: str) -> InputError:
    """Return the error for a damaged bundle."""
    return InputError(f"the bundle {folder} is damaged: {cause}; copy or export it again")


def _parse(folder: Path, content: bytes) -> Manifest:
    try:
        fields = json.loads(content)
    except (ValueError, RecursionError):
        raise damaged(folder, f"{NAME} is not JSON") from None
    if not isinstance(fields, dict) or fields.get("format") != FORMAT:
        raise InputError(f"{folder} is not a bundle: trialyard did not write its {NAME}")
    if isinstance(version := fields.get("version"), int | float) and version > VERSION:
        raise InputError(
            f"the bundle {folder} has version {version}, from a newer trialyard; upgrade to use it"
        )
    try:
        manifest = Manifest.model_validate(fields)
    except ValidationError as error:
        first = error.errors()[0]
        place = ".".join(map(str, first["loc"]))
        raise damaged(folder, f"{place!r} in {NAME}: {first['msg']}") from None
    if (manifest.task == "classification") != bool(manifest.classes):
        raise damaged(folder, f"the task and the classes in {NAME} disagree")
    return manifest


def _verify(folder: Path, name: str, digest: str) -> None:
    path = folder / name
    if not path.is_file():
        raise damaged(folder, f"{name} is missing")
    if path.resolve().parent != folder.resolve():
        raise damaged(folder, f"{name} is a link to a file outside it")
    if _digest(path) != digest:
        raise damaged(folder, f"{name} is not the file that was saved")


def _digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
