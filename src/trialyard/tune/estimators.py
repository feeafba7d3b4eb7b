"""`trialyard tune` on a table, as the scikit-learn estimators for classes and for numbers."""

import tempfile
import warnings
from collections.abc import Callable, Mapping
from numbers import Integral
from pathlib import Path
from time import monotonic
from typing import Any, Self

import numpy as np
import pandas as pd
from sklearn.base import BaseEstimator, ClassifierMixin, RegressorMixin
from sklearn.utils import check_random_state
from sklearn.utils.validation import check_is_fitted

from trialyard.core.errors import InputError, TrialyardError
from trialyard.data.sheets import cell_text
from trialyard.data.sheets.cell_text import quoted
from trialyard.data.sheets.reading import from_frame
from trialyard.models.bundles.diagnostics import read_insights
from trialyard.models.bundles.folder import DRAFT, output_folder, refuse_existing, replace_bundle
from trialyard.models.bundles.manifest import read_manifest
from trialyard.models.bundles.model import collected_notes
from trialyard.tables.measures import Scorer
from trialyard.tables.model import TableModel
from trialyard.tune import estimator_findings as findings
from trialyard.tune import estimator_process as tuning
from trialyard.tune.estimator_inputs import (
    add_column,
    as_column,
    as_frame,
    as_numbers,
    cost_flags,
    group_column,
    has_names,
    metric_or_scorer,
    numbered,
)
from trialyard.tune.output import OWN_NAMES
from trialyard.tune.task import SHORTEST, parse_budget

OVERHEAD_SECONDS = 1  # to start the command, and to load its model
_LOADED = ("_model", "_manifest", "_importance")  # from the bundle's files


