"""Where a model errs on its validation data: a confusion matrix, or residuals."""

import base64
import io
import json
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, Literal

import numpy as np
from numpy.typing import ArrayLike
from pydantic import BaseModel, ConfigDict, ValidationError

from trialyard.core.errors import InputError
from trialyard.core.files import MODEL_FOLDER, atomic_write
from trialyard.models.bundles.manifest import Label, read_manifest

DIAGNOSTICS = "diagnostics.json"
MAX_CLASSES = 500
MAX_POINTS = 2000


@dataclass(frozen=True)
class Confusion:
    classes: list[str]
    counts: list[list[int]]  # a row for each actual class, a column for each predicted one


@dataclass(frozen=True)
class Residuals:
    actual: list[float]
    predicted: list[float]


def confusion_counts(actual: np.ndarray, predicted: np.ndarray, classes: int) -> np.ndarray:
    counts = np.zeros((classes, classes), int)
    np.add.at(counts, (actual.astype(int), predicted.astype(int)), 1)
    return counts


def write_diagnostics(folder: Path, actual: ArrayLike, predicted: ArrayLike, classes: int) -> None:
    """Store class numbers as a matrix of counts, or with no `classes`, a sample of the numbers."""
    pairs = np.stack([np.ravel(actual), np.ravel(predicted)])
    if classes > MAX_CLASSES:
        return
    if classes:
        content = {"counts": confusion_counts(pairs[0], pairs[1], classes).tolist()}
    else:
        pairs = pairs[:, np.isfinite(pairs).all(0)].astype(float)
        picks = np.linspace(0, pairs.shape[1] - 1, min(pairs.shape[1], MAX_POINTS)).astype(int)
        content = {"actual": pairs[0, picks].tolist(), "predicted": pairs[1, picks].tolist()}
    (folder / DIAGNOSTICS).write_text(json.dumps(content))


def read_diagnostics(folder: Path) -> Confusion | Residuals | None:
    """Those of a trial's folder or of a bundle, if it has any."""
    if (folder / MODEL_FOLDER).is_dir():
        folder /= MODEL_FOLDER
    try:
        classes = read_manifest(folder, verify=False).classes
        content = json.loads((folder / DIAGNOSTICS).read_bytes())
        return Confusion(list(map(str, classes)), **content) if classes else Residuals(**content)
    except (InputError, OSError, ValueError, TypeError):
        return None


# JOINED: A model's worst mistakes, and their pictures, for `evaluate` and for the report of `tune`.

MISTAKES = "mistakes.json"  # in a trial's folder: a bundle is passed on, and must hold no image
MISTAKES_VERSION = 1
MAX_MISTAKES = 12
THUMBNAIL_SHAPE = (3, 160, 160)


@dataclass
class Mistake:
    place: int | str  # a row's number, or an image's file
    actual: Label
    predicted: Label
    probability: float | None = None  # of the predicted class


@dataclass
class ImageMistake:
    mistake: Mistake
    picture: str  # a data URL
    split: str | None = None


def worst_mistakes(
    actual: np.ndarray,
    outputs: np.ndarray,
    chosen: np.ndarray | None,
    classes: Sequence[Label],
    places: Sequence[Any],
) -> dict[int, Mistake]:
    """By their examples' positions: the surest, or with no `chosen` classes, the largest."""
    if chosen is None:
        sizes = abs(outputs[:, 0] - actual)
    else:
        sizes = outputs[np.arange(len(chosen)), chosen] * (chosen != actual)
    worst = [at for at in np.argsort(-sizes, kind="stable")[:MAX_MISTAKES].tolist() if sizes[at]]
    if chosen is None:
        return {at: Mistake(places[at], float(actual[at]), float(outputs[at, 0])) for at in worst}
    return {
        at: Mistake(places[at], classes[actual[at]], classes[chosen[at]], float(sizes[at]))
        for at in worst
    }


