"""Derive features from a table's dates, which are days since 1970, and fit a target's trend."""

from collections.abc import Iterator, Sequence
from itertools import product
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from pydantic import BaseModel

from trialyard.data.sheets.column import Column

COMBINED_DATE = ""  # the name of a date that stands in columns for its year, month, day and hour


def dates_in(columns: Sequence[Column], values: Sequence[Any]) -> dict[str, np.ndarray]:
    pairs = list(zip(columns, values, strict=True))
    dates = {one.name: np.asarray(cells, float) for one, cells in pairs if one.kind == "date"}
    parts = {one.name.lower(): cells for one, cells in pairs if one.kind == "number"}
    if not dates and {"year", "month", "day"} <= set(parts):
        year, month, day, hour = (
            np.asarray(parts.get(name, 0), float).clip(-1e4, 1e4)
            for name in ("year", "month", "day", "hour")
        )
        months = 12 * (year - 1970) + month - 1
        firsts = np.nan_to_num(months).astype(int).astype("M8[M]").astype("M8[D]").astype(float)
        dates[COMBINED_DATE] = np.where(np.isnan(months), np.nan, firsts) + day - 1 + hour / 24
    return dates


def calendar_features(days: np.ndarray, first: float, last: float) -> Iterator[np.ndarray]:
    """Yield the time itself, held within the training period, and each cycle that it covers.

    A cycle seen only in part would be taken for a trend, and then run on or start again.
    """
    yield days.clip(first, last)
    whole = np.floor(days)
    if last - first >= 1:
        yield (days % 1 * 24).round(3)
    if last - first >= 7:
        yield (whole + 3) % 7
    if last - first >= 90:
        dates = np.nan_to_num(whole).astype(np.int64).astype("datetime64[D]")
        yield np.where(np.isnan(days), np.nan, (dates - dates.astype("datetime64[M]")).astype(int))
    if last - first >= 500:
        season = 2 * np.pi * days / 365.2425
        yield from (np.sin(season), np.cos(season))


# A target's trend in time. Models learn what it leaves, and it goes on past the training ro

TREND_FILE = "trend.json"  # beside the encoder of the same rows
KNOTS = np.r_[np.linspace(0, 0.8, 13), 1]  # in the training period; the last fifth goes on
STIFFNESSES = (1e4, 10, 1)  # the cost of a bend, in errors; the first gives a straight line
RIDGES = (0.05, 1e-4)  # for each row; the first leaves the trend a rise that an input shares
CLEAR_GAIN = 0.97  # the most that a trend may leave of the squared error, to be worth it
SIMPLER = 0.9  # the same for a trend that bends more easily, against a stiffer one
ROUNDS = 20  # of reweighting


class TimeAxis(BaseModel):
    """Turns the columns of a time into one number: days for a date, or else the coarsest unit."""

    columns: list[str]
    units: list[float]  # of each part of the time; a year, a month and a day are one part

    @classmethod
    def fit(cls, columns: Sequence[Column], values: Sequence[Any]) -> "TimeAxis":
        """Fit the axis to the columns of a time, the coarsest first."""
        finer = (part[np.isfinite(part)] for part in _parts(columns, values)[1:])
        units = 1 / np.cumprod([1, *(np.ptp(part) + 1 for part in finer)])
        return cls(columns=[column.name for column in columns], units=units.tolist())

    def times(self, columns: Sequence[Column], values: Sequence[Any]) -> np.ndarray:
        """Read each row's time from any columns that include the clock's. It may be NaN."""
        places = [[column.name for column in columns].index(name) for name in self.columns]
        parts = _parts([columns[at] for at in places], [values[at] for at in places])
        return sum((unit * part for unit, part in zip(self.units, parts, strict=True)), np.zeros(1))


def _parts(columns: Sequence[Column], values: Sequence[Any]) -> list[np.ndarray]:
    if (days := dates_in(columns, values).get(COMBINED_DATE)) is not None:
        return [days]
    return [np.asarray(cells, float) for cells in values]


class Trend(BaseModel):
    """A line through `levels` at `knots`. It is level before them, and keeps its slope after."""

    clock: TimeAxis
    knots: list[float]
    levels: list[float]

    def at(self, times: np.ndarray) -> np.ndarray:
        """Evaluate the trend. A row with no time gets the latest level that training saw."""
        times = np.nan_to_num(times, nan=self.knots[-1])
        slope = (self.levels[-1] - self.levels[-2]) / (self.knots[-1] - self.knots[-2])
        return np.interp(times, self.knots, self.levels) + slope * (times - self.knots[-1]).clip(0)


