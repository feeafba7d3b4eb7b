"""Turn a user's table and flags into the rows to learn from, and their splits."""

import math
import os
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

import numpy as np
import pandas as pd

from trialyard.core import metrics
from trialyard.core.errors import InputError
from trialyard.core.text import counted
from trialyard.data.sheets.cell_text import find_name, listed, quoted
from trialyard.data.sheets.column import Column
from trialyard.data.sheets.reading import from_frame, read_table
from trialyard.data.sheets.table import Table
from trialyard.tables.encoder import estimate_width
from trialyard.tables.measures import check_scorer, cost_matrix, metric_with_costs
from trialyard.tables.options import Options, table_name
from trialyard.tables.prepare import summary
from trialyard.tables.prepare.columns import (
    GROUP,
    WEIGHT,
    Roles,
    UnusableColumn,
    find_column,
    find_roles,
    group_numbers,
    infer_column,
    read_row_metadata,
    time_numbers,
    with_detected,
)
from trialyard.tables.prepare.leakage import (
    find_dependence,
    find_leaks,
    follows_time,
    leak_warnings,
)
from trialyard.tables.prepare.splits import (
    FORWARD_FOLDS,
    Splits,
    Splitter,
    connected_groups,
    copy_numbers,
    subsample,
    time_blocks,
    validation_periods,
)
from trialyard.tables.prepare.target import (
    Target,
    drop_unlabelled,
    drop_unscorable,
    known_targets,
    read_target,
    refuse_undefined,
)
from trialyard.tables.schema import Schema

# For each second of the budget. Preparing them takes a sixth of it, or half for long texts.
CELLS_PER_SECOND, BYTES_PER_SECOND = 500_000, 1_600_000
CELLS_PER_ROW, CELLS_PER_TEXT = 25, 30  # that take as long as to split a row, and to encode a text
ROWS_PER_SECOND = 1000  # of the budget, in all of a trial's folds together
MAX_ROWS = 2_000_000  # in those, for memory's sake
MIN_VALIDATED = 1500  # rows, to choose an ensemble on
FEW_FITS = 0.75  # with time for fewer, a table gets the quickest models, and no refit


def affordable_fits(rows: int, width: int, budget: float) -> float:
    """Estimate how many models a trial has time for. `width` is about the features of a row."""
    return min(budget * ROWS_PER_SECOND / (1 + width / 100), MAX_ROWS) / rows


def fold_count(rows: int, fits: float) -> tuple[int, int]:
    """Return into how many folds to cut the rows, and how many of these to validate on.

    One part stands for a held-out tenth.
    """
    if fits >= 20:
        return 8, 8
    tenths = max(round(fits), math.ceil(10 * MIN_VALIDATED / rows))
    return (5, 5) if tenths >= 5 else (10, tenths) if tenths > 1 else (1, 1)


# Settles what a table's splits go by: its copies, and the groups and time that it has.

MAX_TIED = 10  # groups, by the copies of one row


