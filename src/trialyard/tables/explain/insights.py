"""Measure what the report shows of a table's model, and store it in the bundle."""

import contextlib
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from pydantic import ValidationError

from trialyard.data.sheets.column import Column
from trialyard.models.bundles.diagnostics import (
    FILE,
    Axis,
    Bin,
    Calibration,
    Curve,
    Importance,
    Insights,
    Loss,
    PartialDependence,
    PrecisionRecallCurve,
)
from trialyard.models.bundles.model import Decision
from trialyard.tables.explain.drift import profile_columns
from trialyard.tables.explain.importance import (
    Alteration,
    HeldOut,
    Probe,
    Z,
    permutation_importance,
)
from trialyard.tables.schema import ColumnProfile, Schema

MIN_ROWS = 5
MAX_BINS, ROWS_PER_BIN = 10, 30


def write_insights(
    draft: Path,
    schema: Schema,
    classes: list[str],
    held_out: HeldOut | None,
    y_true: np.ndarray,
    outputs: np.ndarray,
    weights: np.ndarray,
    seconds: float,
) -> None:
    """Write the calibration, the precision-recall curve, and the columns' effects.

    `y_true`, `outputs` and `weights` are those of all validation rows.

    The fewer the `seconds`, the fewer held-out rows and shuffles are used.
    """
    counts = weights > 0
    y_true, outputs, weights = y_true[counts], outputs[counts], weights[counts]
    insights = Insights(rows=len(y_true), weighted=len(np.unique(weights)) > 1)
    labels: dict[int, str | None] = dict(enumerate(classes)) or {0: None}
    # A number that is not finite ends the measuring: the model is still worth its bundle.
    with np.errstate(all="ignore"), contextlib.suppress(ValidationError):
        if len(classes) == 2:
            positive = Decision(schema.class_weights, schema.positive).positive_index
            labels, label = {positive: classes[positive]}, classes[positive]
            y_score, is_positive = outputs[:, positive].astype(float), y_true == positive
            insights.calibration = _calibration(label, y_score, is_positive, weights)
            threshold = 0.5 if schema.threshold is None else schema.threshold
            insights.trade_off = _trade_off(label, y_score, is_positive, weights, threshold)
        elif classes:
            is_positive = outputs.argmax(1) == y_true
            insights.calibration = _calibration(None, outputs.max(1), is_positive, weights)
        if held_out and seconds > 0 and np.count_nonzero(held_out.weights) >= MIN_ROWS:
            probe = Probe(held_out, seconds)
            loss: Loss = "log-loss" if classes else "mae" if schema.metric == "mae" else "rmse"
            insights.importance = permutation_importance(probe, schema.columns, loss)
            if insights.importance:
                insights.effects = partial_dependence(probe, schema, insights.importance, labels)
    (draft / FILE).write_text(insights.model_dump_json(), encoding="utf-8")


