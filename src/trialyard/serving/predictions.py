"""Write a model's predictions as CSV."""

import csv
import re
from collections.abc import Callable, Iterator, Sequence
from types import SimpleNamespace
from typing import Any

import numpy as np

from trialyard.core.text import printable, spreadsheet_text
from trialyard.models.bundles.model import Batch, Decision, Model

_HARMLESS = re.compile(r"[+-]+|[+-][\d.,]+%?")  # labels such as -1 or + come back as written
# An id must match its source, and these call no function: @ann, -x7Qa, +1 (555) 010-0199.
_HARMLESS_ID = re.compile(r"[+@-][\w.@-]*|[+-][\d ().,/-]+%?")


def as_csv(
    model: Model,
    inputs: Any,
    for_terminal: bool = False,
    *,
    threshold: float | None = None,
    keep: Sequence[str] = (),
    explain: bool = False,
    image: str | None = None,
    level: float | None = None,
) -> Iterator[bytes]:
    """Yield the CSV in a piece for each batch, so that the whole is never in memory.

    With `image`, the inputs are the files in that column of a table. With a `level`, each row gets
    its prediction interval.
    """

    def text(cell: Any, harmless: re.Pattern[str] = _HARMLESS) -> Any:
        if not isinstance(cell, str):
            return cell
        escaped = spreadsheet_text(printable(cell) if for_terminal else cell)
        return cell if escaped == cell or harmless.fullmatch(cell) else escaped

    decision = model.decision(threshold)
    if image is None or explain or level is not None:  # a network refuses these two
        batches = model.detailed_batches(inputs, decision, () if image else keep, explain, level)
    else:
        from trialyard.serving.network_data import predicted_rows  # images alone can spare pandas

        batches = predicted_rows(model, inputs, image, keep)
    for number, batch in enumerate(batches):
        columns = _columns(model, batch, decision, text)
        taken = dict(columns)
        kept = [
            (f"input_{name}" if name in taken else name, [text(x, _HARMLESS_ID) for x in cells])
            for name, cells in batch.kept.items()
        ]
        rows: list[str] = []
        # csv quotes only the line ends that it writes itself, so it writes \r\n, and \r is cut.
        writer = csv.writer(SimpleNamespace(write=rows.append))
        if number == 0:
            writer.writerow(text(name) for name, _ in (*kept, *columns))
        writer.writerows(zip(*(cells for _, cells in (*kept, *columns)), strict=True))
        piece = "\n".join([*(row[:-2] for row in rows), ""])
        yield piece.encode(errors="surrogateescape")  # a file's name, byte for byte


def _columns(
    model: Model, batch: Batch, decision: Decision, text: Callable[[Any], Any]
) -> list[tuple[str, Any]]:
    """Return a batch's columns. `text` escapes a user's text; numbers, the most cells, skip it."""
    values = batch.values.reshape(len(batch.values), -1).T
    columns: list[tuple[str, Any]]
    if model.classes:
        chosen = model.predictions(batch, decision).tolist()
        columns = [("prediction", map({one: text(one) for one in {*chosen}}.get, chosen))]
        for label, column in zip(model.classes, values, strict=True):
            columns.append((f"probability_{label}", [f"{x:.7g}" for x in column.tolist()]))
    else:
        names = ["prediction", *(f"prediction_{place}" for place in range(1, len(values)))]
        columns = list(zip(names, map(_numbers, values), strict=True))
    if batch.bounds is not None:
        columns += zip(("lower", "upper"), map(_numbers, batch.bounds.T), strict=True)
    for reasons in batch.reasons:
        *texts, (name, effects) = reasons.columns()
        columns += [(heading, map(text, cells)) for heading, cells in texts]
        columns.append((name, [float(f"{x:.4g}") if x == x else "" for x in effects.tolist()]))
    return [("file", map(text, batch.files)), *columns] if batch.files else columns


def _numbers(values: np.ndarray) -> Any:
    """Return Python's floats, which are written faster, unless they would gain false digits."""
    return values.tolist() if values.dtype == float else values
