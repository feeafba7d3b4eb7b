"""`trialyard tune` on a table, as the scikit-learn estimators for classes and for numbers."""

import tempfile
import warnings
from numbers import Integral
from pathlib import Path
from time import monotonic
from typing import Any, Self

import numpy as np
import pandas as pd
from scipy import sparse
from sklearn.base import BaseEstimator, ClassifierMixin, RegressorMixin
from sklearn.utils import check_random_state
from sklearn.utils.validation import check_is_fitted

from trialyard.core import metrics
from trialyard.core.errors import InputError, TrialyardError
from trialyard.data.sheets import cell_text
from trialyard.data.sheets.cell_text import normalize_name, quoted
from trialyard.data.sheets.dialect import check_shape
from trialyard.data.sheets.reading import from_frame
from trialyard.models.bundles.folder import DRAFT, output_folder, refuse_existing, replace_bundle
from trialyard.models.bundles.manifest import read_manifest
from trialyard.models.bundles.model import collected_notes
from trialyard.tables.model import TableModel
from trialyard.tune import estimator_process as tuning
from trialyard.tune.output import OWN_NAMES
from trialyard.tune.task import SHORTEST, parse_budget

OVERHEAD_SECONDS = 1  # to start the command, and to load its model


class _TabularEstimator(BaseEstimator):
    _task: str
    split = "auto"  # for an estimator that was pickled without it

    def __init__(
        self,
        *,
        budget: str | float = "2m",
        metric: str | None = None,
        time: str | None = None,
        split: str = "auto",
        random_state: Any = 0,
        verbose: bool = False,
    ) -> None:
        self.budget = budget
        self.metric = metric
        self.time = time
        self.split = split
        self.random_state = random_state
        self.verbose = verbose

    def fit(self, X: Any, y: Any, sample_weight: Any = None, groups: Any = None) -> Self:
        """Search for a model within the budget, in a process of its own.

        Parameters
        ----------
        X : DataFrame, array or sparse matrix of shape (n_samples, n_features)
            A DataFrame may hold numbers, categories, dates, texts and blanks. Its ids are dropped.
        y : array-like of shape (n_samples,)
            The labels or numbers to predict, matched to the rows of `X` by position.
        sample_weight : array-like of shape (n_samples,), optional
            Each row's weight, in training and in scores.
        groups : array-like of shape (n_samples,) or str, optional
            Each row's group, or the name of a column of `X`. No split divides a group.

        Returns
        -------
        self
            The fitted estimator.

        Raises
        ------
        InputError
            If a parameter or the data cannot be used. It is a ValueError.
        TrialyardError
            If the search fails.

        Warns
        -----
        UserWarning
            For each finding about the data, such as a likely leak. `warnings_` keeps them.

        Examples
        --------
        >>> model.fit(X, y, groups="customer")  # doctest: +SKIP
        """
        started = monotonic()
        seconds, flags = self._settings()
        given = as_frame(X)
        is_named = has_names(given)
        table = from_frame(given if is_named else numbered(given), tuning.DATA)
        frame = table.frame.astype(dict.fromkeys(table.categorical, "category"))
        names = list(frame.columns)
        if not is_named:  # an array holds features only, so none is dropped as an id
            flags += [f"--type={name}=number" for name in frame.select_dtypes("number")]
        target, learnt, task_flags = self._target(y, len(frame))
        title = y.name if isinstance(y, pd.Series) and isinstance(y.name, str) else "target"
        flags += [f"--target={add_column(frame, target, title)}", *task_flags]
        if groups is not None:
            flags.append(f"--group={_group_column(frame, given, groups)}")
        if sample_weight is not None:
            weights = as_numbers("sample_weight", sample_weight, len(frame))
            flags.append(f"--weight={add_column(frame, weights, 'sample_weight')}")
        left = max(seconds - OVERHEAD_SECONDS - (monotonic() - started), SHORTEST)
        tuned = tuning.run_tune(frame, [*flags, f"--budget={left:.1f}"], self.verbose)

        self._files, self._names, self.warnings_ = tuned.files, names, tuned.warnings
        self._load()
        self.n_features_in_ = len(names)
        self.__dict__.pop("feature_names_in_", None)
        if is_named:
            self.feature_names_in_ = given.columns.to_numpy(object)
        self.__dict__.update(learnt)
        for warning in self.warnings_:
            warnings.warn(warning, stacklevel=2)
        return self

    def save(self, folder: str | Path, *, overwrite: bool = False) -> Path:
        """Write the bundle and its report, for `load_model` and `trialyard predict`.

        Parameters
        ----------
        folder : str or pathlib.Path
            Where to write. It is made if it is missing.
        overwrite : bool, default=False
            Whether `folder` may hold files. Only those of an earlier model are replaced.

        Returns
        -------
        pathlib.Path
            The folder.

        Raises
        ------
        sklearn.exceptions.NotFittedError
            If `fit` has not been called.
        InputError
            If `folder` holds files and `overwrite` is false.
        TrialyardError
            If `folder` cannot be written.

        Examples
        --------
        >>> trialyard.load_model(model.save("model")).predict(X)  # doctest: +SKIP
        """
        check_is_fitted(self)
        folder = Path(folder).expanduser()
        with output_folder(folder):
            if not overwrite:
                refuse_existing(folder, "pass overwrite=True to replace the model in it")
            try:
                (folder / DRAFT).mkdir()
                self._write(folder / DRAFT)
                replace_bundle(folder, folder / DRAFT, obsolete=OWN_NAMES)
            except OSError as error:
                raise TrialyardError(f"cannot write to {folder}: {error.strerror}") from None
        return folder

    def __getstate__(self) -> dict[str, Any]:
        """Pickle the bundle's files in the model's place, since they stay readable."""
        return {name: value for name, value in vars(self).items() if name != "_model"}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update(state)
        if "_files" in state:
            self._load()

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        takes = tags.input_tags
        takes.allow_nan = takes.string = takes.categorical = takes.sparse = True
        tags.non_deterministic = True  # how far a search gets depends on the machine
        return tags

    def _target(self, y: Any, rows: int) -> tuple[np.ndarray, dict[str, Any], list[str]]:
        """Return the target's column, the fitted attributes that it gives, and its flags."""
        raise NotImplementedError

    def _settings(self) -> tuple[float, list[str]]:
        """Return the budget's seconds, and the flags for the other parameters."""
        if not isinstance(self.metric, str | None):
            raise InputError(f"metric must be a name, such as 'roc-auc'; got {self.metric!r:.60}")
        try:
            seconds = parse_budget(str(self.budget))
            metric = metrics.metric_for(self._task, metrics.known_metric(self.metric))
        except InputError as error:
            raise InputError(str(error).removeprefix("--")) from None
        seed = self.random_state
        if not isinstance(seed, Integral):
            seed = check_random_state(seed).randint(2**31)
        flags = [f"--task={self._task}", f"--metric={metric}", f"--seed={int(seed) % 2**31}"]
        flags += [] if self.time is None else [f"--time={self.time}"]
        flags.append(f"--split={self.split}")
        return seconds, [*flags, "--test-share=0"]  # the caller tests, so all rows can train

    def _write(self, folder: Path) -> None:
        for name, content in self._files.items():
            (folder / name).write_bytes(content)

    def _load(self) -> None:
        with tempfile.TemporaryDirectory(prefix="trialyard-") as temporary:
            self._write(folder := Path(temporary))
            self._model = TableModel(folder, read_manifest(folder))

    def _outputs(self, method: str, X: Any) -> np.ndarray:
        """Call a method of the bundle's model, and warn of what it notes about the rows."""
        rows = self._rows(X)
        with collected_notes() as notes:
            try:
                outputs: np.ndarray = getattr(self._model, method)(rows)
            except InputError as error:
                raise InputError(tuning.for_python(str(error))) from None
        for note in notes:
            warnings.warn(tuning.for_python(note), stacklevel=3)
        return outputs

    def _rows(self, X: Any) -> pd.DataFrame:
        """Return X with training's columns: by name if both have names, and else by position."""
        check_is_fitted(self)
        frame = as_frame(X)
        if has_names(frame) and hasattr(self, "feature_names_in_"):
            return frame
        if frame.shape[1] != self.n_features_in_:
            raise InputError(
                f"X has {frame.shape[1]} features, but {type(self).__name__} is expecting "
                f"{self.n_features_in_} features as input"
            )
        return frame.set_axis(self._names, axis="columns")


