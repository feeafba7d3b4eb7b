"""What scikit-learn hands an estimator, as a table with named columns."""

from typing import Any

import numpy as np
import pandas as pd
from scipy import sparse

from trialyard.core.errors import InputError
from trialyard.data.sheets.cell_text import loose
from trialyard.data.sheets.limits import check_shape


def as_frame(X: Any) -> pd.DataFrame:
    if sparse.issparse(X):
        check_shape("X", *X.shape)
        X = X.toarray()
    if hasattr(X, "to_pandas"):  # of Arrow or Polars
        X = X.to_pandas()
    try:
        frame = pd.DataFrame(X, dtype=object if isinstance(X, list | tuple) else None)
    except (TypeError, ValueError):
        raise InputError(f"X must be a DataFrame or rows of values, got {X!r:.60}") from None
    is_flat = frame.shape[1] == 1 and not isinstance(X, pd.Series) and np.ndim(X) == 1
    if is_flat and not has_names(frame) and frame.infer_objects().dtypes.iloc[0].kind in "iuf":
        raise InputError("X is a flat list of numbers; reshape it to a row for each example")
    if frame.empty:
        raise InputError(f"X is empty: its shape is {frame.shape}")
    return frame


def has_names(frame: pd.DataFrame) -> bool:
    return all(isinstance(name, str) for name in frame.columns)


def numbered(frame: pd.DataFrame) -> pd.DataFrame:
    """With the names that the columns of a file without a header get."""
    return frame.set_axis([f"column{at + 1}" for at in range(frame.shape[1])], axis="columns")


def as_column(argument: str, given: Any, rows: int) -> np.ndarray:
    """By position, whatever the index."""
    values = np.asarray(given)
    if values.shape not in ((rows,), (rows, 1)):
        found = "None" if given is None else f"the shape {values.shape}"
        raise InputError(f"{argument} needs one value for each of the {rows:,} rows, got {found}")
    values = values.ravel()
    if (blank := pd.isna(values)).any():
        raise InputError(f"{argument} is missing at position {blank.argmax()}")
    return values


def as_numbers(argument: str, given: Any, rows: int) -> np.ndarray:
    values = as_column(argument, given, rows)
    try:
        numbers = values.astype(float)
    except (TypeError, ValueError) as error:
        raise InputError(f"{argument} must hold numbers: {error}") from None
    if not (finite := np.isfinite(numbers)).all():
        raise InputError(f"{argument} is not finite at position {finite.argmin()}")
    return numbers


def add_column(frame: pd.DataFrame, values: np.ndarray, name: str) -> str:
    """Returns its name, which is `name` unless that could be taken for another column's."""
    taken = set(map(loose, frame.columns))
    name = " ".join(name.split()) or "column"
    while loose(name) in taken:
        name += "_2"
    frame[name] = values
    return name
