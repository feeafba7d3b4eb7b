"""`prepare`: from a table to encoded folds in a folder, and a summary of what it holds."""

import math
from pathlib import Path

import numpy as np

from trialyard import metrics
from trialyard.errors import TrialyardError
from trialyard.files import atomic_write
from trialyard.tables import drift, features, storage
from trialyard.tables.dataset import read_dataset
from trialyard.tables.options import Options
from trialyard.tables.prepared import PreparedTable, save_rows
from trialyard.tables.schema import ENCODERS, PLAN, Plan
from trialyard.tables.splits import Splits
from trialyard.tables.target import Target


def prepare(data: str | Path, folder: Path, options: Options, budget: float = math.inf) -> Plan:
    """Nothing is written to `folder` until the table has passed every check."""
    dataset = read_dataset(data, options, budget)
    schema, target, splits = dataset.schema, dataset.target, dataset.splits
    counts = np.ones(1)
    if target.classes:
        counts = np.bincount(target.values[np.concatenate(splits.folds[0])])
    schema.class_weights = metrics.class_weights(schema.metric, counts)
    trained = np.concatenate(splits.folds[0])
    schema.profile = drift.profile(schema.columns, [one.iloc[trained] for one in dataset.values])
    plan = Plan(
        dataset=dataset.name,
        table=schema,
        classes=target.classes,
        positive=target.positive,
        rows=len(target.values),
        folds=len(splits.folds),
        has_test=len(splits.test) > 0,
        seed=options.seed,
        direction=metrics.direction_of(schema.metric),
        lines=dataset.lines,
        warnings=dataset.warnings,
    )
    try:
        _write(folder, plan, features.blocks(schema.columns, dataset.values), target, splits)
    except OSError as error:
        raise TrialyardError(f"cannot write to {folder}: {error.strerror}") from None
    return plan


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
