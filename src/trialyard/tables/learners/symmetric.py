"""CatBoost's trees as arrays. Its library alone is larger than all else that a prediction needs."""

from dataclasses import dataclass

import numpy as np
from scipy.special import expit

from trialyard.tables.features import Features
from trialyard.tables.learners.arrays import Arrays, linked

CHUNK_CELLS = 200_000  # rows times trees, which then stay in the processor's cache


@dataclass
class SymmetricTrees(Arrays):
    """Each level of a tree asks all rows one question, and the answers spell the leaf's number.

    The questions about numbers come first, and then those about categories.
    """

    suffix = "symmetric.safetensors"
    numbers: np.ndarray  # which number is above its threshold; a blank is not
    thresholds: np.ndarray
    categories: np.ndarray  # which category's code is looked up
    starts: np.ndarray  # where the question's part of `answers` starts
    answers: np.ndarray  # for each code
    levels: np.ndarray  # a row for each, with the question of each tree
    offsets: np.ndarray  # of each tree's first leaf
    leaves: np.ndarray  # a row for each output
    bias: np.ndarray
    is_binary: bool  # so that the one output is the second class's log-odds

    def outputs(self, features: Features) -> np.ndarray:
        size = max(CHUNK_CELLS // max(len(self.offsets), 1), 64)
        scores = np.empty((len(features), len(self.leaves)))
        for start in range(0, len(features), size):
            rows = slice(start, start + size)
            scores[rows] = self._scores(features.numbers[rows], features.codes[rows])
        return expit(np.hstack([-scores, scores])) if self.is_binary else linked(scores)

    def _scores(self, numbers: np.ndarray, codes: np.ndarray) -> np.ndarray:
        above = numbers.T[self.numbers] > self.thresholds[:, None]
        among = self.answers[codes.T[self.categories] + self.starts[:, None]]
        kind = np.uint8 if len(self.levels) <= 8 else np.uint16
        answers = np.concatenate([above, among], dtype=kind)
        reached = np.zeros((len(self.offsets), len(numbers)), kind)
        for questions in self.levels[::-1]:
            reached += reached
            reached += answers[questions]
        places = np.add(reached.T, self.offsets, order="C")  # so a row's sum is the same alone
        return np.stack([one.take(places).sum(1) for one in self.leaves], 1) + self.bias
