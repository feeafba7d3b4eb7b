"""Where a model errs on its validation data: a confusion matrix, or residuals."""

import json
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import ArrayLike

from trialyard.core.errors import InputError
from trialyard.core.files import MODEL_FOLDER
from trialyard.models.bundles.manifest import read_manifest

FILE = "diagnostics.json"
MOST_CLASSES = 500
MOST_POINTS = 2000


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
    if classes > MOST_CLASSES:
        return
    if classes:
        content = {"counts": confusion_counts(pairs[0], pairs[1], classes).tolist()}
    else:
        pairs = pairs[:, np.isfinite(pairs).all(0)].astype(float)
        picks = np.linspace(0, pairs.shape[1] - 1, min(pairs.shape[1], MOST_POINTS)).astype(int)
        content = {"actual": pairs[0, picks].tolist(), "predicted": pairs[1, picks].tolist()}
    (folder / FILE).write_text(json.dumps(content))


def read_diagnostics(folder: Path) -> Confusion | Residuals | None:
    """Those of a trial's folder or of a bundle, if it has any."""
    if (folder / MODEL_FOLDER).is_dir():
        folder /= MODEL_FOLDER
    try:
        classes = read_manifest(folder, verify=False).classes
        content = json.loads((folder / FILE).read_bytes())
        return Confusion(list(map(str, classes)), **content) if classes else Residuals(**content)
    except (InputError, OSError, ValueError, TypeError):
        return None
