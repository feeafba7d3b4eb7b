"""The model of all rows: it makes half of a prediction, and has no part in any score."""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from tables.fits import fit, model_of, validation_score
from trialyard.tables.families import FAMILIES
from trialyard.tables.families.portfolio import starting_points
from trialyard.tables.prepared import open_table, write_arrays


def line(rows):
    x, z, noise = np.random.default_rng(0).normal(size=(3, rows)).round(4)
    return pd.DataFrame({"x": x, "z": z, "y": x + noise})


def test_it_makes_half_of_each_prediction_and_none_of_the_test_score(plan_of, tmp_path):
    frame = line(300)
    plan = plan_of(frame, 5, test_share=0.2)
    assert "A model of all 300 rows then makes half of each prediction." in plan.table.measured
    model, (table, fitted) = model_of(tmp_path, "forest"), fit(tmp_path / "prepared", "forest")
    *folds, refit = (table.outputs(fitted.bag, at, "test")[:, 0] for at in range(plan.folds + 1))
    test = frame.iloc[np.load(tmp_path / "prepared/test.npy")]
    assert model.predict(test) == pytest.approx((np.mean(folds, 0) + refit) / 2, abs=1e-5)
    unseen = np.sqrt(np.mean((np.mean(folds, 0) - test["y"]) ** 2))
    assert model.manifest["scores"]["test"]["rmse"] == pytest.approx(unseen)
    assert np.sqrt(np.mean((refit - test["y"]) ** 2)) < 0.8 * unseen  # it has seen them


@pytest.mark.parametrize("family", FAMILIES)
def test_the_targets_of_test_rows_change_no_other_model(plan_of, tmp_path, family):
    plan_of(line(300), 5, test_share=0.2)
    folder, settings = tmp_path / "prepared", {"formulas": 2}
    expected = fit(folder, family, **settings)[1].outputs
    targets = np.load(folder / "targets.npy")
    targets[np.load(folder / "test.npy")] *= -3
    write_arrays(folder, {"targets": targets})
    np.testing.assert_allclose(fit(folder, family, **settings)[1].outputs, expected, atol=1e-6)


def test_the_rows_of_a_test_file_never_train(read):
    frame = line(6300)
    splits = read(frame[:6000], 15, test=frame[6000:]).splits
    assert sorted(splits.refit) == list(range(6000))


@pytest.mark.parametrize("options", [{}, {"time": "z", "test_share": 0.2}])
def test_there_is_none_where_every_row_trains_already(plan_of, options):
    assert not plan_of(line(300), 5, **options).has_refit


def test_a_table_that_is_short_of_time_has_none_and_starts_with_boosting(plan_of, tmp_path):
    plan = plan_of(line(20_000), 5)
    assert len(open_table(tmp_path / "prepared").folds()) == 1
    assert [one["model"]["_name"] for one in starting_points(plan)[:2]] == ["boosted", "network"]


def test_a_stored_prepared_table_of_version_4_runs_its_trials():
    stored = Path(__file__).parent / "stored/version_5_derived"
    plan = open_table(stored / "prepared_table").plan
    assert (plan.version, plan.has_refit) == (4, True)
    expected = json.loads((stored / "expected.json").read_text())["linear"]
    score = validation_score(stored / "prepared_table", "linear", formulas=4)
    assert score == pytest.approx(expected, abs=1e-3)
