"""Predicts a row with an unknown category as the mean over the categories that a model knows.

A model says nothing true about a code that it never trained on: a tree sends it down whichever
side is left. So a few known categories stand in for it, each with its share of the training rows.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from trialyard.tables.features import FEWEST_RARE, Features
from trialyard.tables.learners.arrays import Arrays

MOST = 8  # stand-ins for one column
GOLDEN = (5**0.5 - 1) / 2
ROWS_AT_ONCE = 5_000


@dataclass
class StandIns(Arrays):
    """Of one fold. Each array but `is_known` has a row for each category column."""

    suffix = "stand-ins.safetensors"
    is_known: np.ndarray  # for each code of each column in turn
    codes: np.ndarray
    ends: np.ndarray  # the shares of the stand-ins, summed up to 1
    places: np.ndarray  # of the number that tells how common the category is, or -1
    numbers: np.ndarray  # that number of each stand-in, and then its rank

    @classmethod
    def fit(
        cls, features: Features, targets: np.ndarray, weights: np.ndarray, places: Sequence[int]
    ) -> "StandIns":
        """`targets` has a row for each training row, with a number or a flag for each class."""
        known, count = [], len(features.sizes)
        codes, ends = np.zeros((count, MOST + 1), np.int32), np.ones((count, MOST + 1))
        numbers = np.zeros((count, MOST + 1, 2), np.float32)
        for at, (column, size) in enumerate(zip(features.codes.T, features.sizes, strict=True)):
            rows = np.bincount(column, minlength=size)
            known.append(rows >= np.r_[min(FEWEST_RARE, rows.max()), np.ones(size - 1)])
            chosen, shares = _choose(column, targets, weights)
            # Each column is turned by another angle, or all rare categories would come together.
            turned = (shares.cumsum() + at * GOLDEN).round(12) % 1
            order = np.argsort(turned)
            chosen, ends[at, : len(order)] = chosen[[*order, order[0]]], turned[order]
            codes[at, : len(chosen)] = chosen
            if (place := places[at]) >= 0:
                some = [np.argmax(column == code) for code in chosen]
                found = features.numbers[some, place], features.ranks[some, place]
                numbers[at, : len(chosen)] = np.column_stack(found)
        return cls(np.concatenate(known), codes, ends, np.array(places), numbers)

    def outputs(self, predict: Callable[[Features], np.ndarray], features: Features) -> np.ndarray:
        starts = np.cumsum([0, *features.sizes[:-1]])
        is_unknown = ~self.is_known[features.codes + starts]
        if not (is_odd := is_unknown.any(1)).any():
            return predict(features)
        odd, known = np.flatnonzero(is_odd), np.flatnonzero(~is_odd)
        size = max(ROWS_AT_ONCE // is_unknown.any(0).sum(), 1)
        parts = np.split(odd, range(size, len(odd), size))
        outputs = [self._mean(predict, features[part], is_unknown[part]) for part in parts]
        outputs += [predict(features[known])] if len(known) else []
        return np.concatenate(outputs)[np.r_[odd, known].argsort()]

    def _mean(
        self, predict: Callable[[Features], np.ndarray], features: Features, is_unknown: np.ndarray
    ) -> np.ndarray:
        """Cut 0..1 at the ends of a row's unknown columns. Each piece picks their stand-ins."""
        ends = np.where(is_unknown[:, :, None], self.ends, 1).reshape(len(features), -1)
        ends.sort()
        shares = np.diff(ends, prepend=0)
        rows, pieces = np.nonzero(shares)
        copies, ends, shares = features[rows], ends[rows, pieces], shares[rows, pieces]
        for at in np.flatnonzero(is_unknown.any(0)):
            changed = is_unknown[rows, at]
            picks = np.searchsorted(self.ends[at], ends[changed])
            copies.codes[changed, at] = self.codes[at, picks]
            if (place := self.places[at]) >= 0:
                number, rank = self.numbers[at, picks].T
                copies.numbers[changed, place], copies.ranks[changed, place] = number, rank
        firsts = np.flatnonzero(np.diff(rows, prepend=-1))
        return np.add.reduceat(predict(copies) * shares[:, None], firsts)


def _choose(
    column: np.ndarray, targets: np.ndarray, weights: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Choose a column's stand-ins and their shares.

    Of many categories, each stands for those with about its mean target.
    """
    mass = np.bincount(column, weights)
    codes = np.flatnonzero(mass)
    shares = mass[codes] / mass.sum()
    if len(codes) > MOST:
        sums = np.array([np.bincount(column, weights * one)[codes] for one in targets.T]).T
        means = sums / mass[codes, None]
        deviations = means - shares @ means
        # Along the axis on which they differ most, in strata that are narrower far from the mean.
        scores = deviations @ np.linalg.eigh(deviations.T * shares @ deviations)[1][:, -1]
        order = np.argsort(scores, kind="stable")
        sizes = (shares * (1 + abs(scores) / (shares @ abs(scores) or 1)))[order]
        levels = (MOST * (sizes.cumsum() - sizes / 2) / sizes.sum()).astype(int)
        strata = [order[levels == level] for level in np.unique(levels)]
        centres = [np.average(means[one], 0, shares[one]) for one in strata]
        pairs = zip(strata, centres, strict=True)
        codes = codes[[one[((means[one] - mid) ** 2).sum(1).argmin()] for one, mid in pairs]]
        shares = np.array([shares[one].sum() for one in strata])
    return codes, shares
