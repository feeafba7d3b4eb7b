"""Predict many rows with LightGBM's trees, several times as fast as its library.

The library walks each row down each tree, and waits for a mispredicted branch at most steps. Here
the rows that reach a node are a bitset, so that one AND sends 64 of them on (bit slicing). The
trees' values are added in the library's order, and so the raw scores are the same to the last bit.
"""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import numpy as np
from scipy import sparse

MIN_ROWS = 2_000  # for fewer, the library is done before the trees are rearranged
ROWS_AT_ONCE, LEAVES_AT_ONCE = 8_192, 1_024  # so that the bitsets stay in the processor's cache

# The bits of a split's `decision_type`, as LightGBM's tree.h has them.
_CATEGORICAL, _DEFAULT_LEFT, _ZERO_IS_MISSING, _NAN_IS_MISSING = 1, 2, 4, 8
_ZERO = np.float32(1e-35)  # the library takes all up to this size for 0
_NO_ROWS, _ALL_ROWS = 0, 1  # the first two bitsets of a group of trees


class _Split(NamedTuple):
    """The question that a node asks of a row."""

    feature: int
    threshold: float = 0  # a number above it goes right
    blank_goes_right: bool = False
    categories: tuple[int, ...] = ()  # a bitset in words of 32 bits; these go left


class _Tree(NamedTuple):
    splits: list[_Split]
    children: list[tuple[int, int]]  # a place in `splits`, or ~ that of a leaf
    leaves: np.ndarray


