"""Extra trees and random forests, grown by scikit-learn and kept as arrays."""

import time
from typing import Any, Literal

import numpy as np
from sklearn.tree import (
    DecisionTreeClassifier,
    DecisionTreeRegressor,
    ExtraTreeClassifier,
    ExtraTreeRegressor,
)

from trialyard.tables.families.base import Count, Family, Fitted, Job, Rows, Share
from trialyard.tables.learners.arrays import SCALINGS, ForestModel

MOST_LEAVES = 2_000_000  # of all folds together, which bounds the model's size
MOST_ROWS = 100_000  # for one tree
ROWS_A_LEVEL = 20  # of a regression's leaves
TRAINING_SHARE = 0.7  # of the time


class Forest(Family):
    time_share = 0.4

    splits: Literal["random", "best"] = "random"  # extra trees, or a random forest
    trees: Count = 100  # at most
    min_leaf: Count = 1
    feature_share: Share = 0.4

    def fit(self, job: Job) -> Fitted:
        end = time.monotonic() + TRAINING_SHARE * job.left
        rng = np.random.default_rng(job.seed)
        folds = [fold.train[:MOST_ROWS] for fold in job.folds]
        inputs = [np.asfortranarray(rows.features.dense("plain")) for rows in folds]
        forests: list[list[Any]] = [[] for _ in folds]
        leaves = 0
        for _ in range(self.trees):
            for forest, rows, matrix in zip(forests, folds, inputs, strict=True):
                forest.append(self._tree(matrix, rows, job, rng))
                leaves += forest[-1].get_n_leaves()
            if time.monotonic() > end or leaves > MOST_LEAVES:
                break
        if not job.classes:
            for forest, rows in zip(forests, folds, strict=True):
                _round_leaves(forest, rows.targets, rng)
        learners = [_as_arrays(forest, job.classes) for forest in forests]
        return Fitted(learners, len(folds[0]), len(forests[0]))

    def _tree(self, inputs: np.ndarray, rows: Rows, job: Job, rng: np.random.Generator) -> Any:
        kinds = {
            "random": (ExtraTreeRegressor, ExtraTreeClassifier),
            "best": (DecisionTreeRegressor, DecisionTreeClassifier),
        }
        tree = kinds[self.splits][job.classes > 0](
            min_samples_leaf=max(self.min_leaf, len(rows) // 15_000),
            max_features=self.feature_share,
            random_state=int(rng.integers(2**31)),
        )
        weights = rows.weights.astype(float) / rows.weights.mean()
        if self.splits == "best":  # a bootstrap sample
            weights = rng.multinomial(len(rows), weights / weights.sum()).astype(float)
        else:  # a light row takes part seldom, or it would get leaves of its own
            weights = np.where(rng.random(len(rows)) < weights, weights.clip(1), 0)
        return tree.fit(inputs, rows.targets, weights, check_input=False)


def _round_leaves(forest: list[Any], targets: np.ndarray, rng: np.random.Generator) -> None:
    """Round each leaf to a level that many rows share, at random so that the mean stays.

    A leaf of one row would hold its target, and all leaves with that value would enclose the row.
    """
    levels = np.unique(np.quantile(targets, np.linspace(0, 1, len(targets) // ROWS_A_LEVEL + 2)))
    for tree in forest:
        values = tree.tree_.value
        places = np.interp(values, levels, np.arange(len(levels))) + rng.random(values.shape)
        values[:] = levels[places.astype(int).clip(max=len(levels) - 1)]


def _as_arrays(forest: list[Any], classes: int) -> ForestModel:
    trees = [one.tree_ for one in forest]
    starts = np.cumsum([0, *(tree.node_count for tree in trees[:-1])])
    is_split = np.concatenate([tree.children_left >= 0 for tree in trees])
    values = np.concatenate([tree.value[tree.children_left < 0, 0] for tree in trees])
    # Few leaves are distinct.
    keys = values @ np.random.default_rng(0).random(values.shape[1])
    _, firsts, places = np.unique(keys, return_index=True, return_inverse=True)
    leaves = np.zeros((len(firsts), classes or 1), np.float32)
    leaves[:, forest[0].classes_ if classes else [0]] = values[firsts]
    numbers = np.cumsum(is_split, dtype=np.int32) - 1
    numbers[~is_split] = ~places
    children = [
        np.column_stack([tree.children_left, tree.children_right]) + start
        for tree, start in zip(trees, starts, strict=True)
    ]
    exact = np.concatenate([tree.threshold for tree in trees])[is_split]
    rounded = exact.astype(np.float32)
    return ForestModel(
        scaling=SCALINGS.index("plain"),
        roots=numbers[starts],
        children=numbers[np.concatenate(children)[is_split]],
        feature=np.concatenate([tree.feature for tree in trees])[is_split].astype(np.int32),
        threshold=np.where(rounded > exact, np.nextafter(rounded, -np.inf), rounded),
        leaves=leaves,
    )
