"""Candidates with their blend and their decision: all that is fitted after the models are."""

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
    members: list[int]  # places among the outputs that it was fitted on
    blend: Blend
    decision: Decision

    def scored(self, plan: Plan, sample: GroundTruth, outputs: np.ndarray) -> Predictions:
        result = apply_blend(self.blend, outputs[self.members])
        return Predictions(plan, sample, result, self.decision(result) if plan.classes else None)


def fit_ensemble(
    plan: Plan, sample: GroundTruth, outputs: np.ndarray, favoured: list[int]
) -> Ensemble:
    """`outputs` has each model's for the sample's rows."""
    if not np.isfinite(outputs).all() or (plan.version == 1 and len(outputs) == 1):
        # A trial on a table of version 1 is scored like those that ran before it: uncalibrated.
        return Ensemble([0], Blend(shares=[1]), Decision(plan.table.class_weights))
    most = max(MAX_CELLS // max(outputs.shape[2], 4), 2000)
    rows = np.random.default_rng(plan.seed).permutation(len(sample.actual))[:most]
    actual, weights, _ = sample.part(rows)
    # An amount that is rescaled to suit some periods is wrong in the next.
    blend = fit_blend(
        outputs[:, rows], actual, weights, favoured, plan.metric == "mae", plan.has_final
    )
    members = np.flatnonzero(member_weights(blend) + blend.shares).tolist()
    blend.shares = [blend.shares[at] for at in members]
    blend.extras = [blend.extras[at] for at in members] if blend.extras else []
    decision = Decision()
    if plan.classes:
        result = apply_blend(blend, outputs[members])
        decision = tune_decision(plan.metric, result, sample.actual, sample.weights, plan.positive)
    return Ensemble(members, blend, decision)


def calibrate_single(table: "PreparedTable", outputs: np.ndarray) -> tuple[Ensemble, Predictions]:
    """One model, calibrated, and its validation score."""
    sample = table.sample("validation")
    ensemble = fit_ensemble(table.plan, sample, outputs[None], [])
    return ensemble, ensemble.scored(table.plan, sample, outputs[None])


def cross_validate_ensemble(
    table: "PreparedTable", outputs: np.ndarray, favoured: list[int]
) -> Predictions:
    """Each row by an ensemble that was chosen without it, so that choosing does not flatter."""
    plan, sample = table.plan, table.sample("validation")
    # In time, an ensemble must not be chosen on the neighbours of a row either.
    parts = table.periods() if plan.has_final and plan.folds > 1 else _ensemble_folds(sample)
    result, chosen = np.zeros(outputs.shape[1:]), np.zeros(len(parts), int)
    for is_held in (parts == part for part in np.unique(parts)):
        ensemble = fit_ensemble(plan, sample.part(~is_held), outputs[:, ~is_held], favoured)
        scored = ensemble.scored(plan, sample.part(is_held), outputs[:, is_held])
        result[is_held] = scored.outputs
        chosen[is_held] = 0 if scored.chosen is None else scored.chosen
    return Predictions(plan, sample, result, chosen if plan.classes else None)


def _ensemble_folds(sample: GroundTruth) -> np.ndarray:
    distinct, places = np.unique(sample.clusters, return_inverse=True)
    if len(distinct) < 2:
        places = np.arange(len(places))
    # The parts take turns in the order of the target, or each one's bias would be its opposite.
    means = np.bincount(places, sample.actual) / np.bincount(places)
    order = np.lexsort((np.random.default_rng(0).random(len(means)), means))
    return order.argsort()[places] % ENSEMBLE_FOLDS


# JOINED: Blends models' outputs: ensemble selection, and then a calibration that may reweigh them.
# JOINED:
# JOINED: For classes the result is softmax(scale * log(mean) + sum(extra * log(member)) + bias), so
# JOINED: that agree can be surer than any one of them. For numbers it is the same without logs and
# JOINED: `outputs` always has the members on its first axis.

SELECTION_ROUNDS = 20  # of ensemble selection
SHRINKAGE = 10  # pulls the second step toward the plain mean, as about this many rows would
MIN_EXTRA = 0.02  # less is not worth a member's time in every prediction
FLOOR, MEMBER_FLOOR = 1e-6, 1e-3  # under a log; a forest gives some classes no chance at all


def apply_blend(blend: Blend, outputs: np.ndarray) -> np.ndarray:
    mean = np.tensordot(blend.shares, outputs, 1)
    if not blend.bias:
        return mean
    total = np.tensordot([blend.scale, *blend.extras], _terms(mean, outputs), 1) + blend.bias
    return softmax(total, 1) if mean.shape[1] > 1 else total


def member_weights(blend: Blend) -> np.ndarray:
    """Each member's part in the result."""
    parts = blend.scale * np.array(blend.shares) + (blend.extras or 0)
    return parts / parts.sum() if parts.any() else np.array(blend.shares)


def fit_blend(
    outputs: np.ndarray,
    actual: np.ndarray,
    weights: np.ndarray,
    favoured: list[int],
    is_absolute: bool = False,
    only_mean: bool = False,  # of numbers
) -> Blend:
    """Of those that selection leaves out, only the `favoured` members may get an extra weight."""
    weights, is_class = weights / weights.mean(), outputs.shape[2] > 1
    if is_class:
        floor = 1 / (10 * len(actual))  # these rows can vouch for no smaller chance
        chances = outputs[:, np.arange(len(actual)), actual]
        shares = _greedy_selection(chances, lambda mean: -np.log(mean + floor) @ weights)
    else:
        power = 1 if is_absolute else 2
        shares = _greedy_selection(
            outputs[..., 0] - actual, lambda mean: abs(mean) ** power @ weights
        )
        if is_absolute or only_mean or len(outputs) == 1:
            return Blend(shares=shares.tolist())
    terms = _terms(np.tensordot(shares, outputs, 1), outputs)
    used = sorted({*np.flatnonzero(shares), *favoured}) if len(outputs) > 1 else []
    places = np.r_[0, 1 + np.array(used, int)]
    start = np.r_[1, shares][places] / (1 + (len(places) > 1))
    fit = _fit_classes if is_class else _fit_numbers
    factors, bias = fit(terms[places], actual, weights, start)
    if (is_needless := (factors < MIN_EXTRA) & (start == 0)).any():
        places, start = places[~is_needless], start[~is_needless]
        factors, bias = fit(terms[places], actual, weights, start)
    scale, *extras = np.bincount(places, factors, len(terms)).tolist()
    return Blend(shares=shares.tolist(), scale=scale, extras=extras, bias=bias.tolist())


def _terms(mean: np.ndarray, outputs: np.ndarray) -> np.ndarray:
    if mean.shape[1] == 1:
        return np.concatenate([mean[None], outputs])
    return np.log(np.concatenate([mean[None] + FLOOR, outputs + MEMBER_FLOOR]))


def _greedy_selection(values: np.ndarray, losses: Callable[[np.ndarray], np.ndarray]) -> np.ndarray:
    """Caruana's greedy selection: add, again and again, the member that helps the mean most."""
    counts, total = np.zeros(len(values)), np.zeros(values.shape[1])
    for size in range(1, SELECTION_ROUNDS + 1 if len(values) > 1 else 2):
        best = losses((total + values) / size).argmin()
        counts[best] += 1
        total += values[best]
    return counts / counts.sum()


def _fit_classes(
    terms: np.ndarray, actual: np.ndarray, weights: np.ndarray, start: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    from scipy.optimize import minimize  # slow to import, and predicting does not need it

    count, rows, classes = terms.shape
    flat = terms.transpose(0, 2, 1).reshape(count, -1)  # sums over few classes are then fast
    doubt = 1 / (rows + 2)  # Platt's: even where no row is wrong, the next one may be
    wanted = np.eye(classes)[:, actual] * (1 - doubt) + doubt / classes
    # All factors may grow together at little cost, which is what calibration needs.
    pull = SHRINKAGE * (np.eye(count) - 0.95 * np.outer(start, start) / (start @ start))

    def loss(point: np.ndarray) -> tuple[float, np.ndarray]:
        moved, bias = point[:count] - start, point[count:]
        logs = log_softmax((point[:count] @ flat).reshape(classes, rows) + bias[:, None], 0)
        misses = (np.exp(logs) - wanted) * weights
        value = -(logs * wanted).sum(0) @ weights + moved @ pull @ moved + bias @ bias
        slopes = np.r_[flat @ misses.ravel() + 2 * pull @ moved, misses.sum(1) + 2 * bias]
        return value, slopes

    bounds = [(0, None)] * count + [(None, None)] * classes
    first, limits = np.r_[start, np.zeros(classes)], {"maxiter": 60, "ftol": 1e-6}
    point = minimize(loss, first, jac=True, bounds=bounds, options=limits).x
    return point[:count], point[count:]


def _fit_numbers(
    terms: np.ndarray, actual: np.ndarray, weights: np.ndarray, start: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    from scipy.optimize import nnls

    centre, columns = np.average(actual, 0, weights), terms[..., 0].T
    noise = np.sqrt(np.average((columns[:, 0] - actual) ** 2, 0, weights)) or 1
    scale, pull = np.sqrt(weights) / noise, np.sqrt(3 * SHRINKAGE)
    matrix = np.vstack([(columns - centre) * scale[:, None], pull * np.eye(len(start))])
    factors, _ = nnls(matrix, np.r_[(actual - centre) * scale, pull * start], maxiter=1000)
    return factors, np.array([centre * (1 - factors.sum())])


# JOINED: Tunes, for a metric, how calibrated probabilities become a class.

THRESHOLDS = 60
POWERS = (0, 0.2, 0.4, 0.6, 0.8, 1)  # of each class's share, which its probability is divided by


def tune_decision(
    metric: str, outputs: np.ndarray, actual: np.ndarray, weights: np.ndarray, positive: int
) -> Decision:
    """Each row counts half as its label and half as its probabilities, which are less noisy."""
    classes = outputs.shape[1]
    plain = Decision(positive=positive, threshold=0.5) if classes == 2 else Decision()
    if metric not in ("balanced-accuracy", "f1", "mcc"):
        return plain  # the likeliest class is the best choice for accuracy
    truth = (outputs + metrics.as_outputs(actual, classes)) * weights[:, None] / 2
    sought = [positive] if classes == 2 else np.unique(actual)

    def score(decision: Decision) -> float:
        chosen = decision(outputs)
        counts = np.array([np.bincount(chosen, column, classes) for column in truth.T])
        return metrics.score_from_confusion(metric, counts, sought)

    if classes > 2:
        shares = truth.sum(0).clip(1e-12)
        others = [Decision(((shares.max() / shares) ** power).tolist()) for power in POWERS[1:]]
    else:
        rate = truth[:, positive].sum() / truth.sum()
        thresholds = np.geomspace(max(rate / 4, 1e-6), 0.9, THRESHOLDS)
        # A tie goes to the threshold nearest to a half.
        ordered = sorted(thresholds, key=lambda one: abs(one - 0.5))
        others = [Decision(positive=positive, threshold=float(f"{one:.3g}")) for one in ordered]
    return max([plain, *others], key=score)