@dataclass
class SplitPlanner:
    """Settles what the splits go by: the copies, groups and time of the rows outside a test file.

    `budget` is in seconds.
    """

    columns: list[Column]
    values: list[pd.Series]
    target: Target
    options: Options
    budget: float

    @cached_property
    def copies(self) -> np.ndarray:
        return copy_numbers(self.columns, self.values, self.target.values)

    @cached_property
    def originals(self) -> np.ndarray:
        """The rows that are examined, since copies would make any column look telling."""
        return np.unique(self.copies, return_index=True)[1]

    def find_roles(
        self,
        table: Table,
        roles: Roles,
        metadata: pd.DataFrame,
        ids: dict[str, pd.Series],
        warnings: list[str],
    ) -> tuple[Roles, pd.DataFrame]:
        """Add the group and the time that the table has, as far as they leave rows to score."""
        if roles.time or self.options.split:
            return roles, metadata
        ids = {name: cells.iloc[self.originals] for name, cells in ids.items()}
        groups = group_numbers(metadata)[self.originals] if roles.group else None
        values, target = self._sample()
        group, time = find_dependence(self.columns, values, ids, target, groups, self.options.seed)
        for some in dict.fromkeys([(group, time), (group, ()), (None, time)]):
            if any(some):
                found = with_detected(table, roles, *some)
                found_facts = read_row_metadata(table, found, [])
                if self.split(found, found_facts)[1]:
                    return found, found_facts
                warnings.append(summary.unsplittable_warning(found))
        return roles, metadata

    def split(self, roles: Roles, metadata: pd.DataFrame) -> tuple[Splits, bool]:
        """Split the rows, and say whether the validation rows can tell models apart."""
        times = time_numbers(metadata) if roles.time else None
        # Copies have one time, so a split in time needs to know only of groups.
        units = None if roles.time and not roles.group else self._units(roles, metadata)
        splitter = Splitter(self.target, self.options.seed, units, times)
        tested = 0 if self.options.test else splitter.test_size(self.options.test_share)
        width = estimate_width(self.columns, len(self.target.classes))
        fits = affordable_fits(len(metadata) - tested, width, self.budget)
        count, used = fold_count(len(metadata) - tested, fits)
        if roles.time:  # one period alone hardly shows how scores vary from period to period
            count = used = FORWARD_FOLDS if len(metadata) * FORWARD_FOLDS <= MAX_ROWS else 1
        splits = splitter.split(count, tested)
        if splitter.can_score(fewer := replace(splits, folds=splits.folds[:used])) and count > used:
            splits = fewer
        splits.is_short_of_time = fits < FEW_FITS
        # Where each row trains most of the folds' models, one more model gains nothing.
        leaves_rows_out = len(splits.test) or len(splits.folds) < max(count, 2)
        if leaves_rows_out and not roles.time and not splits.is_short_of_time:
            splits.refit = splitter.all_rows()
        return splits, splitter.can_score(splits)

    def clusters(self, roles: Roles, metadata: pd.DataFrame, splits: Splits) -> np.ndarray:
        """Number the rows that are not independent. `metadata` may end with a test file's rows."""
        if roles.time and not roles.group:
            return time_blocks(time_numbers(metadata), splits)
        return self._units(roles, metadata)

    def leaks(self, roles: Roles, metadata: pd.DataFrame) -> dict[str, str]:
        """Find the leaks. The split takes care of what the group and the time give away."""
        found = find_leaks(self.columns, *self._sample(), roles.target, self.options.seed)
        honest = {roles.group, *(part.name for part in roles.time)}
        if found and roles.time:
            times, pairs = time_numbers(metadata), zip(self.columns, self.values, strict=True)
            honest |= {one.name for one, x in pairs if one.name in found and follows_time(x, times)}
        return {name: how for name, how in found.items() if name not in honest}

    def _sample(self) -> tuple[list[pd.Series], Target]:
        target = replace(self.target, values=self.target.values[self.originals])
        return [cells.iloc[self.originals] for cells in self.values], target

    def _units(self, roles: Roles, metadata: pd.DataFrame) -> np.ndarray:
        """Number the sets of rows that no split divides."""
        copies = np.r_[
            self.copies, len(self.originals) + np.arange(len(metadata) - len(self.copies))
        ]
        if not roles.group:
            return copies
        groups = group_numbers(metadata)
        # A row that many groups have is just a common one, and would tie them all together.
        is_common = pd.Series(groups).groupby(copies).transform("nunique").to_numpy() > MAX_TIED
        own = np.where(is_common, len(copies) + np.arange(len(copies)), copies)
        return connected_groups(groups, pd.factorize(own)[0])


# The rows of `--test FILE`, read as the training file's were.

MIN_TESTED = 2


@dataclass
class HoldoutFile:
    """The rows of `--test FILE`."""

    name: str
    values: list[pd.Series]
    targets: np.ndarray
    metadata: pd.DataFrame
    notes: list[str]
    warnings: list[str]


