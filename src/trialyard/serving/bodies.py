"""Turn a request's body into a model's outputs, within the limits of docs/reference/models.md.

No text in a request is ever taken for a path.
"""

import io
import json
import tempfile
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from trialyard.core.errors import InputError
from trialyard.data.sheets.cell_text import quoted
from trialyard.data.sheets.dialect import check_shape
from trialyard.models.bundles.model import Batch

MAX_BYTES = 32 * 2**20  # of one body
MAX_ROWS = 100_000
MAX_CELLS = MAX_BYTES // 2
MAX_OUTPUTS = 5_000_000  # probabilities or numbers in one answer
BATCH_CELLS = 40_000  # of a table, between two looks at whether the client is still there

MAX_IMAGES = 256
MAX_PIXELS = 4096**2  # of one image, and of those that are decoded at once
MAX_UNRESIZED_PIXELS = 2**21  # for a network that takes an image at its own size
MAX_REQUEST_PIXELS = 16 * MAX_PIXELS
JPEG_FACTOR = 4  # a JPEG is decoded at a fraction of its size, so so many pixels count as one


# From a request's body to a model's outputs. No text in a request is ever taken for a path.

Check = Callable[[], None]  # raises once the client has gone; work calls it between its steps
Upload = tuple[str, bytes]  # the name that its sender knows it by, and its content

_PACKED = (b"\x1f\x8b", b"PK\x03\x04")  # these would unpack to far more than a request may have


class BodyReader:
    """Reads one request's body and predicts from it, with either kind of model."""

    def __init__(self, model: Any, is_table: bool, check: Check, level: float | None) -> None:
        self._model, self._is_table, self._check, self._level = model, is_table, check, level

    def of_json(self, body: bytes) -> list[Batch]:
        rows = _rows_in(body)
        self._check()
        are_objects = isinstance(rows[0], dict)
        _check_cells(rows, may_nest=not self._is_table and not are_objects)
        keys = set().union(*rows) if are_objects else set()
        if not self._is_table:
            return self._outputs([_as_frame(rows, len(keys)) if are_objects else _as_array(rows)])
        if not isinstance(rows[0], dict | list):  # the one column's values, or else one row
            rows = [[one] for one in rows] if len(self._model.schema.columns) == 1 else [rows]
        self._check()
        read = self._model.read(_as_frame(rows, len(keys) or len(rows[0])))
        if are_objects:
            _check_keys(rows, keys & {read.names[one.name] for one in self._model.schema.columns})
        return self._outputs([read])

    def of_csv(self, body: bytes) -> list[Batch]:
        if body.startswith(_PACKED) or body[:4] == body[-4:] == b"PAR1":
            raise InputError("the body is a packed file; send plain CSV")
        if body.count(b"\n") + body.count(b"\r") - body.count(b"\r\n") > MAX_ROWS + 1:
            raise InputError(f"the request has over {MAX_ROWS:,} rows; send it in parts")
        with tempfile.TemporaryDirectory() as folder:
            (path := Path(folder, "request.csv")).write_bytes(body)
            return self._outputs([path])

    def of_images(self, uploads: list[Upload]) -> list[Batch]:
        """Predict through files, so that images are decoded exactly as `trialyard predict` does."""
        if self._is_table:
            raise InputError("this model takes rows of a table, as JSON or CSV, and no images")
        groups = decoding_groups(uploads, is_resized=not self._model.preprocessing.any_size)
        with tempfile.TemporaryDirectory() as folder:
            paths = [Path(folder, f"{at}.png") for at in range(len(uploads))]
            for path, (_, content) in zip(paths, uploads, strict=True):
                path.write_bytes(content)
            try:
                return self._outputs([paths[at] for at in group] for group in groups)
            except InputError as error:
                message = str(error)
                for path, (name, _) in zip(paths, uploads, strict=True):
                    message = message.replace(str(path), quoted(name))
                raise InputError(message) from None

    def _outputs(self, parts: Iterable[Any]) -> list[Batch]:
        batches, size = [], 0
        self._check()
        for inputs in parts:
            for batch in self._batches(inputs):
                self._check()
                batches.append(batch)
                if (size := size + batch.values.size) > MAX_OUTPUTS:
                    raise InputError(
                        f"the answer has over {MAX_OUTPUTS:,} numbers; send it in parts"
                    )
        return batches

    def _batches(self, inputs: Any) -> Iterable[Batch]:
        if self._level is None:
            return self._model.batches(inputs)
        return self._model.detailed_batches(inputs, self._model.decision(), level=self._level)