def _calibration(
    label: str | None, y_score: np.ndarray, is_positive: np.ndarray, weights: np.ndarray
) -> Calibration | None:
    if len(y_score) < MIN_ROWS:
        return None
    # Bins of equally many rows would put all the likely rows of a rare class into one.
    ordered = np.sort(y_score)
    mass = np.cumsum(1 + ordered / (ordered.mean() or 1))
    count = min(max(len(y_score) // ROWS_PER_BIN, 2), MAX_BINS)
    edges = ordered[np.searchsorted(mass, mass[-1] * np.arange(1, count) / count)]
    places = np.searchsorted(edges, y_score, side="right")
    bins, error = [], 0.0
    for place in np.unique(places):
        inside = places == place
        shares = weights[inside] / weights[inside].sum()
        predicted, observed = shares @ y_score[inside], min(shares @ is_positive[inside], 1)
        low, high = _wilson_interval(observed, rows=1 / (shares @ shares))
        bins.append(
            Bin(predicted=predicted, observed=observed, low=low, high=high, rows=len(shares))
        )
        error += abs(predicted - observed) * weights[inside].sum() / weights.sum()
    return Calibration(label=label, bins=bins, error=error)


def _wilson_interval(share: float, rows: float) -> tuple[float, float]:
    middle = share + Z**2 / (2 * rows)
    margin = Z * np.sqrt(share * (1 - share) / rows + Z**2 / (4 * rows**2))
    return (middle - margin) / (1 + Z**2 / rows), (middle + margin) / (1 + Z**2 / rows)


def _trade_off(
    label: str, y_score: np.ndarray, is_positive: np.ndarray, weights: np.ndarray, chosen: float
) -> PrecisionRecallCurve | None:
    if not is_positive.any():
        return None
    usual = np.quantile(y_score[is_positive], np.linspace(0, 1, 41)).round(
        4
    )  # a rare class's are small
    thresholds = np.unique([*np.arange(101) / 100, *usual, chosen])
    order = np.argsort(-y_score)
    reached = np.searchsorted(-y_score[order], -thresholds, side="right")
    flagged, found = (np.r_[0, some[order].cumsum()] for some in (weights, weights * is_positive))
    return PrecisionRecallCurve(
        label=label,
        chosen=chosen,
        thresholds=thresholds.tolist(),
        precision=[found[count] / flagged[count] if count else None for count in reached],
        recall=(found[reached] / found[-1]).tolist(),
        flagged=(flagged[reached] / flagged[-1]).tolist(),
    )


# Partial dependence: the mean prediction when every row gets the same value in one column.

MAX_COLUMNS, MAX_CURVES = 6, 5
POINTS, MAX_CATEGORIES = 11, 8
MIN_GRID_ROWS, MAX_GRID_ROWS = 12, 300
END = 0.95  # of the time
WEEKDAYS = ["Mon", "Tue", "Wed", "Thu", "Fri", "Sat", "Sun"]
MONTHS = ["Jan", "Feb", "Mar", "Apr", "May", "Jun", "Jul", "Aug", "Sep", "Oct", "Nov", "Dec"]

Setter = Callable[[np.ndarray, Any], np.ndarray]  # from some cells and a point to new cells


def _fill(cells: np.ndarray, point: Any) -> np.ndarray:
    return np.full(len(cells), point, cells.dtype)


@dataclass
class _Grid:
    """The values that one column is set to, for one curve of partial dependence."""

    place: int
    axis: Axis
    points: list[Any]
    set_to: Setter = _fill
    names: list[str] | None = None  # of the points
    blank: bool = False  # whether a blank is tried after them
    omitted: int = 0

    def alterations(self, probe: Probe, rows: np.ndarray) -> list[Alteration]:
        cells = probe.values[self.place][rows]
        news = [self.set_to(cells, point) for point in self.points]
        news += [_fill(cells, np.nan)] if self.blank else []
        return [Alteration(rows, {self.place: new}) for new in news]


def partial_dependence(
    probe: Probe, schema: Schema, importance: Importance, labels: dict[int, str | None]
) -> list[PartialDependence]:
    """Measure the curves of the most important columns. `labels` names the outputs to draw."""
    grids: list[_Grid] = []
    columns, affordable = schema.columns, probe.affordable(END)
    for place in _important_columns(columns, importance):
        column = columns[place]
        more = _grids(place, column, probe.values[place], schema.profile.get(column.name))
        if _size(grids + more) * MIN_GRID_ROWS > affordable:
            break
        grids += more
    if not grids:
        return []
    rows, weights = _sample(probe, min(affordable // _size(grids), MAX_GRID_ROWS))
    alterations = [grid.alterations(probe, rows) for grid in grids]
    outputs = iter(probe.outputs([one for some in alterations for one in some]))
    means = [np.array([weights @ next(outputs) for _ in some]) for some in alterations]
    swings = [np.ptp(some, axis=0).max() for some in means]
    effects = []
    for grid, some, swing in zip(grids, means, swings, strict=True):
        rivals = (size for one, size in zip(grids, swings, strict=True) if one.place == grid.place)
        if swing >= max(rivals) / 4:  # of a date's parts, only those that act
            effects.append(_effect(columns[grid.place].name, grid, some, labels, len(rows)))
    return effects


def _important_columns(columns: list[Column], importance: Importance) -> list[int]:
    places = {column.name: at for at, column in enumerate(columns) if column.kind != "text"}
    least = max(importance.columns[0].value / 100, 0)
    rises = [one for one in importance.columns if one.column in places and one.value > least]
    sure = [one for rank, one in enumerate(rises) if one.low > 0 or rank < 3]
    return [places[str(one.column)] for one in sure[:MAX_COLUMNS]]


def _size(grids: list[_Grid]) -> int:
    return sum(len(grid.points) + grid.blank for grid in grids)


def _sample(probe: Probe, count: int) -> tuple[np.ndarray, np.ndarray]:
    """Pick rows from all over the range of predictions, and return them with their shares."""
    outputs, shares = probe.unaltered, probe.weights / probe.weights.sum()
    if count >= len(outputs):
        return np.arange(len(outputs)), shares
    order = np.lexsort((outputs.max(1), outputs.argmax(1)))
    picks = order[np.searchsorted(shares[order].cumsum(), (np.arange(count) + 0.5) / count)]
    rows, times = np.unique(picks, return_counts=True)
    return rows, times / count


def _grids(
    place: int, column: Column, cells: np.ndarray, known: ColumnProfile | None
) -> list[_Grid]:
    if column.kind == "category":
        if known is None or known.counts is None:  # an earlier release prepared the table
            [known] = profile_columns([column], [cells]).values()
        return _category_grids(place, known)
    present = cells[np.isfinite(cells)]
    if not len(present):
        return []
    grid = _Grid(place, "number", _points(present), blank=len(present) < 0.98 * len(cells))
    return _date_grids(grid, present) if column.kind == "date" else [grid]


def _category_grids(place: int, known: ColumnProfile) -> list[_Grid]:
    """Use the commonest values of all training rows, since the held-out rows' may be others."""
    counts = Counter(dict(zip(known.common, known.counts or (), strict=True)))
    counts += Counter({"": known.blanks})
    shown = [name for name, _ in counts.most_common(MAX_CATEGORIES)]
    omitted = len(known.categories.split()) + known.singles + bool(known.blanks) - len(shown)
    return [_Grid(place, "category", shown, omitted=omitted)] if len(shown) > 1 else []


def _points(present: np.ndarray) -> list[float]:
    """Pick values that occur, evenly by rank. If one fills most rows, the others count more."""
    if len(distinct := np.unique(present)) <= POINTS + 1:
        return distinct.tolist()
    shares = np.linspace(0.025, 0.975, POINTS)
    points = np.unique(np.quantile(present, shares, method="nearest"))
    if len(points) <= POINTS / 2:
        points = np.union1d(points, np.quantile(distinct, shares[1::2], method="nearest"))
    return points.tolist()


def _date_grids(plain: _Grid, days: np.ndarray) -> list[_Grid]:
    """Vary a date's trend, month, weekday and hour, each on its own."""
    span, typical = np.ptp(days), np.median(days)
    step = next((step for step in (364, 7, 1) if span >= 8 * step), 0)

    def near(cells: np.ndarray, day: Any, step: int = step) -> np.ndarray:
        return cells + np.round((day - cells) / step) * step if step else _fill(cells, day)

    def in_month(cells: np.ndarray, month: int) -> np.ndarray:
        years = np.floor(cells).astype("int64").astype("datetime64[D]").astype("datetime64[Y]")
        return near(cells, (years + np.timedelta64(month, "M")).astype("M8[D]").astype(int) + 14, 7)

    def on_weekday(cells: np.ndarray, weekday: int) -> np.ndarray:
        return cells - (np.floor(cells) + 3) % 7 + weekday  # 1970 began on a Thursday

    def at_hour(cells: np.ndarray, hour: int) -> np.ndarray:
        return np.floor(cells) + hour / 24 + 1e-9  # so that no rounding gives the hour before

    def grid(axis: Axis, points: Any, set_to: Setter, **more: Any) -> _Grid:
        def set_blanks_too(cells: np.ndarray, point: Any) -> np.ndarray:
            return set_to(np.where(np.isfinite(cells), cells, typical), point)

        return _Grid(plain.place, axis, list(points), set_blanks_too, **more)

    grids = [grid("date", plain.points, near, blank=plain.blank)]
    if span >= 1.5 * 365:
        grids.append(grid("month", range(12), in_month, names=MONTHS))
    if span >= 14 and len(np.unique(np.floor(days) % 7)) > 1:
        grids.append(grid("weekday", range(7), on_weekday, names=WEEKDAYS))
    if span >= 2 and len(hours := np.unique(np.floor(days % 1 * 24 + 1e-6))) > 2:
        grids.append(grid("hour", hours[:: 1 + (len(hours) > 12)].tolist(), at_hour))
    return grids


def _effect(
    name: str, grid: _Grid, means: np.ndarray, labels: dict[int, str | None], rows: int
) -> PartialDependence:
    """Build one column's curves. Of many classes, keep those whose probability moves most."""
    swings, count = np.ptp(means, axis=0), len(grid.points)
    drawn = sorted(sorted(labels, key=lambda output: -swings[output])[:MAX_CURVES])
    curves = [
        Curve(
            label=labels[output],
            means=means[:count, output].tolist(),
            blank=means[-1, output] if grid.blank else None,
        )
        for output in drawn
    ]
    values = grid.names or grid.points
    return PartialDependence(
        column=name, axis=grid.axis, values=values, curves=curves, rows=rows, omitted=grid.omitted
    )
