"""What scikit-learn hands an estimator, as a table with named columns and as flags of `tune`."""

from collections.abc import Callable, Mapping
from numbers import Real
from typing import Any

import numpy as np
import pandas as pd
from scipy import sparse
from sklearn.metrics import check_scoring, get_scorer_names

from trialyard.core import metrics
from trialyard.core.errors import InputError
from trialyard.data.sheets.cell_text import listed, normalize_name, quoted
from trialyard.data.sheets.dialect import check_shape

# The scorers that rank models as one of our metrics does. Ours also steers the training.
_OUR_METRICS = {
    "matthews_corrcoef": "mcc",
    "neg_log_loss": "log-loss",
    "neg_mean_absolute_error": "mae",
    "neg_mean_absolute_percentage_error": "mape",
    "neg_mean_squared_error": "rmse",
    "neg_mean_squared_log_error": "rmsle",
    "neg_root_mean_squared_error": "rmse",
    "neg_root_mean_squared_log_error": "rmsle",
}


def metric_or_scorer(metric: Any, task: str) -> str | Callable[..., float] | None:
    """Return the name of one of our metrics, or else a scikit-learn scorer."""
    if metric is None:
        return None
    if isinstance(metric, str):
        try:
            name = metrics.known_metric(_OUR_METRICS.get(metric, metric))
        except InputError as error:
            if metric not in get_scorer_names():
                raise InputError(
                    f"{error} (a scikit-learn scorer or its name also works)"
                ) from None
        else:
            return metrics.metric_for(task, name)
    elif not callable(metric):
        raise InputError(
            f"metric must be a name, such as 'roc-auc', or a scorer; got {metric!r:.60}"
        )
    try:
        return check_scoring(scoring=metric)
    except ValueError as error:  # a function such as f1_score, which make_scorer must wrap
        raise InputError(f"metric is no scorer: {error}") from None


def cost_flags(cost: Any, labels: Mapping[str, Any]) -> list[str]:
    """Write the prices of mistakes as flags. `labels` has each label by its text in the table."""
    if not isinstance(cost, Mapping) or not cost:
        raise InputError(
            "cost must be a dict of prices, by the label that is missed or by a pair of the actual "
            f"and the predicted one, such as {{'yes': 10}}; got {cost!r:.60}"
        )
    texts, flags = {label: text for text, label in labels.items()}, []
    for mistake, price in cost.items():
        named = mistake if isinstance(mistake, tuple) and len(mistake) == 2 else (mistake,)
        if any(label not in texts for label in named):
            known = listed(texts, show=lambda label: f"{label!r:.60}")
            raise InputError(f"cost names {mistake!r:.60}, and the labels of y are {known}")
        if not isinstance(price, Real) or not 0 <= float(price) < np.inf:
            raise InputError(f"cost needs prices of 0 or more; got {quoted(price)}")
        flags.append(f"--cost={':'.join(texts[label] for label in named)}={float(price)!r}")
    return flags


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
    """Give the columns the names that those of a file without a header get."""
    return frame.set_axis([f"column{at + 1}" for at in range(frame.shape[1])], axis="columns")


def as_column(argument: str, given: Any, rows: int) -> np.ndarray:
    """Check that an argument has a value for each row, and take them by position."""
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
    """Add a column, and return its name: `name`, unless that could be taken for another's."""
    taken = set(map(normalize_name, frame.columns))
    name = " ".join(name.split()) or "column"
    while normalize_name(name) in taken:
        name += "_2"
    frame[name] = values
    return name


def group_column(frame: pd.DataFrame, given: pd.DataFrame, groups: Any) -> str:
    """Return the name of the groups' column in `frame`.

    `X["id"]` is that column, and not one more.
    """
    if isinstance(groups, str):
        return groups
    values = as_column("groups", groups, len(frame))
    for at in np.flatnonzero([name == getattr(groups, "name", None) for name in given.columns]):
        if (given.iloc[:, at].to_numpy() == values).all():
            return str(frame.columns[at])
    return add_column(frame, pd.factorize(values)[0], "group")
