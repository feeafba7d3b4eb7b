"""A table's bundle, loaded: it predicts from files, DataFrames and arrays, and gives reasons."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from trialyard.core.errors import InputError, suggest
from trialyard.core.text import counted, printable
from trialyard.data.sheets.cell_text import find_name, listed, quoted
from trialyard.data.sheets.table import Table
from trialyard.models.bundles.manifest import Manifest
from trialyard.models.bundles.model import Batch, Decision, Model, Reasons, note
from trialyard.tables.drift import Drift
from trialyard.tables.inputs import Rows, read_row_chunks, read_rows
from trialyard.tables.predictor import Predictor
from trialyard.tables.profile import BACKGROUND, profile
from trialyard.tables.reasons import Explainer

BATCH_CELLS, FEWEST_BATCH_ROWS = 500_000, 100
EXPLAINED_AT_ONCE = 1_000  # rows
REASONS = 3
MOST_DRIFT_NOTES = 8


class TableModel(Model):
    def __init__(self, folder: Path, manifest: Manifest) -> None:
        super().__init__(folder, manifest)
        self.batch_cells = BATCH_CELLS
        self._predictor = Predictor(folder, manifest)
        self.schema = schema = self._predictor.schema
        self._decision = Decision(schema.class_weights, schema.positive, schema.threshold)

    def read(self, inputs: Any) -> Rows:
        return read_rows(inputs, self.schema, self.classes, self.spelling)

    def outputs(self, rows: Rows) -> np.ndarray:
        """As `batches` gives them, but with no notes on stderr."""
        parts = _parts(rows, self._batch_rows)
        return np.concatenate([self._predictor.outputs(values) for _, values in parts])

    def drift_in(self, rows: Rows) -> Drift:
        drift = Drift(self.schema.columns, self.schema.profile)
        return drift.add(rows.values, rows.table.frame.index.to_numpy())

    def batches(self, inputs: Any) -> Iterator[Batch]:
        return self.detailed_batches(inputs, self._decision)

    def detailed_batches(
        self, inputs: Any, decision: Decision, keep: Sequence[str] = (), explain: bool = False
    ) -> Iterator[Batch]:
        chunks: Iterable[Rows] = [inputs]
        if not isinstance(inputs, Rows):
            chunks = read_row_chunks(inputs, self.schema, self.classes, self.spelling)
        drift, explainer, said = Drift(self.schema.columns, self.schema.profile), None, 0
        for rows in chunks:
            table = rows.table
            kept = dict(_column_to_keep(rows, typed) for typed in keep)
            for text in table.notes[said:]:
                note(text)
            said = len(table.notes)
            drift.add(rows.values, table.frame.index.to_numpy())
            explainer = explainer or (self._explainer(rows) if explain else None)
            for part, values in _parts(rows, EXPLAINED_AT_ONCE if explain else self._batch_rows):
                outputs = self._predictor.outputs(values)
                batch = Batch(outputs, kept={k: _written(v.iloc[part]) for k, v in kept.items()})
                if explainer:
                    explained = decision(outputs) if self.classes else np.zeros(len(outputs), int)
                    effects = explainer.effects(values, explained)
                    batch = replace(batch, reasons=self._reasons(rows, part, effects))
                yield batch
        for text in _last_notes(table, drift, bool(keep)):
            note(text)

    def explain(self, inputs: Any, *, threshold: float | None = None) -> pd.DataFrame:
        """Each row's prediction and main reasons, as `predict --explain` writes them."""
        decision, parts = self.decision(threshold), []
        for batch in self.detailed_batches(inputs, decision, explain=True):
            reasons = dict(column for one in batch.reasons for column in one.columns())
            parts.append(pd.DataFrame({"prediction": self.predictions(batch, decision), **reasons}))
        frame = pd.concat(parts, ignore_index=True)
        has_index = isinstance(inputs, pd.DataFrame | pd.Series) and len(inputs) == len(frame)
        return frame.set_axis(inputs.index) if has_index else frame

    @property
    def _batch_rows(self) -> int:
        return max(self.batch_cells // (len(self.schema.columns) + 10), FEWEST_BATCH_ROWS)

    def _explainer(self, rows: Rows) -> Explainer:
        columns, profiles = self.schema.columns, self.schema.profile
        if not profiles:
            is_enough = len(rows.table.frame) >= BACKGROUND
            profiles = profile(columns, rows.values) if is_enough else {}
            other = "the input's other rows" if is_enough else "a blank row"
            note(
                f"This bundle has no profile of its training data, so reasons compare with {other}."
            )
        return Explainer(self._predictor.outputs, columns, profiles)

    def _reasons(self, rows: Rows, part: slice, effects: np.ndarray) -> list[Reasons]:
        names = np.array([column.name for column in self.schema.columns], object)
        frame, each = rows.table.frame.iloc[part], np.arange(len(effects))
        cells = np.array([_written(frame[rows.names[name]]) for name in names], object)
        reasons = []
        for rank, at in enumerate((-abs(effects)).argsort(1, kind="stable").T[:REASONS], 1):
            counts = abs(effects[each, at]) > 0.01 * abs(effects).max(1) + 1e-12
            reasons.append(
                Reasons(
                    rank,
                    np.where(counts, names[at], ""),
                    np.where(counts, cells[at, each], ""),
                    np.where(counts, effects[each, at], np.nan),
                )
            )
        return reasons


def _last_notes(table: Table, drift: Drift, keeps_ids: bool) -> Iterator[str]:
    """What only the whole input shows."""
    if table.skipped and not keeps_ids:
        yield (
            f"With {counted(table.skipped, 'row')} skipped, the predictions do not line up "
            f"with {table.name} by position; --keep COLUMN carries an id into the output."
        )
    found = drift.findings()
    for one in found[:MOST_DRIFT_NOTES]:
        first = f" The first is row {one.first}." if one.first and one.count < one.rows else ""
        yield f"Drift: {one.message}{first}"
    if more := dict.fromkeys(one.column for one in found[MOST_DRIFT_NOTES:]):
        yield f"Drift: there is more in {listed(more)}."


def _parts(rows: Rows, size: int) -> Iterator[tuple[slice, list[Any]]]:
    for start in range(0, len(rows.values[0]), size):
        part = slice(start, start + size)
        yield part, [cells[part] for cells in rows.values]


def _column_to_keep(rows: Rows, typed: str) -> tuple[str, pd.Series]:
    """By the input's own name, or else by that of training."""
    names = rows.names | {name: name for name in rows.table.frame.columns}
    if (name := find_name(typed, list(rows.table.frame)) or find_name(typed, list(names))) is None:
        hint = suggest(typed, map(printable, names))[:600]
        raise InputError(f"--keep {quoted(typed)} is not a column of {rows.table.name}; {hint}")
    return name, rows.table.frame[names[name]]


def _written(cells: pd.Series) -> list[str]:
    return cells.astype("str").fillna("").tolist()
