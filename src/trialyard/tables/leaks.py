"""Finds columns that alone, or by their blanks alone, nearly decide the target."""

import math
import shlex

import numpy as np
import pandas as pd

from trialyard.core.text import printable
from trialyard.data.sheets.cell_text import listed, quoted
from trialyard.data.sheets.column import Column
from trialyard.tables.columns import FEW, blanks
from trialyard.tables.splits import subsample
from trialyard.tables.target import Target

SAMPLE = 3_000
MOST_NAMED = 5
# The share of a blind guess's squared error that a column may leave. Honest measurements often come
# close to a class, and closer to an amount; a column of a few values seldom does.
LEFT_BY_FEW_VALUES, LEFT_OF_CLASSES, LEFT_OF_AMOUNTS = 0.27, 0.15, 0.05


def find_leaks(
    columns: list[Column], values: list[pd.Series], target: Target, name: str, seed: int
) -> dict[str, str]:
    """Say for each such column how it gives away the target, whose name is `name`."""
    samples, labels = _samples(target, seed), _labels(target)
    actual = [target.values[rows] for rows in samples]
    if not target.classes:
        actual = [pd.Series(actual[0]).rank().to_numpy()]  # so that no outlier decides
    found = {}
    for column, cells in zip(columns, values, strict=True):
        some = [_sortable(cells, rows) for rows in samples]
        if how := _blanks_decide(blanks(cells), labels, target):
            found[column.name] = f"is {how}"
        elif not target.classes and _is_copy(some[0], target.values[samples[0]]):
            found[column.name] = f"is nearly a copy of {quoted(name)}"
        elif any(_decides(x, y, bool(target.classes)) for x, y in zip(some, actual, strict=True)):
            found[column.name] = f"alone all but gives {quoted(name)} away"
    return found


def follows_time(cells: pd.Series | np.ndarray, times: np.ndarray) -> bool:
    """Whether a column is the time in another form, and so gives a trend away honestly."""
    if cells.dtype.kind != "f":
        return False
    numbers = np.asarray(cells)
    steps = np.diff(numbers[np.lexsort((numbers, times))])
    return not ((steps > 0).any() and (steps < 0).any())


def leak_warnings(found: dict[str, str]) -> list[str]:
    warnings = [
        f"The column {quoted(column)} {found[column]}, which suggests a leak. If it is not known "
        f"at the time of a prediction, add --drop {as_argument(column)}."
        for column in list(found)[:MOST_NAMED]
    ]
    if more := list(found)[MOST_NAMED:]:
        warnings.append(f"These columns suggest a leak too: {listed(more)}.")
    return warnings


def as_argument(name: str) -> str:
    """A column's name in quotes, as a shell takes it."""
    return printable(shlex.quote(name) if "'" in name else f"'{name}'")


def _samples(target: Target, seed: int) -> list[np.ndarray]:
    """Shuffled rows, and if a class is rare also rows with as many of each class."""
    rng = np.random.default_rng(seed)
    rows = len(target.values)
    samples = [rng.choice(rows, min(rows, SAMPLE), replace=False)]
    if target.classes and (counts := np.bincount(target.values)).max() > 3 * counts.min():
        each = min(max(counts.min(), 50), SAMPLE // len(counts))
        even = subsample(target, counts.clip(max=each).sum(), each, seed)
        samples.append(rng.permutation(even))
    return samples


def _sortable(cells: pd.Series, rows: np.ndarray) -> np.ndarray:
    """Floats for numbers and dates, and whole numbers for texts."""
    if cells.dtype.kind == "f":
        return cells.to_numpy()[rows]
    return pd.factorize(cells.iloc[rows], sort=True)[0]


def _labels(target: Target) -> np.ndarray:
    """The classes, or for amounts whether each is the smallest, as no claim or no sale is."""
    return target.values if target.classes else (target.values == target.values.min()).astype(int)


def _blanks_decide(is_blank: np.ndarray, labels: np.ndarray, target: Target) -> str:
    """Says how, if most of one class's rows are filled in, or blank, and hardly any others."""
    if not is_blank.any():
        return ""
    counts = np.bincount(labels)
    others = len(labels) - counts
    for state, flags in (("filled in", ~is_blank), ("blank", is_blank)):
        inside = np.bincount(labels[flags], minlength=len(counts))
        outside = flags.sum() - inside
        is_mark = (inside >= (counts / 2).clip(10)) & (others >= 20)
        is_mark &= outside <= 0.03 * np.minimum(inside, others)
        if is_mark.any():
            at = int(is_mark.argmax())
            least = f"{'' if at else 'above '}{target.values.min():g}"
            label = quoted(target.classes[at]) if target.classes else least
            return f"{state} {'almost ' * bool(outside[at])}only where the target is {label}"
    return ""


def _is_copy(values: np.ndarray, amounts: np.ndarray) -> bool:
    is_known = ~np.isnan(values)
    if values.dtype.kind != "f" or is_known.mean() < 0.5:
        return False
    values, amounts = values[is_known], amounts[is_known]
    return bool(abs(values - amounts).mean() < 0.35 * abs(amounts - np.median(amounts)).mean())


def _decides(values: np.ndarray, actual: np.ndarray, is_class: bool) -> bool:
    """Whether rows that are neighbours in this column nearly always agree on the target."""
    order = np.argsort(values, kind="stable")
    codes, actual = pd.factorize(values[order], use_na_sentinel=False)[0], actual[order]
    # Two values that are both common are no neighbours, since categories have no order.
    differs, is_common = np.diff(codes) != 0, np.bincount(codes)[codes] >= 5
    pairs = ~(differs & is_common[1:] & is_common[:-1])
    steps = np.diff(actual)[pairs]
    if not is_class:
        return bool(np.mean(steps**2) < LEFT_OF_AMOUNTS * 2 * actual.var())
    shares = np.bincount(actual) / len(actual)
    by_chance = (1 - (shares**2).sum()) * pairs.sum()
    borders = min(int(np.count_nonzero(shares)) - 1, int((differs & pairs).sum()))
    changes = max(int(np.count_nonzero(steps)) - borders, 0)
    has_few = codes.max() < max(FEW, len(shares) + 1)
    left = LEFT_BY_FEW_VALUES if has_few else LEFT_OF_CLASSES
    # A stray row makes two changes, and a small table may have few of them by luck.
    return bool(by_chance >= 4 and changes + 2 * math.sqrt(2 * changes) < left * by_chance)
