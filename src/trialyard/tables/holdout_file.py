"""The rows of `--test FILE`, read as the training file's were."""

import os
from dataclasses import dataclass

import numpy as np
import pandas as pd

from trialyard.core.errors import InputError
from trialyard.core.text import counted
from trialyard.data.sheets.cell_text import find_name, listed, quoted
from trialyard.data.sheets.column import Column
from trialyard.data.sheets.reading import read_table
from trialyard.data.sheets.table import Table
from trialyard.tables.copies import copy_numbers
from trialyard.tables.options import Options
from trialyard.tables.roles import GROUP, Roles, read_facts, time_numbers
from trialyard.tables.schema import Schema
from trialyard.tables.target import Target, drop_unscorable, known_targets

MIN_TESTED = 2


@dataclass
class HoldoutFile:
    name: str
    values: list[pd.Series]
    targets: np.ndarray
    facts: pd.DataFrame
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
    table = _open(path, schema, roles, options)
    table.target_notation = schema.target_notation
    name, warnings = roles.target, list[str]()
    drop_unscorable(table, name, target.classes, options.merge_labels, warnings)
    facts = read_facts(table, roles, warnings)
    require_tested(table, warnings)
    targets = known_targets(table, name, target.classes, options.merge_labels)
    for column, meaning in ((roles.group, "are independent"), (roles.weight, "weigh the same")):
        if column and column not in table.frame:
            warnings.append(f"There is no {quoted(column)}, so it is taken that rows {meaning}.")
    values = [pd.Series(table.values(column)) for column in schema.columns]
    notes, warnings = ([f"{table.name}: {one}" for one in said] for said in (table.notes, warnings))
    return HoldoutFile(table.name, values, targets, facts, notes, warnings)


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
    test.targets, test.facts = test.targets[is_new], test.facts[is_new]


def overlaps(test: HoldoutFile, facts: pd.DataFrame, roles: Roles) -> list[str]:
    """Warnings of what the test rows share with training's `facts`."""
    shared = {}
    if roles.group:
        groups = test.facts[GROUP]
        is_known = groups.isin(facts[GROUP].unique()) & (groups != "")
        shared[f"share their {quoted(roles.group)} with training rows"] = is_known.sum()
    if roles.time:
        trained, tested = np.split(time_numbers(pd.concat([facts, test.facts])), [len(facts)])
        shared["are no later than the last training row"] = (tested <= trained.max()).sum()
    return [
        f"{count:,} of the {len(test.targets):,} rows of {test.name} {what}, so the test score "
        "may be too high."
        for what, count in shared.items()
        if count
    ]


def _open(path: str, schema: Schema, roles: Roles, options: Options) -> Table:
    """With the training file's names for its columns."""
    columns = [*schema.columns, *roles.time]
    needed = list(dict.fromkeys([roles.target, *(column.name for column in columns)]))
    table = read_table(path, options.spelling, needed)
    width = table.frame.shape[1]
    if options.spelling.header_row == 0 and width != len(schema.header):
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
