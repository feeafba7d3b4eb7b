"""From columns to a matrix of numbers, with scikit-learn's encoders.

`blocks` learns nothing from the rows. All that is learnt is in the encoders, one for each block.
"""

import warnings
from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd
from sklearn.decomposition import TruncatedSVD
from sklearn.feature_extraction.text import HashingVectorizer, TfidfTransformer
from sklearn.impute import SimpleImputer
from sklearn.model_selection import KFold
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder, RobustScaler, StandardScaler, TargetEncoder

from trialyard.sheets.column import Column

IDEOGRAPHS = "\u3040-\u9fff"  # each is a word, since these scripts have no spaces
MOST_ONE_HOT = 32
MOST_TOPICS = 64
TOPIC_ROWS = 20_000  # enough to find them

Block = tuple[str, Any]  # what it holds, and an array or sparse matrix with a row for each row


def blocks(columns: Sequence[Column], values: Sequence[Any]) -> list[Block]:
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


def fit_encoders(
    parts: list[Block], rows: np.ndarray, targets: np.ndarray, is_class: bool, seed: int
) -> tuple[list[Any], np.ndarray]:
    """Encoders that have seen only these rows, and the rows encoded."""
    task = "continuous" if not is_class else "binary" if len(set(targets)) == 2 else "multiclass"
    encoders = [_encoder(kind, len(rows), task, seed) for kind, _ in parts]
    encoded = []
    with warnings.catch_warnings(action="ignore"):  # about columns that are blank in these rows
        for encoder, (kind, block) in zip(encoders, parts, strict=True):
            if kind == "words":
                encoded.append(encoder.fit(block[rows[:TOPIC_ROWS]]).transform(block[rows]))
            else:
                encoded.append(encoder.fit_transform(block[rows], targets))
    return encoders, _joined(encoded)


def encode(encoders: list[Any], parts: list[Block], rows: np.ndarray | slice) -> np.ndarray:
    pairs = zip(encoders, parts, strict=True)
    return _joined([encoder.transform(block[rows]) for encoder, (_, block) in pairs])


def widest(columns: Sequence[Column], values: Sequence[pd.Series], outputs: int) -> int:
    """About the most features that these columns can become."""
    widths = {"number": 1, "date": 6, "text": MOST_TOPICS}
    return sum(
        widths.get(column.kind) or (MOST_ONE_HOT + outputs if column.many else cells.nunique())
        for column, cells in zip(columns, values, strict=True)
    )


def _encoder(kind: str, rows: int, task: str, seed: int) -> Any:
    if kind == "numbers":
        imputer = SimpleImputer(add_indicator=True, keep_empty_features=True)
        # By quantiles, or one value like 9999999999 would squeeze all others into one float.
        return make_pipeline(imputer, RobustScaler(quantile_range=(2, 98), unit_variance=True))
    if kind == "categories":
        return OneHotEncoder(
            handle_unknown="infrequent_if_exist",
            min_frequency=2 if rows < 300 else 5,
            max_categories=MOST_ONE_HOT,
            sparse_output=False,
            dtype=np.float32,
        )
    if kind == "many":
        # Each training row is encoded from the other rows' targets, never from its own.
        folds = KFold(min(5, rows), shuffle=True, random_state=seed)
        return make_pipeline(TargetEncoder(target_type=task, cv=folds), StandardScaler())
    topics = min(max(rows // 60, 8), MOST_TOPICS, rows)
    svd = TruncatedSVD(topics, n_iter=2, random_state=seed)
    return make_pipeline(TfidfTransformer(sublinear_tf=True), svd, StandardScaler())


def _joined(encoded: list[np.ndarray]) -> np.ndarray:
    matrix = np.concatenate([part.clip(-1e6, 1e6, out=part) for part in encoded], 1, dtype="f4")
    return np.nan_to_num(matrix, copy=False)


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
