"""The files that show where a model errs and what it relies on, for the report and `evaluate`.

`diagnostics.json` has a confusion matrix or residuals, `mistakes.json` the images that a network
got most wrong, and `insights.json` the importances and calibration of a table's model.
"""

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

MISTAKES = "mistakes.json"  # in a trial's folder: a bundle is passed on, and must hold no image
MISTAKES_VERSION = 1
MAX_MISTAKES = 12
THUMBNAIL_SHAPE = (3, 160, 160)

FILE = "insights.json"
VERSION = 1

Loss = Literal["log-loss", "rmse", "mae"]
Axis = Literal["number", "category", "date", "month", "weekday", "hour"]


@dataclass(frozen=True)
class Confusion:
    """A confusion matrix on the validation data."""

    classes: list[str]
    counts: list[list[int]]  # a row for each actual class, a column for each predicted one


@dataclass(frozen=True)
class Residuals:
    """A sample of the validation targets, with the predictions for them."""

    actual: list[float]
    predicted: list[float]


def confusion_counts(actual: np.ndarray, predicted: np.ndarray, classes: int) -> np.ndarray:
    counts = np.zeros((classes, classes), int)
    np.add.at(counts, (actual.astype(int), predicted.astype(int)), 1)
    return counts


def write_diagnostics(folder: Path, actual: ArrayLike, predicted: ArrayLike, classes: int) -> None:
    """Write a confusion matrix of class indices, or with no `classes`, residuals."""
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
    """Read the diagnostics of a bundle or a trial's folder, if it has any."""
    if (folder / MODEL_FOLDER).is_dir():
        folder /= MODEL_FOLDER
    try:
        classes = read_manifest(folder, verify=False).classes
        content = json.loads((folder / DIAGNOSTICS).read_bytes())
        return Confusion(list(map(str, classes)), **content) if classes else Residuals(**content)
    except (InputError, OSError, ValueError, TypeError):
        return None


@dataclass
class Mistake:
    """An example that a model got wrong."""

    place: int | str  # a row's number, or an image's file
    actual: Label
    predicted: Label
    probability: float | None = None  # of the predicted class


@dataclass
class ImageMistake:
    """A mistake on an image, with a thumbnail of it."""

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
    """Return the most confident wrong classes, or else the largest errors, by example index."""
    if chosen is None:
        sizes = abs(outputs[:, 0] - actual)
    else:
        sizes = outputs[np.arange(len(chosen)), chosen] * (chosen != actual)
    worst = [
        index for index in np.argsort(-sizes, kind="stable")[:MAX_MISTAKES].tolist() if sizes[index]
    ]
    if chosen is None:
        return {
            index: Mistake(places[index], float(actual[index]), float(outputs[index, 0]))
            for index in worst
        }
    return {
        index: Mistake(
            places[index], classes[actual[index]], classes[chosen[index]], float(sizes[index])
        )
        for index in worst
    }


def thumbnail_url(image: str | np.ndarray) -> str:
    """Return a data URL of a thumbnail of an image file, or of channels-first bytes."""
    from PIL import Image  # a table's small install has no Pillow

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
    """Write `mistakes.json` into a trial's folder."""
    with atomic_write(folder / MISTAKES) as file:
        file.write(
            json.dumps({"version": MISTAKES_VERSION, "mistakes": [*map(asdict, mistakes)]}).encode()
        )


def read_mistakes(folder: Path) -> list[ImageMistake]:
    """Read the mistakes in a trial's folder, if it has any."""
    try:
        fields = json.loads((folder / MISTAKES).read_bytes())
        stored = fields["mistakes"] if fields["version"] == MISTAKES_VERSION else []
        return [ImageMistake(Mistake(**one.pop("mistake")), **one) for one in stored]
    except (OSError, ValueError, LookupError, TypeError, AttributeError):
        return []


class _Finite(BaseModel):
    model_config = ConfigDict(allow_inf_nan=False)


class ColumnImportance(_Finite):
    """A permutation importance: the rise in the loss when a column is shuffled (95% interval)."""

    column: str | None  # None for all the columns that were not shuffled singly, together
    value: float
    low: float
    high: float
    rows: int
    shuffles: int


class Importance(_Finite):
    """The permutation importances of a model's columns."""

    loss: Loss
    unshuffled: float  # the model's loss
    constant: float  # that of the best constant guess on the same rows
    columns: list[ColumnImportance]  # the largest first
    others: ColumnImportance | None = None


class Curve(_Finite):
    """The mean predictions of a partial dependence, for one class or for the target."""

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
    """One bin of a reliability diagram."""

    predicted: float
    observed: float
    low: float  # the 95% interval of `observed`
    high: float
    rows: int


class Calibration(_Finite):
    """How well the predicted probabilities match the observed frequencies."""

    label: str | None  # of two classes, the positive one; of more, each row's likeliest counts
    bins: list[Bin]
    error: float  # the expected calibration error


class PrecisionRecallCurve(_Finite):
    """The precision and recall of the class `label` at each of the thresholds."""

    label: str
    chosen: float  # one of the thresholds
    thresholds: list[float]
    precision: list[float | None]  # None where no row is chosen
    recall: list[float]
    flagged: list[float]  # the share of the rows that are chosen


class Insights(_Finite):
    """The contents of `insights.json`."""

    version: int = VERSION
    rows: int  # of validation, on which `calibration` and `trade_off` rest
    weighted: bool = False
    importance: Importance | None = None
    effects: list[PartialDependence] = []
    calibration: Calibration | None = None
    trade_off: PrecisionRecallCurve | None = None


def read_insights(folder: Path) -> Insights | None:
    """Read the insights of the bundle in `folder`, if it has any of a known version."""
    try:
        insights = Insights.model_validate_json((folder / FILE).read_bytes())
    except (OSError, ValidationError):
        return None
    return insights if insights.version <= VERSION else None
