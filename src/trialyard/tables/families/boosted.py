"""LightGBM. The folds grow side by side, and so stop together when they overfit or time is up."""

import time
from typing import Annotated, Any

import lightgbm
import numpy as np
from pydantic import Field

from trialyard.tables.families.base import (
    Count,
    Family,
    Fitted,
    Fold,
    Job,
    Penalty,
    Positive,
    Rows,
    Share,
    hurried_rate,
)
from trialyard.tables.learners.boosters import LightGBMModel

ROUND = 4  # trees between two looks at the loss and the clock
TRAINING_SHARE = 0.8  # of the time; scoring and saving take the rest
PATIENCE = 2.0  # over the learning rate, in trees
WIDE = 20  # numbers; with more, each tree sees only some, in fewer bins, which saves time


class Boosted(Family):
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

    def fit(self, job: Job) -> Fitted:
        boosters = [self._booster(fold, job, job.seed + at) for at, fold in enumerate(job.folds)]
        started, seconds = time.monotonic(), TRAINING_SHARE * job.left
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
                rate = hurried_rate(rate, affordable)
                for booster in growing:  # one that has no feature to split would crash
                    booster.reset_parameter({"learning_rate": rate})
        texts = (booster.model_to_string(best).encode() for booster in boosters)
        return Fitted(list(map(LightGBMModel.parse, texts)), len(job.folds[0].train), best)

    def _booster(self, fold: Fold, job: Job, seed: int) -> lightgbm.Booster:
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
    """Whether any of the new trees has a split."""
    return sum(booster.update() for _ in range(trees)) < trees
