"""The column to predict: its task, and its classes as the user wrote them."""

from dataclasses import dataclass

import numpy as np

from trialyard.core.errors import InputError
from trialyard.core.text import counted
from trialyard.data.sheets import cell_text
from trialyard.data.sheets.cell_text import listed, quoted
from trialyard.data.sheets.clocks import are_times
from trialyard.data.sheets.column import Notation
from trialyard.data.sheets.dates import look_like_dates
from trialyard.data.sheets.table import Table
from trialyard.tables.labels import TOO_FEW, class_numbers, read_labels

MIN_ROWS, MAX_CLASSES = 10, 200
FEW = 10  # so many distinct whole numbers, or fewer, are taken for classes


@dataclass
class Target:
    values: np.ndarray  # class numbers, or the numbers to predict
    classes: list[str]
    note: str = ""  # why the task is what it is, where that may surprise
    positive: int = -1  # the class to find; by default the rarest
    notation: Notation | None = None  # of a regression's numbers

    def __post_init__(self) -> None:
        if self.positive < 0:
            counts = np.bincount(self.values) if self.classes else np.ones(1)
            self.positive = len(counts) - 1 - int(counts[::-1].argmin())

    @property
    def task(self) -> str:
        return "classification" if self.classes else "regression"


def read_target(
    table: Table,
    name: str,
    task: str | None,
    merge: bool | None,
    warnings: list[str],
    most_classes: int = MAX_CLASSES,
) -> Target:
    """Of a table after `drop_unlabelled`. Rows whose number is a blank are taken out too."""
    _require_rows(table, name, warnings)
    reading = table.read_numbers(name)
    values, invalid, note = reading.values, reading.invalid, ""
    if task is None:
        task, note = _detect(table, name, values, invalid)
    is_worded = not table.sample(name).str.contains("[0-9]").any()  # yes, no and unknown
    if task == "regression" or not (invalid.any() or is_worded or len(np.unique(values)) <= 2):
        if invalid.any():
            raise InputError(
                f"{table.where(name, invalid)} is not a number, which a regression needs; correct "
                "it, name it with --missing if it stands for a blank, or give --task classification"
            )
        if task == "regression":
            table.accept(name, reading)
        _drop_blank(table, name, np.isnan(values), warnings)
        _require_rows(table, name, warnings)
        values = values[~np.isnan(values)]
    if task == "classification":
        return Target(*_classes(table, name, merge, warnings, most_classes), note)
    if values.min() == values.max():
        raise InputError(f"the target {quoted(name)} is {values[0]:g} in every row")
    return Target(values, [], note, notation=reading.notation)


def drop_unscorable(
    table: Table, name: str, classes: list[str], merge: bool | None, warnings: list[str]
) -> None:
    """Of new rows for a trained model: those without a target, or with a label that it lacks."""
    drop_unlabelled(table, name, warnings)
    values = known_targets(table, name, classes, merge)
    if classes:
        labels = listed(table.frame[name][values < 0].unique(), 5)
        hint = " No model can get them right, so the test score is too high by their share."
        drop_rows(table, values < 0, f"a label that training lacks ({labels})", warnings, hint)
    else:
        drop_rows(table, np.isnan(values), f"no {quoted(name)}", warnings)


def known_targets(table: Table, name: str, classes: list[str], merge: bool | None) -> np.ndarray:
    if classes:
        return class_numbers(table.frame[name], classes, merge)
    return table.numbers(name, table.target_notation)


def drop_unlabelled(table: Table, name: str, warnings: list[str]) -> None:
    blank = (table.texts(name, cell_text.NEVER_A_LABEL) == "").to_numpy()
    _drop_blank(table, name, blank, warnings)


def drop_rows(
    table: Table, flagged: np.ndarray, having: str, warnings: list[str], hint: str = ""
) -> None:
    if flagged.any():
        rows = table.frame.index[flagged]
        which = f", first row {rows[0]}"
        if table.subject:
            names = table.row_names(flagged)
            table.left_out += [(name, having) for name in names]
            which = f": {listed(names, 10, str)}"
        warnings.append(f"Left out {counted(len(rows), 'row')} with {having}{which}.{hint}")
        table.frame = table.frame[~flagged]


def _drop_blank(table: Table, name: str, blank: np.ndarray, warnings: list[str]) -> None:
    spelt = sorted(set(table.frame[name][blank].dropna().astype("str").str.strip()) - {""})
    hint = f" If {listed(spelt)} is a label, name it with --not-missing." if spelt else ""
    drop_rows(table, blank, f"no {quoted(name)}", warnings, hint)


def _require_rows(table: Table, name: str, warnings: list[str]) -> None:
    if len(table.frame) < MIN_ROWS:
        found = (
            f"{table.name} has {counted(len(table.frame), 'row')} with a value in {quoted(name)}"
        )
        raise InputError(" ".join([f"{found}; at least {MIN_ROWS} are needed.", *warnings]))


def _detect(table: Table, name: str, values: np.ndarray, invalid: np.ndarray) -> tuple[str, str]:
    numbers = values[~np.isnan(values)]
    distinct = np.unique(numbers)
    if name in table.categorical:
        return "classification", ""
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


def _classes(
    table: Table, name: str, merge: bool | None, warnings: list[str], most: int
) -> tuple[np.ndarray, list[str]]:
    cells = table.frame[name]
    codes, classes = read_labels(cells, merge, warnings)
    counts = np.bincount(codes)
    if len(classes) == 1:
        raise InputError(f"the target {quoted(name)} is {quoted(classes[0])} in every row")
    if len(classes) > most or (counts > 1).sum() < max(2, len(classes) / 4):
        what = "dates" if look_like_dates(table.sample(name)).mean() > 0.5 else "distinct values"
        raise InputError(
            f"the target {quoted(name)} has {len(classes):,} {what} in {len(codes):,} rows; "
            f"a classification needs 2 to {most:,} classes that repeat. "
            "Check --target and --task"
        )
    if (rare := np.flatnonzero(counts < TOO_FEW)).size:
        warnings.append(
            f"Fewer than {TOO_FEW} rows have the label {listed(classes[at] for at in rare)} (first "
            f"row {cells.index[np.isin(codes, rare).argmax()]}): too few to learn or to score."
        )
    return codes, classes
