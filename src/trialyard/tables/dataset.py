"""From a user's table and flags to the rows to learn from, and how they are split."""

import math
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import pandas as pd

from trialyard.core import metrics
from trialyard.core.errors import InputError
from trialyard.data.sheets.cell_text import quoted
from trialyard.data.sheets.column import Column
from trialyard.data.sheets.reading import from_frame, read_table
from trialyard.data.sheets.table import Table
from trialyard.tables import effort, summary
from trialyard.tables.columns import Useless, infer_column
from trialyard.tables.division import Divider
from trialyard.tables.holdout_file import (
    HoldoutFile,
    check_test_file,
    leave_out_copies,
    overlaps,
    read_holdout_file,
)
from trialyard.tables.leaks import leak_warnings
from trialyard.tables.options import Options, table_name
from trialyard.tables.roles import (
    WEIGHT,
    Roles,
    find_column,
    find_roles,
    read_facts,
    time_numbers,
)
from trialyard.tables.schema import Schema
from trialyard.tables.splits import (
    Splits,
    stretches,
    subsample,
)
from trialyard.tables.target import Target, drop_unlabelled, read_target

FEWEST_KEPT, FEWEST_OF_CLASS = 5_000, 20  # rows, of a table that is too large for its budget
ENCODERS_IN_TIME = 4  # how many times over the rows are encoded, by all models together


@dataclass
class Dataset:
    """Each array has an entry for every row, the test rows too."""

    name: str
    schema: Schema
    values: list[pd.Series]  # of each of the schema's columns
    target: Target
    weights: np.ndarray  # of the rows, all above 0, with a mean of 1
    clusters: np.ndarray  # rows that are not independent of each other share a number
    splits: Splits
    lines: list[str]  # what was understood
    warnings: list[str]
    roles: Roles
    times: list[np.ndarray]  # of each of the time's columns
    stretches: np.ndarray  # in time, of the validation rows
    leaks: list[str]  # columns that nearly decide the target


def read_dataset(
    data: str | Path, options: Options, budget: float = math.inf, encoders: int = 1
) -> Dataset:
    """`budget` is the seconds that are left, in which the rows are encoded `encoders` times."""
    metric = metrics.known_metric(options.metric)
    check_test_file(str(data), options.test)
    table = _open(str(data), options)
    warnings: list[str] = []
    roles = find_roles(table, options)
    drop_unlabelled(table, roles.target, warnings)
    facts = read_facts(table, roles, warnings)
    task = options.task or metrics.task_of(metric)
    target = read_target(table, roles.target, task, options.merge_labels, warnings)
    metric = metrics.metric_for(target.task, metric)
    _fit_to_budget(table, target, encoders * _seconds_for(table), budget, options.seed, warnings)
    facts = facts.loc[table.frame.index]
    columns, values, dropped, ids = _columns(table, roles, options)
    divider = Divider(columns, values, target, options, budget)
    roles, facts = divider.find_roles(table, roles, facts, ids, warnings)
    # In time, each model weighs the words anew, so there may be time for fewer rows after all.
    is_slower = encoders == 1 and roles.time and any(one.kind == "text" for one in columns)
    if is_slower and len(facts) > FEWEST_KEPT and _seconds_for(table) * ENCODERS_IN_TIME > budget:
        return read_dataset(data, options, budget, ENCODERS_IN_TIME)
    if ids.keys() & {part.name for part in roles.time}:  # a time is no id, and stays a feature
        columns, values, dropped, _ = _columns(table, roles, options)
    splits, can_score = divider.split(roles, facts)
    if not can_score:
        raise InputError(summary.unscorable(splits, target, roles))

    for column in columns:
        column.names_groups = column.name == roles.group
    schema = Schema(
        target=roles.target,
        target_notation=target.notation,
        columns=columns,
        header=list(table.frame.columns),
        dropped=dropped,
        missing=list(options.spelling.missing),
        not_missing=list(options.spelling.not_missing),
        metric=metric,
        measured="",
    )
    test = read_holdout_file(options.test, schema, roles, target, options) if options.test else None
    leaks = divider.leaks(roles, facts)
    warnings += summary.findings(roles) + leak_warnings(leaks)
    warnings += summary.pinned(splits, target, roles) + summary.imbalance(target, metric)
    warnings += summary.reweighting(target, roles, facts[WEIGHT].to_numpy())
    if test:
        leave_out_copies(test, columns, values, target.values)
        splits.test = len(facts) + np.arange(len(test.facts))
        table.notes += test.notes
        warnings += test.warnings + overlaps(test, facts, roles)
    copied = len(divider.copies) - len(divider.originals)
    schema.measured = summary.measurement(splits, roles, copied, test.name if test else None)
    lines = summary.describe(table, target, schema)

    weights = _weights(facts, test)
    if test:
        values = [
            pd.concat(pair, ignore_index=True) for pair in zip(values, test.values, strict=True)
        ]
        target = replace(target, values=np.r_[target.values, test.targets])
        facts = pd.concat([facts, test.facts])
    clusters = divider.clusters(roles, facts, splits)
    return Dataset(
        name=table.name,
        schema=schema,
        values=values,
        target=target,
        weights=weights,
        clusters=clusters,
        splits=splits,
        lines=lines,
        warnings=warnings,
        roles=roles,
        times=[facts[f"time{at}"].to_numpy() for at in range(len(roles.time))],
        stretches=stretches(time_numbers(facts), splits) if roles.time else np.zeros(0, int),
        leaks=list(leaks),
    )


