"""What makes a prediction quick or its install small changes no value."""

import catboost
import numpy as np
import pandas as pd
import pytest
from scipy import sparse, stats

from trialyard.core.metrics import _students_t
from trialyard.data.sheets.column import Column
from trialyard.data.sheets.dialect import Dialect
from trialyard.data.sheets.reading import from_frame
from trialyard.tables.encoder import Features
from trialyard.tables.explain.drift import _fisher_p_value
from trialyard.tables.families.symmetric import as_arrays
from trialyard.tables.learners import CatBoostModel, SymmetricTrees


@pytest.mark.parametrize(
    ("loss", "sizes", "depth"),
    [("Logloss", [3, 40, 2500], 6), ("MultiClass", [1, 30], 9), ("RMSE", [], 1), ("MAE", [14], 4)],
)
def test_catboosts_trees_as_arrays_predict_as_catboost_does(loss, sizes, depth):
    random, rows = np.random.default_rng(0), 900
    numbers = random.normal(size=(rows, 4)).round(1).astype(np.float32)
    codes = np.array([random.integers(size, size=rows) for size in sizes], np.int32)
    codes = codes.reshape(-1, rows).T
    signal = numbers[:, 0] + numbers[:, 1] + (codes % 3 - 1).sum(1)
    targets = {"Logloss": 1 * (signal > 0), "MultiClass": np.digitize(signal, [-1, 1])}
    numbers[::9, 0], numbers[:, 3], numbers[800:, 1] = np.nan, 1, np.nan
    features = Features(numbers, numbers, codes, sizes, sparse.csr_matrix((rows, 0)))
    settings = {"loss_function": loss, "depth": depth, "iterations": 25, "max_ctr_complexity": 1}
    settings |= {"one_hot_max_size": 12, "logging_level": "Silent", "allow_writing_files": False}
    pool = CatBoostModel.pool(features[:600], label=targets.get(loss, signal)[:600])
    model = catboost.CatBoost(settings | {"thread_count": 1}).fit(pool)
    model.shrink(20)

    trees = SymmetricTrees.parse(as_arrays(model, features, loss == "Logloss").dump())
    assert bool(len(trees.categories)) == bool(sizes)
    expected = CatBoostModel(model).outputs(features)
    np.testing.assert_allclose(trees.outputs(features), expected, atol=1e-12)


@pytest.mark.parametrize(
    ("kind", "cells"),
    [
        ("number", [1, 2, -99]),
        ("number", [1.5, float("nan"), float("inf")]),
        ("number", [2**63, 1]),
        ("number", [None, 2]),
        ("number", [True, False]),
        ("number", ["1,234.5", None, "n/a"]),
        ("category", [" Yes", "01", "\u00c4  b", "NONE", "gone", "-", None, ""]),
        ("category", [1, 2]),
        ("category", [None]),
        ("text", ["Two  Words", "\u201cx\u201d", float("nan")]),
        ("date", ["2024-02-01", "2024-02-01T13:30:07.000", None]),
        ("date", ["2024-02-01 13:30:07.25", "1 Feb 2024"]),
    ],
)
@pytest.mark.parametrize("dtype", [object, None])
def test_a_few_rows_are_read_as_many_are(kind, cells, dtype):
    def read(cells):
        frame = pd.DataFrame({"x": pd.Series(cells, dtype=dtype), "other": 0.5})
        table = from_frame(frame, "rows", Dialect(missing=("-99", "Gone"), not_missing=("-",)))
        return table.frame.dtypes.tolist(), pd.Series(table.values(Column(name="x", kind=kind)))

    (types, few), (usual_types, many) = read(cells), read(cells * 51)
    assert types == usual_types
    pd.testing.assert_series_equal(few, many[: len(cells)], check_exact=True)


@pytest.mark.parametrize(
    "counts",
    [(1, 1, 2, 900), (30, 60, 5, 100), (7, 7, 0, 3), (900, 10**5, 3000, 10**6), (2, 3, 4, 4)],
)
def test_fishers_chance_is_scipys(counts):
    count, new, before, rows = counts
    expected = stats.hypergeom.sf(count - 1, rows + new, before + count, new)
    assert _fisher_p_value(*counts) == pytest.approx(expected, rel=1e-6, abs=0)


def test_students_t_is_scipys():
    expected = stats.t.ppf(0.975, range(1, 20))
    np.testing.assert_allclose([*map(_students_t, range(1, 20))], expected, rtol=1e-9)
