"""Families of ordinary trees: LightGBM's boosting, extra trees and random forests."""

import time
from typing import Annotated, Any, Literal

import lightgbm
import numpy as np
from pydantic import Field
from sklearn.tree import (
    DecisionTreeClassifier,
    DecisionTreeRegressor,
    ExtraTreeClassifier,
    ExtraTreeRegressor,
)

from trialyard.tables.bitsets import round_down
from trialyard.tables.families.base import (
    Count,
    Family,
    FitJob,
    Fitted,
    Fold,
    Penalty,
    Positive,
    Rows,
    Share,
    rate_for_trees,
)
from trialyard.tables.learners import SCALINGS, ForestModel, LightGBMModel

ROUND = 4  # trees between two looks at the loss and the clock
BOOSTING_SHARE = 0.8  # of the time; scoring and saving take the rest
PATIENCE = 2.0  # over the learning rate, in trees
WIDE = 20  # numbers; with more, each tree sees only some, in fewer bins, which saves time


class Boosted(Family):
    """LightGBM. The folds grow side by side, and stop together when they overfit or time is up."""

    time_share = 1.0  # it makes the most of more

    trees: Count = 3000  # at most
    learning_rate: Positive = 0.06
    leaves: Annotated[int, Field(ge=2, le=131_072)] = 31
    min_leaf: Count = 10
    feature_share: Share = 0.6
    row_share: Share = 0.8
    l2: Penalty = 0.1
    random_splits: bool = False
    linear_leaves: bool = False

    def fit(self, job: FitJob) -> Fitted:
        boosters = [self._booster(fold, job, job.seed + at) for at, fold in enumerate(job.folds)]
        started, seconds = time.monotonic(), BOOSTING_SHARE * job.left
        rate, trees, best, least = self.learning_rate, 0, 1, np.inf
        while trees < self.trees:
            count = min(ROUND, self.trees - trees, 1 + trees)
            growing = [booster for booster in boosters if _grow(booster, count)]
            trees += count
            loss = job.mean([one.eval_valid()[0][2] for one in boosters[: len(job.validated)]])
            if loss < least * (1 - 1e-5):
                best, least = trees, loss
            affordable = trees * seconds / (time.monotonic() - started)
            if trees - best > PATIENCE / rate + best / 10 or trees + count > affordable:
                break
            if trees == 3 * ROUND - 1:
                rate = rate_for_trees(rate, affordable)
                for booster in growing:  # one that has no feature to split would crash
                    booster.reset_parameter({"learning_rate": rate})
        learners = [LightGBMModel(booster.model_to_string(best)) for booster in boosters]
        return Fitted(learners, len(job.folds[0].train), best)

    def _booster(self, fold: Fold, job: FitJob, seed: int) -> lightgbm.Booster:
        rows, features = len(fold.train), fold.train.features
        is_wide = features.numbers.shape[1] > WIDE
        settings: dict[str, Any] = {
            "objective": "l1" if job.is_absolute else "l2",
            "learning_rate": self.learning_rate,
            "num_leaves": self.leaves,
            "min_data_in_leaf": min(self.min_leaf, max(rows // 8, 1)),
            "feature_fraction" if is_wide else "feature_fraction_bynode": self.feature_share,
            "bagging_fraction": self.row_share if rows > 50 else 1,
            "bagging_freq": 1,
            "lambda_l2": self.l2,
            "extra_trees": self.random_splits,
            "linear_tree": self.linear_leaves and not job.is_absolute,  # LightGBM cannot do both
            "linear_lambda": 1,
            "max_bin": 63 if is_wide else 255,
            "min_data_in_bin": 1,
            "min_data_per_group": 10,
            "max_cat_to_onehot": 8,
            "force_col_wise": True,
            "num_threads": 1,
            "seed": seed % 2**31,
            "verbose": -1,
        }
        if job.classes == 2:
            settings["objective"] = "binary"
        elif job.classes:
            settings |= {"objective": "multiclass", "num_class": job.classes}
        first = features.numbers.shape[1]
        categories = list(range(first, first + len(features.sizes)))

        def dataset(rows: Rows, **more: Any) -> lightgbm.Dataset:
            inputs = rows.features.with_words()
            more |= {"weight": rows.weights, "categorical_feature": categories, "params": settings}
            return lightgbm.Dataset(inputs, rows.targets, **more)

        booster = lightgbm.Booster(settings, train := dataset(fold.train))
        if fold.validation is not None:
            booster.add_valid(dataset(fold.validation, reference=train), "validation")
        return booster


def _grow(booster: lightgbm.Booster, trees: int) -> bool:
    """Add trees, and tell whether any of them has a split."""
    return sum(booster.update() for _ in range(trees)) < trees


MAX_LEAVES = 2_000_000  # of all folds together, which bounds the model's size
MAX_ROWS = 100_000  # for one tree
ROWS_PER_LEVEL = 20  # of a regression's leaves
FOREST_SHARE = 0.7  # of the time


class Forest(Family):
    """Extra trees or a random forest, grown by scikit-learn and kept as arrays."""

    time_share = 0.4

    splits: Literal["random", "best"] = "random"  # extra trees, or a random forest
    trees: Count = 100  # at most
    min_leaf: Count = 1
    feature_share: Share = 0.4

    def fit(self, job: FitJob) -> Fitted:
        end = time.monotonic() + FOREST_SHARE * job.left
        rng = np.random.default_rng(job.seed)
        folds = [fold.train[:MAX_ROWS] for fold in job.folds]
        inputs = [np.asfortranarray(rows.features.dense("plain")) for rows in folds]
        forests: list[list[Any]] = [[] for _ in folds]
        leaves = 0
        for _ in range(self.trees):
            for forest, rows, matrix in zip(forests, folds, inputs, strict=True):
                forest.append(self._tree(matrix, rows, job, rng))
                leaves += forest[-1].get_n_leaves()
            if time.monotonic() > end or leaves > MAX_LEAVES:
                break
        if not job.classes:
            for forest, rows in zip(forests, folds, strict=True):
                _round_leaves(forest, rows.targets, rng)
        learners = [_as_arrays(forest, job.classes) for forest in forests]
        return Fitted(learners, len(folds[0]), len(forests[0]))

    def _tree(self, inputs: np.ndarray, rows: Rows, job: FitJob, rng: np.random.Generator) -> Any:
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
    levels = np.unique(np.quantile(targets, np.linspace(0, 1, len(targets) // ROWS_PER_LEVEL + 2)))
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
    return ForestModel(
        scaling=SCALINGS.index("plain"),
        roots=numbers[starts],
        children=numbers[np.concatenate(children)[is_split]],
        feature=np.concatenate([tree.feature for tree in trees])[is_split].astype(np.int32),
        threshold=round_down(exact),
        leaves=leaves,
    )
