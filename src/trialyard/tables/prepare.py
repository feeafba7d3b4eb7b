"""`prepare`: from a table to encoded folds in a folder, and a summary of what it holds."""

import math
from pathlib import Path

import numpy as np
import pandas as pd
from sklearn import datasets

from trialyard import metrics
from trialyard.errors import InputError, TrialyardError, suggest
from trialyard.files import atomic_write
from trialyard.sheets.cell_text import quoted
from trialyard.sheets.column import Column
from trialyard.sheets.reading import from_frame, read_table
from trialyard.sheets.table import Table
from trialyard.tables import features, storage, summary
from trialyard.tables.columns import Useless, infer_column, leaks_target
from trialyard.tables.options import Options, table_name
from trialyard.tables.prepared import PreparedTable, save_rows
from trialyard.tables.schema import ENCODERS, PLAN, Plan, Schema
from trialyard.tables.splits import Splits, split, stratified_order
from trialyard.tables.target import Target, read_target

CELLS_A_SECOND = 100_000  # of the budget: encoding them takes about a tenth of it
MOST_ENCODED = 200_000_000  # training rows times features, of four bytes each


def prepare(data: str | Path, folder: Path, options: Options, budget: float = math.inf) -> Plan:
    """Nothing is written to `folder` until the table has passed every check."""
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
    splits.folds = [(train[: MOST_ENCODED // width], held) for train, held in splits.folds]
    seen = target.values[np.concatenate(splits.folds[0])]
    counts = np.bincount(seen) if target.classes else np.ones(1)
    warnings += summary.imbalance(target, metric)
    schema = Schema(
        target=name,
        columns=columns,
        header=header,
        dropped=dropped,
        missing=list(options.spelling.missing),
        not_missing=list(options.spelling.not_missing),
        metric=metric,
        class_weights=metrics.class_weights(metric, counts),
        measured=summary.measurement(splits),
    )
    plan = Plan(
        dataset=table.name,
        table=schema,
        classes=target.classes,
        positive=len(counts) - 1 - int(counts[::-1].argmin()),
        rows=len(table.frame),
        folds=len(splits.folds),
        has_test=len(splits.test) > 0,
        seed=options.seed,
        direction=metrics.direction_of(metric),
        lines=[],
        warnings=warnings,
    )
    plan.lines = summary.describe(table, target, plan)
    try:
        _write(folder, plan, features.blocks(columns, values), target, splits)
    except OSError as error:
        raise TrialyardError(f"cannot write to {folder}: {error.strerror}") from None
    return plan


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


def _write(
    folder: Path, plan: Plan, parts: list[features.Block], target: Target, splits: Splits
) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    (folder / PLAN).unlink(missing_ok=True)  # so that a folder which has one is complete
    fitted, y = [], target.values
    for fold, (train, validation) in enumerate(splits.folds):
        encoders, inputs = features.fit_encoders(
            parts, train, y[train], bool(plan.classes), plan.seed
        )
        save_rows(folder, fold, "train", inputs, y[train])
        for name, rows in (("validation", validation), ("test", splits.test)):
            if len(rows):
                save_rows(folder, fold, name, features.encode(encoders, parts, rows), y[rows])
        fitted.append(encoders)
    storage.save(folder / ENCODERS, fitted)

    trained = y[np.unique(np.concatenate([train for train, _ in splits.folds]))]
    if plan.classes:
        guess = np.bincount(trained, minlength=len(plan.classes)) / len(trained)
    else:
        guess = np.array([np.median(trained) if plan.metric == "mae" else trained.mean()])
    table = PreparedTable(folder, plan)
    names = ["validation", "test"][: 1 + plan.has_test]
    plan.constant = table.scores({n: np.tile(guess, (len(table.actual(n)), 1)) for n in names})
    with atomic_write(folder / PLAN) as file:
        file.write(plan.model_dump_json(indent=1).encode())
