"""The model that `load_model` returns, whatever kind of model the bundle holds."""

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from contextvars import ContextVar
from dataclasses import dataclass, field, replace
from numbers import Real
from pathlib import Path
from typing import Any

import numpy as np

from trialyard.core import metrics
from trialyard.core.errors import InputError
from trialyard.core.text import say
from trialyard.data.sheets.dialect import Dialect
from trialyard.models.bundles.manifest import Label, Manifest

_collected: ContextVar[list[str] | None] = ContextVar("notes", default=None)


@dataclass(frozen=True)
class Decision:
    """The rule that turns class probabilities into a class. `metrics.decide` applies it."""

    class_weights: list[float] = field(default_factory=list)
    positive: int | None = None  # of two classes, the one that a threshold is for
    threshold: float | None = None
    costs: list[list[float]] = field(default_factory=list)  # of each kind of mistake

    def __call__(self, probabilities: np.ndarray) -> np.ndarray:
        """Return a class index for each row."""
        return metrics.decide(
            probabilities, self.class_weights, self.positive_index, self.threshold, self.costs
        )

    @property
    def positive_index(self) -> int:
        """The positive class: `positive`, else the one of larger weight, else the second."""
        if self.positive is not None:
            return self.positive
        return 0 if self.class_weights and self.class_weights[0] > self.class_weights[1] else 1

    def at(self, threshold: float | None, classes: Sequence[Label]) -> "Decision":
        """Return this rule with a user's threshold, if there is one."""
        if threshold is None:
            return self
        if len(classes) != 2:
            what = f"has {len(classes)}" if classes else "predicts numbers"
            raise InputError(f"a threshold chooses between two classes, and this model {what}")
        if not isinstance(threshold, Real) or not 0 <= threshold <= 1:
            raise InputError(
                f"the threshold is a probability of {classes[self.positive_index]!r}, from 0 to 1; "
                f"got {threshold!r}"
            )
        return replace(self, threshold=float(threshold))


@dataclass(frozen=True)
class Reasons:
    """Each row's reason of one rank. It is blank where a row has fewer reasons."""

    rank: int
    names: np.ndarray  # of a column
    cells: np.ndarray  # as the input has them
    effects: np.ndarray  # on the predicted number, or on the predicted class's probability

    def columns(self) -> list[tuple[str, np.ndarray]]:
        name = f"reason_{self.rank}"
        return [(name, self.names), (f"{name}_value", self.cells), (f"{name}_effect", self.effects)]


@dataclass(frozen=True)
class Batch:
    """The results for some consecutive inputs."""

    values: np.ndarray  # a row for each input: class probabilities, or the predicted numbers
    files: Sequence[str] | None = None  # the image that each row is about
    kept: Mapping[str, Sequence[str]] = field(default_factory=dict)  # columns of the input
    reasons: Sequence[Reasons] = ()
    bounds: np.ndarray | None = None  # the lower and the upper end of each prediction interval