def check_test_file(data: str, test: str | None) -> None:
    if test is None:
        return
    path = os.path.expanduser(test)
    if not os.path.exists(path) or os.path.isdir(path):
        raise InputError(f"--test {test!r} is not a file")
    if os.path.realpath(path) == os.path.realpath(os.path.expanduser(data)):
        raise InputError(f"--test {test!r} is the training file; a test needs other rows")


def require_tested(table: Table, warnings: list[str]) -> None:
    if len(table.frame) < MIN_TESTED:
        found = f"--test {table.name} has {counted(len(table.frame), 'row')} to score"
        raise InputError(" ".join([f"{found}; at least {MIN_TESTED} are needed.", *warnings]))


def read_holdout_file(
    path: str, schema: Schema, roles: Roles, target: Target, options: Options
) -> HoldoutFile:
    table = _read_test_table(path, schema, roles, options)
    table.target_notation = schema.target_notation
    name, warnings = roles.target, list[str]()
    drop_unscorable(table, name, target.classes, options.merge_labels, warnings)
    metadata = read_row_metadata(table, roles, warnings)
    require_tested(table, warnings)
    targets = known_targets(table, name, target.classes, options.merge_labels)
    refuse_undefined(table, name, targets, schema.metric)
    for column, meaning in ((roles.group, "are independent"), (roles.weight, "weigh the same")):
        if column and column not in table.frame:
            warnings.append(f"There is no {quoted(column)}, so it is taken that rows {meaning}.")
    values = [pd.Series(table.values(column)) for column in schema.columns]
    notes, warnings = ([f"{table.name}: {one}" for one in said] for said in (table.notes, warnings))
    return HoldoutFile(table.name, values, targets, metadata, notes, warnings)


def leave_out_copies(
    test: HoldoutFile, columns: list[Column], values: list[pd.Series], targets: np.ndarray
) -> None:
    """Take the copies of training's `values` out of the test rows."""
    both = [pd.concat(pair, ignore_index=True) for pair in zip(values, test.values, strict=True)]
    numbers = copy_numbers(columns, both, np.r_[targets, test.targets])
    is_new = ~np.isin(numbers[len(targets) :], numbers[: len(targets)])
    if is_new.all():
        return
    copies = f"{np.count_nonzero(~is_new):,} of the {len(is_new):,} rows"
    if is_new.sum() < MIN_TESTED:
        raise InputError(
            f"--test {test.name}: {copies} are copies of training rows; a test needs other rows"
        )
    test.warnings.append(f"{test.name}: Left out {copies}, which are copies of training rows.")
    test.values = [cells[is_new] for cells in test.values]
    test.targets, test.metadata = test.targets[is_new], test.metadata[is_new]


def overlap_warnings(test: HoldoutFile, metadata: pd.DataFrame, roles: Roles) -> list[str]:
    """Warn of the groups and times that the test rows share with training."""
    shared = {}
    if roles.group:
        groups = test.metadata[GROUP]
        is_known = groups.isin(metadata[GROUP].unique()) & (groups != "")
        shared[f"share their {quoted(roles.group)} with training rows"] = is_known.sum()
    if roles.time:
        trained, tested = np.split(
            time_numbers(pd.concat([metadata, test.metadata])), [len(metadata)]
        )
        shared["are no later than the last training row"] = (tested <= trained.max()).sum()
    return [
        f"{count:,} of the {len(test.targets):,} rows of {test.name} {what}, so the test score "
        "may be too high."
        for what, count in shared.items()
        if count
    ]


