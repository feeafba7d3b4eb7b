"""Scores as ranks, which no outlier, scale or infinity can distort."""

import numpy as np
from scipy.special import ndtri


def normal_ranks(scores: np.ndarray) -> np.ndarray:
    """Each score's place in a normal distribution. Equal scores share a place."""
    ordered = np.sort(scores)
    places = np.searchsorted(ordered, scores) + np.searchsorted(ordered, scores, "right")
    return ndtri(places / (2 * len(scores)))
