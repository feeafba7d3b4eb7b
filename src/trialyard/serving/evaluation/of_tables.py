"""Labelled rows for a table's model."""

from pathlib import Path

import pandas as pd

from trialyard.core.errors import InputError
from trialyard.data.sheets.cell_text import quoted
from trialyard.data.sheets.table import Table
from trialyard.serving.evaluation.labelled import Columns, Labelled, label_rows
from trialyard.tables.inputs import Rows
from trialyard.tables.model import TableModel
from trialyard.tables.roles import find_column
from trialyard.tables.row_hashes import row_hashes


def labelled(model: TableModel, source: Path, columns: Columns) -> Labelled:
    rows, usual = model.read(source), model.schema.target
    table = rows.table
    if columns.target is not None:
        target = find_column(table, "--target", columns.target)
    elif (target := rows.names.get(usual, "")) == "":
        raise InputError(
            f"{table.name} lacks {quoted(usual)}, the column with the true values; name another "
            "with --target, or use trialyard predict"
        )
    if target in (rows.names[column.name] for column in model.schema.columns):
        raise InputError(f"--target {quoted(target)} is one of the model's inputs")
    schema, outputs, drift = model.schema, model.outputs(rows), model.drift_in(rows)
    hashes = pd.Series(row_hashes(schema.columns, rows.values), table.frame.index)
    group, weight = (_in(rows, name) for name in (schema.group, schema.weight))
    time = [one.model_copy(update={"name": _in(rows, one.name)}) for one in schema.time]
    if columns.weight is None and weight and _are_weights(table, weight):
        columns = columns._replace(weight=weight)
    columns = columns._replace(group=columns.group or group)
    classes = [*map(str, model.classes)]
    result = label_rows(table, outputs, target, columns, classes, [x for x in time if x.name])
    result.drift = drift if schema.profile else None
    result.hashes = hashes.loc[result.places].to_numpy()
    result.is_weighted_as_trained = bool(result.weight) and weight in (None, result.weight)
    return result


def _in(rows: Rows, name: str | None) -> str | None:
    """What the table calls one of training's columns, if it has it."""
    return name and (rows.names.get(name) or rows.table.find(name))


def _are_weights(table: Table, column: str) -> bool:
    try:
        return bool((table.numbers(column) >= 0).all())
    except InputError:
        return False
