"""How a classifier's probabilities become a class."""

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


@dataclass(frozen=True)
class Decision:
    class_weights: list[float] = field(default_factory=list)
    positive: int | None = None  # of two classes, the one that a threshold is for
    threshold: float | None = None

    def __call__(self, probabilities: np.ndarray) -> np.ndarray:
        """A class number for each row."""
        return metrics.decide(
            probabilities, self.class_weights, self.positive_index, self.threshold
        )

    @property
    def positive_index(self) -> int:
        """`positive`, or else the rarer class, which has the larger weight, or else the second."""
        if self.positive is not None:
            return self.positive
        return 0 if self.class_weights and self.class_weights[0] > self.class_weights[1] else 1

    def at(self, threshold: float | None, classes: Sequence[Label]) -> "Decision":
        """With a user's threshold, if there is one."""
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


# JOINED: What `load_model` returns, whatever kind of model the bundle holds.


@dataclass(frozen=True)
class Reasons:
    """The reason of one rank for each row. It is blank where a row has fewer reasons."""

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


class Model:
    """A trained model. A subclass provides `batches`."""

    def __init__(self, folder: Path, manifest: Manifest) -> None:
        self.dialect = Dialect()  # of table files, where their own content leaves it open
        self._folder, self._manifest = folder, manifest
        self._decision = Decision()

    @property
    def classes(self) -> list[Label]:
        """The labels, in the order of `predict_proba`'s columns. Empty for a regression."""
        return list(self._manifest.classes)

    @property
    def positive_class(self) -> Label | None:
        """Of two classes, the one that a threshold is for."""
        return self.classes[self._decision.positive_index] if len(self.classes) == 2 else None

    @property
    def manifest(self) -> dict[str, Any]:
        return self._manifest.model_dump(mode="json")

    def batches(self, inputs: Any) -> Iterator[Batch]:
        """The results for `inputs`, in order and a few at a time."""
        raise NotImplementedError

    def detailed_batches(
        self, inputs: Any, decision: Decision, keep: Sequence[str] = (), explain: bool = False
    ) -> Iterator[Batch]:
        """As `batches`, with the input's columns in `keep`, and reasons for what is decided."""
        if keep or explain:
            raise self._only_for_tables("--keep" if keep else "--explain")
        return self.batches(inputs)

    def explain(self, inputs: Any, *, threshold: float | None = None) -> Any:
        """A DataFrame with each row's prediction and its main reasons."""
        raise self._only_for_tables("explain")

    def decision(self, threshold: float | None = None) -> Decision:
        """The bundle's own way to choose a class, or that of `threshold`."""
        return self._decision.at(threshold, self.classes)

    def predict(self, inputs: Any, *, threshold: float | None = None) -> np.ndarray:
        """A label or a number for each input, in order.

        With a `threshold`, `positive_class` is chosen from that probability on.
        """
        decision = self.decision(threshold)
        return _joined([self.predictions(batch, decision) for batch in self.batches(inputs)])

    def predict_proba(self, inputs: Any) -> np.ndarray:
        """A row for each input, and a column for each of `classes`."""
        if not self.classes:
            raise InputError("this model predicts numbers, which have no class probabilities")
        return _joined([batch.values for batch in self.batches(inputs)])

    def predictions(self, batch: Batch, decision: Decision | None = None) -> np.ndarray:
        """The labels or numbers that a batch's values stand for."""
        if not self.classes:
            values = batch.values.reshape(len(batch.values), -1)
            return values[:, 0] if values.shape[1] == 1 else values
        mixed = len(set(map(type, self.classes))) > 1
        chosen = (decision or self._decision)(batch.values)
        return np.array(self.classes, dtype=object if mixed else None)[chosen]

    def _only_for_tables(self, what: str) -> InputError:
        return InputError(f"{what} needs a table's model, and {self._folder} holds a network")


def _joined(parts: list[np.ndarray]) -> np.ndarray:
    if not parts:
        raise InputError("there are no inputs to predict from")
    return np.concatenate(parts)


# JOINED: What a model says about its inputs: on stderr, or to a caller that collects it.

_collected: ContextVar[list[str] | None] = ContextVar("notes", default=None)


def note(text: str) -> None:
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
