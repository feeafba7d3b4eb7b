"""Work on long columns of text, in pyarrow and on every core."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from trialyard.data.sheets.cell_text import fold

CELLS_PER_THREAD = 100_000  # at least
FEW_ROWS = 50  # so few take less time in plain Python than a call of pandas or pyarrow does
SAMPLE_CELLS = 2_000  # cells that show whether a column's values repeat


def map_in_threads(
    work: Callable[[pa.ChunkedArray], pa.ChunkedArray], cells: Any
) -> pa.ChunkedArray:
    """`work` gives a result for each cell, whatever the others are."""
    array = _chunked(cells)
    threads = min(pa.cpu_count(), len(array) // CELLS_PER_THREAD)
    if threads < 2:
        return work(array)
    size = -(-len(array) // threads)
    with ThreadPoolExecutor(threads) as pool:
        parts = pool.map(work, (array[at : at + size] for at in range(0, len(array), size)))
        return pa.chunked_array([chunk for part in parts for chunk in part.chunks])


def factorize(cells: pd.Series) -> tuple[np.ndarray, pd.Series]:
    """Each cell's place among some texts, which are distinct unless hardly any cells repeat."""
    if len(cells) > SAMPLE_CELLS and cells.iloc[:SAMPLE_CELLS].nunique() > 0.99 * SAMPLE_CELLS:
        return np.arange(len(cells)), cells.astype("str").fillna("")
    if cells.dtype != "str" or not len(cells) or cells.hasnans:
        codes, distinct = pd.factorize(cells, use_na_sentinel=False)
        return codes, pd.Series(distinct.astype("str").fillna(""))

    def work(some: pa.ChunkedArray) -> pa.ChunkedArray:
        return pa.chunked_array([some.dictionary_encode().combine_chunks()])

    encoded = map_in_threads(work, cells).combine_chunks()
    return encoded.indices.to_numpy(), pd.Series(encoded.dictionary, dtype="str")


def take(texts: pd.Series, places: np.ndarray) -> pd.Series:
    return pd.Series(map_in_threads(_chunked(texts).take, places), dtype="str")


def fold_all(texts: pd.Series, blanks: set[str]) -> pd.Series:
    """Each text as `fold` gives it, with "" for the `blanks`. Most need no Python for that."""

    def work(cells: pa.ChunkedArray) -> pa.ChunkedArray:
        cells = pc.ascii_lower(cells)
        is_odd = pc.invert(pc.match_substring_regex(cells, "^(?:[!-~]+(?: [!-~]+)*)?$"))
        if odd := cells.filter(is_odd).to_pylist():
            tidy = pa.array(map(fold, odd), cells.type)
            cells = pc.replace_with_mask(cells, is_odd.combine_chunks(), tidy)
        return replace_texts(cells, blanks - {""}, "")

    return pd.Series(map_in_threads(work, texts), dtype="str")


def replace_texts(cells: pa.ChunkedArray, texts: set[str], by: str | None) -> pa.ChunkedArray:
    flags = pc.is_in(cells, pa.array(texts, cells.type))
    return pc.if_else(flags, pa.scalar(by, cells.type), cells) if pc.any(flags).as_py() else cells


def _chunked(cells: Any) -> pa.ChunkedArray:
    return pa.table({"cells": cells})["cells"]
