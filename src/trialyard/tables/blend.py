"""Blends models' outputs: ensemble selection, and then a calibration that may reweigh them.

For classes the result is softmax(scale * log(mean) + sum(extra * log(member)) + bias), so members
that agree can be surer than any one of them. For numbers it is the same without logs and softmax.
`outputs` always has the members on its first axis.
"""

from collections.abc import Callable

import numpy as np
from scipy.special import log_softmax, softmax

from trialyard.tables.schema import Blend

ROUNDS = 20  # of ensemble selection
SHRINKAGE = 10  # pulls the second step toward the plain mean, as about this many rows would
LEAST_EXTRA = 0.02  # less is not worth a member's time in every prediction
FLOOR, MEMBER_FLOOR = 1e-6, 1e-3  # under a log; a forest gives some classes no chance at all


def blended(blend: Blend, outputs: np.ndarray) -> np.ndarray:
    mean = np.tensordot(blend.shares, outputs, 1)
    if not blend.bias:
        return mean
    total = np.tensordot([blend.scale, *blend.extras], _terms(mean, outputs), 1) + blend.bias
    return softmax(total, 1) if mean.shape[1] > 1 else total


def weights_of(blend: Blend) -> np.ndarray:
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
        shares = _select(chances, lambda mean: -np.log(mean + floor) @ weights)
    else:
        power = 1 if is_absolute else 2
        shares = _select(outputs[..., 0] - actual, lambda mean: abs(mean) ** power @ weights)
        if is_absolute or only_mean or len(outputs) == 1:
            return Blend(shares=shares.tolist())
    terms = _terms(np.tensordot(shares, outputs, 1), outputs)
    used = sorted({*np.flatnonzero(shares), *favoured}) if len(outputs) > 1 else []
    places = np.r_[0, 1 + np.array(used, int)]
    start = np.r_[1, shares][places] / (1 + (len(places) > 1))
    fit = _fit_classes if is_class else _fit_numbers
    factors, bias = fit(terms[places], actual, weights, start)
    if (is_needless := (factors < LEAST_EXTRA) & (start == 0)).any():
        places, start = places[~is_needless], start[~is_needless]
        factors, bias = fit(terms[places], actual, weights, start)
    scale, *extras = np.bincount(places, factors, len(terms)).tolist()
    return Blend(shares=shares.tolist(), scale=scale, extras=extras, bias=bias.tolist())


def _terms(mean: np.ndarray, outputs: np.ndarray) -> np.ndarray:
    if mean.shape[1] == 1:
        return np.concatenate([mean[None], outputs])
    return np.log(np.concatenate([mean[None] + FLOOR, outputs + MEMBER_FLOOR]))


def _select(values: np.ndarray, losses: Callable[[np.ndarray], np.ndarray]) -> np.ndarray:
    """Caruana's greedy selection: add, again and again, the member that helps the mean most."""
    counts, total = np.zeros(len(values)), np.zeros(values.shape[1])
    for size in range(1, ROUNDS + 1 if len(values) > 1 else 2):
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
