"""Each fold's encoders: from columns to a matrix of numbers."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from sklearn.feature_extraction.text import HashingVectorizer

from trialyard.data.sheets.cell_text import IDEOGRAPHS
from trialyard.data.sheets.column import Column
from trialyard.tables.features import Features
from trialyard.tables.schema import ENCODERS_1
from trialyard.tables.version_1 import storage

Block = tuple[str, Any]  # what it holds, and an array or sparse matrix with a row for each row


@dataclass
class FoldEncoder:
    columns: Sequence[Column]
    encoders: list[Any]  # one for each block

    def encode(self, values: Sequence[Any]) -> Features:
        pairs = zip(self.encoders, _blocks(self.columns, values), strict=True)
        parts = [encoder.transform(block).clip(-1e6, 1e6) for encoder, (_, block) in pairs]
        return Features.of_matrix(np.nan_to_num(np.concatenate(parts, 1, dtype="f4")))


def load_encoders(folder: Path, columns: Sequence[Column]) -> list[FoldEncoder]:
    return [FoldEncoder(columns, one) for one in storage.load(folder / ENCODERS_1)]


def _blocks(columns: Sequence[Column], values: Sequence[Any]) -> list[Block]:
    """`values` has each column's values, as `Table.values` gives them."""
    dense: dict[str, list[np.ndarray]] = {"numbers": [], "categories": [], "many": []}
    texts: list[Block] = []
    for column, cells in zip(columns, values, strict=True):
        if column.kind == "number":
            dense["numbers"].append(np.asarray(cells).clip(-1e100, 1e100))
        elif column.kind == "date":
            dense["numbers"] += _calendar(np.asarray(cells))
        elif column.kind == "text":
            texts.append(("words", _word_counts(cells)))
        else:
            # Hashes are faster than strings to encode and to store.
            codes, distinct = pd.factorize(cells)
            hashes = pd.util.hash_array(np.asarray(distinct, object)).view(np.int64)[codes]
            dense["categories"].append(hashes)
            dense["many"] += [hashes] * column.many
    return [(kind, np.column_stack(parts)) for kind, parts in dense.items() if parts] + texts


def _calendar(days: np.ndarray) -> list[np.ndarray]:
    """The time itself, the season as a circle, the days of the month and week, and the hour."""
    season = 2 * np.pi * days / 365.2425
    dates = np.floor(np.nan_to_num(days)).astype(np.int64).astype("datetime64[D]")
    of_month = np.where(np.isnan(days), np.nan, (dates - dates.astype("datetime64[M]")).astype(int))
    weekday = (np.floor(days) + 3) % 7
    return [days, np.sin(season), np.cos(season), of_month, weekday, (days % 1 * 24).round(3)]


def _word_counts(texts: Any) -> Any:
    word = rf"[{IDEOGRAPHS}]|[^\W{IDEOGRAPHS}]+"
    counter = HashingVectorizer(
        token_pattern=word, n_features=2**13, alternate_sign=False, norm=None, dtype=np.float32
    )
    codes, distinct = pd.factorize(texts)
    return counter.transform(distinct.tolist())[codes]
