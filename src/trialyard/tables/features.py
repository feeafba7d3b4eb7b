"""Encoded rows, and the matrices that the families make of them."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

import numpy as np
from scipy import sparse

from trialyard.data.sheets.column import Column

Scaling = Literal["plain", "squashed", "ranks"]

MOST_TOPICS = 48
MOST_WORDS = 1000  # the most common terms, which the trees can ask for one by one
MOST_ONE_HOT = 400  # over all columns
FEWEST_ONE_HOT = 8  # for each column
FEWEST_RARE = 20  # rows of code 0, from which a model can learn what a rare category means
SQUASHED_TO = 3  # deviations


@dataclass(frozen=True)
class Features:
    numbers: np.ndarray  # centred and scaled, and NaN where blank
    ranks: np.ndarray  # the same by their quantiles, and 0 where blank
    codes: np.ndarray  # of categories: from 1 by falling frequency, and 0 for a rare or new one
    sizes: Sequence[int]  # how many codes each category has
    words: sparse.csr_matrix  # TF-IDF of all texts

    @classmethod
    def of_matrix(cls, matrix: np.ndarray) -> "Features":
        codes, words = np.zeros((len(matrix), 0), np.int32), sparse.csr_matrix((len(matrix), 0))
        return cls(matrix, np.arcsinh(matrix), codes, (), words)

    def __len__(self) -> int:
        return len(self.numbers)

    def __getitem__(self, rows: np.ndarray | slice) -> "Features":
        parts = self.numbers[rows], self.ranks[rows], self.codes[rows]
        return Features(*parts, self.sizes, self.words[rows])

    def vary(self) -> bool:
        """Whether the rows differ in any number or category."""
        return any(np.ptp(column) for column in (*self.ranks.T, *self.codes.T))

    def with_codes(self) -> np.ndarray:
        """For trees that know blanks and categories. The codes come last."""
        return np.hstack([self.numbers, self.codes], dtype=np.float32)

    def with_words(self) -> np.ndarray | sparse.csr_matrix:
        """`with_codes`, and then the most common terms, if there are any."""
        if not self.words.shape[1]:
            return self.with_codes()
        # Matrices of one format are joined far faster.
        return sparse.hstack(
            [sparse.csr_matrix(self.with_codes()), self.words[:, :MOST_WORDS]], "csr"
        )

    def dense(self, scaling: Scaling) -> np.ndarray:
        """The numbers with 0 for a blank, and then the most common categories, one-hot."""
        numbers = self.ranks if scaling == "ranks" else np.nan_to_num(self.numbers)
        if scaling == "squashed":
            numbers = numbers / np.sqrt(1 + (numbers / SQUASHED_TO) ** 2)
        hot = [
            column[:, None] == np.arange(1, count + 1)
            for column, count in zip(self.codes.T, _one_hot_widths(self.sizes), strict=True)
        ]
        return np.hstack([numbers, *hot], dtype=np.float32)


@dataclass(frozen=True)
class SharedFeatures(Features):
    """Makes each matrix once for all the members and folds, which must not change it."""

    _made: dict[str, Any] = field(default_factory=dict)

    def with_words(self) -> np.ndarray | sparse.csr_matrix:
        if "words" not in self._made:
            self._made["words"] = super().with_words()
        return self._made["words"]

    def dense(self, scaling: Scaling) -> np.ndarray:
        if scaling not in self._made:
            self._made[scaling] = super().dense(scaling)
        return self._made[scaling]


def _one_hot_widths(sizes: Sequence[int]) -> np.ndarray:
    widths, most = np.array(sizes, int) - 1, MOST_ONE_HOT
    while most > FEWEST_ONE_HOT and widths.clip(max=most).sum() > MOST_ONE_HOT:
        most = most * 3 // 4
    return widths.clip(max=most)


def widest(columns: Sequence[Column], outputs: int) -> int:
    """About how many numbers a row becomes for boosted trees, which grow a tree for each class."""
    widths = {"number": 1, "category": 2, "date": 6, "text": MOST_TOPICS}
    return sum(widths[column.kind] for column in columns) * (outputs if outputs > 2 else 1)
