"""Operations on columns of text, in pyarrow and, for long ones, on every core."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from trialyard.data.sheets.cell_text import fold

CELLS_PER_THREAD = 100_000  # at least
SAMPLE_CELLS = 2_000  # that show whether a column's values repeat

try:  # pandas 3 calls this type "str"
    TEXT = pd.StringDtype("pyarrow", na_value=np.nan)
except TypeError:  # pandas 2.2
    TEXT = pd.StringDtype("pyarrow_numpy")


def as_texts(cells: pd.Series) -> pd.Series:
    """Return cells of any type as text, with "" for a missing one."""
    texts = cells if cells.dtype == TEXT else cells.astype(TEXT)
    return texts.fillna("") if to_arrow(texts).null_count else texts


def to_arrow(cells: Any) -> pa.ChunkedArray:
    array = cells if isinstance(cells, pa.ChunkedArray) else pa.array(cells)
    return array if isinstance(array, pa.ChunkedArray) else pa.chunked_array([array])


def to_series(texts: pa.ChunkedArray) -> pd.Series:
    return pd.Series(pd.array(texts, TEXT), copy=False)


def fullmatch(texts: pd.Series, pattern: str) -> np.ndarray:
    """Flag the texts that match as a whole. pandas 2 anchors only the ends of `a|b`."""
    return np.array(pc.match_substring_regex(to_arrow(texts), f"^(?:{pattern})$"), bool)


def map_in_threads(work: Callable[[pa.ChunkedArray], pa.ChunkedArray], cells: Any) -> Any:
    """Apply `work`, which gives a result for each cell, to a part of the cells on each core."""
    array = to_arrow(cells)
    threads = min(pa.cpu_count(), len(array) // CELLS_PER_THREAD)
    if threads < 2:
        return work(array)
    size = -(-len(array) // threads)
    with ThreadPoolExecutor(threads) as pool:
        parts = pool.map(work, (array[at : at + size] for at in range(0, len(array), size)))
        return pa.chunked_array([chunk for part in parts for chunk in part.chunks])


def factorize(cells: pd.Series) -> tuple[np.ndarray, pa.ChunkedArray]:
    """Return each cell's place among some texts, which are distinct unless few cells repeat."""
    if cells.dtype != TEXT:
        codes, distinct = pd.factorize(cells, use_na_sentinel=False)
        return codes, to_arrow(as_texts(pd.Series(distinct)))
    texts = to_arrow(as_texts(cells))
    sample = texts[:SAMPLE_CELLS]
    if len(sample.unique()) >= 0.99 * len(sample):
        return np.arange(len(texts)), texts

    def work(some: pa.ChunkedArray) -> pa.ChunkedArray:
        return pa.chunked_array([some.dictionary_encode().combine_chunks()])

    encoded = map_in_threads(work, texts).combine_chunks()
    return encoded.indices.to_numpy(), to_arrow(encoded.dictionary)


def fold_all(texts: Any, blanks: set[str]) -> pa.ChunkedArray:
    """Return each text as `fold` gives it, with "" for the `blanks`. Most need no Python."""

    def work(cells: pa.ChunkedArray) -> pa.ChunkedArray:
        cells = pc.ascii_lower(cells)
        is_odd = pc.invert(pc.match_substring_regex(cells, "^(?:[!-~]+(?: [!-~]+)*)?$"))
        if odd := cells.filter(is_odd).to_pylist():
            tidy = pa.array(map(fold, odd), cells.type)
            cells = pc.replace_with_mask(cells, is_odd.combine_chunks(), tidy)
        return replace_texts(cells, blanks - {""}, "")

    return map_in_threads(work, texts)


def replace_texts(cells: pa.ChunkedArray, texts: set[str], by: str | None) -> pa.ChunkedArray:
    flags = pc.is_in(cells, pa.array(texts, cells.type))
    return pc.if_else(flags, pa.scalar(by, cells.type), cells) if pc.any(flags).as_py() else cells