def read_trend(folder: Path) -> Trend | None:
    path = folder / TREND_FILE
    return Trend.model_validate_json(path.read_bytes()) if path.exists() else None


class TimedRows(NamedTuple):
    """Some rows of a split."""

    times: np.ndarray
    inputs: np.ndarray
    targets: np.ndarray
    weights: np.ndarray
    is_clock: np.ndarray  # for each input, whether it only rises or only falls with the time


class Penalty(NamedTuple):
    """The regularization of a trend."""

    stiffness: float
    ridge: float


def choose_penalty(clock: TimeAxis, folds: Sequence[tuple[TimedRows, TimedRows]]) -> Penalty | None:
    """Choose the trend that forward validation supports, if there is one.

    It must beat holding the last level on the whole, in most periods and in the latest.
    """
    if not all(len(set(train.times)) > 1 and len(later.times) for train, later in folds):
        return None
    penalties = [Penalty(*one) for one in product(STIFFNESSES, RIDGES)]
    errors = np.array([[_errors(clock, *fold, one) for fold in folds] for one in penalties])
    extrapolated, held = errors[..., 0], errors[..., 1]
    handicaps = SIMPLER ** np.arange(len(STIFFNESSES)).repeat(len(RIDGES))
    best = int((extrapolated.mean(1) / handicaps).argmin())
    trended, flat = extrapolated[best], held[held.mean(1).argmin()]
    wins = trended < flat
    helps = trended.mean() < CLEAR_GAIN * flat.mean() and wins.mean() > 0.5 and wins[-1]
    return penalties[best] if helps else None


def fit_trend(clock: TimeAxis, rows: TimedRows, penalty: Penalty) -> Trend:
    """Fit the trend jointly with ridge weights of the inputs, which may explain part of a rise.

    Its bends have an L1 penalty, so that there are few. Reweighted least squares solves that.
    """
    first, span = rows.times.min(), np.ptp(rows.times)
    centre, deviation = rows.targets.mean(), rows.targets.std() or 1
    targets, count = (rows.targets - centre) / deviation, len(KNOTS)
    # A second clock would take a share of the trend, and no tree can carry that on.
    matrix = np.hstack([_hinges((rows.times - first) / span), rows.inputs[:, ~rows.is_clock]])
    weighted = matrix.T * rows.weights
    gram, moments = weighted @ matrix, weighted @ targets
    penalties = np.full(len(gram), penalty.ridge * len(targets))
    penalties[:2], penalties[2:count] = 0, 1e-6
    for _ in range(ROUNDS):
        solved = np.linalg.solve(gram + np.diag(penalties), moments)
        error = np.sqrt(rows.weights @ (targets - matrix @ solved) ** 2) + 1e-9
        penalties[2:count] = penalty.stiffness * error / (count * (abs(solved[2:count]) + 1e-9))
    levels = centre + deviation * _hinges(KNOTS) @ solved[:count]
    return Trend(clock=clock, knots=(first + span * KNOTS).tolist(), levels=levels.tolist())


def _hinges(times: np.ndarray) -> np.ndarray:
    """Return a constant, the time itself, and the time since each inner knot."""
    return np.column_stack([np.ones(len(times)), (times[:, None] - KNOTS[:-1]).clip(0)])


def _errors(clock: TimeAxis, train: TimedRows, later: TimedRows, penalty: Penalty) -> list[float]:
    """Return the squared error of the later rows if the trend goes on, and if it is held.

    A ridge regression stands for the models that learn what the trend leaves.
    """
    trend = fit_trend(clock, train, penalty)
    left = train.targets - trend.at(train.times)
    means, level = np.average(train.inputs, 0, train.weights), np.average(left, 0, train.weights)
    weighted = (centred := train.inputs - means).T * train.weights
    slopes = np.linalg.solve(weighted @ centred + np.eye(len(means)), weighted @ (left - level))
    rest = later.targets - level - (later.inputs - means) @ slopes
    forecasts = trend.at(later.times), trend.levels[-1]
    return [float(np.average((rest - one) ** 2, 0, later.weights)) for one in forecasts]