class Model:
    """A trained model, as `trialyard.load_model` returns it.

    Attributes
    ----------
    classes : list
        The labels, in the order of the columns of `predict_proba`. It is empty for a regression.
    positive_class : label or None
        Of two classes, the one that a threshold applies to.
    manifest : dict
        The contents of the bundle's ``manifest.json``, such as its ``"scores"``.

    Examples
    --------
    >>> model = trialyard.load_model("digits-model")  # doctest: +SKIP
    >>> model.predict("scans/")  # doctest: +SKIP
    array(['7', '2', '1'], dtype='<U1')
    """

    def __init__(self, folder: Path, manifest: Manifest) -> None:
        self.dialect = Dialect()  # of table files, where their own content leaves it open
        self._folder, self._manifest = folder, manifest
        self._decision = Decision()

    @property
    def classes(self) -> list[Label]:
        """The labels, in the order of the columns of `predict_proba`; empty for a regression."""
        return list(self._manifest.classes)

    @property
    def positive_class(self) -> Label | None:
        """Of two classes, the one that a threshold applies to; otherwise None."""
        return self.classes[self._decision.positive_index] if len(self.classes) == 2 else None

    @property
    def manifest(self) -> dict[str, Any]:
        """The contents of the bundle's `manifest.json`."""
        return self._manifest.model_dump(mode="json")

    def batches(self, inputs: Any) -> Iterator[Batch]:
        """Yield the results for `inputs` in order, a few at a time. A subclass provides this."""
        raise NotImplementedError

    def detailed_batches(
        self,
        inputs: Any,
        decision: Decision,
        keep: Sequence[str] = (),
        explain: bool = False,
        level: float | None = None,
    ) -> Iterator[Batch]:
        """Yield as `batches` does, with the columns in `keep`, reasons and prediction intervals."""
        if level is not None:
            self.check_level(level)
        if keep or explain:
            raise self._only_for_tables("--keep" if keep else "--explain")
        return self.batches(inputs)

    def explain(self, inputs: Any, *, threshold: float | None = None) -> Any:
        """Predict each row of a table, and give the columns that contributed most.

        Parameters
        ----------
        inputs
            The rows, in any form that `predict` takes.
        threshold : float, optional
            As in `predict`.

        Returns
        -------
        pandas.DataFrame
            Each row's prediction, and for its three main reasons ``reason_N`` (a column's name),
            ``reason_N_value`` (its cell) and ``reason_N_effect`` (its Shapley value).

        Raises
        ------
        InputError
            If the model is a network, or if `predict` would raise.

        Examples
        --------
        >>> model.explain("new.csv")[["prediction", "reason_1"]]  # doctest: +SKIP
        """
        raise self._only_for_tables("explain")

    def predict_interval(self, inputs: Any, level: float = 0.9) -> Any:
        """Predict for each row of a table a range that holds its true value with some probability.

        The ranges come from the model's validation errors, by conformal prediction. They are
        wider where those were larger, and keep their level for rows like those of training.

        Parameters
        ----------
        inputs
            The rows, in any form that `predict` takes.
        level : float, default=0.9
            The share of the true values that the ranges should hold.

        Returns
        -------
        pandas.DataFrame
            The columns ``lower`` and ``upper``, with the index of `inputs` if it has one.

        Raises
        ------
        InputError
            If the model is a classifier or a network, or is from a release without intervals, if
            it had too few validation rows for `level`, or if `predict` would raise.

        Examples
        --------
        >>> model.predict_interval("new.csv", 0.8)["upper"]  # doctest: +SKIP
        """
        return self.check_level(level)

    def check_level(self, level: float) -> float:
        """Return the level of a prediction interval, or raise InputError if there can be none."""
        raise InputError("prediction intervals need a table's model, and this one is a network")

    def decision(self, threshold: float | None = None) -> Decision:
        """Return the bundle's own rule for choosing a class, or that of `threshold`."""
        return self._decision.at(threshold, self.classes)

    def predict(self, inputs: Any, *, threshold: float | None = None) -> np.ndarray:
        """Predict a label or a number for each input.

        Parameters
        ----------
        inputs : path, array, tensor, DataFrame, PIL image or list
            A network takes an image file, a folder or list of them, an array, or a table of
            numbers. A table's model takes a table's file, a DataFrame, dicts or rows.
        threshold : float, optional
            Of two classes, choose `positive_class` if its probability is at least this.

        Returns
        -------
        numpy.ndarray
            One prediction for each input, in order. It has a column for each output if a
            regression has several.

        Raises
        ------
        InputError
            If the inputs cannot be read or do not fit the model, or if `threshold` lies outside
            0..1 or the model does not have two classes. It is a ValueError.
        TrialyardError
            If a network's output is not finite.

        Examples
        --------
        >>> model.predict("new.csv", threshold=0.1)  # doctest: +SKIP
        array(['no', 'yes', 'no'], dtype='<U3')
        """
        decision = self.decision(threshold)
        return _concatenate([self.predictions(batch, decision) for batch in self.batches(inputs)])

    def predict_proba(self, inputs: Any) -> np.ndarray:
        """Predict the probability of each class for each input.

        Parameters
        ----------
        inputs : path, array, tensor, DataFrame, PIL image or list
            As in `predict`.

        Returns
        -------
        numpy.ndarray
            A row for each input, and a column for each of `classes`.

        Raises
        ------
        InputError
            If the model is a regression, or if `predict` would raise.

        Examples
        --------
        >>> model.predict_proba("new.csv").shape  # doctest: +SKIP
        (3, 2)
        """
        if not self.classes:
            raise InputError("this model predicts numbers, which have no class probabilities")
        return _concatenate([batch.values for batch in self.batches(inputs)])

    def predictions(self, batch: Batch, decision: Decision | None = None) -> np.ndarray:
        """Return the labels or numbers that a batch's values stand for."""
        if not self.classes:
            values = batch.values.reshape(len(batch.values), -1)
            return values[:, 0] if values.shape[1] == 1 else values
        mixed = len(set(map(type, self.classes))) > 1
        chosen = (decision or self._decision)(batch.values)
        return np.array(self.classes, dtype=object if mixed else None)[chosen]

    def _only_for_tables(self, what: str) -> InputError:
        return InputError(f"{what} needs a table's model, and {self._folder} holds a network")


def _concatenate(parts: list[np.ndarray]) -> np.ndarray:
    if not parts:
        raise InputError("there are no inputs to predict from")
    return np.concatenate(parts)


def note(text: str) -> None:
    """Tell the user something about the inputs: on stderr, or through `collected_notes`."""
    if (notes := _collected.get()) is None:
        say(text)
    elif text not in notes:
        notes.append(text)


@contextlib.contextmanager
def collected_notes() -> Iterator[list[str]]:
    """Yield a list that gets this thread's notes, each once, in place of stderr."""
    notes: list[str] = []
    token = _collected.set(notes)
    try:
        yield notes
    finally:
        _collected.reset(token)
