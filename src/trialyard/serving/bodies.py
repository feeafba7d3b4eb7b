"""From a request's body to a model's outputs. No text in a request is ever taken for a path."""

import json
import tempfile
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from trialyard.core.errors import InputError
from trialyard.data.sheets.cell_text import quoted
from trialyard.data.sheets.limits import check_shape
from trialyard.serving import limits
from trialyard.serving.worker import Check

Upload = tuple[str, bytes]  # the name that its sender knows it by, and its content

_PACKED = (b"\x1f\x8b", b"PK\x03\x04")  # these would unpack to far more than a request may have


class Reader:
    """For one request to either kind of model."""

    def __init__(self, model: Any, is_table: bool, check: Check) -> None:
        self._model, self._is_table, self._check = model, is_table, check

    def of_json(self, body: bytes) -> np.ndarray:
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

    def of_csv(self, body: bytes) -> np.ndarray:
        if body.startswith(_PACKED) or body[:4] == body[-4:] == b"PAR1":
            raise InputError("the body is a packed file; send plain CSV")
        if body.count(b"\n") + body.count(b"\r") - body.count(b"\r\n") > limits.MOST_ROWS + 1:
            raise InputError(f"the request has over {limits.MOST_ROWS:,} rows; send it in parts")
        with tempfile.TemporaryDirectory() as folder:
            (path := Path(folder, "request.csv")).write_bytes(body)
            return self._outputs([path])

    def of_images(self, uploads: list[Upload]) -> np.ndarray:
        """Through files, so that they are decoded exactly as `trialyard predict` does."""
        if self._is_table:
            raise InputError("this model takes rows of a table, as JSON or CSV, and no images")
        from trialyard.serving.image_limits import decoding_groups  # with Pillow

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

    def _outputs(self, parts: Iterable[Any]) -> np.ndarray:
        values, size = [], 0
        self._check()
        for inputs in parts:
            for batch in self._model.batches(inputs):
                self._check()
                values.append(batch.values)
                if (size := size + batch.values.size) > limits.MOST_OUTPUTS:
                    raise InputError(
                        f"the answer has over {limits.MOST_OUTPUTS:,} numbers; send it in parts"
                    )
        return np.concatenate(values)


def _rows_in(body: bytes) -> list[Any]:
    try:
        rows = json.loads(body, parse_int=_whole)
        json.dumps(rows, ensure_ascii=False).encode()  # half of a surrogate pair is no text
    except (ValueError, RecursionError) as error:
        raise InputError(f"the body is not JSON: {error}") from None
    rows = [rows] if isinstance(rows, dict) else rows
    if not isinstance(rows, list) or not rows:
        raise InputError('send a list of one or more rows, such as [{"column": 1}]')
    if len(rows) > limits.MOST_ROWS:
        raise InputError(f"the request has over {limits.MOST_ROWS:,} rows; send it in parts")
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
    """Rows that each have keys of their own make far more cells than their body has bytes."""
    check_shape("the request", 0, width)
    if len(rows) * width > limits.MOST_CELLS:
        raise InputError(f"the request has over {limits.MOST_CELLS:,} cells; send it in parts")
    return pd.DataFrame(rows, dtype=object)


def _as_array(rows: list[Any]) -> np.ndarray:
    try:
        array = np.array(rows)
    except ValueError:
        raise InputError("the rows differ in shape") from None
    if array.dtype.kind not in "buif":
        raise InputError("this model takes numbers or images; send an image as the body itself")
    return array
