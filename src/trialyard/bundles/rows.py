"""A table of numbers as a network's inputs, one input a row."""

import math
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from trialyard.bundles.manifest import Preprocessing
from trialyard.bundles.model import say
from trialyard.errors import InputError
from trialyard.tables.options import Spelling

if TYPE_CHECKING:
    import pandas as pd

    from trialyard.tables.table import Table

# "column1" is what the reader calls an unnamed first column, such as the index that pandas writes.
NOT_INPUTS = ("label", "target", "class", "y", "id", "index", "unnamed: 0", "column1")


def numbers_in(
    source: "Path | pd.DataFrame", steps: Preprocessing, spelling: Spelling
) -> np.ndarray:
    from trialyard.tables.reading import from_frame, read_table  # pandas, which images can spare

    if isinstance(source, Path):
        table = read_table(source, spelling, steps.columns or (), headerless=True)
    else:
        table = from_frame(source, "the DataFrame", spelling)
    for note in table.notes:
        say(note)
    if table.frame.empty:
        raise InputError(f"{table.name} has no rows")
    columns = _input_columns(table, steps)
    numbers = np.empty((len(table.frame), len(columns)), order="F")
    for place, column in enumerate(columns):
        numbers[:, place] = table.numbers(column)
        if (blank := np.isnan(numbers[:, place])).any():
            raise InputError(f"{table.where(column, blank)} is no number, and this model needs one")
    return numbers


def _input_columns(table: "Table", steps: Preprocessing) -> list[str]:
    """By name if the model knows names and the table has any of them, and else as they stand."""
    found = {name: table.find(name) for name in steps.columns or ()}
    if any(found.values()):
        if missing := [name for name, column in found.items() if not column]:
            raise InputError(f"{table.name} lacks the columns {', '.join(missing)}")
        return list(filter(None, found.values()))
    columns = list(table.frame.columns)
    has_header = columns != [f"column{place + 1}" for place in range(len(columns))]
    if not has_header:  # a spare separator makes a column with nothing in it
        columns = [name for name in columns if (table.frame[name] != "").any()]
    inputs = [name for name in columns if not (has_header and name.lower() in NOT_INPUTS)]
    widths = [math.prod(shape) for shape in (steps.decoded_shape, steps.shape) if shape]
    if len(columns) in widths:
        return columns
    if widths and len(inputs) not in widths:
        raise InputError(
            f"{table.name} has {len(columns):,} columns, and the model takes {widths[0]:,} numbers"
        )
    if left_out := [name for name in columns if name not in inputs]:
        say(f"Columns that are no inputs, and are left out: {', '.join(left_out)}")
    return inputs
