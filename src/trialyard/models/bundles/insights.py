"""`insights.json`: what a table's model relies on, and how far its probabilities hold."""

from pathlib import Path
from typing import Literal

from pydantic import BaseModel, ConfigDict, ValidationError

FILE = "insights.json"
VERSION = 1

Loss = Literal["log-loss", "rmse", "mae"]
Axis = Literal["number", "category", "date", "month", "weekday", "hour"]


class _Finite(BaseModel):
    model_config = ConfigDict(allow_inf_nan=False)


class Rise(_Finite):
    """How much the loss rises when a column is shuffled, with its 95% interval."""

    column: str | None  # None for all the columns that were not shuffled singly, together
    value: float
    low: float
    high: float
    rows: int
    shuffles: int


class Importance(_Finite):
    loss: Loss
    unshuffled: float  # the model's loss
    constant: float  # that of the best constant guess on the same rows
    columns: list[Rise]  # the largest first
    others: Rise | None = None


class Curve(_Finite):
    label: str | None  # the class whose probability this is; None in a regression
    means: list[float]  # at each of the effect's values
    blank: float | None = None  # where a number or a date is blank


class Effect(_Finite):
    """A partial dependence: the mean prediction when all rows get one value in a column."""

    column: str
    axis: Axis
    values: list[float] | list[str]  # a date is in days since 1970
    curves: list[Curve]
    rows: int
    omitted: int = 0  # rarer categories


class Bin(_Finite):
    predicted: float
    observed: float
    low: float  # the 95% interval of `observed`
    high: float
    rows: int


class Calibration(_Finite):
    label: str | None  # of two classes, the positive one; of more, each row's likeliest counts
    bins: list[Bin]
    error: float  # the expected calibration error


class TradeOff(_Finite):
    """What choosing the class `label` from each of the thresholds on would give."""

    label: str
    chosen: float  # one of the thresholds
    thresholds: list[float]
    precision: list[float | None]  # None where no row is chosen
    recall: list[float]
    flagged: list[float]  # the share of the rows that are chosen


class Insights(_Finite):
    version: int = VERSION
    rows: int  # of validation, on which `calibration` and `trade_off` rest
    weighted: bool = False
    importance: Importance | None = None
    effects: list[Effect] = []
    calibration: Calibration | None = None
    trade_off: TradeOff | None = None


def read_insights(folder: Path) -> Insights | None:
    """Those of the bundle in `folder`, if it has any that this release can read."""
    try:
        insights = Insights.model_validate_json((folder / FILE).read_bytes())
    except (OSError, ValidationError):
        return None
    return insights if insights.version <= VERSION else None
