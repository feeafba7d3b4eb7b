"""A table's bundle, loaded: it predicts from files, DataFrames and arrays."""

import os
from collections.abc import Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from trialyard.bundles.decision import Decision
from trialyard.bundles.manifest import Manifest
from trialyard.bundles.model import Batch, Model
from trialyard.errors import InputError
from trialyard.sheets.cell_text import find_name, listed
from trialyard.sheets.reading import from_frame, read_table
from trialyard.sheets.table import Table
from trialyard.tables.predictor import Predictor
from trialyard.text import say

BATCH_CELLS = 500_000


class TableModel(Model):
    def __init__(self, folder: Path, manifest: Manifest) -> None:
        super().__init__(folder, manifest)
        self._predictor = Predictor(folder, manifest)
        self._schema = schema = self._predictor.schema
        self._decision = Decision(schema.class_weights, schema.positive, schema.threshold)

    def batches(self, inputs: Any) -> Iterator[Batch]:
        table = self._table(inputs)
        columns = self._schema.columns
        found = self._find_columns(table)
        if table.frame.empty:
            raise InputError(f"{table.name} has no rows to predict from")
        values = [table.values(column, found[column.name]) for column in columns]
        for note in table.notes:
            say(note)
        size = BATCH_CELLS // (len(columns) + 10)
        for start in range(0, len(table.frame), size):
            yield Batch(self._predictor.outputs([cells[start : start + size] for cells in values]))

    def _table(self, inputs: Any) -> Table:
        schema = self._schema
        spelling = replace(
            self.spelling,
            missing=(*schema.missing, *self.spelling.missing),
            not_missing=(*schema.not_missing, *self.spelling.not_missing),
        )
        if isinstance(inputs, list | tuple) and len(inputs) == 1 and _is_path(inputs[0]):
            inputs = inputs[0]
        if _is_path(inputs):
            unnamed = schema.header == [f"column{at + 1}" for at in range(len(schema.header))]
            if unnamed and spelling.header_row is None:
                spelling.header_row = 0
            table = read_table(inputs, spelling, [column.name for column in schema.columns])
            return self._by_position(table) if spelling.header_row == 0 else table
        if isinstance(inputs, pd.Series | Mapping) and not any(map(np.ndim, dict(inputs).values())):
            inputs = [dict(inputs)]  # one row
        try:
            frame = pd.DataFrame(inputs)
        except (TypeError, ValueError):
            raise InputError("this model takes one file, a DataFrame or rows of values") from None
        table = from_frame(frame, "the input", spelling)
        return self._by_position(table) if isinstance(frame.columns, pd.RangeIndex) else table

    def _by_position(self, table: Table) -> Table:
        """Columns without names are those of the training file, with or without the target."""
        schema = self._schema
        rest = [name for name in schema.header if name != schema.target]
        for names in (rest, schema.header, [column.name for column in schema.columns]):
            if len(names) == table.frame.shape[1]:
                return replace(table, frame=table.frame.set_axis(names, axis="columns"))
        raise InputError(
            f"{table.name} has {table.frame.shape[1]} columns without names, "
            f"and the model needs {len(rest)}: {listed(rest)}"
        )

    def _find_columns(self, table: Table) -> dict[str, str]:
        """Each needed column's name in `table`. One that training knew keeps its own meaning."""
        known, given = set(self._schema.header), list(table.frame.columns)
        others = [name for name in given if name not in known]
        found = {
            name: name if name in table.frame else find_name(name, others)
            for name in (column.name for column in self._schema.columns)
        }
        taken = pd.Series(found).duplicated(keep=False)
        if lacking := [name for name, at in found.items() if at is None or taken[name]]:
            raise InputError(
                f"{table.name} lacks the column{'s' * (len(lacking) > 1)} {listed(lacking)}, "
                f"which the model needs; it has {listed(given)}"
            )
        return {name: str(at) for name, at in found.items()}


def _is_path(value: object) -> bool:
    return isinstance(value, str | os.PathLike)
