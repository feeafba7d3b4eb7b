"""What a table's bundle and its prepared folder record, as JSON."""

from pathlib import Path
from typing import Any

import numpy as np
from pydantic import BaseModel, ConfigDict, ValidationError, model_validator

from trialyard.core.errors import InputError
from trialyard.core.objective import Direction, Objective
from trialyard.data.sheets.column import Column, Notation
from trialyard.models.bundles.manifest import CONSTANT, Fingerprint

VERSION = 5  # of the manifest's `table` and its files
PLAN_VERSION = 4  # of a prepared table
PLAN = "plan.json"
ENCODERS_1 = "encoders.skops"  # what a table of version 1 has in place of the encoder
LOSS = "val_loss"  # in a trial's result


class Member(BaseModel):
    """One trial's models, one for each fold, and their share in the prediction."""

    file: str
    family: str
    weight: float
    trial: int | None = None


class ColumnProfile(BaseModel):
    """What one column held in the training rows. `profile_columns` makes it."""

    rows: int
    blanks: int
    quantiles: list[float] = []  # of numbers or dates, from the least to the most
    categories: str = ""  # a checksum of each that has several rows, so that none is spelled out
    singles: int = 0  # categories of one row
    rare: int = 0  # rows whose category has one or two rows, or is not among `categories`
    background: list[float | str] = []  # typical values, which reasons compare a row with
    common: list[str] = []  # the commonest categories, in that order
    # The rows of each of `common`, or of numbers a histogram by `background`. From version 4 on.
    counts: list[int] | None = None


class Blend(BaseModel):
    """How the members' outputs become the ensemble's; ensemble.py has the formula."""

    shares: list[float]  # of each member in their mean
    scale: float = 1  # of that mean
    extras: list[float] = []  # each member's own weight, beside the mean
    bias: list[float] = []  # with none, the mean is all
    in_logs: bool = False  # whether the members predict log(1 + target), from version 5 on


class Coverage(BaseModel):
    """How often prediction intervals held the true value."""

    level: float  # the share that was asked for
    share: float
    width: float  # the median
    fifths: list[float]  # the share in each fifth of the rows, from the lowest predictions up
    widths: list[float]  # the median in each


class Schema(BaseModel):
    """The `table` of a bundle's manifest."""

    version: int = VERSION
    target: str
    target_notation: Notation | None = None  # of a regression, from version 4 on
    columns: list[Column]
    header: list[str]  # all of the training file's columns, in order
    dropped: dict[str, str]  # each with the reason
    missing: list[str] = []
    not_missing: list[str] = []
    metric: str
    class_weights: list[float] = []  # the class with the largest probability times this is chosen
    positive: int | None = None  # of two classes, the one that `threshold` is for
    threshold: float | None = None  # it is chosen from this probability on
    costs: list[list[float]] = []  # a row for each actual class, and a column for each predicted
    coverage: dict[str, Coverage] = {}  # by split, of a regression from version 5 on
    measured: str  # how the scores were
    group: str | None = None  # the columns that the split and the scores went by
    weight: str | None = None
    time: list[Column] = []
    members: list[Member] = []
    experiment: str | None = None  # the id of the search that the members came from
    profile: dict[str, ColumnProfile] = {}  # by column; older bundles have none
    folds: list[int] = []  # whose models predict; in version 1, all
    has_refit: bool = False  # whether the last is of all rows, and weighs as much as the others
    blend: Blend | None = None  # in version 1, the mean by the members' weights

    @property
    def learns_logs(self) -> bool:
        """Whether the trend, the members and their blend are all of log(1 + target)."""
        return self.metric == "rmsle"

    def transform_targets(self, targets: np.ndarray) -> np.ndarray:
        """Put targets on the scale that the models learn. `apply_blend` undoes it."""
        return np.log1p(targets) if self.learns_logs else targets

    @model_validator(mode="before")
    @classmethod
    def _migrate(cls, fields: Any) -> Any:
        if not isinstance(fields, dict) or not isinstance(fields.get("columns"), list):
            return fields
        profiles = fields.get("profile", {})
        if isinstance(dropped := fields.get("dropped"), dict):  # up to version 3, only it told
            roles = {"the group": "group", "the weight": "weight"}
            fields = {roles[why]: name for name, why in dropped.items() if why in roles} | fields
        return fields | {"columns": [_with_notation(one, profiles) for one in fields["columns"]]}


