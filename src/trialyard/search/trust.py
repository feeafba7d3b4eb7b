"""Learns from the curves so far at which epochs trials can be told apart, and how well."""

import math
from collections.abc import Sequence

import numpy as np

from trialyard.search.ranks import normal_ranks

Curve = Sequence[float]

EARLIEST, LATEST = 0.05, 0.7  # of a trial's length; a long one gets one more checkpoint before
RATIO = 3  # between one checkpoint's epoch and the next
SURE, USELESS = 0.6, 0.1  # agreement between an epoch's order and a later one
PRIOR_WEIGHT = 1.0  # a few finished trials outweigh it
WITNESSES = 40  # the latest trials that went on are the ones that count


def checkpoints(length: int) -> list[int]:
    """The epochs at which a trial is judged, latest first. The last epoch is never one."""
    first = math.ceil(length * EARLIEST)
    epochs = (round(first * RATIO**power) for power in range(2, -2, -1))
    return [epoch for epoch in epochs if min(first, 3) <= epoch <= LATEST * length]


def trust_in(epoch: int, curves: Sequence[Curve], finished: list[Curve]) -> float:
    """From 0, if the order at this checkpoint says nothing of the end, to 1."""
    length = max(map(len, finished))
    later = [(curve, curve[-1]) for curve in finished]
    trust = 0.0
    for checkpoint in checkpoints(length):
        if checkpoint < epoch:
            break
        reached = [curve for curve in curves if len(curve) >= checkpoint]
        prior = SURE if checkpoint >= EARLIEST * length else USELESS
        agreement = _agreement(checkpoint, reached, later[-WITNESSES:], prior)
        trust = min(max((agreement - USELESS) / (SURE - USELESS), 0), 1)
        # Few trials finish, so an earlier checkpoint is measured by this one. But where the length
        # is itself searched, a lead at any epoch may only mean a shorter schedule.
        if trust > 0.5 and min(map(len, finished)) == length:
            later = [(curve, curve[checkpoint - 1]) for curve in reached]
    return trust


def _agreement(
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