class _TabularEstimator(BaseEstimator):
    _task: str
    split = "auto"  # for an estimator that was pickled without it

    def __init__(
        self,
        *,
        budget: str | float = "2m",
        metric: str | Callable[..., float] | None = None,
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
        seconds, flags, scorer = self._settings()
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
            flags.append(f"--group={group_column(frame, given, groups)}")
        if sample_weight is not None:
            weights = as_numbers("sample_weight", sample_weight, len(frame))
            flags.append(f"--weight={add_column(frame, weights, 'sample_weight')}")
        left = max(seconds - OVERHEAD_SECONDS - (monotonic() - started), SHORTEST)
        own = Scorer(scorer, _by_text(learnt.get("classes_", np.empty(0)))) if scorer else None
        tuned = tuning.run_tune(frame, [*flags, f"--budget={left:.1f}"], own, self.verbose)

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

    def explain(self, X: Any) -> pd.DataFrame:
        """Predict each row, and give the three columns that contributed most.

        Parameters
        ----------
        X : DataFrame, array or sparse matrix of shape (n_samples, n_features)
            The rows, as in `predict`.

        Returns
        -------
        pandas.DataFrame
            With the index of `X`: ``prediction``, and for each reason ``reason_N`` (a column's
            name), ``reason_N_value`` (its cell) and ``reason_N_effect`` (its Shapley value, for
            the predicted number or the predicted class's probability).

        Raises
        ------
        sklearn.exceptions.NotFittedError
            If `fit` has not been called.
        InputError
            If `predict` would raise.

        Examples
        --------
        >>> model.explain(X[:5])[["prediction", "reason_1", "reason_1_effect"]]  # doctest: +SKIP
        """
        frame = self._outputs("explain", X)
        names = dict(zip(self._names, self._features, strict=True)) | {"": ""}
        reasons = frame.filter(regex=r"^reason_\d$").map(names.get)
        return frame.assign(prediction=self._as_in_y(frame["prediction"].to_numpy()), **reasons)

    # These are read from the bundle, so an estimator that an earlier release pickled has them too.

    @property
    def metric_(self) -> str:
        """The metric that the search ranked models by; ``"scorer"`` for a scikit-learn scorer."""
        check_is_fitted(self)
        return self._model.schema.metric

    @property
    def validation_scores_(self) -> pd.DataFrame:
        """Each metric's validation score, with its 95% interval and a constant guess's score."""
        check_is_fitted(self)
        return findings.validation_scores(self._manifest)

    @property
    def members_(self) -> pd.DataFrame:
        """The family, the weight and the parameters of each model in the ensemble."""
        check_is_fitted(self)
        return findings.members(self._manifest, self._model.schema)

    @property
    def importances_(self) -> pd.DataFrame:
        """Each column's permutation importance on held-out rows, with its 95% interval."""
        check_is_fitted(self)
        found = findings.importances(self._importance, self._model.schema, self._names)
        return found.set_axis(self._features).sort_values("importance", ascending=False)

    @property
    def feature_importances_(self) -> np.ndarray:
        """Each column's share of the importance, in the order of `X`."""
        check_is_fitted(self)
        return findings.importance_shares(self._importance, self._model.schema, self._names)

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
        return {name: value for name, value in vars(self).items() if name not in _LOADED}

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

    def _as_in_y(self, predictions: np.ndarray) -> np.ndarray:
        """Turn the bundle's predictions into values like those of `y`."""
        return predictions

    @property
    def _features(self) -> list[str]:
        """The columns' names as the user wrote them. `_names` has them as the bundle does."""
        return [*getattr(self, "feature_names_in_", self._names)]

    def _settings(self) -> tuple[float, list[str], Callable[..., float] | None]:
        """Return the budget's seconds, the flags for the other parameters, and any scorer."""
        try:
            seconds = parse_budget(str(self.budget))
            metric = metric_or_scorer(self.metric, self._task)
        except InputError as error:
            raise InputError(str(error).removeprefix("--")) from None
        seed = self.random_state
        if not isinstance(seed, Integral):
            seed = check_random_state(seed).randint(2**31)
        flags = [f"--task={self._task}", f"--seed={int(seed) % 2**31}"]
        flags += [f"--metric={metric}"] if isinstance(metric, str) else []
        flags += [] if self.time is None else [f"--time={self.time}"]
        flags.append(f"--split={self.split}")
        flags.append("--test-share=0")  # the caller tests, so all rows can train
        return seconds, flags, metric if callable(metric) else None

    def _write(self, folder: Path) -> None:
        for name, content in self._files.items():
            (folder / name).write_bytes(content)

    def _load(self) -> None:
        with tempfile.TemporaryDirectory(prefix="trialyard-") as temporary:
            self._write(folder := Path(temporary))
            self._manifest, insights = read_manifest(folder), read_insights(folder)
            self._model = TableModel(folder, self._manifest)
            self._importance = insights.importance if insights else None

    def _outputs(self, method: str, X: Any, *more: Any) -> Any:
        """Call a method of the bundle's model, and warn of what it notes about the rows."""
        rows = self._rows(X)
        with collected_notes() as notes:
            try:
                outputs = getattr(self._model, method)(rows, *more)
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
    metric : str or callable, optional
        The score to tune for: ``"accuracy"`` (the default), ``"balanced-accuracy"``, ``"f1"``,
        ``"mcc"``, ``"roc-auc"``, ``"average-precision"`` or ``"log-loss"``.
        It may also be a scikit-learn scorer or its name, if that does not read `X`.
        `score` is scikit-learn's own, whatever this is.
    cost : dict, optional
        The prices of mistakes: ``{"yes": 10}`` for missing that label, and ``{("a", "b"): 2}``
        for taking an actual ``"a"`` for ``"b"``. Any other mistake costs 1. `predict` then gives
        the class with the lowest expected cost, and that cost is the default metric.
        `predict_proba` stays calibrated.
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
    metric_ : str
        The metric that the search ranked models by, or ``"scorer"``.
    validation_scores_ : pandas.DataFrame
        A row for each metric, with `metric_` first: the cross-validated ``score``, the ends
        ``low`` and ``high`` of its 95% interval, and the score of the best ``constant_guess``.
    members_ : pandas.DataFrame
        The ``family``, ``weight`` and ``parameters`` of each model in the ensemble.
    importances_ : pandas.DataFrame
        A row for each column, the most important first: how much the loss on held-out rows rises
        when it is shuffled (``importance``), and the ends ``low`` and ``high`` of its 95%
        interval. They are 0 for a column that the model does not use, and NaN for one that there
        was no time to measure.
    feature_importances_ : numpy.ndarray of shape (n_features_in_,)
        Each column's share of the positive importances, in the order of `X`.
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
    cost: Mapping[Any, float] | None = None  # for an estimator that was pickled without it

    def __init__(
        self,
        *,
        budget: str | float = "2m",
        metric: str | Callable[..., float] | None = None,
        cost: Mapping[Any, float] | None = None,
        time: str | None = None,
        split: str = "auto",
        random_state: Any = 0,
        verbose: bool = False,
    ) -> None:
        super().__init__(
            budget=budget,
            metric=metric,
            time=time,
            split=split,
            random_state=random_state,
            verbose=verbose,
        )
        self.cost = cost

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
        return self._as_in_y(self._outputs("predict", X))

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

    def _as_in_y(self, predictions: np.ndarray) -> np.ndarray:
        return self.classes_[self._places(predictions)]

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
        flags += [] if self.cost is None else cost_flags(self.cost, _by_text(classes))
        return texts.to_numpy()[codes], {"classes_": classes}, flags


class TabularRegressor(RegressorMixin, _TabularEstimator):
    """Search for a regressor of a table within a budget, as `trialyard tune` does.

    Parameters
    ----------
    budget : str or float, default="2m"
        The wall time of each `fit`, in seconds or as in ``"5m"``. It is at least 10 seconds.
    metric : str or callable, optional
        The score to tune for: ``"rmse"`` (the default), ``"mae"``, ``"r2"``, ``"rmsle"`` or
        ``"mape"``.
        It may also be a scikit-learn scorer or its name, if that does not read `X`.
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
    metric_ : str
        The metric that the search ranked models by, or ``"scorer"``.
    validation_scores_ : pandas.DataFrame
        A row for each metric, with `metric_` first: the cross-validated ``score``, the ends
        ``low`` and ``high`` of its 95% interval, and the score of the best ``constant_guess``.
    members_ : pandas.DataFrame
        The ``family``, ``weight`` and ``parameters`` of each model in the ensemble.
    importances_ : pandas.DataFrame
        A row for each column, the most important first: how much the loss on held-out rows rises
        when it is shuffled (``importance``), and the ends ``low`` and ``high`` of its 95%
        interval. They are 0 for a column that the model does not use, and NaN for one that there
        was no time to measure.
    feature_importances_ : numpy.ndarray of shape (n_features_in_,)
        Each column's share of the positive importances, in the order of `X`.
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

    def predict_interval(self, X: Any, level: float = 0.9) -> pd.DataFrame:
        """Predict for each row a range that holds its true value with some probability.

        The ranges come from the cross-validated errors, by conformal prediction. They are wider
        where those were larger, and keep their level for rows like those of `fit`.

        Parameters
        ----------
        X : DataFrame, array or sparse matrix of shape (n_samples, n_features)
            The rows, as in `predict`.
        level : float, default=0.9
            The share of the true values that the ranges should hold.

        Returns
        -------
        pandas.DataFrame
            The columns ``lower`` and ``upper``, with the index of `X`.

        Raises
        ------
        sklearn.exceptions.NotFittedError
            If `fit` has not been called.
        InputError
            If `fit` had too few rows for `level`, if a release without intervals fitted the
            estimator, or if `predict` would raise.

        Examples
        --------
        >>> bounds = model.predict_interval(X, 0.9)  # doctest: +SKIP
        >>> y.between(bounds["lower"], bounds["upper"]).mean()  # doctest: +SKIP
        """
        return self._outputs("predict_interval", X, level)

    def _target(self, y: Any, rows: int) -> tuple[np.ndarray, dict[str, Any], list[str]]:
        return as_numbers("y", y, rows), {}, []


def _as_texts(classes: np.ndarray) -> pd.Index:
    return pd.Index([str(label).strip() for label in classes])


def _by_text(classes: np.ndarray) -> dict[str, Any]:
    return dict(zip(_as_texts(classes), classes.tolist(), strict=True))