def thumbnail_url(image: str | np.ndarray) -> str:
    """A file, or bytes with the channels first, as a data URL."""
    from PIL import Image  # which a table can spare

    from trialyard.data.image_files import fit_image, read_image

    if isinstance(image, str):
        pixels = read_image(image, THUMBNAIL_SHAPE)
    else:
        plane = image[0] if len(image) == 1 else image.transpose(1, 2, 0)
        pixels = fit_image(Image.fromarray(plane), THUMBNAIL_SHAPE)
    content = io.BytesIO()
    Image.fromarray(pixels.transpose(1, 2, 0)).save(content, "jpeg")
    return f"data:image/jpeg;base64,{base64.b64encode(content.getvalue()).decode()}"


def write_mistakes(folder: Path, mistakes: list[ImageMistake]) -> None:
    with atomic_write(folder / MISTAKES) as file:
        file.write(
            json.dumps({"version": MISTAKES_VERSION, "mistakes": [*map(asdict, mistakes)]}).encode()
        )


def read_mistakes(folder: Path) -> list[ImageMistake]:
    """Those in a trial's folder, if it has any."""
    try:
        fields = json.loads((folder / MISTAKES).read_bytes())
        stored = fields["mistakes"] if fields["version"] == MISTAKES_VERSION else []
        return [ImageMistake(Mistake(**one.pop("mistake")), **one) for one in stored]
    except (OSError, ValueError, LookupError, TypeError, AttributeError):
        return []


# JOINED: `insights.json`: what a table's model relies on, and how far its probabilities hold.

FILE = "insights.json"
VERSION = 1

Loss = Literal["log-loss", "rmse", "mae"]
Axis = Literal["number", "category", "date", "month", "weekday", "hour"]


class _Finite(BaseModel):
    model_config = ConfigDict(allow_inf_nan=False)


class ColumnImportance(_Finite):
    """How much the loss rises when a column is shuffled, with its 95% interval."""

    column: str | None  # None for all the columns that were not shuffled singly, together
    value: float
    low: float
    high: float
    rows: int
    shuffles: int


class Importance(_Finite):
    loss: Loss
    unshuffled: float  # the model's loss
    constant: float  # that of the best constant guess on the same rows
    columns: list[ColumnImportance]  # the largest first
    others: ColumnImportance | None = None


class Curve(_Finite):
    label: str | None  # the class whose probability this is; None in a regression
    means: list[float]  # at each of the effect's values
    blank: float | None = None  # where a number or a date is blank


class PartialDependence(_Finite):
    """A partial dependence: the mean prediction when all rows get one value in a column."""

    column: str
    axis: Axis
    values: list[float] | list[str]  # a date is in days since 1970
    curves: list[Curve]
    rows: int
    omitted: int = 0  # rarer categories


class Bin(_Finite):
    predicted: float
    observed: float
    low: float  # the 95% interval of `observed`
    high: float
    rows: int


class Calibration(_Finite):
    label: str | None  # of two classes, the positive one; of more, each row's likeliest counts
    bins: list[Bin]
    error: float  # the expected calibration error


class PrecisionRecallCurve(_Finite):
    """What choosing the class `label` from each of the thresholds on would give."""

    label: str
    chosen: float  # one of the thresholds
    thresholds: list[float]
    precision: list[float | None]  # None where no row is chosen
    recall: list[float]
    flagged: list[float]  # the share of the rows that are chosen


class Insights(_Finite):
    version: int = VERSION
    rows: int  # of validation, on which `calibration` and `trade_off` rest
    weighted: bool = False
    importance: Importance | None = None
    effects: list[PartialDependence] = []
    calibration: Calibration | None = None
    trade_off: PrecisionRecallCurve | None = None


def read_insights(folder: Path) -> Insights | None:
    """Those of the bundle in `folder`, if it has any that this release can read."""
    try:
        insights = Insights.model_validate_json((folder / FILE).read_bytes())
    except (OSError, ValidationError):
        return None
    return insights if insights.version <= VERSION else None
