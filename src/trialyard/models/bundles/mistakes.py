"""A model's worst mistakes, and their pictures, for `evaluate` and for the report of `tune`."""

import base64
import io
import json
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import numpy as np

from trialyard.core.files import atomic_write
from trialyard.models.bundles.manifest import Label

FILE = "mistakes.json"  # in a trial's folder: a bundle is passed on, and must hold no image
VERSION = 1
MOST = 12
PICTURE = (3, 160, 160)


@dataclass
class Mistake:
    place: int | str  # a row's number, or an image's file
    actual: Label
    predicted: Label
    probability: float | None = None  # of the predicted class


@dataclass
class Pictured:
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
    worst = [at for at in np.argsort(-sizes, kind="stable")[:MOST].tolist() if sizes[at]]
    if chosen is None:
        return {at: Mistake(places[at], float(actual[at]), float(outputs[at, 0])) for at in worst}
    return {
        at: Mistake(places[at], classes[actual[at]], classes[chosen[at]], float(sizes[at]))
        for at in worst
    }


def picture_of(image: str | np.ndarray) -> str:
    """A file, or bytes with the channels first, as a data URL."""
    from PIL import Image  # which a table can spare

    from trialyard.data.image_files import fit_image, read_image

    if isinstance(image, str):
        pixels = read_image(image, PICTURE)
    else:
        plane = image[0] if len(image) == 1 else image.transpose(1, 2, 0)
        pixels = fit_image(Image.fromarray(plane), PICTURE)
    content = io.BytesIO()
    Image.fromarray(pixels.transpose(1, 2, 0)).save(content, "jpeg")
    return f"data:image/jpeg;base64,{base64.b64encode(content.getvalue()).decode()}"


def write_mistakes(folder: Path, mistakes: list[Pictured]) -> None:
    with atomic_write(folder / FILE) as file:
        file.write(json.dumps({"version": VERSION, "mistakes": [*map(asdict, mistakes)]}).encode())


def read_mistakes(folder: Path) -> list[Pictured]:
    """Those in a trial's folder, if it has any."""
    try:
        fields = json.loads((folder / FILE).read_bytes())
        stored = fields["mistakes"] if fields["version"] == VERSION else []
        return [Pictured(Mistake(**one.pop("mistake")), **one) for one in stored]
    except (OSError, ValueError, LookupError, TypeError, AttributeError):
        return []
