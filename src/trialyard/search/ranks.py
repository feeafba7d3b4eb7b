"""Scores as ranks, which no outlier, scale or infinity can distort."""

import numpy as np
import scipy


def normal_ranks(scores: np.ndarray) -> np.ndarray:
    """Each score's place in a normal distribution. Equal scores share a place."""
    ordered = np.sort(scores)
    places = np.searchsorted(ordered, scores) + np.searchsorted(ordered, scores, "right")
    return scipy.special.ndtri(places / (2 * len(scores)))


def warped(scores: np.ndarray) -> np.ndarray:
    """Output warping: the worse half as normal ranks, the better as distances from the median.

    Ranks alone blow up the tiny differences among the many trials near the best one.
    """
    targets = normal_ranks(scores)
    is_better = targets > 0
    middle = scores[~is_better].max(initial=-np.inf)
    if is_better.any() and np.isfinite(middle):
        leads = scores[is_better] - middle
        leads /= leads.max()  # or their squares could overflow
        targets[is_better] = leads / np.sqrt(np.mean(leads**2))
    return targets
