"""Read the column to predict: its task, and its classes as the user wrote them."""

import contextlib
import re
from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
import pandas as pd

from trialyard.core.errors import InputError
from trialyard.core.text import counted
from trialyard.data.sheets import cell_text
from trialyard.data.sheets.arrays import TEXT, as_texts
from trialyard.data.sheets.cell_text import listed, quoted
from trialyard.data.sheets.column import Notation
from trialyard.data.sheets.dates import are_times, look_like_dates
from trialyard.data.sheets.table import Table
from trialyard.models.bundles.manifest import Label

MIN_ROWS, MAX_CLASSES = 10, 200
FEW = 10  # so many distinct whole numbers, or fewer, are taken for classes


@dataclass
class Target:
    """The values of the column to predict."""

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
    """Read the target after `drop_unlabelled`. Rows whose number is blank leave the table too."""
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


def refuse_undefined(table: Table, name: str, values: np.ndarray, metric: str) -> None:
    """Refuse a target that has a value for which a relative error is not defined."""
    if metric == "rmsle" and (values < 0).any():
        where = table.where(name, values < 0)
        raise InputError(f"{where} is negative, and rmsle takes its logarithm; use rmse or mae")
    if metric == "mape" and not values.all():
        where = table.where(name, values == 0)
        raise InputError(f"{where} is zero, and mape divides by it; use rmsle or mae")


def drop_unscorable(
    table: Table, name: str, classes: list[str], merge: bool | None, warnings: list[str]
) -> None:
    """Drop the new rows that have no target, or a label that the trained model lacks."""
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
    spelt = sorted(set(table.frame[name][blank].dropna().astype(TEXT).str.strip()) - {""})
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


# A target's labels: which spellings are one class, and in what order the classes come.

FAR_MORE = 10  # times as common as its misspelling, a label is
TOO_FEW = 5  # rows of a class, to learn or to score it
_WHOLE = re.compile(r"(-?[0-9]+)\.0")  # whole numbers become floats in a column that has blanks


def read_labels(
    cells: pd.Series, merge: bool | None, warnings: list[str]
) -> tuple[np.ndarray, list[str]]:
    """Return each cell's class number, and the classes. If `merge` is None, misspellings merge."""
    codes, texts = _spellings(cells)
    if merge is not False:  # 1.0 is 1 wherever both occur
        known = set(texts)
        texts = [_whole(text) if _whole(text) in known else text for text in texts]
    counts = pd.Series(np.bincount(codes)).groupby(texts).sum()
    rows = counts.sort_values(ascending=False, kind="stable").to_dict()
    commonest: dict[str, str] = {}
    key = _answer if _are_answers(rows) else _key
    usual = {text: commonest.setdefault(key(text), text) for text in rows}
    variants = [text for text in rows if usual[text] != text]
    # One pair that is told apart shows that case has a meaning in this column.
    are_slips = all(
        _key(text) != _key(usual[text]) or _is_misspelling(rows[text], rows[usual[text]])
        for text in variants
    )
    if variants and (merge or (merge is None and are_slips)):
        texts = [usual[text] for text in texts]
        read = listed(
            variants, 5, lambda v: f"{quoted(v)} ({counted(rows[v], 'row')}) as {quoted(usual[v])}"
        )
        warnings.append(f"Read the label {read}; --no-merge-labels keeps them apart.")
    elif variants and merge is None:
        pairs = listed(variants, 3, lambda text: f"{quoted(usual[text])} and {quoted(text)}")
        warnings.append(
            f"Labels that are spelt nearly alike stay separate classes: {pairs}. "
            "If they mean the same, add --merge-labels."
        )
    classes = sorted(set(texts), key=lambda text: (_key(text), text))
    if all(re.fullmatch(r"-?[0-9]+(\.[0-9]+)?", _key(text)) for text in classes):
        classes.sort(key=lambda text: float(_key(text)))
    return pd.Index(classes).get_indexer(texts)[codes], classes


def class_numbers(cells: pd.Series, classes: list[str], merge: bool | None = None) -> np.ndarray:
    """Return each cell's place in `classes`, or -1. Another spelling counts if it fits only one."""
    codes, texts = _spellings(cells)
    loosely = _whole if merge is False else _answer if _are_answers(classes) else _key
    keys = [loosely(label) for label in classes]
    alike = {key: at for at, key in enumerate(keys) if keys.count(key) == 1}
    exact = {label: at for at, label in enumerate(classes)}
    return np.array([exact.get(text, alike.get(loosely(text), -1)) for text in texts], int)[codes]


def as_labels(classes: list[str]) -> list[Label]:
    """Return the classes as whole numbers, if that is how every label is written."""
    with contextlib.suppress(ValueError):
        if all(str(int(label)) == label and len(label) < 16 for label in classes):
            return [int(label) for label in classes]
    return list(classes)


def _spellings(cells: pd.Series) -> tuple[np.ndarray, list[str]]:
    codes, distinct = pd.factorize(cells, use_na_sentinel=False)
    texts = as_texts(pd.Series(distinct)).str.strip().tolist()
    return codes, list(map(_whole, texts)) if cells.dtype.kind == "f" else texts


def _whole(text: str) -> str:
    return number[1] if (number := _WHOLE.fullmatch(text)) else text


def _key(text: str) -> str:
    return cell_text.category(cell_text.fold(text))


def _answer(text: str) -> str:
    return cell_text.yes_or_no(cell_text.fold(text))


def _are_answers(labels: Iterable[str]) -> bool:
    """Tell whether Y, yes, true and 1 can only mean the same among these labels."""
    is_lettered = len(set(map(_key, labels)) & cell_text.LETTERS.keys()) > 2
    return set(map(_answer, labels)) == {"no", "yes"} and not is_lettered


def _is_misspelling(rows: int, usual_rows: int) -> bool:
    return usual_rows >= rows * (FAR_MORE if rows >= TOO_FEW else 3)
