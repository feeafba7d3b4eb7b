"""Pair a model's outputs for some rows with those rows' true values."""

import contextlib
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import pandas as pd

from trialyard.core.errors import InputError
from trialyard.data.sheets.cell_text import quoted
from trialyard.data.sheets.column import Column
from trialyard.data.sheets.table import Table
from trialyard.tables.explain.drift import DriftDetector
from trialyard.tables.prepare.columns import (
    WEIGHT,
    Roles,
    find_column,
    group_numbers,
    read_row_metadata,
    time_numbers,
)
from trialyard.tables.prepare.target import drop_unscorable, known_targets
from trialyard.tables.scoring import GroundTruth

if TYPE_CHECKING:
    from trialyard.tables.inputs import InputRows
    from trialyard.tables.model import TableModel

BLOCKS = 10  # stretches of time


class ColumnFlags(NamedTuple):
    """The flags of `evaluate` that name columns, as the user typed them."""

    target: str | None = None
    group: str | None = None
    weight: str | None = None
    image: str | None = None

    def refuse(self, source: Path, *allowed: str) -> None:
        for flag, typed in self._asdict().items():
            if typed is not None and flag not in allowed:
                raise InputError(f"--{flag} names a column, and {source} is no table")


@dataclass
class Labelled:
    """A model's outputs for some examples, beside their true values."""

    outputs: np.ndarray
    truth: GroundTruth
    places: Any  # each one's row number, or its file's name
    warnings: list[str] = field(default_factory=list)
    files: dict[str, str] = field(default_factory=dict)  # each one's path, by its name
    hashes: np.ndarray | None = None  # of each one, as in the model's fingerprint
    drift: DriftDetector | None = None
    bounds: np.ndarray | None = None  # of each one's prediction interval
    weight: str | None = None  # the column that the sample's weights are from
    is_weighted_as_trained: bool = False  # whether that is training's, perhaps by another name


def unweighted(y_true: np.ndarray) -> GroundTruth:
    """Return the ground truth of independent examples that count the same."""
    return GroundTruth(y_true, np.ones(len(y_true)), np.arange(len(y_true)))


def label_rows(
    table: Table,
    outputs: np.ndarray,
    target: str,
    columns: ColumnFlags,
    classes: list[str],
    time: Sequence[Column] = (),
) -> Labelled:
    """Pair the `outputs` for all of a table's rows with their targets, leaving out the unscorable.

    Rows of one group, or else of one stretch of `time`, are not taken to be independent.
    """
    group, weight = (
        None if typed is None else find_column(table, flag, typed)
        for flag, typed in (("--group", columns.group), ("--weight", columns.weight))
    )
    rows, warnings = table.frame.index, list[str]()
    drop_unscorable(table, target, classes, None, warnings)
    metadata = read_row_metadata(table, Roles(target, group, weight, []), warnings)
    if metadata.empty:
        raise InputError(" ".join([f"{table.name} has no row to score.", *warnings]))
    y_true = known_targets(table, target, classes, None)
    clusters = group_numbers(metadata)
    if time and not group:
        with contextlib.suppress(InputError):  # a time that the model does not read may be amiss
            times = read_row_metadata(
                table, Roles(target, None, None, [*time], found_time=True), []
            )
            places = pd.Series(time_numbers(times)).rank(method="first").to_numpy(int) - 1
            clusters = places * BLOCKS // len(places)
    truth, kept = GroundTruth(y_true, metadata[WEIGHT].to_numpy(), clusters), table.frame.index
    said = [*table.notes, *warnings]
    return Labelled(outputs[rows.get_indexer(kept)], truth, kept, said, weight=weight)


# Labelled rows for a table's model.


def labelled_for_table(
    model: "TableModel", source: Path, columns: ColumnFlags, level: float | None
) -> Labelled:
    from trialyard.tables.prepare.splits import row_hashes  # a network's install lacks SciPy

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
    schema, batch, drift = model.schema, model.outputs(rows, level), model.drift_in(rows)
    hashes, all_rows = row_hashes(schema.columns, rows.values), table.frame.index
    group, weight = (_in(rows, name) for name in (schema.group, schema.weight))
    time = [one.model_copy(update={"name": _in(rows, one.name)}) for one in schema.time]
    if columns.weight is None and weight and _are_weights(table, weight):
        columns = columns._replace(weight=weight)
    columns = columns._replace(group=columns.group or group)
    classes = [*map(str, model.classes)]
    result = label_rows(table, batch.values, target, columns, classes, [x for x in time if x.name])
    result.drift = drift if schema.profile else None
    kept = all_rows.get_indexer(result.places)
    result.hashes = hashes[kept]
    result.bounds = None if batch.bounds is None else batch.bounds[kept]
    result.is_weighted_as_trained = bool(result.weight) and weight in (None, result.weight)
    return result


def _in(rows: "InputRows", name: str | None) -> str | None:
    """Return what the table calls one of training's columns, if it has it."""
    return name and (rows.names.get(name) or rows.table.find(name))


def _are_weights(table: Table, column: str) -> bool:
    try:
        return bool((table.numbers(column) >= 0).all())
    except InputError:
        return False
