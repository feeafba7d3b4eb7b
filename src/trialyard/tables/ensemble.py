"""Fit an ensemble of models: greedy selection, calibration, and the rule that picks a class."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np
from scipy.special import log_softmax, softmax

from trialyard.core import metrics
from trialyard.models.bundles.model import Decision
from trialyard.tables.schema import Blend, Plan
from trialyard.tables.scoring import GroundTruth, Predictions

if TYPE_CHECKING:  # predictions use this module, and must not load what training does
    from trialyard.tables.prepared import PreparedTable

ENSEMBLE_FOLDS = 4  # of the validation rows, when the ensemble itself is cross-validated
MAX_CELLS = 100_000  # rows times classes, that a blend is fitted on


@dataclass
class Ensemble:
    """The chosen members, how their outputs are blended, and how a class is picked."""

    members: list[int]  # places among the outputs that it was fitted on
    blend: Blend
    decision: Decision

    def scored(self, plan: Plan, truth: GroundTruth, outputs: np.ndarray) -> Predictions:
        result = apply_blend(self.blend, outputs[self.members])
        return Predictions(plan, truth, result, self.decision(result) if plan.classes else None)


def fit_ensemble(
    plan: Plan, truth: GroundTruth, outputs: np.ndarray, family_best: list[int]
) -> Ensemble:
    """Fit an ensemble on `outputs`, each model's predictions for the rows of `truth`."""
    if not np.isfinite(outputs).all() or (plan.version == 1 and len(outputs) == 1):
        # A trial on a table of version 1 is scored like those that ran before it: uncalibrated.
        return Ensemble([0], Blend(shares=[1]), Decision(plan.table.class_weights))
    most = max(MAX_CELLS // max(outputs.shape[2], 4), 2000)
    rows = np.random.default_rng(plan.seed).permutation(len(truth.y_true))[:most]
    y_true, weights, _ = truth.part(rows)
    weights = metrics.error_weights(plan.metric, y_true, weights)
    y_true = plan.table.transform_targets(y_true)
    # An amount that is rescaled to suit some periods is wrong in the next.
    blend = fit_blend(
        outputs[:, rows], y_true, weights, family_best, plan.is_absolute, plan.has_final
    )
    blend.in_logs = plan.table.learns_logs
    members = np.flatnonzero(member_weights(blend) + blend.shares).tolist()
    blend.shares = [blend.shares[at] for at in members]
    blend.extras = [blend.extras[at] for at in members] if blend.extras else []
    if plan.classes:
        return Ensemble(
            members, blend, tune_decision(plan, truth, apply_blend(blend, outputs[members]))
        )
    if plan.metric in ("mape", metrics.SCORER):
        blend = shifted_for_metric(plan, truth, blend, outputs[members])
    return Ensemble(members, blend, Decision())


def calibrate_single(table: "PreparedTable", outputs: np.ndarray) -> tuple[Ensemble, Predictions]:
    """Calibrate one model, and return it as an ensemble with its validation predictions."""
    truth = table.truth("validation")
    ensemble = fit_ensemble(table.plan, truth, outputs[None], [])
    return ensemble, ensemble.scored(table.plan, truth, outputs[None])


def cross_validate_ensemble(
    table: "PreparedTable", outputs: np.ndarray, family_best: list[int]
) -> Predictions:
    """Predict each row with an ensemble that was fitted without it, to avoid selection bias."""
    plan, truth = table.plan, table.truth("validation")
    # In time, an ensemble must not be chosen on the neighbours of a row either.
    parts = table.periods() if plan.has_final and plan.folds > 1 else _ensemble_folds(truth)
    result, y_pred = np.zeros(outputs.shape[1:]), np.zeros(len(parts), int)
    for is_held in (parts == part for part in np.unique(parts)):
        ensemble = fit_ensemble(plan, truth.part(~is_held), outputs[:, ~is_held], family_best)
        scored = ensemble.scored(plan, truth.part(is_held), outputs[:, is_held])
        result[is_held] = scored.outputs
        y_pred[is_held] = 0 if scored.y_pred is None else scored.y_pred
    return Predictions(plan, truth, result, y_pred if plan.classes else None)


def _ensemble_folds(truth: GroundTruth) -> np.ndarray:
    distinct, places = np.unique(truth.clusters, return_inverse=True)
    if len(distinct) < 2:
        places = np.arange(len(places))
    # The parts take turns in the order of the target, or each one's bias would be its opposite.
    means = np.bincount(places, truth.y_true) / np.bincount(places)
    order = np.lexsort((np.random.default_rng(0).random(len(means)), means))
    return order.argsort()[places] % ENSEMBLE_FOLDS


# Blends models' outputs: ensemble selection, and then a calibration that may reweigh them.
#
# For classes the result is softmax(scale * log(mean) + sum(extra * log(member)) + bias), so
# that agree can be surer than any one of them. For numbers it is the same without logs and
# `outputs` always has the members on its first axis.

SELECTION_ROUNDS = 20  # of ensemble selection
SHRINKAGE = 10  # pulls the second step toward the plain mean, as about this many rows would
MIN_EXTRA = 0.02  # less is not worth a member's time in every prediction
FLOOR, MEMBER_FLOOR = 1e-6, 1e-3  # under a log; a forest gives some classes no chance at all
MAX_LOG = 300  # of an amount, whose square is then finite


def apply_blend(blend: Blend, outputs: np.ndarray) -> np.ndarray:
    """Combine the members' outputs into the ensemble's."""
    total = np.tensordot(blend.shares, outputs, 1)
    if blend.bias:
        total = np.tensordot([blend.scale, *blend.extras], _terms(total, outputs), 1) + blend.bias
        total = softmax(total, 1) if total.shape[1] > 1 else total
    return np.expm1(total.clip(0, MAX_LOG)) if blend.in_logs else total


def member_weights(blend: Blend) -> np.ndarray:
    """Return each member's part in the result."""
    parts = blend.scale * np.array(blend.shares) + (blend.extras or 0)
    return parts / parts.sum() if parts.any() else np.array(blend.shares)


def fit_blend(
    outputs: np.ndarray,
    y_true: np.ndarray,
    weights: np.ndarray,
    family_best: list[int],
    is_absolute: bool = False,
    only_mean: bool = False,  # of numbers
) -> Blend:
    """Select members greedily, and then calibrate their mean.

    Of the members that selection leaves out, only those in `family_best` may get an extra weight.
    """
    weights, is_class = weights / weights.mean(), outputs.shape[2] > 1
    if is_class:
        floor = 1 / (10 * len(y_true))  # these rows can vouch for no smaller chance
        probabilities = outputs[:, np.arange(len(y_true)), y_true]
        shares = _greedy_selection(probabilities, lambda mean: -np.log(mean + floor) @ weights)
    else:
        power = 1 if is_absolute else 2
        shares = _greedy_selection(
            outputs[..., 0] - y_true, lambda mean: abs(mean) ** power @ weights
        )
        if is_absolute or only_mean or len(outputs) == 1:
            return Blend(shares=shares.tolist())
    terms = _terms(np.tensordot(shares, outputs, 1), outputs)
    used = sorted({*np.flatnonzero(shares), *family_best}) if len(outputs) > 1 else []
    places = np.r_[0, 1 + np.array(used, int)]
    start = np.r_[1, shares][places] / (1 + (len(places) > 1))
    fit = _fit_classes if is_class else _fit_numbers
    factors, bias = fit(terms[places], y_true, weights, start)
    if (is_needless := (factors < MIN_EXTRA) & (start == 0)).any():
        places, start = places[~is_needless], start[~is_needless]
        factors, bias = fit(terms[places], y_true, weights, start)
    scale, *extras = np.bincount(places, factors, len(terms)).tolist()
    return Blend(shares=shares.tolist(), scale=scale, extras=extras, bias=bias.tolist())


def _terms(mean: np.ndarray, outputs: np.ndarray) -> np.ndarray:
    if mean.shape[1] == 1:
        return np.concatenate([mean[None], outputs])
    return np.log(np.concatenate([mean[None] + FLOOR, outputs + MEMBER_FLOOR]))


def _greedy_selection(values: np.ndarray, losses: Callable[[np.ndarray], np.ndarray]) -> np.ndarray:
    """Add, again and again, the member that helps the mean most (Caruana et al. 2004)."""
    counts, total = np.zeros(len(values)), np.zeros(values.shape[1])
    for size in range(1, SELECTION_ROUNDS + 1 if len(values) > 1 else 2):
        best = losses((total + values) / size).argmin()
        counts[best] += 1
        total += values[best]
    return counts / counts.sum()


def _fit_classes(
    terms: np.ndarray, y_true: np.ndarray, weights: np.ndarray, start: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Fit the factors and biases of a softmax by penalized maximum likelihood."""
    from scipy.optimize import minimize  # slow to import, and predicting does not need it

    count, rows, classes = terms.shape
    flat = terms.transpose(0, 2, 1).reshape(count, -1)  # sums over few classes are then fast
    smoothing = 1 / (rows + 2)  # Platt's: even where no row is wrong, the next one may be
    soft_labels = np.eye(classes)[:, y_true] * (1 - smoothing) + smoothing / classes
    # All factors may grow together at little cost, which is what calibration needs.
    penalty = SHRINKAGE * (np.eye(count) - 0.95 * np.outer(start, start) / (start @ start))

    def loss(point: np.ndarray) -> tuple[float, np.ndarray]:
        offset, bias = point[:count] - start, point[count:]
        logs = log_softmax((point[:count] @ flat).reshape(classes, rows) + bias[:, None], 0)
        residuals = (np.exp(logs) - soft_labels) * weights
        value = -(logs * soft_labels).sum(0) @ weights + offset @ penalty @ offset + bias @ bias
        gradient = np.r_[
            flat @ residuals.ravel() + 2 * penalty @ offset, residuals.sum(1) + 2 * bias
        ]
        return value, gradient

    bounds = [(0, None)] * count + [(None, None)] * classes
    first, limits = np.r_[start, np.zeros(classes)], {"maxiter": 60, "ftol": 1e-6}
    point = minimize(loss, first, jac=True, bounds=bounds, options=limits).x
    return point[:count], point[count:]


def _fit_numbers(
    terms: np.ndarray, y_true: np.ndarray, weights: np.ndarray, start: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Fit the factors and the bias by non-negative ridge regression."""
    from scipy.optimize import nnls

    centre, columns = np.average(y_true, 0, weights), terms[..., 0].T
    noise = np.sqrt(np.average((columns[:, 0] - y_true) ** 2, 0, weights)) or 1
    scale, penalty = np.sqrt(weights) / noise, np.sqrt(3 * SHRINKAGE)
    matrix = np.vstack([(columns - centre) * scale[:, None], penalty * np.eye(len(start))])
    factors, _ = nnls(matrix, np.r_[(y_true - centre) * scale, penalty * start], maxiter=1000)
    return factors, np.array([centre * (1 - factors.sum())])


# Tunes, for a metric, how calibrated probabilities become a class.

THRESHOLDS = 60
POWERS = (0, 0.2, 0.4, 0.6, 0.8, 1)  # of each class's share, which its probability is divided by


def tune_decision(plan: Plan, truth: GroundTruth, outputs: np.ndarray) -> Decision:
    """Choose the threshold or the class weights that serve a metric best.

    Each row counts half as its label and half as its probabilities, which are less noisy.
    """
    metric, positive, classes = plan.metric, plan.positive, outputs.shape[1]
    y_true, weights, _ = truth
    if costs := plan.costs:  # the probabilities are calibrated, so Bayes' rule needs no tuning
        if classes > 2:
            return Decision(costs=costs)
        miss, false_alarm = costs[positive][1 - positive], costs[1 - positive][positive]
        return Decision([], positive, false_alarm / (false_alarm + miss), costs)
    plain = Decision(positive=positive, threshold=0.5) if classes == 2 else Decision()
    if metric not in ("balanced-accuracy", "f1", "mcc", metrics.SCORER):
        return plain  # the likeliest class is the best choice for accuracy
    soft_truth = (outputs + metrics.as_outputs(y_true, classes)) * weights[:, None] / 2
    positives = [positive] if classes == 2 else np.unique(y_true)

    def score(decision: Decision) -> float:
        y_pred = decision(outputs)
        if metric == metrics.SCORER:
            return np.nan_to_num(Predictions(plan, truth, outputs, y_pred).score(), nan=-np.inf)
        counts = np.array([np.bincount(y_pred, column, classes) for column in soft_truth.T])
        return metrics.score_from_confusion(metric, counts, positives)

    if classes > 2:
        shares = soft_truth.sum(0).clip(1e-12)
        others = [Decision(((shares.max() / shares) ** power).tolist()) for power in POWERS[1:]]
    else:
        rate = soft_truth[:, positive].sum() / soft_truth.sum()
        thresholds = np.geomspace(max(rate / 4, 1e-6), 0.9, THRESHOLDS)
        # A tie goes to the threshold nearest to a half.
        ordered = sorted(thresholds, key=lambda one: abs(one - 0.5))
        others = [Decision(positive=positive, threshold=float(f"{one:.3g}")) for one in ordered]
    return max([plain, *others], key=score)


SHIFTS = np.r_[0.01, 0.025, np.arange(1, 20) / 20, 0.975, 0.99]  # quantiles of the errors


def shifted_for_metric(plan: Plan, truth: GroundTruth, blend: Blend, outputs: np.ndarray) -> Blend:
    """Add to the predictions, or multiply them, as serves a metric best.

    The members learn the middle of the target, and a metric may prefer too little to too much.
    """
    y_pred = apply_blend(blend, outputs)[:, 0]
    changes = [(1.0, 0.0), *((1.0, one) for one in np.quantile(truth.y_true - y_pred, SHIFTS))]
    if (usable := y_pred > 0).any():
        ratios = np.quantile(truth.y_true[usable] / y_pred[usable], SHIFTS)
        changes += [(one, 0.0) for one in ratios if one > 0]

    def losses(change: tuple[float, float]) -> tuple[float, ...]:
        changed = change[0] * y_pred[:, None] + change[1]
        return plan.objective.losses(Predictions(plan, truth, changed).score())

    factor, shift = map(float, min(changes, key=losses))
    return Blend(
        shares=blend.shares,
        scale=factor * blend.scale,
        extras=[factor * one for one in blend.extras or [0] * len(blend.shares)],
        bias=[factor * sum(blend.bias) + shift],
    )
