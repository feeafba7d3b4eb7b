"""A target's trend in time. Models learn what it leaves, and it goes on past the training rows."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from pydantic import BaseModel

from trialyard.sheets.column import Column
from trialyard.tables.calendars import JOINED, dates_in

FILE = "trend.json"  # beside the encoder of the same rows
KNOTS = np.r_[np.linspace(0, 0.8, 13), 1]  # in the training period; the last fifth goes on
STIFFNESSES = (1e4, 10, 1)  # the cost of a bend, in errors; the first gives a straight line
CLEAR_GAIN = 0.97  # the most that a trend may leave of the squared error, to be worth it
SIMPLER = 0.9  # the same for a trend that bends more easily, against a stiffer one
RIDGE, ROUNDS = 0.05, 20


class Clock(BaseModel):
    """Turns the columns of a time into one number: days for a date, or else the coarsest unit."""

    columns: list[str]
    units: list[float]  # of each part of the time; a year, a month and a day are one part

    @classmethod
    def fit(cls, columns: Sequence[Column], values: Sequence[Any]) -> "Clock":
        """`columns` are those of the time, the coarsest first."""
        finer = (part[np.isfinite(part)] for part in _parts(columns, values)[1:])
        units = 1 / np.cumprod([1, *(np.ptp(part) + 1 for part in finer)])
        return cls(columns=[column.name for column in columns], units=units.tolist())

    def times(self, columns: Sequence[Column], values: Sequence[Any]) -> np.ndarray:
        """Read each row's time from any columns that include the clock's. It may be NaN."""
        places = [[column.name for column in columns].index(name) for name in self.columns]
        parts = _parts([columns[at] for at in places], [values[at] for at in places])
        return sum((unit * part for unit, part in zip(self.units, parts, strict=True)), np.zeros(1))


def _parts(columns: Sequence[Column], values: Sequence[Any]) -> list[np.ndarray]:
    if (days := dates_in(columns, values).get(JOINED)) is not None:
        return [days]
    return [np.asarray(cells, float) for cells in values]


class Trend(BaseModel):
    """A line through `levels` at `knots`. It is level before them, and keeps its slope after."""

    clock: Clock
    knots: list[float]
    levels: list[float]

    def at(self, times: np.ndarray) -> np.ndarray:
        """A row with no time gets the latest level that training saw."""
        times = np.nan_to_num(times, nan=self.knots[-1])
        slope = (self.levels[-1] - self.levels[-2]) / (self.knots[-1] - self.knots[-2])
        return np.interp(times, self.knots, self.levels) + slope * (times - self.knots[-1]).clip(0)


def read_trend(folder: Path) -> Trend | None:
    path = folder / FILE
    return Trend.model_validate_json(path.read_bytes()) if path.exists() else None


class Timed(NamedTuple):
    """Some rows of a split. No column of `inputs` only rises or only falls with the time."""

    times: np.ndarray
    inputs: np.ndarray
    targets: np.ndarray
    weights: np.ndarray


def choose_stiffness(clock: Clock, folds: Sequence[tuple[Timed, Timed]]) -> float | None:
    """Choose the trend that forward validation supports, if there is one.

    It must beat holding the last level on the whole, in most periods and in the latest.
    """
    if not all(len(set(train.times)) > 1 and len(later.times) for train, later in folds):
        return None
    errors = np.array([[_errors(clock, *fold, one) for fold in folds] for one in STIFFNESSES])
    going_on, held = errors[..., 0], errors[..., 1]
    best = int((going_on.mean(1) / SIMPLER ** np.arange(len(STIFFNESSES))).argmin())
    trended, flat = going_on[best], held[held.mean(1).argmin()]
    wins = trended < flat
    helps = trended.mean() < CLEAR_GAIN * flat.mean() and wins.mean() > 0.5 and wins[-1]
    return STIFFNESSES[best] if helps else None


def fit_trend(clock: Clock, rows: Timed, stiffness: float) -> tuple[Trend, np.ndarray]:
    """Fit the trend jointly with ridge weights of the inputs, which may explain part of a rise.

    Its bends have an L1 penalty, so that there are few. Reweighted least squares solves that.
    """
    first, span = rows.times.min(), np.ptp(rows.times)
    centre, deviation = rows.targets.mean(), rows.targets.std() or 1
    targets, count = (rows.targets - centre) / deviation, len(KNOTS)
    matrix = np.hstack([_hinges((rows.times - first) / span), rows.inputs])
    weighted = matrix.T * rows.weights
    gram, moments = weighted @ matrix, weighted @ targets
    penalties = np.r_[0, 0, np.full(count - 2, 1e-6), np.full(rows.inputs.shape[1], RIDGE)]
    for _ in range(ROUNDS):
        solved = np.linalg.solve(gram + np.diag(penalties), moments)
        error = np.sqrt(rows.weights @ (targets - matrix @ solved) ** 2) + 1e-9
        penalties[2:count] = stiffness * error / (count * (abs(solved[2:count]) + 1e-9))
    levels = centre + deviation * _hinges(KNOTS) @ solved[:count]
    trend = Trend(clock=clock, knots=(first + span * KNOTS).tolist(), levels=levels.tolist())
    return trend, deviation * solved[count:]


def _hinges(times: np.ndarray) -> np.ndarray:
    """A constant, the time itself, and the time since each inner knot."""
    return np.column_stack([np.ones(len(times)), (times[:, None] - KNOTS[:-1]).clip(0)])


def _errors(clock: Clock, train: Timed, later: Timed, stiffness: float) -> list[float]:
    """The squared error of the later rows if the trend goes on, and if it is held."""
    trend, weights = fit_trend(clock, train, stiffness)
    rest = later.targets - later.inputs @ weights
    forecasts = trend.at(later.times), trend.levels[-1]
    return [float(np.average((rest - one) ** 2, 0, later.weights)) for one in forecasts]
