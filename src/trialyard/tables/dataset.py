"""From a user's table and flags to the rows to learn from, and how they are split."""

import math
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pandas as pd
from sklearn import datasets

from trialyard import metrics
from trialyard.errors import InputError, suggest
from trialyard.sheets.cell_text import quoted
from trialyard.sheets.column import Column
from trialyard.sheets.reading import from_frame, read_table
from trialyard.sheets.table import Table
from trialyard.tables import features, summary
from trialyard.tables.columns import Useless, infer_column, leaks_target
from trialyard.tables.options import Options, table_name
from trialyard.tables.schema import Schema
from trialyard.tables.splits import Splits, split, stratified_order
from trialyard.tables.target import Target, read_target

CELLS_A_SECOND = 100_000  # of the budget: encoding them takes about a tenth of it


@dataclass
class Dataset:
    """Each array has an entry for every row, the test rows too."""

    name: str
    schema: Schema
    values: list[pd.Series]  # of each of the schema's columns
    target: Target
    weights: np.ndarray  # of the rows
    clusters: np.ndarray  # rows that are not independent of each other share a number
    splits: Splits
    lines: list[str]  # what was understood
    warnings: list[str]


def read_dataset(data: str | Path, options: Options, budget: float = math.inf) -> Dataset:
    metric = metrics.known_metric(options.metric)
    table = _open(str(data), options)
    header = list(table.frame.columns)
    warnings: list[str] = []
    name = _column(table, "--target", options.target or header[-1])
    if options.target is None:
        table.notes.append(f"No --target was given, so it is the last column, {quoted(name)}.")
    task = options.task
    if metric and not task:
        task = "classification" if metric in metrics.FOR_CLASSES else "regression"
    target = read_target(table, name, task, warnings)
    metric = metrics.metric_for(target.task, metric)
    _fit_to_budget(table, target, budget, options.seed, warnings)
    columns, values, dropped = _columns(table, name, options)
    for column, cells in zip(columns, values, strict=True):
        if leaks_target(cells, target, options.seed):
            warnings.append(summary.leak(column.name, name))

    width = features.widest(columns, values, len(target.classes))
    splits = split(target, width, options.test_share, options.seed)
    warnings += summary.imbalance(target, metric)
    schema = Schema(
        target=name,
        columns=columns,
        header=header,
        dropped=dropped,
        missing=list(options.spelling.missing),
        not_missing=list(options.spelling.not_missing),
        metric=metric,
        measured=summary.measurement(splits),
    )
    rows = np.arange(len(table.frame))
    lines = summary.describe(table, target, schema)
    return Dataset(
        table.name, schema, values, target, np.ones(len(rows)), rows, splits, lines, warnings
    )


def _open(data: str, options: Options) -> Table:
    if (name := table_name(data)) is None:
        return read_table(data, options.spelling, [options.target] if options.target else [])
    unscaled = {"scaled": False} if name == "diabetes" else {}
    bunch = getattr(datasets, f"load_{name.replace('-', '_')}")(as_frame=True, **unscaled)
    frame = bunch.frame
    if "target_names" in bunch:
        frame["target"] = bunch.target_names[bunch.target]
    return from_frame(frame, name, options.spelling)


def _column(table: Table, flag: str, typed: str) -> str:
    if (name := table.find(typed)) is None:
        known = [name if name.isprintable() else quoted(name) for name in table.frame.columns]
        raise InputError(
            f"{flag} {quoted(typed)} is not a column of {table.name}; {suggest(typed, known)[:600]}"
        )
    return name


def _fit_to_budget(
    table: Table, target: Target, budget: float, seed: int, warnings: list[str]
) -> None:
    rows, columns = table.frame.shape
    cells = max(rows * columns, table.frame.memory_usage().sum() / 16)  # long texts count more
    most = max(rows * budget * CELLS_A_SECOND / cells, 5_000)
    if rows > most:
        kept = np.sort(stratified_order(target, np.arange(rows), seed)[: int(most)])
        table.frame, target.values = table.frame.iloc[kept], target.values[kept]
        warnings.append(
            f"Using a random {len(kept):,} of the {rows:,} rows, to keep to the budget; "
            f"--budget {math.ceil(cells / CELLS_A_SECOND) + 10}s would use them all."
        )


def _columns(
    table: Table, target: str, options: Options
) -> tuple[list[Column], list[pd.Series], dict[str, str]]:
    """The columns to learn from, their values, and why each other one is dropped."""
    dropped = {_column(table, "--drop", typed): "as asked" for typed in options.drop}
    kinds = {_column(table, "--type", typed): kind for typed, kind in options.kinds().items()}
    if target in dropped or target in kinds:
        raise InputError(f"{quoted(target)} is the target, so --drop and --type cannot name it")
    columns, values = [], []
    for name in table.frame.columns.drop([target, *dropped]):
        try:
            column, cells = infer_column(table, name, kinds.get(name))
        except Useless as reason:
            dropped[name] = str(reason)
        else:
            columns.append(column)
            values.append(cells)
    if not columns:
        why = f"dropped {summary.reasons(dropped)}; --type COLUMN=number or =category keeps an id"
        raise InputError(
            f"{table.name} has no column to learn from: "
            + (why if dropped else "it has only one. If it should have more, give --separator")
        )
    return columns, values, dropped
