"""Derived features help where they should, and never see a validation row's target."""

import numpy as np
import pandas as pd
import pytest
from sklearn.metrics import r2_score

from tables.fits import fit, model_of, validation_score
from tables.samples import orders
from trialyard.tables.families.portfolio import starting_points
from trialyard.tables.learners import load_bagged_model

EVERYTHING = {"formulas": 4, "target_encoding": True, "best_numbers": 3}


def margins(rows, seed):
    rng = np.random.default_rng(seed)
    cost, margin = rng.uniform(100, 900, rows), rng.normal(size=rows)
    return pd.DataFrame({"cost": cost, "price": cost + margin, "y": margin}).round(3)


def test_a_formula_shows_trees_a_small_difference_of_large_numbers(plan_of, tmp_path):
    plan_of(margins(600, seed=0), 1, metric="r2", split="random")
    assert validation_score(tmp_path / "prepared", "boosted") < 0.2
    new = margins(500, seed=1)
    assert r2_score(new["y"], model_of(tmp_path, "boosted", formulas=2).predict(new)) > 0.9


def test_target_encoding_finds_what_only_a_pair_of_categories_says(plan_of, tmp_path):
    rng = np.random.default_rng(0)
    shops, items = rng.integers(12, size=(2, 3000))
    y = rng.normal(size=(12, 12))[shops, items] + rng.normal(0, 0.3, 3000)
    frame = {"shop": [f"s{n}" for n in shops], "item": [f"i{n}" for n in items], "y": y}
    plan_of(frame, 10, metric="r2", split="random")
    assert validation_score(tmp_path / "prepared", "linear") < 0.3
    assert validation_score(tmp_path / "prepared", "linear", target_encoding=True) > 0.8


def test_a_few_useful_numbers_are_found_among_many(plan_of, tmp_path):
    rng = np.random.default_rng(0)
    frame = pd.DataFrame(rng.normal(size=(500, 100)).round(2)).add_prefix("x")
    plan = plan_of(frame.assign(y=abs(frame["x7"]) + abs(frame["x93"])), 10, metric="r2")
    assert any(point["model"].get("best_numbers") for point in starting_points(plan))
    assert validation_score(tmp_path / "prepared", "kernel", rounds=0) < 0.2
    assert validation_score(tmp_path / "prepared", "kernel", rounds=0, best_numbers=3) > 0.8


@pytest.mark.parametrize("family", ["linear", "boosted"])
def test_derived_features_do_not_make_noise_look_predictable(plan_of, tmp_path, family):
    rng = np.random.default_rng(0)
    frame = pd.DataFrame(rng.normal(size=(1000, 30))).add_prefix("x")
    frame[["a", "b"]] = np.char.add("k", rng.integers(40, size=(1000, 2)).astype(str))
    plan_of(frame.assign(y=rng.normal(size=1000)), 10, metric="r2", split="random")
    assert validation_score(tmp_path / "prepared", family, **EVERYTHING) < 0.01


@pytest.mark.parametrize("options", [{}, {"time": "Ordered On"}])
@pytest.mark.parametrize(
    ("family", "settings"),
    [("boosted", {}), ("network", {"optimizer": "muon", "bins": 8, "learning_rate": 0.025})],
)
def test_a_model_of_derived_features_learns_and_is_stored_exactly(
    plan_of, tmp_path, family, settings, options
):
    plan = plan_of(orders(300), 1, target="Rating", **options)
    table, fitted = fit(tmp_path / "prepared", family, **EVERYTHING, **settings)
    assert np.mean(fitted.outputs.argmax(1) == table.truth("validation").y_true) > 0.5
    fitted.bag.save(tmp_path / "models.zip")
    loaded = load_bagged_model(tmp_path / "models.zip", [0], len(plan.classes))
    outputs = loaded.outputs(0, table.rows(0, "validation").features)
    np.testing.assert_array_equal(outputs, fitted.outputs[: len(outputs)])
