"""Predict many rows with LightGBM's trees, several times as fast as its own library does.

A set of rows is an array of bits. Each distinct question is answered for all rows at once, and a
split then divides the rows that reach it by one AND, which serves 64 rows. The sets that reach the
leaves finally spell, bit by bit, the number of each row's leaf.
"""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import pairwise
from typing import NamedTuple

import numpy as np
from scipy import sparse

ROWS_AT_ONCE = 8192
LEAVES_AT_ONCE = 2048  # of a block of trees, whose sets then stay in the processor's cache
IS_CATEGORY, DEFAULT_LEFT, KNOWS_BLANKS = 1, 2, 8  # bits of LightGBM's `decision_type`
NOBODY, EVERYBODY = 0, 1  # the first two of a block's sets


class Block(NamedTuple):
    """Some trees. Level by level, their splits add sets of rows: the left, and then the right."""

    levels: list[tuple[np.ndarray, np.ndarray]]  # each split's set, and its question
    leaves: np.ndarray  # each leaf's set, with a column for each tree
    values: np.ndarray  # of the leaves, with a row for each tree
    first: int  # the number of the first tree


@dataclass
class BitsetTrees:
    """The trees of a LightGBM model without linear leaves."""

    numbers: dict[int, tuple[np.ndarray, np.ndarray]]  # by column: thresholds, if blanks go left
    categories: dict[int, np.ndarray]  # by column: for each question, the codes that go left
    blocks: list[Block]
    outputs: int

    @classmethod
    def parse(cls, text: str) -> "BitsetTrees":
        """Read a model's text."""

        def field(name: str, kind: type = int) -> np.ndarray:
            return np.array(" ".join(re.findall(f"\n{name}=(.*)", text)).split(), kind)

        counts, [outputs] = field("num_leaves"), field("num_tree_per_iteration")
        columns, thresholds = field("split_feature"), field("threshold", float)
        kinds, tree_of = field("decision_type"), np.arange(len(counts)).repeat(counts - 1)
        questions, is_category = np.zeros(len(columns), int), kinds & IS_CATEGORY > 0

        blanks = np.where(kinds & KNOWS_BLANKS, kinds & DEFAULT_LEFT > 0, thresholds >= 0)
        numbers, asked = {}, 0
        for column, splits in _by_column(columns, ~is_category):
            keys = thresholds[splits] + 1j * blanks[splits]
            distinct, places = np.unique(keys, return_inverse=True)
            numbers[column] = round_down(distinct.real), distinct.imag > 0
            questions[splits], asked = asked + places, asked + len(distinct)

        # The threshold of a category is the number, within its tree, of a set of codes.
        lists, categories = _code_lists(text), {}
        firsts = np.r_[0, field("num_cat").cumsum()]
        for column, splits in _by_column(columns, is_category):
            codes = lists[firsts[tree_of[splits]] + thresholds[splits].astype(int)]
            categories[column], places = np.unique(codes, axis=0, return_inverse=True)
            questions[splits], asked = asked + places.ravel(), asked + len(categories[column])

        children = np.column_stack([field("left_child"), field("right_child")])
        values, size = field("leaf_value", float), max(LEAVES_AT_ONCE // counts.max(), 1)
        ends, blocks = np.r_[0, counts.cumsum()], []
        for first, last in pairwise([*range(0, len(counts), size), len(counts)]):
            own = slice(ends[first] - first, ends[last] - last)
            leaves = values[ends[first] : ends[last]]
            blocks.append(_block(counts[first:last], children[own], questions[own], leaves, first))
        return cls(numbers, categories, blocks, outputs)

    def scores(self, inputs: np.ndarray | sparse.csr_matrix) -> np.ndarray:
        """Sum the leaves that each row reaches, for each output."""
        scores = np.zeros((self.outputs, inputs.shape[0]))
        for start in range(0, inputs.shape[0], ROWS_AT_ONCE):
            rows = slice(start, start + ROWS_AT_ONCE)
            cells = inputs[rows].toarray() if isinstance(inputs, sparse.spmatrix) else inputs[rows]
            answers = self._answers(cells)
            for block in self.blocks:
                reached = _leaf_numbers(block, answers)[:, : len(cells)]
                for tree, values in enumerate(block.values):
                    output = (block.first + tree) % self.outputs
                    scores[output, rows] += values.take(reached[tree], mode="wrap")
        return scores.T

    def _answers(self, cells: np.ndarray) -> np.ndarray:
        """Return for each question the set of rows that go left."""
        columns = np.zeros((cells.shape[1], -(-len(cells) // 64) * 64), np.float32)
        columns[:, : len(cells)] = cells.T
        answers = [np.zeros((0, columns.shape[1] // 64), np.uint64)]
        for column, (thresholds, blanks_go_left) in self.numbers.items():
            answers.append(_packed(columns[column] <= thresholds[:, None]))
            answers[-1][blanks_go_left] |= _packed(np.isnan(columns[column]))
        for column, codes in self.categories.items():
            known = np.arange(codes.max() + 2, dtype=np.float32)
            members = _packed(columns[column] == known[:, None])
            members[-1] = 0  # for the -1 that pads a list of codes
            answers.append(members[codes[:, 0]])
            for further in codes.T[1:]:
                answers[-1] |= members[further]
        return np.concatenate(answers)


def round_down(thresholds: np.ndarray) -> np.ndarray:
    """Return thresholds in single precision that divide such numbers just as the given ones do."""
    rounded = thresholds.clip(-3e38, 3e38).astype(np.float32)
    return np.where(rounded > thresholds, np.nextafter(rounded, -np.inf), rounded)


def _packed(flags: np.ndarray) -> np.ndarray:
    return np.packbits(flags, -1).view(np.uint64)


def _by_column(columns: np.ndarray, among: np.ndarray) -> Iterator[tuple[int, np.ndarray]]:
    splits = np.flatnonzero(among)[np.argsort(columns[among], kind="stable")]
    distinct, starts = np.unique(columns[splits], return_index=True)
    return zip(distinct.tolist(), np.split(splits, starts[1:]), strict=False)


def _code_lists(text: str) -> np.ndarray:
    """Read the sets of codes, which LightGBM writes as words of 32 bits. Pad rows with -1."""
    bounds = (np.array(one.split(), int) for one in re.findall("\ncat_boundaries=(.*)", text))
    sizes = np.concatenate([np.zeros(0, int), *map(np.diff, bounds)])
    words = np.array(" ".join(re.findall("\ncat_threshold=(.*)", text)).split(), "<u4")
    bits = np.flatnonzero(np.unpackbits(words.view(np.uint8), bitorder="little"))
    starts = 32 * (sizes.cumsum() - sizes)
    owners = np.searchsorted(starts, bits, "right") - 1
    places = np.arange(len(bits)) - np.searchsorted(owners, owners)
    lists = np.full((len(sizes), places.max(initial=0) + 1), -1, np.int32)
    lists[owners, places] = bits - starts[owners]
    return lists


def _block(
    counts: np.ndarray, children: np.ndarray, questions: np.ndarray, values: np.ndarray, first: int
) -> Block:
    """Lay out some trees. A child is a split's number in its tree, or for a leaf ~ its number."""
    width = 1 << int(counts.max() - 1).bit_length()
    leaves, padded = np.full((width, len(counts)), NOBODY), np.zeros((len(counts), width))
    padded[np.arange(width) < counts[:, None]] = values
    roots, trees = (counts - 1).cumsum() - (counts - 1), np.flatnonzero(counts > 1)
    splits, sets, levels, made = roots[trees], np.full(len(trees), EVERYBODY), [], 2
    while len(splits):
        levels.append((sets, questions[splits]))
        onward, trees = children[splits].T.ravel(), np.tile(trees, 2)
        sets, made, is_leaf = made + np.arange(len(onward)), made + len(onward), onward < 0
        if made > 2 * len(values):
            raise ValueError("a tree has a cycle")
        leaves[~onward[is_leaf], trees[is_leaf]] = sets[is_leaf]
        splits, sets, trees = (roots[trees] + onward)[~is_leaf], sets[~is_leaf], trees[~is_leaf]
    return Block(levels, leaves, padded, first)


def _leaf_numbers(block: Block, answers: np.ndarray) -> np.ndarray:
    """Return for each tree the leaf that each row reaches."""
    sets = np.empty((2 + 2 * block.leaves.size, answers.shape[1]), np.uint64)
    sets[NOBODY], sets[EVERYBODY], made = 0, ~np.uint64(0), 2
    for parents, questions in block.levels:
        middle, end = made + len(parents), made + 2 * len(parents)
        left, right = sets[made:middle], sets[middle:end]
        # With the default mode, NumPy would copy the result once more.
        sets[:made].take(parents, 0, right, "clip")
        answers.take(questions, 0, left, "clip")
        left &= right
        right ^= left
        made = end
    reached = sets.take(block.leaves, 0, mode="clip")
    kind = np.min_scalar_type(len(reached) - 1)
    numbers = np.zeros((len(block.values), 64 * answers.shape[1]), kind)
    while half := len(reached) // 2:  # the rows in the upper half of the leaves have the next bit
        numbers += numbers
        numbers += np.unpackbits(np.bitwise_or.reduce(reached[half:]).view(np.uint8), 1)
        reached[:half] |= reached[half:]
        reached = reached[:half]
    return numbers
