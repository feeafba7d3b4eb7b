"""Tunes, for a metric, how calibrated probabilities become a class."""

import numpy as np

from trialyard.core import metrics
from trialyard.models.bundles.model import Decision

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
