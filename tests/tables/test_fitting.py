"""How a table is encoded, and what a trial makes of it."""

import numpy as np
import pandas as pd
import pytest

from trialyard.errors import InputError
from trialyard.sheets.column import Column
from trialyard.tables import features, storage
from trialyard.tables.families import FAMILIES, family_of, outputs_of
from trialyard.tables.fitting import cross_validate
from trialyard.tables.options import Options
from trialyard.tables.prepare import prepare
from trialyard.tables.prepared import PreparedTable

NOISE = np.random.default_rng(0).normal(size=60).round(4)


@pytest.fixture
def plan_of(tmp_path):
    def plan_of(frame, budget=np.inf, **options):
        pd.DataFrame(frame).to_csv(tmp_path / "table.csv", index=False)
        return prepare(tmp_path / "table.csv", tmp_path / "prepared", Options(**options), budget)

    return plan_of


def test_a_constant_guess_is_scored(plan_of):
    plan = plan_of({"x": NOISE, "y": ["a", "a", "b"] * 20})
    assert plan.constant["validation"]["accuracy"] == pytest.approx(2 / 3)


def test_encoders_see_only_training_rows():
    columns = [Column(name="x", kind="number"), Column(name="c", kind="category", many=True)]
    shops, train = pd.Series([f"s{n % 15}" for n in range(60)]), np.arange(40)

    def encoded(numbers, categories):
        parts = features.blocks(columns, [numbers, categories])
        encoders, _ = features.fit_encoders(parts, train, NOISE[train], False, seed=0)
        return features.encode(encoders, parts, train)

    changed = encoded(np.r_[NOISE[:40], [1e6] * 20], shops.mask(shops.index >= 40, "new"))
    np.testing.assert_array_equal(encoded(NOISE, shops), changed)


def test_an_outlier_leaves_the_other_numbers_apart():
    numbers = np.r_[np.arange(99), 1e15]
    parts = features.blocks([Column(name="x", kind="number")], [numbers])
    _, inputs = features.fit_encoders(parts, np.arange(100), numbers, False, seed=0)
    assert np.diff(inputs[:, 0]).min() > 0.01


def validation_score(folder, model):
    table = PreparedTable(folder)
    *_, fitted = cross_validate(family_of(model), table, np.inf)
    return table.score(fitted.outputs)


def test_a_balanced_metric_finds_the_rare_class(plan_of, tmp_path):
    rng = np.random.default_rng(0)
    rare = np.arange(600) < 30
    frame = {"x": rng.normal(size=600) + rare, "y": rare}
    assert "--metric balanced-accuracy" in plan_of(frame).warnings[0]
    plan_of(frame, metric="balanced_accuracy")
    assert validation_score(tmp_path / "prepared", "linear") > 0.62  # 0.69 at best, 0.5 unweighted


def test_a_class_of_one_row_is_named_and_breaks_nothing(plan_of, tmp_path):
    plan = plan_of({"x": NOISE, "y": ["b", *["a", "c"] * 29, "a"]}, metric="roc-auc")
    assert "'b' (first row 2)" in plan.warnings[0]
    assert 0 < validation_score(tmp_path / "prepared", "linear") < 1


def test_each_family_learns_a_regression_and_is_stored_exactly(tmp_path):
    prepare("Diabetes", tmp_path, Options(metric="r2"))
    table = PreparedTable(tmp_path)
    for family in FAMILIES:
        fitted = next(cross_validate(family_of(family), table, np.inf))
        assert table.score(fitted.outputs) > 0.25, family
        storage.save(tmp_path / "model.skops", fitted.estimators)
        [loaded] = storage.load(tmp_path / "model.skops")
        outputs = outputs_of(loaded, table.inputs(0, "validation"), 0)
        np.testing.assert_array_equal(outputs, fitted.outputs, family)


def test_a_trial_is_cut_to_its_time(plan_of, tmp_path):
    frame = pd.DataFrame(np.random.default_rng(0).integers(99, size=(5000, 30))).add_prefix("x")
    plan_of(frame)
    job = next(cross_validate(family_of("boosted"), PreparedTable(tmp_path / "prepared"), 0)).job
    assert job.rows < 3600
    assert job.steps < 100


@pytest.mark.parametrize(
    ("model", "message"),
    [
        ("bosted", "did you mean 'boosted'"),
        ({"_name": "boosted", "tres": 5}, "did you mean 'trees'"),
        ({"_name": "network", "width": 0}, "'width' of the network"),
    ],
)
def test_a_bad_parameter_is_named(model, message):
    with pytest.raises(InputError, match=message):
        family_of(model)
