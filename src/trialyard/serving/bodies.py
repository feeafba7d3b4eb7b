"""From a request's body to a model's outputs. No text in a request is ever taken for a path."""

import io
import json
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from trialyard.errors import InputError
from trialyard.sheets.cell_text import quoted

Upload = tuple[str, bytes]  # the name that its sender knows it by, and its content

MOST_ROWS = 100_000
_PACKED = (b"\x1f\x8b", b"PK\x03\x04")  # these would unpack to far more than a request may have


class Reader:
    """For either kind of model."""

    def __init__(self, model: Any) -> None:
        self._model, self._is_table = model, model.manifest["kind"] == "table"

    def of_json(self, body: bytes) -> np.ndarray:
        rows = _rows_in(body)
        are_objects = isinstance(rows[0], dict)
        _check_cells(rows, may_nest=not self._is_table and not are_objects)
        if not self._is_table:
            inputs = pd.DataFrame(rows, dtype=object) if are_objects else _as_array(rows)
            return self._outputs(inputs)
        if not isinstance(rows[0], dict | list):  # the one column's values, or else one row
            rows = [[one] for one in rows] if len(self._model.schema.columns) == 1 else [rows]
        read = self._model.read(pd.DataFrame(rows, dtype=object))
        if are_objects:
            needed = {read.names[column.name] for column in self._model.schema.columns}
            _check_keys(rows, [key for key in set().union(*rows) if key in needed])
        return self._model.outputs(read)

    def of_csv(self, body: bytes) -> np.ndarray:
        if body.startswith(_PACKED) or body[:4] == body[-4:] == b"PAR1":
            raise InputError("the body is a packed file; send plain CSV")
        if body.count(b"\n") + body.count(b"\r") - body.count(b"\r\n") > MOST_ROWS + 1:
            raise InputError(f"the request has over {MOST_ROWS:,} rows; send it in parts")
        with tempfile.TemporaryDirectory() as folder:
            (path := Path(folder, "request.csv")).write_bytes(body)
            return self._outputs(path)

    def of_images(self, uploads: list[Upload]) -> np.ndarray:
        """Through files, so that they are decoded exactly as `trialyard predict` does."""
        if self._is_table:
            raise InputError("this model takes rows of a table, as JSON or CSV, and no images")
        with tempfile.TemporaryDirectory() as folder:
            paths = [Path(folder, f"{at}.png") for at in range(len(uploads))]
            for path, (name, content) in zip(paths, uploads, strict=True):
                _check_image(name, content)
                path.write_bytes(content)
            try:
                return self._outputs(paths)
            except InputError as error:
                message = str(error)
                for path, (name, _) in zip(paths, uploads, strict=True):
                    message = message.replace(str(path), quoted(name))
                raise InputError(message) from None

    def _outputs(self, inputs: Any) -> np.ndarray:
        if self._is_table:
            return self._model.outputs(self._model.read(inputs))
        return np.concatenate([batch.values for batch in self._model.batches(inputs)])


def _rows_in(body: bytes) -> list[Any]:
    try:
        rows = json.loads(body, parse_int=_whole)
        json.dumps(rows, ensure_ascii=False).encode()  # half of a surrogate pair is no text
    except (ValueError, RecursionError) as error:
        raise InputError(f"the body is not JSON: {error}") from None
    rows = [rows] if isinstance(rows, dict) else rows
    if not isinstance(rows, list) or not rows:
        raise InputError('send a list of one or more rows, such as [{"column": 1}]')
    if len(rows) > MOST_ROWS:
        raise InputError(f"the request has over {MOST_ROWS:,} rows; send it in parts")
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


def _check_keys(rows: list[dict[str, Any]], needed: list[str]) -> None:
    for number, row in enumerate(rows, 1):
        for key in sorted(set(needed) - row.keys()):
            raise InputError(f"row {number} lacks the column {quoted(key)}; null is a blank")


def _as_array(rows: list[Any]) -> np.ndarray:
    try:
        array = np.array(rows)
    except ValueError:
        raise InputError("the rows differ in shape") from None
    if array.dtype.kind not in "buif":
        raise InputError("this model takes numbers or images; send an image as the body itself")
    return array


def _check_image(name: str, content: bytes) -> None:
    """Pillow knows further formats, and hands some of them to other programs."""
    from PIL import Image

    from trialyard.image_files import SUFFIXES, UNREADABLE

    known = Image.registered_extensions()
    try:
        Image.open(io.BytesIO(content), formats=[known[one] for one in SUFFIXES if one in known])
    except Image.DecompressionBombError:
        raise InputError(f"the image {quoted(name)} has too many pixels") from None
    except UNREADABLE:
        raise InputError(f"{quoted(name)} is no image of a known format") from None
