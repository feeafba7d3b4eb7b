"""What every family of models is given, and has in common."""

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Annotated, Any, ClassVar, NamedTuple

import numpy as np
from pydantic import BaseModel, ConfigDict, Field
from scipy.optimize import minimize_scalar
from scipy.special import log_softmax

from trialyard.tables.encoder import Features

Count = Annotated[int, Field(ge=1)]
Positive = Annotated[float, Field(gt=0, allow_inf_nan=False)]
Penalty = Annotated[float, Field(ge=0, allow_inf_nan=False)]
Share = Annotated[float, Field(gt=0, le=1)]

MAX_RATE = 0.3  # of boosting
RATE_TIMES_TREES = 20  # that boosting needs, so short time means longer steps


@dataclass(frozen=True)
class Rows:
    """Encoded rows with their targets and weights."""

    features: Features
    targets: np.ndarray
    weights: np.ndarray  # 1 on average

    def __len__(self) -> int:
        return len(self.targets)

    def __getitem__(self, rows: np.ndarray | slice) -> "Rows":
        return Rows(self.features[rows], self.targets[rows], self.weights[rows])


class Fold(NamedTuple):
    """The rows that one model trains on, and those that validate it."""

    train: Rows  # any start of them is a fair sample
    validation: Rows | None  # a last model, of all rows, has none


@dataclass(frozen=True)
class FitJob:
    """The folds to fit a model on, and the time by which to end."""

    folds: Sequence[Fold]
    classes: int  # 0 for a regression
    is_absolute: bool  # whether a regression's errors count as they are, not squared
    seed: int
    end: float  # as `time.monotonic()`

    @property
    def left(self) -> float:
        return self.end - time.monotonic()

    @property
    def validated(self) -> list[Rows]:
        """The validation rows of the first folds, which are those that have any."""
        return [fold.validation for fold in self.folds if fold.validation is not None]

    def mean(self, losses: Sequence[Any]) -> Any:
        """Average the folds' losses. One stopping point for all folds overfits least."""
        return np.average(losses, 0, [rows.weights.sum() for rows in self.validated])

    def target_matrix(self, rows: Rows) -> np.ndarray:
        """Return the targets as a matrix: one-hot classes, or one column of numbers."""
        return np.eye(self.classes)[rows.targets] if self.classes else rows.targets[:, None]


class Fitted(NamedTuple):
    """The result of a family's `fit`."""

    learners: list[Any]  # one for each fold
    rows: int  # that the first of them learnt from
    steps: int  # trees, epochs or iterations


class Family(BaseModel):
    """A kind of model. Its fields are its hyperparameters."""

    model_config = ConfigDict(extra="forbid")
    time_share: ClassVar[float] = 0.65  # of the most seconds that a trial may take
    library: ClassVar[str] = ""  # a module that is slow to import, and that only `fit` needs

    formulas: Annotated[int, Field(ge=0)] = 0  # differences, sums, products and ratios to derive
    target_encoding: bool = False  # of categories, alone and in pairs
    best_numbers: Annotated[int, Field(ge=0)] = 0  # how many of the numbers it sees; 0 for all

    @property
    def derives(self) -> bool:
        """Whether its model sees other features than the encoded ones."""
        return bool(self.formulas or self.target_encoding or self.best_numbers)

    def fit(self, job: FitJob) -> Fitted:
        """Fit a model for each fold by `job.end`, a smaller one if the time is short."""
        raise NotImplementedError


def affordable_rows(job: FitJob, fit: Callable[[Rows], Any], first: int, power: float = 1) -> int:
    """Estimate the rows that each fold has time for, if `fit` takes rows ** `power`."""
    train, most = job.folds[0].train, max(len(fold.train) for fold in job.folds)
    rows = max(first, 2 * job.classes)
    while most > 1.5 * rows:
        start = time.monotonic()
        fit(train[:rows])
        room = 0.8 * job.left / len(job.folds) / (time.monotonic() - start)
        affordable = rows * max(room, 1) ** (1 / power)
        if affordable >= most or room < 12:  # else the time was mostly overhead
            return int(min(most, affordable))
        rows = int(rows * (room / 6) ** (1 / power))
    return most


def rate_for_trees(rate: float, trees: float) -> float:
    """Return the learning rate for a booster that has time for only so many trees."""
    return max(rate, min(RATE_TIMES_TREES / max(trees, 1), MAX_RATE))


def fit_temperature(learners: Sequence[Any], job: FitJob) -> None:
    """Scale the scores of models that know no probabilities, so that their softmax gives some."""
    pairs = list(zip(learners, job.validated, strict=False))
    scores = np.concatenate([learner.scores(rows.features) for learner, rows in pairs])
    targets = np.concatenate([rows.targets for _, rows in pairs])
    weights = np.concatenate([rows.weights for _, rows in pairs])

    def loss(factor: float) -> float:
        return -weights @ log_softmax(factor * scores, 1)[np.arange(len(targets)), targets]

    factor = np.float32(minimize_scalar(loss, bounds=(0.1, 30), options={"xatol": 0.02}).x)
    for learner in learners:
        learner.weights, learner.bias = learner.weights * factor, learner.bias * factor