def _read_test_table(path: str, schema: Schema, roles: Roles, options: Options) -> Table:
    """Read the test file, with the training file's names for its columns."""
    columns = [*schema.columns, *roles.time]
    needed = list(dict.fromkeys([roles.target, *(column.name for column in columns)]))
    table = read_table(path, options.dialect, needed)
    width = table.frame.shape[1]
    if options.dialect.header_row == 0 and width != len(schema.header):
        raise InputError(
            f"--test {table.name} has {width} columns without names, "
            f"and the training file has {len(schema.header)}"
        )
    others = [name for name in table.frame.columns if name not in schema.header]
    absent = [name for name in schema.header if name not in table.frame]
    table.frame = table.frame.rename(columns={find_name(name, others): name for name in absent})
    if lacking := [name for name in needed if name not in table.frame]:
        hint = "; trialyard predict takes rows without a target" * (roles.target in lacking)
        raise InputError(
            f"--test {table.name} lacks the column{'s' * (len(lacking) > 1)} "
            f"{listed(lacking)}{hint}"
        )
    return table


# From a user's table and flags to the rows to learn from, and how they are split.

MIN_KEPT, MIN_OF_CLASS = 5_000, 20  # rows, of a table that is too large for its budget
SHORT_CELL = 24  # bytes in memory; a column of longer cells is timed as text
ENCODERS_IN_TIME = 4  # how many times over the rows are encoded, by all models together


@dataclass
class Dataset:
    """A table that is ready to encode. Each array has an entry for every row, the test rows too."""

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
    scorer: str | None = None  # as in the options


def read_dataset(
    data: str | Path, options: Options, budget: float = math.inf, encoders: int = 1
) -> Dataset:
    """Read, check and split a table. In `budget` seconds, its rows are encoded `encoders` times."""
    metric = metrics.known_metric(options.metric)
    if metric == metrics.COST and not options.cost:
        raise InputError("--metric cost needs the prices of the mistakes; give them with --cost")
    check_test_file(str(data), options.test)
    table = _read_training_table(str(data), options)
    warnings: list[str] = []
    roles = find_roles(table, options)
    drop_unlabelled(table, roles.target, warnings)
    metadata = read_row_metadata(table, roles, warnings)
    task = options.task or metrics.task_of(metric)
    target = read_target(table, roles.target, task, options.merge_labels, warnings)
    costs = cost_matrix(options.cost, target.classes) if options.cost else []
    metric = metrics.metric_for(target.task, metric_with_costs(metric) if costs else metric)
    metric = metrics.SCORER if options.scorer else metric
    refuse_undefined(table, roles.target, target.values, metric)
    _fit_to_budget(table, target, encoders * _seconds_for(table), budget, options.seed, warnings)
    metadata = metadata.loc[table.frame.index]
    columns, values, dropped, ids = _infer_columns(table, roles, options)
    planner = SplitPlanner(columns, values, target, options, budget)
    roles, metadata = planner.find_roles(table, roles, metadata, ids, warnings)
    # In time, each model weighs the words anew, so there may be time for fewer rows after all.
    is_slower = encoders == 1 and roles.time and any(one.kind == "text" for one in columns)
    if is_slower and len(metadata) > MIN_KEPT and _seconds_for(table) * ENCODERS_IN_TIME > budget:
        return read_dataset(data, options, budget, ENCODERS_IN_TIME)
    if ids.keys() & {part.name for part in roles.time}:  # a time is no id, and stays a feature
        columns, values, dropped, _ = _infer_columns(table, roles, options)
    splits, can_score = planner.split(roles, metadata)
    if not can_score:
        raise InputError(summary.unscorable_error(splits, target, roles))

    for column in columns:
        column.names_groups = column.name == roles.group
    schema = Schema(
        target=roles.target,
        target_notation=target.notation,
        columns=columns,
        header=list(table.frame.columns),
        dropped=dropped,
        missing=list(options.dialect.missing),
        not_missing=list(options.dialect.not_missing),
        metric=metric,
        costs=costs,
        measured="",
    )
    test = read_holdout_file(options.test, schema, roles, target, options) if options.test else None
    leaks = planner.leaks(roles, metadata)
    warnings += summary.detected_split_warnings(roles) + leak_warnings(leaks)
    warnings += summary.pinned_class_warnings(splits, target, roles) + summary.imbalance_warnings(
        target, metric
    )
    warnings += summary.weight_warnings(target, roles, metadata[WEIGHT].to_numpy())
    if options.scorer:
        check_scorer(options.scorer, target.classes, target.values, metadata[WEIGHT].to_numpy())
    if test:
        leave_out_copies(test, columns, values, target.values)
        splits.test = len(metadata) + np.arange(len(test.metadata))
        table.notes += test.notes
        warnings += test.warnings + overlap_warnings(test, metadata, roles)
    copied = len(planner.copies) - len(planner.originals)
    schema.measured = summary.describe_validation(
        splits, roles, copied, test.name if test else None
    )
    lines = summary.describe(table, target, schema)

    weights = _weights(metadata, test)
    if test:
        values = [
            pd.concat(pair, ignore_index=True) for pair in zip(values, test.values, strict=True)
        ]
        target = replace(target, values=np.r_[target.values, test.targets])
        metadata = pd.concat([metadata, test.metadata])
    clusters = planner.clusters(roles, metadata, splits)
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
        times=[metadata[f"time{at}"].to_numpy() for at in range(len(roles.time))],
        stretches=validation_periods(time_numbers(metadata), splits)
        if roles.time
        else np.zeros(0, int),
        leaks=list(leaks),
        scorer=options.scorer,
    )


