"""The column to predict: its task, and its classes as the user wrote them."""

from dataclasses import dataclass

import numpy as np
import pandas as pd

from trialyard.errors import InputError
from trialyard.sheets import cell_text
from trialyard.sheets.cell_text import listed, quoted
from trialyard.sheets.dates import are_times, look_like_dates
from trialyard.sheets.table import Table
from trialyard.text import counted

MIN_ROWS, MAX_CLASSES = 10, 200
FEW = 10  # so many distinct whole numbers, or fewer, are taken for classes


@dataclass
class Target:
    values: np.ndarray  # class numbers, or the numbers to predict
    classes: list[str]
    note: str = ""  # why the task is what it is, where that may surprise

    @property
    def task(self) -> str:
        return "classification" if self.classes else "regression"

    @property
    def positive(self) -> int:
        """The rarest class, which is the one to find."""
        counts = np.bincount(self.values) if self.classes else np.ones(1)
        return len(counts) - 1 - int(counts[::-1].argmin())


def read_target(table: Table, name: str, task: str | None, warnings: list[str]) -> Target:
    """Also takes the rows that have no target out of the table."""
    _drop_rows(table, name, (table.texts(name, cell_text.NEVER_A_LABEL) == "").to_numpy(), warnings)
    values, invalid = table.numbers_and_invalid(name)
    note = ""
    if task is None:
        task, note = _detect(table, name, values, invalid)
    is_worded = not table.sample(name).str.contains("[0-9]").any()  # yes, no and unknown
    if task == "regression" or not (invalid.any() or is_worded or len(np.unique(values)) <= 2):
        if invalid.any():
            raise InputError(
                f"{table.where(name, invalid)} is not a number, which a regression needs; correct "
                "it, name it with --missing if it stands for a blank, or give --task classification"
            )
        _drop_rows(table, name, np.isnan(values), warnings)
        values = values[~np.isnan(values)]
    if task == "classification":
        return Target(*_classes(table, name, warnings), note)
    if values.min() == values.max():
        raise InputError(f"the target {quoted(name)} is {values[0]:g} in every row")
    return Target(values, [], note)


def _drop_rows(table: Table, name: str, blank: np.ndarray, warnings: list[str]) -> None:
    if blank.any():
        cells = table.frame[name][blank]
        spelt = sorted(set(cells.dropna().astype("str").str.strip()) - {""})
        hint = f" If {listed(spelt)} is a label, name it with --not-missing." if spelt else ""
        warnings.append(
            f"Left out {counted(len(cells), 'row')} with no {quoted(name)}, "
            f"first row {cells.index[0]}.{hint}"
        )
        table.frame = table.frame[~blank]
    if len(table.frame) < MIN_ROWS:
        raise InputError(
            f"{table.name} has {counted(len(table.frame), 'row')} with a value in {quoted(name)}; "
            f"at least {MIN_ROWS} are needed"
        )


def _detect(table: Table, name: str, values: np.ndarray, invalid: np.ndarray) -> tuple[str, str]:
    numbers = values[~np.isnan(values)]
    distinct = np.unique(numbers)
    if invalid.sum() >= len(numbers) or (invalid.any() and len(distinct) <= FEW):
        return "classification", ""
    if len(distinct) <= 2 or (len(distinct) <= FEW and are_times(table.sample(name))):
        return "classification", ""
    if (distinct % 1).any():
        return "regression", ""
    if len(distinct) <= min(FEW, len(numbers) / 3):
        return "classification", "It has few whole numbers; --task regression predicts an amount."
    few = len(distinct) <= min(MAX_CLASSES, len(numbers) / 10)
    return "regression", "If its numbers are labels, give --task classification." if few else ""


def _classes(table: Table, name: str, warnings: list[str]) -> tuple[np.ndarray, list[str]]:
    labels = table.texts(name, cell_text.NEVER_A_LABEL, cell_text.category)
    codes, keys = pd.factorize(labels, sort=True)
    counts = np.bincount(codes)
    if len(keys) == 1:
        raise InputError(f"the target {quoted(name)} is {quoted(keys[0])} in every row")
    if len(keys) > MAX_CLASSES or (counts > 1).sum() < max(2, len(keys) / 4):
        what = "dates" if look_like_dates(table.sample(name)).mean() > 0.5 else "distinct values"
        raise InputError(
            f"the target {quoted(name)} has {len(keys):,} {what} in {len(codes):,} rows; "
            f"a classification needs 2 to {MAX_CLASSES} classes that repeat. "
            "Check --target and --task"
        )
    cells = table.frame[name]
    spellings = pd.DataFrame({"code": codes, "text": cells.astype("str").str.strip().array})
    by_class = spellings.value_counts().reset_index().groupby("code")["text"].agg(list)
    for texts in by_class[by_class.str.len() > 1].iloc[:5]:
        table.notes.append(f"The labels {listed(texts)} are one class, {quoted(texts[0])}.")
    classes = [texts[0] for texts in by_class]
    if cells.dtype.kind == "f":  # whole numbers become floats in a column that has blanks
        classes = [label.removesuffix(".0") for label in classes]
    if keys.str.fullmatch(r"-?[0-9]+(\.[0-9]+)?").all():
        order = np.argsort(keys.astype(float))
        codes, counts = np.argsort(order)[codes], counts[order]
        classes = [classes[at] for at in order]
    if (rare := np.flatnonzero(counts < 5)).size:
        warnings.append(
            f"Fewer than 5 rows have the label {listed(classes[at] for at in rare)} (first row "
            f"{cells.index[np.isin(codes, rare).argmax()]}): too few to learn or to score."
        )
    return codes, classes
