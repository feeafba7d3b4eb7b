"""Rungs, the epochs at which trials are compared, and how far a curve can be trusted at each."""

import functools
import heapq
import math
from collections.abc import Iterable, Sequence

import numpy as np

Curve = Sequence[float]  # signed, so that higher is better

EARLIEST, LATEST = 0.02, 0.7  # of a length; a later stop saves little, and noise may cause it
RATIO = 2**0.5  # between one rung's epoch and the next
HORIZON = 0.3  # the share of the remaining epochs for which a curve is taken to keep its slope
LATE_GAIN = 1.5  # times what a finished curve has gained beyond its projection
PROMOTED = 1 / 3  # of the trials that reach a rung, at least
FEWEST_RANKED = 10
BEST_TRIALS = 3
LENIENCY = 0.15  # the share of trials, next behind the best ones at a rung, that go on too
FLAT, SHORTEST_FLAT = 0.05, 10  # a share of the headroom, and epochs; fewer may be a search's folds
WINDOW = 40  # only this many of the latest promoted trials count


@functools.cache
def rungs(length: int) -> frozenset[int]:
    """The epochs at which a trial is judged: 1, 2, 3, 4, 6, 8, 11 and so on, but not its last."""
    first = max(1, length * EARLIEST)
    epochs = (round(first * RATIO**power) for power in range(16))
    return frozenset(epoch for epoch in epochs if epoch <= LATEST * length)


def resampled(curve: Curve, own_length: int, length: int) -> Curve:
    """Interpolate a curve at the shares at which one of another length has its points.

    It is NaN before its own first point, and ends where it has got to.
    """
    if own_length == length or not curve:
        return curve
    places = np.arange(1, len(curve) * length // own_length + 1) * own_length / length
    with np.errstate(invalid="ignore"):  # a diverged score is infinite
        return list(np.interp(places, range(1, len(curve) + 1), curve, left=math.nan).tolist())


def projection(curve: Curve, epoch: int, length: int) -> float:
    """Where the curve would end if it kept, for a good while, the slope that it had at `epoch`.

    Learning slows down, so this is optimistic. One point has no slope, and could end anywhere.
    """
    if not math.isfinite(curve[epoch - 1]):
        return -math.inf
    if epoch < 2:
        return math.inf
    half = max(1, epoch // 4)
    recent, before = curve[epoch - half : epoch], curve[epoch - 2 * half : epoch - half]
    slope = (sum(recent) - sum(before)) / half**2
    return curve[epoch - 1] + (slope if slope > 0 else 0) * HORIZON * (length - epoch)


def projection_margin(epoch: int, finished: Sequence[Curve]) -> float:
    """By how much a curve may still pass its projection, to judge by those that finished.

    It is 0 where learning slows down, and large where a schedule brings its gains late.
    """
    longer = (curve for curve in finished[-WINDOW:] if len(curve) > epoch)
    excess = [curve[-1] - projection(curve, epoch, len(curve)) for curve in longer]
    return LATE_GAIN * max([0, *filter(math.isfinite, excess)])


def ranks_low(curve: Curve, curves: Iterable[Curve]) -> bool:
    """Successive halving at the curve's last epoch, among the curves that have reached it.

    The trials that have scored best so far show how low a good trial can rank there.
    """
    epoch = len(curve)
    reached = [one for one in curves if len(one) >= epoch]
    reached = [one for one in reached if not (math.isnan(one[-1]) or math.isnan(one[epoch - 1]))]
    if len(reached) < FEWEST_RANKED:
        return False

    def share_ahead_of(one: Curve) -> float:
        return sum(other[epoch - 1] > one[epoch - 1] for other in reached) / len(reached)

    if (ahead := share_ahead_of(curve)) < PROMOTED:
        return False
    best = heapq.nlargest(
        BEST_TRIALS, (one for one in reached if len(one) > epoch), key=lambda one: one[-1]
    )
    return ahead >= max(map(share_ahead_of, best), default=1) + LENIENCY


def chance_level(best: Curve, curves: Iterable[Curve], length: int) -> float | None:
    """While no trial has learnt anything, the score that one must pass to have learnt something.

    The best curve is then flat, at the level where many others start. A gain is measured
    against the score's headroom: its distance from 0, 1 or 100%.
    """
    if length < SHORTEST_FLAT:
        return None
    least_gain = FLAT * min(abs(abs(best[-1]) - limit) for limit in (0, 1, 100))
    if not best[-1] - best[0] < least_gain:
        return None
    starts = sorted(curve[0] for curve in curves if curve and not math.isnan(curve[0]))
    return best[-1] + least_gain if best[-1] - starts[len(starts) * 3 // 4] < least_gain else None