def _rows_in(body: bytes) -> list[Any]:
    try:
        rows = json.loads(body, parse_int=_whole)
        json.dumps(rows, ensure_ascii=False).encode()  # half of a surrogate pair is no text
    except (ValueError, RecursionError) as error:
        raise InputError(f"the body is not JSON: {error}") from None
    rows = [rows] if isinstance(rows, dict) else rows
    if not isinstance(rows, list) or not rows:
        raise InputError('send a list of one or more rows, such as [{"column": 1}]')
    if len(rows) > MAX_ROWS:
        raise InputError(f"the request has over {MAX_ROWS:,} rows; send it in parts")
    return rows


def _whole(digits: str) -> int:
    if len(digits) > 300:
        raise ValueError(f"a number has {len(digits):,} digits")
    return int(digits)


def _check_cells(rows: list[Any], may_nest: bool) -> None:
    def form(row: Any) -> str:
        if isinstance(row, list):
            return f"a list of {len(row)}"
        return "an object" if isinstance(row, dict) else "a single value"

    for number, row in enumerate(rows, 1):
        if form(row) != form(rows[0]):
            raise InputError(f"row {number} is {form(row)}, and row 1 is {form(rows[0])}")
        if isinstance(row, dict | list):
            for column, cell in row.items() if isinstance(row, dict) else enumerate(row, 1):
                if isinstance(cell, dict) or (isinstance(cell, list) and not may_nest):
                    raise InputError(f"row {number}, column {quoted(column)}: give a single value")
                if may_nest and not isinstance(cell, int | float | list):
                    where = f"row {number}, column {quoted(column)}"
                    raise InputError(f"{where}: {quoted(json.dumps(cell))} is not a number")


def _check_keys(rows: list[dict[str, Any]], needed: set[str]) -> None:
    for number, row in enumerate(rows, 1):
        for key in sorted(needed - row.keys()):
            raise InputError(f"row {number} lacks the column {quoted(key)}; null is a blank")


def _as_frame(rows: list[Any], width: int) -> pd.DataFrame:
    """Build a frame, unless rows with keys of their own would make too many cells of it."""
    check_shape("the request", 0, width)
    if len(rows) * width > MAX_CELLS:
        raise InputError(f"the request has over {MAX_CELLS:,} cells; send it in parts")
    return pd.DataFrame(rows, dtype=object)


def _as_array(rows: list[Any]) -> np.ndarray:
    try:
        array = np.array(rows)
    except ValueError:
        raise InputError("the rows differ in shape") from None
    if array.dtype.kind not in "buif":
        raise InputError("this model takes numbers or images; send an image as the body itself")
    return array


# Checks a request's images by their headers, before any pixel is decoded.


def decoding_groups(uploads: Sequence[tuple[str, bytes]], is_resized: bool) -> list[list[int]]:
    """Return the images' places, in groups that are small enough to decode at once."""
    costs = [_cost(name, content, is_resized) for name, content in uploads]
    if sum(costs) > MAX_REQUEST_PIXELS:
        most = MAX_REQUEST_PIXELS
        raise InputError(f"the images have over {most:,} pixels in all; send them in parts")
    groups, room = list[list[int]](), -1
    for at, cost in enumerate(costs):
        if cost > room:
            groups.append([])
            room = MAX_PIXELS
        groups[-1].append(at)
        room -= cost
    return groups


def _cost(name: str, content: bytes, is_resized: bool) -> int:
    """Return the pixels that an image counts as. It is refused if they are too many."""
    from PIL import Image  # a table's small install lacks Pillow

    from trialyard.data.image_files import SUFFIXES, UNREADABLE

    known = Image.registered_extensions()
    # Pillow knows further formats, and hands some of them to other programs.
    formats = [known[one] for one in SUFFIXES if one in known]
    most = MAX_PIXELS if is_resized else MAX_UNRESIZED_PIXELS
    try:
        with Image.open(io.BytesIO(content), formats=formats) as image:
            factor = JPEG_FACTOR if is_resized and image.format in ("JPEG", "MPO") else 1
            most *= factor
            if image.width * image.height <= most:
                return image.width * image.height // factor
    except Image.DecompressionBombError:
        raise InputError(f"the image {quoted(name)} has too many pixels; scale it down") from None
    except UNREADABLE:
        raise InputError(f"{quoted(name)} is no image of a known format") from None
    raise InputError(f"the image {quoted(name)} has over {most:,} pixels; scale it down")