def _weights(facts: pd.DataFrame, test: HoldoutFile | None) -> np.ndarray:
    """Each file's are scaled apart, so that their unit does not change how models regularize."""
    files = [facts[WEIGHT], *([test.facts[WEIGHT]] if test else [])]
    return np.concatenate([weights / weights.mean() for weights in files])


def _open(data: str, options: Options) -> Table:
    if (name := table_name(data)) is None:
        return read_table(data, options.spelling, [options.target] if options.target else [])
    from sklearn import datasets

    unscaled = {"scaled": False} if name == "diabetes" else {}
    bunch = getattr(datasets, f"load_{name.replace('-', '_')}")(as_frame=True, **unscaled)
    frame = bunch.frame
    if "target_names" in bunch:
        frame["target"] = bunch.target_names[bunch.target]
    return from_frame(frame, name, options.spelling)


def _seconds_for(table: Table) -> float:
    """The budget that all rows of the table need."""
    cells = max(table.frame.size, table.frame.memory_usage().sum() / 16)  # long texts count more
    return cells / effort.CELLS_A_SECOND


def _fit_to_budget(
    table: Table, target: Target, needed: float, budget: float, seed: int, warnings: list[str]
) -> None:
    rows = len(table.frame)
    most = max(rows * budget / needed, FEWEST_KEPT)
    if rows > most:
        kept = subsample(target, int(most), FEWEST_OF_CLASS, seed)
        table.frame, target.values = table.frame.iloc[kept], target.values[kept]
        # Some of the budget is spent by now, so only what it lacks is known.
        warnings.append(
            f"Using a random {len(kept):,} of the {rows:,} rows, to keep to the budget; "
            f"add {math.ceil(needed - budget) + 5}s to --budget to use them all."
        )


def _columns(
    table: Table, roles: Roles, options: Options
) -> tuple[list[Column], list[pd.Series], dict[str, str], dict[str, pd.Series]]:
    """The columns to learn from, their values, why each other one is dropped, and dropped ids."""
    dropped = {find_column(table, "--drop", typed): "as asked" for typed in options.drop}
    kinds = {find_column(table, "--type", typed): kind for typed, kind in options.kinds().items()}
    if roles.target in dropped or roles.target in kinds:
        raise InputError(
            f"{quoted(roles.target)} is the target, so --drop and --type cannot name it"
        )
    kinds = {part.name: part.kind for part in roles.time if part.kind == "date"} | kinds
    group = None if roles.found_group else roles.group  # one that was found stays a feature
    for name, role in ((group, "group"), (roles.weight, "weight")):
        if name in kinds:
            raise InputError(f"{quoted(name)} is the {role}, not a feature, so it takes no --type")
        dropped |= {name: f"the {role}"} if name else {}
    times = [part.name for part in roles.time]
    columns, values, ids = [], [], dict[str, pd.Series]()
    for name in table.frame.columns.drop([roles.target, *dropped]):
        try:
            column, cells = infer_column(table, name, kinds.get(name), is_time=name in times)
        except Useless as useless:
            dropped[name] = str(useless)
            ids |= {} if useless.ids is None else {name: useless.ids}
        else:
            columns.append(column)
            values.append(cells)
    if not columns:
        why = f"dropped {summary.reasons(dropped)}; --type COLUMN=number or =category keeps an id"
        raise InputError(
            f"{table.name} has no column to learn from: "
            + (why if dropped else "it has only one. If it should have more, give --separator")
        )
    return columns, values, dropped, ids
