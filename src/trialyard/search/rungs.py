"""Rungs, the epochs at which trials are compared, and how well each predicts the final ranking."""

import math
from collections.abc import Sequence

import numpy as np

from trialyard.search.ranks import normal_ranks

Curve = Sequence[float]

EARLIEST, LATEST = 0.05, 0.7  # of a trial's length; a long one gets one more rung before
REDUCTION_FACTOR = 3  # between one rung's epoch and the next
RELIABLE, UNRELIABLE = 0.6, 0.1  # rank correlation between an epoch's order and a later one
PRIOR_WEIGHT = 1.0  # a few finished trials outweigh it
WINDOW = 40  # only this many of the latest promoted trials count


def rungs(length: int) -> list[int]:
    """The epochs at which a trial is judged, latest first. The last epoch is never one."""
    first = math.ceil(length * EARLIEST)
    epochs = (round(first * REDUCTION_FACTOR**power) for power in range(2, -2, -1))
    return [epoch for epoch in epochs if min(first, 3) <= epoch <= LATEST * length]


def reliability_of(epoch: int, curves: Sequence[Curve], finished: list[Curve]) -> float:
    """From 0, if the order at this rung says nothing of the end, to 1."""
    length = max(map(len, finished))
    later = [(curve, curve[-1]) for curve in finished]
    reliability = 0.0
    for rung in rungs(length):
        if rung < epoch:
            break
        reached = [curve for curve in curves if len(curve) >= rung]
        prior = RELIABLE if rung >= EARLIEST * length else UNRELIABLE
        correlation = _rank_correlation(rung, reached, later[-WINDOW:], prior)
        reliability = min(max((correlation - UNRELIABLE) / (RELIABLE - UNRELIABLE), 0), 1)
        # Few trials finish, so an earlier rung is measured by this one. But where the length
        # is itself searched, a lead at any epoch may only mean a shorter schedule.
        if reliability > 0.5 and min(map(len, finished)) == length:
            later = [(curve, curve[rung - 1]) for curve in reached]
    return reliability


def _rank_correlation(
    epoch: int, reached: list[Curve], later: list[tuple[Curve, float]], prior: float
) -> float:
    """From -1 to 1: how often the one of two trials that led at `epoch` still led later.

    A pair counts by its gap. Only close rivals go on, and their swaps say little of the others.
    """
    later = [(curve, outcome) for curve, outcome in later if len(curve) > epoch]
    scores = [curve[epoch - 1] for curve in reached]
    rank_of = dict(zip(scores, normal_ranks(np.array(scores)), strict=True))
    early = np.array([rank_of[curve[epoch - 1]] for curve, _ in later])
    outcomes = np.array([outcome for _, outcome in later])
    ahead = np.greater.outer(outcomes, outcomes)
    gaps = np.subtract.outer(early, early)[ahead] / max(len(later), 1)
    return float((gaps.sum() + PRIOR_WEIGHT * prior) / (np.abs(gaps).sum() + PRIOR_WEIGHT))
