"""The centres of a kernel model. A bundle stores them, so they lie among the rows but are none."""

import hashlib
import math

import numpy as np

from trialyard.tables.learners.arrays import squared_distances

NEIGHBOURS = 5  # distinct rows that each centre is drawn from
JITTER = 0.3  # of their deviation in each feature
PLENTY = 1500  # centres: two for each row up to this many, and then more by the root of the rows


def draw_centres(points: np.ndarray) -> np.ndarray:
    """Draw each centre from a normal distribution fitted to a point's nearest neighbours."""
    # The points are the seed, since whoever could repeat the draws could undo them.
    rng = np.random.default_rng(list(hashlib.sha256(points.tobytes()).digest()))
    points = np.unique(points, axis=0)
    count = min(2 * len(points), round(math.sqrt(PLENTY * max(len(points), PLENTY))))
    size = min(NEIGHBOURS, len(points))
    starts = points[np.resize(rng.permutation(len(points)), count)]
    near = points[np.argpartition(squared_distances(starts, points), size - 1)[:, :size]]
    mean = near.mean(1)
    mixed = (rng.normal(size=(count, size, 1)) * (near - mean[:, None])).sum(1) / math.sqrt(size)
    # Without this, centres would lie on planes through the points, and those meet in the points.
    jitter = JITTER * near.std(1) * rng.normal(size=mean.shape)
    return (mean + mixed + jitter).astype(np.float32)