def _weights(metadata: pd.DataFrame, test: HoldoutFile | None) -> np.ndarray:
    """Scale each file's weights to a mean of 1, so that their unit does not change any penalty."""
    files = [metadata[WEIGHT], *([test.metadata[WEIGHT]] if test else [])]
    return np.concatenate([weights / weights.mean() for weights in files])


def _read_training_table(data: str, options: Options) -> Table:
    if (name := table_name(data)) is None:
        return read_table(data, options.dialect, [options.target] if options.target else [])
    from sklearn import datasets

    unscaled = {"scaled": False} if name == "diabetes" else {}
    bunch = getattr(datasets, f"load_{name.replace('-', '_')}")(as_frame=True, **unscaled)
    frame = bunch.frame
    if "target_names" in bunch:
        frame["target"] = bunch.target_names[bunch.target]
    return from_frame(frame, name, options.dialect)


def _seconds_for(table: Table) -> float:
    """Return the budget that all rows of the table need."""
    rows, sizes = len(table.frame), table.frame.memory_usage(index=False).to_numpy()
    is_text = sizes > SHORT_CELL * rows
    cells = rows * (len(sizes) + CELLS_PER_ROW + CELLS_PER_TEXT * is_text.sum())
    return cells / CELLS_PER_SECOND + sizes[is_text].sum() / BYTES_PER_SECOND


def _fit_to_budget(
    table: Table, target: Target, needed: float, budget: float, seed: int, warnings: list[str]
) -> None:
    rows = len(table.frame)
    most = max(rows * budget / needed, MIN_KEPT)
    if rows > most:
        kept = subsample(target, int(most), MIN_OF_CLASS, seed)
        table.frame, target.values = table.frame.iloc[kept], target.values[kept]
        # Some of the budget is spent by now, so only what it lacks is known.
        warnings.append(
            f"Using a random {len(kept):,} of the {rows:,} rows, to keep to the budget; "
            f"add {math.ceil(needed - budget) + 5}s to --budget to use them all."
        )


def _infer_columns(
    table: Table, roles: Roles, options: Options
) -> tuple[list[Column], list[pd.Series], dict[str, str], dict[str, pd.Series]]:
    """Return the features, their values, why each other column is dropped, and the ids."""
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
        except UnusableColumn as unusable:
            dropped[name] = str(unusable)
            ids |= {} if unusable.ids is None else {name: unusable.ids}
        else:
            columns.append(column)
            values.append(cells)
    if not columns:
        why = (
            f"dropped {summary.describe_dropped(dropped)}; "
            "--type COLUMN=number or =category keeps an id"
        )
        raise InputError(
            f"{table.name} has no column to learn from: "
            + (why if dropped else "it has only one. If it should have more, give --separator")
        )
    return columns, values, dropped, ids
