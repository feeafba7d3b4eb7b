"""A model's outputs for some data, beside that data's true values."""

import contextlib
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from trialyard.core.errors import InputError
from trialyard.data.sheets.column import Column
from trialyard.data.sheets.table import Table
from trialyard.tables.drift import Drift
from trialyard.tables.roles import (
    WEIGHT,
    Roles,
    find_column,
    group_numbers,
    read_facts,
    time_numbers,
)
from trialyard.tables.scoring import Sample
from trialyard.tables.target import drop_unscorable, known_targets

BLOCKS = 10  # stretches of time


class Columns(NamedTuple):
    """As the user typed them."""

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
    outputs: np.ndarray
    sample: Sample
    places: Any  # each one's row number, or its file's name
    warnings: list[str] = field(default_factory=list)
    files: dict[str, str] = field(default_factory=dict)  # each one's path, by its name
    hashes: np.ndarray | None = None  # of each one, as in the model's fingerprint
    drift: Drift | None = None
    weight: str | None = None  # the column that the sample's weights are from
    is_weighted_as_trained: bool = False  # whether that is training's, perhaps by another name


def evenly(actual: np.ndarray) -> Sample:
    """Of independent examples that count the same."""
    return Sample(actual, np.ones(len(actual)), np.arange(len(actual)))


def label_rows(
    table: Table,
    outputs: np.ndarray,
    target: str,
    columns: Columns,
    classes: list[str],
    time: Sequence[Column] = (),
) -> Labelled:
    """`outputs` are for all of the table's rows. Those that cannot be scored are taken out.

    Rows of one group, or else of one stretch of `time`, are not taken to be independent.
    """
    group, weight = (
        None if typed is None else find_column(table, flag, typed)
        for flag, typed in (("--group", columns.group), ("--weight", columns.weight))
    )
    rows, warnings = table.frame.index, list[str]()
    drop_unscorable(table, target, classes, None, warnings)
    facts = read_facts(table, Roles(target, group, weight, []), warnings)
    if facts.empty:
        raise InputError(" ".join([f"{table.name} has no row to score.", *warnings]))
    actual = known_targets(table, target, classes, None)
    clusters = group_numbers(facts)
    if time and not group:
        with contextlib.suppress(InputError):  # a time that the model does not read may be amiss
            times = read_facts(table, Roles(target, None, None, [*time], found_time=True), [])
            places = pd.Series(time_numbers(times)).rank(method="first").to_numpy(int) - 1
            clusters = places * BLOCKS // len(places)
    sample, kept = Sample(actual, facts[WEIGHT].to_numpy(), clusters), table.frame.index
    said = [*table.notes, *warnings]
    return Labelled(outputs[rows.get_indexer(kept)], sample, kept, said, weight=weight)
