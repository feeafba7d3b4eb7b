"""A target's labels: which spellings are one class, and in what order the classes come."""

import contextlib
import re
from collections.abc import Iterable

import numpy as np
import pandas as pd

from trialyard.core.text import counted
from trialyard.data.sheets import cell_text
from trialyard.data.sheets.cell_text import listed, quoted
from trialyard.models.bundles.manifest import Label

FAR_MORE = 10  # times as common as its misspelling, a label is
TOO_FEW = 5  # rows of a class, to learn or to score it
_WHOLE = re.compile(r"(-?[0-9]+)\.0")  # whole numbers become floats in a column that has blanks


def read_labels(
    cells: pd.Series, merge: bool | None, warnings: list[str]
) -> tuple[np.ndarray, list[str]]:
    """Each cell's class number, and the classes. With `merge` None, only misspellings merge."""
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
        _key(text) != _key(usual[text]) or _is_slip(rows[text], rows[usual[text]])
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
    """Each cell's place in `classes`, or -1. Another spelling counts if it fits only one."""
    codes, texts = _spellings(cells)
    loosely = _whole if merge is False else _answer if _are_answers(classes) else _key
    keys = [loosely(label) for label in classes]
    alike = {key: at for at, key in enumerate(keys) if keys.count(key) == 1}
    exact = {label: at for at, label in enumerate(classes)}
    return np.array([exact.get(text, alike.get(loosely(text), -1)) for text in texts], int)[codes]


def as_labels(classes: list[str]) -> list[Label]:
    """Whole numbers, if that is how every label is written."""
    with contextlib.suppress(ValueError):
        if all(str(int(label)) == label and len(label) < 16 for label in classes):
            return [int(label) for label in classes]
    return list(classes)


def _spellings(cells: pd.Series) -> tuple[np.ndarray, list[str]]:
    codes, distinct = pd.factorize(cells, use_na_sentinel=False)
    texts = distinct.astype("str").fillna("").str.strip().tolist()
    return codes, list(map(_whole, texts)) if cells.dtype.kind == "f" else texts


def _whole(text: str) -> str:
    return number[1] if (number := _WHOLE.fullmatch(text)) else text


def _key(text: str) -> str:
    return cell_text.category(cell_text.fold(text))


def _answer(text: str) -> str:
    return cell_text.yes_or_no(cell_text.fold(text))


def _are_answers(labels: Iterable[str]) -> bool:
    """Whether Y, yes, true and 1 can only mean the same among these labels."""
    is_lettered = len(set(map(_key, labels)) & cell_text.LETTERS.keys()) > 2
    return set(map(_answer, labels)) == {"no", "yes"} and not is_lettered


def _is_slip(rows: int, usual_rows: int) -> bool:
    return usual_rows >= rows * (FAR_MORE if rows >= TOO_FEW else 3)
