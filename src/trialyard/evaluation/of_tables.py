"""Labelled rows for a table's model."""

from pathlib import Path

from trialyard.errors import InputError
from trialyard.evaluation.labelled import Columns, Labelled, label_rows
from trialyard.sheets.cell_text import quoted
from trialyard.tables.model import TableModel
from trialyard.tables.roles import find_column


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
    result = label_rows(table, model.outputs(rows), target, columns, [*map(str, model.classes)])
    result.drift = model.drift_in(rows).findings()
    return result