class TabularClassifier(ClassifierMixin, _TabularEstimator):
    """Search for a classifier of a table within a budget, as `trialyard tune` does.

    Parameters
    ----------
    budget : str or float, default="2m"
        The wall time of each `fit`, in seconds or as in ``"5m"``. It is at least 10 seconds.
    metric : str, optional
        The score to tune for: ``"accuracy"`` (the default), ``"balanced-accuracy"``, ``"f1"``,
        ``"mcc"``, ``"roc-auc"``, ``"average-precision"`` or ``"log-loss"``.
        `score` is scikit-learn's own, whatever this is.
    time : str, optional
        A column of `X` by which validation goes forward.
    split : {"auto", "random"}, default="auto"
        With ``"auto"``, validation respects any groups and time that `X` turns out to have.
    random_state : int, RandomState or None, default=0
        The seed. The result also depends on how many trials fit the budget.
    verbose : bool, default=False
        Whether to print the search's output.

    Attributes
    ----------
    classes_ : numpy.ndarray
        The sorted labels, with the type that they have in `y`.
    n_features_in_ : int
        The number of columns that `fit` saw.
    feature_names_in_ : numpy.ndarray
        Their names, if all of them are strings.
    warnings_ : list of str
        What `fit` warned of, such as a column that looks like a leak.

    Examples
    --------
    >>> from sklearn.datasets import load_iris
    >>> from trialyard import TabularClassifier
    >>> X, y = load_iris(return_X_y=True, as_frame=True)
    >>> TabularClassifier(budget="20s").fit(X, y).predict(X[:2])  # doctest: +SKIP
    array([0, 0])
    """

    _task = "classification"
    classes_: np.ndarray

    def predict(self, X: Any) -> np.ndarray:
        """Predict the class that serves the metric best, which need not be the likeliest.

        Parameters
        ----------
        X : DataFrame, array or sparse matrix of shape (n_samples, n_features)
            Columns go by name if they have names here and had them in `fit`, and else by position.

        Returns
        -------
        numpy.ndarray of shape (n_samples,)
            One of `classes_` for each row.

        Raises
        ------
        sklearn.exceptions.NotFittedError
            If `fit` has not been called.
        InputError
            If a column is missing, or a cell cannot be read as training's were. It is a ValueError.

        Warns
        -----
        UserWarning
            If the rows have drifted from those of training.

        Examples
        --------
        >>> model.predict(X)  # doctest: +SKIP
        """
        labels = self._outputs("predict", X)
        return self.classes_[self._places(labels)]

    def predict_proba(self, X: Any) -> np.ndarray:
        """Predict the probability of each class.

        Parameters
        ----------
        X : DataFrame, array or sparse matrix of shape (n_samples, n_features)
            Columns go by name if they have names here and had them in `fit`, and else by position.

        Returns
        -------
        numpy.ndarray of shape (n_samples, n_classes)
            A column for each of `classes_`.

        Raises
        ------
        sklearn.exceptions.NotFittedError
            If `fit` has not been called.
        InputError
            If a column is missing, or a cell cannot be read as training's were. It is a ValueError.

        Warns
        -----
        UserWarning
            If the rows have drifted from those of training.

        Examples
        --------
        >>> model.predict_proba(X)[:, 1]  # doctest: +SKIP
        """
        outputs = self._outputs("predict_proba", X)
        probabilities = np.zeros((len(outputs), len(self.classes_)))  # of a class of no weight too
        probabilities[:, self._places(self._model.classes)] = outputs
        return probabilities

    def _places(self, labels: Any) -> np.ndarray:
        """Find the bundle's labels, which are texts or whole numbers, in `classes_`."""
        places = pd.Series(range(len(self.classes_)), _as_texts(self.classes_))
        return places.loc[pd.Index(labels).astype(str)].to_numpy()

    def _target(self, y: Any, rows: int) -> tuple[np.ndarray, dict[str, Any], list[str]]:
        try:
            classes, codes = np.unique(as_column("y", y, rows), return_inverse=True)
        except TypeError:
            raise InputError("y mixes labels of several types, such as texts and numbers") from None
        if classes.dtype.kind == "f" and (classes % 1).any():
            raise InputError("y is continuous; use TabularRegressor, or make its labels texts")
        texts = _as_texts(classes)
        if (unclear := texts.duplicated() | (texts == "")).any():
            label = quoted(classes[unclear.argmax()])
            raise InputError(f"the label {label} is blank, or differs from another only by spaces")
        # In a file these may stand for blanks. Here every value is meant as a label.
        kept = [text for text in texts if cell_text.fold(text) in cell_text.NO_NUMBER]
        flags = ["--no-merge-labels", *(f"--not-missing={text}" for text in kept)]
        return texts.to_numpy()[codes], {"classes_": classes}, flags


