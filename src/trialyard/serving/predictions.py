"""A model's predictions as CSV."""

import csv
import re
from collections.abc import Iterator
from types import SimpleNamespace
from typing import Any

from trialyard.bundles.model import Batch, Model
from trialyard.text import printable, spreadsheet_text

_HARMLESS = re.compile(r"[+-]+|[+-][\d.,]+%?")  # labels such as -1 or + come back as written


def as_csv(model: Model, inputs: Any, for_terminal: bool = False) -> Iterator[bytes]:
    """A piece for each batch, so that the whole is never in memory."""

    def text(cell: Any) -> Any:
        if not isinstance(cell, str) or _HARMLESS.fullmatch(cell):
            return cell
        return spreadsheet_text(printable(cell) if for_terminal else cell)

    for number, batch in enumerate(model.batches(inputs)):
        columns = _columns(model, batch)
        rows: list[str] = []
        # csv quotes only the line ends that it writes itself, so it writes \r\n, and \r is cut.
        writer = csv.writer(SimpleNamespace(write=rows.append))
        if number == 0:
            writer.writerow(text(name) for name, _ in columns)
        writer.writerows(zip(*(map(text, cells) for _, cells in columns), strict=True))
        piece = "".join(f"{row[:-2]}\n" for row in rows)
        yield piece.encode(errors="surrogateescape")  # a file's name, byte for byte


def _columns(model: Model, batch: Batch) -> list[tuple[str, Any]]:
    values = batch.values.reshape(len(batch.values), -1).T
    if model.classes:
        columns = [("prediction", model.predictions(batch).tolist())]
        for label, column in zip(model.classes, values, strict=True):
            columns.append((f"probability_{label}", [f"{x:.7g}" for x in column.tolist()]))
    else:
        names = ["prediction", *(f"prediction_{place}" for place in range(1, len(values)))]
        columns = list(zip(names, values, strict=True))
    return [("file", batch.files), *columns] if batch.files else columns
