"""LightGBM's trees, as they predict many rows at once."""

import lightgbm
import numpy as np
import pytest
from scipy import sparse

from trialyard.tables import bitsets
from trialyard.tables.bitsets import BitsetTrees


@pytest.mark.parametrize("form", [np.asarray, sparse.csr_matrix])
@pytest.mark.parametrize(
    "settings",
    [
        {"objective": "l2", "num_leaves": 300},
        {"objective": "binary", "num_leaves": 2},
        {"objective": "multiclass", "num_class": 4, "extra_trees": True},  # one class has no rows
        {"objective": "l1", "min_data_in_leaf": 10_000},  # no split at all
    ],
)
def test_they_predict_as_lightgbm_does(settings, form, monkeypatch):
    monkeypatch.setattr(bitsets, "ROWS_AT_ONCE", 700)
    monkeypatch.setattr(bitsets, "LEAVES_AT_ONCE", 200)
    rng = np.random.default_rng(0)
    inputs = rng.normal(size=(2001, 6)).round(1).astype(np.float32)
    inputs[:, 4:] = rng.integers([3, 90], size=(2001, 2))
    inputs[::7, 0], inputs[1500:, 5] = np.nan, rng.integers(200, size=501)
    signal = np.nan_to_num(inputs[:, 0], nan=2) + inputs[:, 1] + (inputs[:, 4:] % 3 - 1).sum(1)
    targets = {"binary": signal > 0, "multiclass": np.digitize(signal, [-1, 1])}
    targets = targets.get(settings["objective"], signal)[:1500]
    usual = {"min_data_in_leaf": 1, "min_data_per_group": 5, "num_threads": 1, "verbose": -1}
    rows = lightgbm.Dataset(inputs[:1500], targets, categorical_feature=[4, 5])
    booster = lightgbm.train(usual | settings, rows, 12)
    inputs[1900:, 1] = np.nan  # where training had no blank

    scores = BitsetTrees.parse(booster.model_to_string()).scores(form(inputs))
    expected = booster.predict(inputs, raw_score=True, num_threads=1)
    np.testing.assert_array_equal(scores, expected.reshape(len(inputs), -1))