class TabularRegressor(RegressorMixin, _TabularEstimator):
    """Search for a regressor of a table within a budget, as `trialyard tune` does.

    Parameters
    ----------
    budget : str or float, default="2m"
        The wall time of each `fit`, in seconds or as in ``"5m"``. It is at least 10 seconds.
    metric : str, optional
        The score to tune for: ``"rmse"`` (the default), ``"mae"`` or ``"r2"``.
        `score` is scikit-learn's own, whatever this is.
    time : str, optional
        A column of `X` by which validation goes forward.
    split : {"auto", "random"}, default="auto"
        With ``"auto"``, validation respects any groups and time that `X` turns out to have.
    random_state : int, RandomState or None, default=0
        The seed. The result also depends on how many trials fit the budget.
    verbose : bool, default=False
        Whether to print the search's output.

    Attributes
    ----------
    n_features_in_ : int
        The number of columns that `fit` saw.
    feature_names_in_ : numpy.ndarray
        Their names, if all of them are strings.
    warnings_ : list of str
        What `fit` warned of, such as a column that looks like a leak.

    Examples
    --------
    >>> from sklearn.datasets import load_diabetes
    >>> from trialyard import TabularRegressor
    >>> X, y = load_diabetes(return_X_y=True, as_frame=True)
    >>> TabularRegressor(budget="20s", metric="mae").fit(X, y).predict(X).shape  # doctest: +SKIP
    (442,)
    """

    _task = "regression"

    def predict(self, X: Any) -> np.ndarray:
        """Predict a number for each row.

        Parameters
        ----------
        X : DataFrame, array or sparse matrix of shape (n_samples, n_features)
            Columns go by name if they have names here and had them in `fit`, and else by position.

        Returns
        -------
        numpy.ndarray of shape (n_samples,)
            The predictions, in the unit of `y`.

        Raises
        ------
        sklearn.exceptions.NotFittedError
            If `fit` has not been called.
        InputError
            If a column is missing, or a cell cannot be read as training's were. It is a ValueError.

        Warns
        -----
        UserWarning
            If the rows have drifted from those of training.

        Examples
        --------
        >>> model.predict(X)  # doctest: +SKIP
        """
        return self._outputs("predict", X)

    def _target(self, y: Any, rows: int) -> tuple[np.ndarray, dict[str, Any], list[str]]:
        return as_numbers("y", y, rows), {}, []


def _as_texts(classes: np.ndarray) -> pd.Index:
    return pd.Index([str(label).strip() for label in classes])


def _group_column(frame: pd.DataFrame, given: pd.DataFrame, groups: Any) -> str:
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


# What scikit-learn hands an estimator, as a table with named columns.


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
