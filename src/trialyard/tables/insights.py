"""Measures what the report tells of a table's model, and stores it in the bundle."""

import contextlib
from pathlib import Path

import numpy as np
from pydantic import ValidationError

from trialyard.models.bundles.diagnostics import (
    FILE,
    Bin,
    Calibration,
    Insights,
    Loss,
    PrecisionRecallCurve,
)
from trialyard.models.bundles.model import Decision
from trialyard.tables.held_out import HeldOut, Probe
from trialyard.tables.importance import Z, permutation_importance
from trialyard.tables.partial_dependence import effects_of
from trialyard.tables.schema import Schema

FEWEST_ROWS = 5
MOST_BINS, ROWS_A_BIN = 10, 30


def write_insights(
    draft: Path,
    schema: Schema,
    classes: list[str],
    held_out: HeldOut | None,
    actual: np.ndarray,
    outputs: np.ndarray,
    weights: np.ndarray,
    seconds: float,
) -> None:
    """`actual`, `outputs` and `weights` are of all validation rows.

    The fewer the `seconds`, the fewer held-out rows and shuffles are used.
    """
    counts = weights > 0
    actual, outputs, weights = actual[counts], outputs[counts], weights[counts]
    insights = Insights(rows=len(actual), weighted=len(np.unique(weights)) > 1)
    labels: dict[int, str | None] = dict(enumerate(classes)) or {0: None}
    # A number that is not finite ends the measuring: the model is still worth its bundle.
    with np.errstate(all="ignore"), contextlib.suppress(ValidationError):
        if len(classes) == 2:
            positive = Decision(schema.class_weights, schema.positive).positive_index
            labels, label = {positive: classes[positive]}, classes[positive]
            chances, hits = outputs[:, positive].astype(float), actual == positive
            insights.calibration = _calibration(label, chances, hits, weights)
            threshold = 0.5 if schema.threshold is None else schema.threshold
            insights.trade_off = _trade_off(label, chances, hits, weights, threshold)
        elif classes:
            hits = outputs.argmax(1) == actual
            insights.calibration = _calibration(None, outputs.max(1), hits, weights)
        if held_out and seconds > 0 and np.count_nonzero(held_out.weights) >= FEWEST_ROWS:
            probe = Probe(held_out, seconds)
            loss: Loss = "log-loss" if classes else "mae" if schema.metric == "mae" else "rmse"
            insights.importance = permutation_importance(probe, schema.columns, loss)
            if insights.importance:
                insights.effects = effects_of(probe, schema, insights.importance, labels)
    (draft / FILE).write_text(insights.model_dump_json(), encoding="utf-8")


def _calibration(
    label: str | None, chances: np.ndarray, hits: np.ndarray, weights: np.ndarray
) -> Calibration | None:
    if len(chances) < FEWEST_ROWS:
        return None
    # Bins of equally many rows would put all the likely rows of a rare class into one.
    ordered = np.sort(chances)
    mass = np.cumsum(1 + ordered / (ordered.mean() or 1))
    count = min(max(len(chances) // ROWS_A_BIN, 2), MOST_BINS)
    edges = ordered[np.searchsorted(mass, mass[-1] * np.arange(1, count) / count)]
    places = np.searchsorted(edges, chances, side="right")
    bins, error = [], 0.0
    for place in np.unique(places):
        inside = places == place
        shares = weights[inside] / weights[inside].sum()
        predicted, observed = shares @ chances[inside], min(shares @ hits[inside], 1)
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
    label: str, chances: np.ndarray, hits: np.ndarray, weights: np.ndarray, chosen: float
) -> PrecisionRecallCurve | None:
    if not hits.any():
        return None
    usual = np.quantile(chances[hits], np.linspace(0, 1, 41)).round(4)  # a rare class's are small
    thresholds = np.unique([*np.arange(101) / 100, *usual, chosen])
    order = np.argsort(-chances)
    reached = np.searchsorted(-chances[order], -thresholds, side="right")
    flagged, found = (np.r_[0, some[order].cumsum()] for some in (weights, weights * hits))
    return PrecisionRecallCurve(
        label=label,
        chosen=chosen,
        thresholds=thresholds.tolist(),
        precision=[found[count] / flagged[count] if count else None for count in reached],
        recall=(found[reached] / found[-1]).tolist(),
        flagged=(flagged[reached] / flagged[-1]).tolist(),
    )
