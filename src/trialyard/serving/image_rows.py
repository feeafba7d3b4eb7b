"""A network's results for a table that lists image files. Only commands come here, no request."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from trialyard.core.text import say
from trialyard.data.sheets.reading import read_table
from trialyard.models.bundles.model import Batch, Model
from trialyard.models.bundles.networks.inputs import SkippableFiles
from trialyard.tables.image_column import find_images
from trialyard.tables.roles import find_column
from trialyard.tables.target import drop_rows


class ImageRows:
    """`table` loses each row that gets no result, and `warnings` say why."""

    def __init__(self, model: Model, source: Path, column: str) -> None:
        self.table = read_table(source, model.spelling, [column])
        self.warnings: list[str] = []
        self.images = find_images(self.table, column, source, self.warnings)
        self._model = model

    def batches(self) -> Iterator[tuple[Batch, list[int]]]:
        """Each with the numbers of its rows."""
        paths = SkippableFiles(self.images["path"].tolist())
        waiting = iter(self.images["path"].items())
        for batch in self._model.batches(paths):
            rows = [next(row for row, x in waiting if x == path) for path in batch.files or ()]
            yield replace(batch, files=self.images["name"].loc[rows].tolist()), rows
        is_broken = self.images["path"].isin(paths.unreadable).to_numpy()
        drop_rows(self.table, is_broken, "a broken image", self.warnings)


def predicted_rows(model: Model, source: Path, column: str, keep: Sequence[str]) -> Iterator[Batch]:
    listed = ImageRows(model, source, column)
    names = [find_column(listed.table, "--keep", typed) for typed in keep]
    cells = listed.table.frame[names].astype("str").fillna("")
    for batch, rows in listed.batches():
        yield replace(batch, kept=cells.loc[rows].to_dict("list"))
    for note in (*listed.table.notes, *listed.warnings):
        say(note)
