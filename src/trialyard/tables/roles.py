"""The columns that `--group`, `--time` and `--weight` name, and what they say of each row."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd

from trialyard.core.errors import InputError, suggest
from trialyard.data.sheets import cell_text
from trialyard.data.sheets.cell_text import quoted
from trialyard.data.sheets.column import Column
from trialyard.data.sheets.dates import PERIOD
from trialyard.data.sheets.table import Table
from trialyard.tables.columns import Useless, infer_column
from trialyard.tables.options import Options
from trialyard.tables.target import drop_rows

GROUP, WEIGHT = "group", "weight"  # in a frame of facts; its other columns are the time's parts


@dataclass
class Roles:
    target: str
    group: str | None
    weight: str | None
    time: list[Column]  # the coarsest first
    found_group: bool = False  # whether the table showed it, and no flag
    found_time: bool = False

    @property
    def time_name(self) -> str:
        return ",".join(column.name for column in self.time)


def find_column(table: Table, flag: str, typed: str) -> str:
    if (name := table.find(typed)) is None:
        known = [name if name.isprintable() else quoted(name) for name in table.frame.columns]
        raise InputError(
            f"{flag} {quoted(typed)} is not a column of {table.name}; {suggest(typed, known)[:600]}"
        )
    return name


def find_roles(table: Table, options: Options) -> Roles:
    group, weight = (
        None if typed is None else find_column(table, flag, typed)
        for flag, typed in (("--group", options.group), ("--weight", options.weight))
    )
    times = []
    if options.time is not None:
        parts = [options.time] if table.find(options.time) else options.time.split(",")
        times = list(dict.fromkeys(find_column(table, "--time", part) for part in parts))
    if options.target:
        target = find_column(table, "--target", options.target)
    else:
        taken = (group, weight, table.subject, *times)
        free = [name for name in table.frame.columns if name not in taken]
        target = (free or table.frame.columns)[-1]
        which = "last column" if target == table.frame.columns[-1] else "last other column"
        table.notes.append(f"No --target was given, so it is the {which}, {quoted(target)}.")
    flags: dict[str, list[Any]] = {"--target": [target], "--weight": [weight]}
    flags |= {"--group": [group], "--time": times}
    for flag, name in (("--target", target), ("--weight", weight)):
        if name and (others := [f for f in flags if f != flag and name in flags[f]]):
            raise InputError(f"{flag} and {others[0]} cannot both be {quoted(name)}")
    kinds = {find_column(table, "--type", typed): kind for typed, kind in options.kinds().items()}
    time = [column for name in times if (column := _time_column(table, name, kinds.get(name)))]
    if times and not time:
        raise InputError(f"--time {quoted(options.time)} is the same in every row of {table.name}")
    return Roles(target, group, weight, time)


def with_found(table: Table, roles: Roles, group: str | None, times: Sequence[str]) -> Roles:
    """Add the group and the time that the table turned out to have."""
    time = [column for name in times if (column := _time_column(table, name, None))]
    found: dict[str, Any] = {"found_group": group is not None, "found_time": bool(time)}
    return replace(roles, group=group or roles.group, time=time or roles.time, **found)


def read_facts(table: Table, roles: Roles, warnings: list[str]) -> pd.DataFrame:
    """Each row's group, weight and time. Rows of no weight or time are taken out of the table."""
    facts = pd.DataFrame({GROUP: "", WEIGHT: 1.0}, table.frame.index)
    if roles.group and roles.group in table.frame:
        facts[GROUP] = table.texts(roles.group, cell_text.NEVER_A_LABEL, cell_text.category).array
    if roles.weight and roles.weight in table.frame:
        facts[WEIGHT] = weights = table.numbers(roles.weight)
        if (invalid := ~(weights >= 0)).any():
            where = table.where(roles.weight, invalid)
            raise InputError(f"{where} is no weight; --weight needs a number of 0 or more")
    for at, column in enumerate(roles.time):
        facts[f"time{at}"] = table.values(column)
    if roles.found_time:  # nobody asked for a time, so a row without one counts as the earliest
        facts = facts.fillna(-np.inf)
    is_untimed = facts.isna().any(axis="columns").to_numpy()
    drop_rows(table, is_untimed, f"no {quoted(roles.time_name)}", warnings)
    is_weightless = facts[WEIGHT].to_numpy()[~is_untimed] == 0
    drop_rows(table, is_weightless, f"a {quoted(roles.weight)} of 0", warnings)
    return facts.loc[table.frame.index]


def group_numbers(facts: pd.DataFrame) -> np.ndarray:
    """A row with no group is a group of its own."""
    numbers = pd.factorize(facts[GROUP].mask(facts[GROUP] == ""))[0]
    return np.where(numbers < 0, numbers.max() + np.cumsum(numbers < 0), numbers)


def time_numbers(facts: pd.DataFrame) -> np.ndarray:
    """Each row's place among the distinct times."""
    parts = [name for name in facts if name not in (GROUP, WEIGHT)]
    return facts.groupby(parts).ngroup().to_numpy()


def _time_column(table: Table, name: str, kind: str | None) -> Column | None:
    """None for a constant part of a time, such as the year of one year's rows."""
    try:
        column, _ = infer_column(table, name, kind if kind == "date" else None, is_time=True)
    except Useless:
        return None
    if column.has_numbers:
        return column
    sample = table.sample(name)
    if not sample.str.fullmatch(PERIOD).all():
        raise InputError(
            f"--time needs dates, numbers or periods like 2024-Q1, and {quoted(name)} holds "
            f"{quoted(sample[~sample.str.fullmatch(PERIOD)].iloc[0])}"
        )
    return _time_column(table, name, "date")
