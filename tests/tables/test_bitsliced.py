"""Bit-sliced trees give LightGBM's own scores, to the last bit."""

import lightgbm
import numpy as np
import pytest
from scipy import sparse

from trialyard.tables import bitsliced
from trialyard.tables.bitsliced import BitslicedTrees


def rows(count, seed, categories=70, blanks=(0, 1)):
    rng = np.random.default_rng(seed)
    X = np.c_[rng.normal(size=(count, 3)), rng.integers(3, size=count) - 1]
    X = np.c_[X, rng.integers(categories, size=count), rng.integers(4, size=count)]
    y = X[:, 0] * X[:, 1] + X[:, 2] + X[:, 3] + np.sin(X[:, 4]) + (X[:, 5] == 2)
    for column in blanks:
        is_blank = rng.random(count) < 0.2
        X[is_blank, column], y[is_blank] = np.nan, y[is_blank] + 3 - 6 * column
    return X.astype(np.float32), y


def booster_of(classes=0, **settings):
    X, y = rows(1500, seed=0)
    if classes:
        y = np.digitize(y, np.linspace(-1, 2, classes - 1))
        settings |= {"objective": "multiclass", "num_class": classes}
    settings |= {"verbose": -1, "num_threads": 1, "min_data_in_leaf": 2, "min_data_per_group": 5}
    data = lightgbm.Dataset(X, y, categorical_feature=[4, 5], params=settings)
    return lightgbm.Booster(model_str=lightgbm.train(settings, data, 12).model_to_string())


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"num_leaves": 2},
        {"num_leaves": 300},
        {"objective": "l1", "extra_trees": True},
        {"classes": 3},
        {"classes": 4, "min_gain_to_split": 150},  # which leaves some trees without a split
    ],
)
def test_the_scores_are_those_of_the_library(settings, monkeypatch):
    monkeypatch.setattr(bitsliced, "ROWS_AT_ONCE", 500)
    booster = booster_of(**settings)
    trees = BitslicedTrees.parse(booster.model_to_string())
    X, _ = rows(1001, seed=1, categories=200, blanks=(0, 1, 2, 3))  # both go beyond training's
    on_edges = np.repeat(np.float32(booster.trees_to_dataframe().threshold.map(as_number)), 6)
    for inputs in (X, X[:1], sparse.csr_matrix(X), on_edges.reshape(-1, 6)):
        expected = booster.predict(inputs, raw_score=True, num_threads=1)
        np.testing.assert_array_equal(trees.raw_scores(inputs), expected.reshape(len(expected), -1))


def as_number(threshold):
    return threshold if isinstance(threshold, float) and abs(threshold) < 1e9 else 0


@pytest.mark.parametrize(
    "settings", [{"linear_tree": True}, {"zero_as_missing": True}, {"min_gain_to_split": 1e9}]
)
def test_other_trees_are_left_to_the_library(settings):
    assert BitslicedTrees.parse(booster_of(**settings).model_to_string()) is None