def _with_notation(column: Any, profiles: dict[str, Any]) -> Any:
    """Migrate a column. Up to version 3, a number had only its `unit` and its `typical` size."""
    if not isinstance(column, dict) or not isinstance(
        typical := column.get("typical"), int | float
    ):
        return column
    smallest, largest = 0, 10 * typical
    if quantiles := profiles.get(column.get("name", ""), {}).get("quantiles"):
        smallest, largest = max(quantiles[0], -quantiles[-1], 0), max(-quantiles[0], quantiles[-1])
    sizes = {"typical": typical, "smallest": smallest, "largest": largest}
    return column | {"notation": {"unit": column.get("unit"), **sizes}}


class Plan(BaseModel):
    """A prepared table: what the trials need to know, and what the user is told."""

    model_config = ConfigDict(ser_json_inf_nan="constants")  # a score may be NaN

    version: int = PLAN_VERSION
    dataset: str
    table: Schema
    classes: list[str]  # empty for a regression
    positive: int  # the rarest class
    rows: int
    folds: int
    has_test: bool
    has_final: bool = False  # whether one more model, of all rows, predicts in the folds' place
    tests_earlier: bool = False  # whether that one has the test rows, and one before it scores them
    has_refit: bool = False  # whether a model of all rows joins the folds', from version 4 on
    has_trend: bool = False
    is_short_of_time: bool = False  # for even one fit on all rows
    numbers: int = 0  # among the encoded features
    sizes: list[int] = []  # of the categories
    frequencies: list[int] = []  # for each, the number that tells how common it is, or -1
    has_words: bool = False
    scorer: str | None = None  # the file of an estimator's own scorer, if that is the metric
    seed: int
    direction: Direction
    constant: dict[str, dict[str, float]] = {}  # a constant guess's scores, by split
    fingerprint: Fingerprint | None = None  # of the rows that the model learns from
    baselines: dict[str, dict[str, dict[str, float]]] = {}  # the same of other rules, by name
    lines: list[str]
    warnings: list[str]

    @property
    def metric(self) -> str:
        return self.table.metric

    @property
    def is_absolute(self) -> bool:
        """Whether a regression's errors count as they are, and not squared."""
        return self.metric in ("mae", "mape")

    @property
    def costs(self) -> list[list[float]]:
        return self.table.costs

    @property
    def testing_folds(self) -> list[int]:
        return [self.folds] if self.has_final else list(range(self.folds))

    @property
    def predicting_folds(self) -> list[int]:
        if self.has_refit:
            return list(range(self.folds + 1))
        return [self.folds + 1] if self.tests_earlier else self.testing_folds

    @property
    def encodes_by_fold(self) -> bool:
        """Whether each fold has an encoder and features of its own, in a folder."""
        return self.has_final and self.version >= 3

    @property
    def rules(self) -> dict[str, dict[str, dict[str, float]]]:
        """The scores of every baseline."""
        return {CONSTANT: self.constant, **self.baselines}

    @property
    def objective(self) -> Objective:
        return Objective.to(self.direction).then_by(LOSS, Direction.MINIMIZE)


def read_plan(folder: Path) -> Plan:
    class Versioned(BaseModel):
        version: int

    try:
        content = (folder / PLAN).read_bytes()
        if Versioned.model_validate_json(content).version > PLAN_VERSION:
            raise InputError(f"a newer trialyard prepared {folder}; upgrade to use it")
        return Plan.model_validate_json(content)
    except (OSError, ValidationError):
        raise InputError(
            f"{folder} holds no prepared table; trialyard tune writes one into each experiment"
        ) from None
