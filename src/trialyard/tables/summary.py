"""The sentences that tell a user what was understood of a table."""

import numpy as np

from trialyard import metrics
from trialyard.core.objective import Objective
from trialyard.sheets.cell_text import listed, quoted
from trialyard.sheets.table import Table
from trialyard.tables.options import KINDS
from trialyard.tables.schema import Schema
from trialyard.tables.splits import Splits
from trialyard.tables.target import Target
from trialyard.text import counted

_HEADINGS = {"number": "Numbers", "category": "Categories", "date": "Dates", "text": "Text"}
_MOST_SHOWN = 10


def describe(table: Table, target: Target, schema: Schema) -> list[str]:
    size = f"{counted(len(target.values), 'row')}, {counted(len(schema.header), 'column')}"
    lines = [f"{table.name}: {size}.", *table.notes]
    lines.append(f"Target {quoted(schema.target)}: {_task(target)}. {target.note}".strip())
    for kind in KINDS:
        if names := [column.name for column in schema.columns if column.kind == kind]:
            lines.append(f"{_HEADINGS[kind]}: {listed(names, 30)}.")
    if schema.dropped:
        lines.append(f"Dropped: {reasons(schema.dropped)}.")
    finds = len(target.classes) == 2 and schema.metric in ("f1", "average-precision")
    of = f" of the class {quoted(target.classes[target.positive])}" if finds else ""
    better = Objective.to(metrics.direction_of(schema.metric)).better
    return [*lines, f"Metric: {schema.metric}{of}; {better} is better.", schema.measured]


def _task(target: Target) -> str:
    if not target.classes:
        return f"regression, from {target.values.min():g} to {target.values.max():g}"
    pairs = zip(target.classes, np.bincount(target.values), strict=True)
    shown = [f"{quoted(label)} ({count:,})" for label, count in pairs]
    more = ", ..." * (len(shown) > _MOST_SHOWN)
    return f"classification into {len(shown)} classes: {', '.join(shown[:_MOST_SHOWN])}{more}"


def reasons(dropped: dict[str, str]) -> str:
    return "; ".join(
        f"{listed((name for name in dropped if dropped[name] == reason), 100)} ({reason})"
        for reason in dict.fromkeys(dropped.values())
    )


def measurement(splits: Splits) -> str:
    train, validation = map(len, splits.folds[0])
    if len(splits.folds) == 1:
        how = f"Models train on up to {train:,} rows, and validate on {validation:,} others."
    else:
        how = (
            f"Validation is {len(splits.folds)}-fold cross-validation on {train + validation:,} "
            "rows: each is scored by the fold's model that never saw it, and predictions average "
            "the folds' models."
        )
    if len(splits.test):
        return f"{how} The test score is of {len(splits.test):,} rows that steer nothing."
    return f"{how} There are no test rows (see --test-share), so the best score is a little high."


def leak(column: str, target: str) -> str:
    return (
        f"The column {quoted(column)} alone all but gives {quoted(target)} away, which suggests a "
        f"leak. If it is not known at the time of a prediction, add --drop {quoted(column)}."
    )


def imbalance(target: Target, metric: str) -> list[str]:
    if metric != "accuracy":
        return []
    share = np.bincount(target.values).max() / len(target.values)
    advice = "--metric balanced-accuracy, f1 or roc-auc may serve better than accuracy"
    return [f"One class has {share:.0%} of the rows; {advice}."] if share >= 0.8 else []