class BitslicedTrees:
    """A booster's trees, rearranged to predict many rows at once."""

    def __init__(self, trees: list[_Tree], outputs: int) -> None:
        self._outputs, self._leaves = outputs, [tree.leaves for tree in trees]
        by_feature = defaultdict[tuple[int, bool], list[_Split]](list)
        for split in dict.fromkeys(split for tree in trees for split in tree.splits):
            by_feature[split.feature, bool(split.categories)].append(split)
        self._features = [feature for feature, _ in by_feature]
        self._questions = [
            _Categories.of(splits) if is_categorical else _Thresholds.of(splits)
            for (_, is_categorical), splits in by_feature.items()
        ]
        splits = (split for some in by_feature.values() for split in some)
        places = {split: place for place, split in enumerate(splits)}
        size = max(LEAVES_AT_ONCE // max(map(len, self._leaves)), 1)
        self._groups = [
            _TreeGroup(trees[start : start + size], places) for start in range(0, len(trees), size)
        ]

    @classmethod
    def parse(cls, text: str) -> Self | None:
        """Read a booster's text. Return None if it has what only the library can compute."""
        header, *blocks = map(_fields, text.partition("\nend of trees")[0].split("\nTree="))
        trees = [_parse_tree(block) for block in blocks]
        if None in trees or not any(tree and tree.splits for tree in trees):
            return None
        return cls([*filter(None, trees)], int(header["num_tree_per_iteration"]))

    def raw_scores(self, inputs: Any) -> np.ndarray:
        """Return the sum of the trees for each row and output. `inputs` is a float32 matrix."""
        starts = range(0, inputs.shape[0], ROWS_AT_ONCE)
        return np.concatenate([self._scores(inputs[at : at + ROWS_AT_ONCE]) for at in starts])

    def _scores(self, inputs: Any) -> np.ndarray:
        rows, used = inputs.shape[0], inputs[:, self._features]
        columns = np.zeros((len(self._features), rows + -rows % 64), np.float32)
        columns[:, :rows] = (used.toarray() if sparse.issparse(used) else used).T
        columns[abs(columns) <= _ZERO] = 0
        pairs = zip(self._questions, columns, strict=True)
        go_right = np.vstack([questions.go_right(column) for questions, column in pairs])
        go_right = np.ascontiguousarray(go_right).view(np.uint64)
        scores = np.zeros((self._outputs, columns.shape[1]))
        reached = (places for group in self._groups for places in group.leaves_reached(go_right))
        for number, (leaves, places) in enumerate(zip(self._leaves, reached, strict=True)):
            scores[number % self._outputs] += leaves.take(places)
        return scores.T[:rows]


@dataclass
class _Thresholds:
    """The splits on one number."""

    thresholds: np.ndarray
    blank_goes_right: np.ndarray

    @classmethod
    def of(cls, splits: list[_Split]) -> Self:
        exact = np.array([split.threshold for split in splits])
        rounded = exact.clip(np.finfo(np.float32).min, np.finfo(np.float32).max).astype(np.float32)
        # A float32 is above a threshold just if it is above that threshold rounded down.
        rounded = np.where(rounded > exact, np.nextafter(rounded, -np.inf), rounded)
        return cls(rounded[:, None], np.array([split.blank_goes_right for split in splits]))

    def go_right(self, numbers: np.ndarray) -> np.ndarray:
        """Return for each split the bitset of the rows that it sends right."""
        bits = np.packbits(numbers > self.thresholds, 1)
        if (is_blank := np.isnan(numbers)).any():
            bits[self.blank_goes_right] |= np.packbits(is_blank)
        return bits


@dataclass
class _Categories:
    """The splits on one category."""

    is_right: np.ndarray  # by code and split; the last row is for every code that no split names

    @classmethod
    def of(cls, splits: list[_Split]) -> Self:
        words = np.zeros((len(splits), 1 + max(len(one.categories) for one in splits)), "<u4")
        for row, split in zip(words, splits, strict=True):
            row[: len(split.categories)] = split.categories
        return cls(np.unpackbits(~words.view(np.uint8), 1, bitorder="little").T.copy())

    def go_right(self, codes: np.ndarray) -> np.ndarray:
        """Return for each split the bitset of the rows that it sends right."""
        places = np.where((codes > -1) & (codes < len(self.is_right)), codes, -1).astype(int)
        bits = self.is_right[places[::8]]
        for bit in range(1, 8):
            bits += bits
            bits += self.is_right[places[bit::8]]
        return bits.T


class _TreeGroup:
    """Some trees, whose nodes of one depth are all worked on together."""

    def __init__(self, trees: Sequence[_Tree], places: dict[_Split, int]) -> None:
        width = 1 << max(max(len(tree.leaves) for tree in trees) - 1, 1).bit_length()
        self._leaves = np.full((width, len(trees)), _NO_ROWS)  # the bitset of each
        self._levels: list[tuple[np.ndarray, np.ndarray]] = []  # the nodes' bitsets and splits
        self._bitsets = 2
        nodes = [(at, 0, _ALL_ROWS) for at, tree in enumerate(trees) if tree.splits]
        while nodes:
            splits = [places[trees[at].splits[node]] for at, node, _ in nodes]
            self._levels.append((np.array([bitset for *_, bitset in nodes]), np.array(splits)))
            children = [(at, trees[at].children[x][side]) for side in (0, 1) for at, x, _ in nodes]
            nodes = []
            for bitset, (at, child) in enumerate(children, self._bitsets):
                if child >= 0:
                    nodes.append((at, child, bitset))
                else:
                    self._leaves[~child, at] = bitset
            self._bitsets += len(children)

    def leaves_reached(self, go_right: np.ndarray) -> np.ndarray:
        """Return for each tree and row the place of its leaf."""
        bitsets = np.empty((self._bitsets, go_right.shape[1]), np.uint64)
        bitsets[_NO_ROWS], bitsets[_ALL_ROWS], start = 0, ~np.uint64(0), 2
        for nodes, splits in self._levels:
            left, right = bitsets[start : start + 2 * len(nodes)].reshape(2, len(nodes), -1)
            arrived = bitsets[nodes]
            np.bitwise_and(arrived, go_right[splits], right)
            np.bitwise_xor(arrived, right, left)
            start += 2 * len(nodes)
        leaves = bitsets[self._leaves]
        kind = np.min_scalar_type(len(leaves) - 1)
        places = np.zeros((leaves.shape[1], 64 * leaves.shape[2]), kind)
        while len(leaves) > 1:  # the rows in the upper half of the leaves have the next bit set
            leaves, upper = leaves[: len(leaves) // 2], leaves[len(leaves) // 2 :]
            places += places
            places += np.unpackbits(np.bitwise_or.reduce(upper).view(np.uint8), 1)
            leaves |= upper
        return places


def _fields(block: str) -> dict[str, str]:
    return dict(line.split("=", 1) for line in block.splitlines() if "=" in line)


def _parse_tree(fields: dict[str, str]) -> _Tree | None:
    def whole(name: str) -> list[int]:
        return [*map(int, fields.get(name, "").split())]

    kinds, bounds, words = whole("decision_type"), whole("cat_boundaries"), whole("cat_threshold")
    children = [*zip(whole("left_child"), whole("right_child"), strict=True)]
    inner = sorted(child for pair in children for child in pair if child >= 0)
    is_tree = inner == [*range(1, len(children))]  # so that no file can make us loop for ever
    if not is_tree or whole("is_linear") == [1] or any(x & _ZERO_IS_MISSING for x in kinds):
        return None
    thresholds, splits = map(float, fields["threshold"].split()), []
    for feature, threshold, kind in zip(whole("split_feature"), thresholds, kinds, strict=True):
        if kind & _CATEGORICAL:
            start, end = bounds[int(threshold) : int(threshold) + 2]
            splits.append(_Split(feature, categories=tuple(words[start:end])))
        elif kind & _NAN_IS_MISSING:
            splits.append(_Split(feature, threshold, not kind & _DEFAULT_LEFT))
        else:  # a blank counts as 0
            splits.append(_Split(feature, threshold, threshold < 0))
    return _Tree(splits, children, np.array([*map(float, fields["leaf_value"].split())]))
