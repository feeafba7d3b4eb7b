"""A split that goes forward in time scores just what the exported model does with later rows."""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from sklearn.metrics import root_mean_squared_error as rmse

from tables.fits import fit, model_of, validation_score
from trialyard import load_model
from trialyard.results.experiment import Experiment
from trialyard.tables import timeseries
from trialyard.tables.families import FAMILIES
from trialyard.tables.prepare import writing
from trialyard.tables.prepared import open_table
from trialyard.tables.selection import export_best

STEPS = np.arange(790)
DAYS = pd.date_range("2022-01-01", periods=len(STEPS))
NOISE = np.random.default_rng(0).normal(size=(3, len(STEPS))).round(2)
TIMES = {
    "date": {"date": DAYS},
    "step": {"step": STEPS},
    "year,month,day": {"year": DAYS.year, "month": DAYS.month, "day": DAYS.day},
    "year,week": {"year": 2000 + STEPS // 52, "week": 1 + STEPS % 52},
    "quarter": {"quarter": [f"{1900 + at // 4}-Q{1 + at % 4}" for at in STEPS]},
}


def series(y, time="date", **more):
    return pd.DataFrame({**TIMES[time], **more, "y": y + NOISE[0]})


@pytest.mark.parametrize("family", ["linear", "boosted"])
@pytest.mark.parametrize("time", TIMES)
def test_a_trend_goes_on_and_its_score_holds(plan_of, tmp_path, time, family):
    frame = series(100 + STEPS, time)
    plan = plan_of(frame[:700], time=time)
    model = model_of(tmp_path, family)
    assert plan.warnings == []
    assert "The trend of 'y' goes on" in model.schema.measured
    assert model.manifest["scores"]["validation"]["rmse"] == pytest.approx(1, abs=0.2)
    assert rmse(frame["y"][700:], model.predict(frame[700:])) == pytest.approx(1, abs=0.2)


def test_a_row_with_no_time_gets_the_latest_level(plan_of, tmp_path):
    plan_of(series(STEPS, x=NOISE[1]), time="date")
    assert model_of(tmp_path, "linear").predict({"date": "", "x": 0}) == pytest.approx([789], abs=2)


@pytest.mark.parametrize(
    ("y", "more", "has_trend"),
    [
        (STEPS.clip(max=250), {}, False),
        (0 * STEPS, {}, False),
        ((STEPS + 50 * NOISE[1]) / 5, {"x": STEPS + 50 * NOISE[1]}, False),
        (STEPS, {"yesterday": STEPS - 1 + np.roll(NOISE[0], 1)}, True),
        ((STEPS - 250).clip(0) / 10, {}, True),
    ],
    ids=["ended", "none", "explained by a column", "shared by a column", "began late"],
)
def test_a_trend_goes_on_only_where_that_helps(plan_of, tmp_path, y, more, has_trend):
    frame = series(y, **more)
    assert plan_of(frame[:700], time="date").has_trend == has_trend
    model = model_of(tmp_path, "linear") if more else model_of(tmp_path, "boosted", trees=120)
    assert rmse(frame["y"][700:], model.predict(frame[700:])) < 1.5


@pytest.mark.parametrize("is_class", [True, False])
def test_nothing_is_fitted_on_the_rows_that_are_scored(plan_of, tmp_path, monkeypatch, is_class):
    monkeypatch.setattr(writing, "choose_penalty", lambda *_: timeseries.Penalty(1, 0.05))
    shops = [f"shop {at}" for at in (STEPS**0.5).astype(int)]
    frame = series(STEPS / 50 + 3 * NOISE[1], x=NOISE[1], shop=shops)
    frame["y"] = frame["y"] > STEPS / 50 if is_class else frame["y"]
    plan_of(frame, time="date", test_share=0.1)
    table, fitted = fit(tmp_path / "prepared", "linear")
    first, earlier = table.periods() == 0, len(table.rows(0, "train"))

    # A model that is exported from the first period's training rows must predict it the same.
    later = frame[earlier:][: first.sum()]
    plan_of(frame[:earlier], time="date")

    model = model_of(tmp_path, "linear")
    if is_class:  # each has its own calibration, which keeps the order
        chances = pd.Series(model.predict_proba(later)[:, 1])
        assert chances.corr(pd.Series(fitted.outputs[first, 1]), "spearman") > 0.9999
    else:
        np.testing.assert_allclose(model.predict(later), fitted.outputs[first, 0], atol=1e-3)


@pytest.mark.parametrize("as_file", [False, True])
def test_the_newest_rows_train_after_their_score_unless_they_are_a_test_file(
    plan_of, tmp_path, as_file
):
    frame = series(50 * (STEPS >= 711), x=NOISE[1])
    frame[711:].to_csv(tmp_path / "test.csv", index=False)
    flags = {"test": str(tmp_path / "test.csv")} if as_file else {"test_share": 0.1}
    plan_of(frame[:711] if as_file else frame, time="date", **flags)
    model = model_of(tmp_path, "forest")
    assert model.manifest["scores"]["test"]["rmse"] == pytest.approx(50, abs=1)
    predicted = model.predict(frame[-50:].assign(date="2024-03-01")).mean()
    assert predicted == pytest.approx(0, abs=1) if as_file else predicted > 25


def test_every_family_takes_features_that_differ_from_fold_to_fold(plan_of, tmp_path):
    late = np.where(STEPS > 450, NOISE[2], np.nan)
    frame = series(5 * NOISE[1], x=NOISE[1], late=late, shop=[f"s{at}" for at in STEPS // 30])
    plan_of(frame, time="date", test_share=0.1)
    table = open_table(tmp_path / "prepared")
    assert len({fold.train.features.dense("plain").shape[1] for fold in table.folds()}) > 3
    for family in FAMILIES:
        outputs = fit(tmp_path / "prepared", family)[1].outputs
        assert rmse(table.truth("validation").y_true, outputs) < 4, family


def test_the_last_value_and_the_same_season_are_compared_with(plan_of, tmp_path):
    days = pd.date_range("2022-01-01", periods=200).repeat(2)
    level = np.tile([0, 1000], 200)
    frame = {"date": days, "shop": ["a", "b"] * 200, "y": level + 10.5 * (days.day_of_week == 5)}
    plan = plan_of(frame, time="date", task="regression", metric="mae")
    # Each period starts after a day that is no Saturday, so the last value misses all Saturdays.
    saturdays = (days[220:].day_of_week == 5).mean()
    assert plan.baselines["last value"]["validation"]["mae"] == pytest.approx(10.5 * saturdays)
    assert plan.baselines["same season"]["validation"]["mae"] == 0

    nothing = Experiment("empty", tmp_path, {}, [])
    lines = export_best(open_table(tmp_path / "prepared"), 0, nothing, tmp_path / "model")
    assert [line.split("  ")[0] for line in lines[1:4]] == list(plan.rules)
    manifest = load_model(tmp_path / "model").manifest
    assert list(manifest["baselines"]) == ["constant guess", "last value", "same season"]
    assert manifest["warnings"][-1].startswith("No model beats the ")


def test_periods_and_classes_have_these_baselines_too(plan_of):
    quarters = [f"{1950 + at // 4}-Q{1 + at % 4}" for at in range(200)]
    frame = {"quarter": quarters, "x": NOISE[1, :200], "y": ["high", "low", "low", "low"] * 50}
    rules = plan_of(frame, time="quarter").baselines
    assert rules["same season"]["validation"]["accuracy"] == 1
    assert rules["last value"]["validation"]["accuracy"] < 0.8


@pytest.mark.parametrize("varies", [False, True])
def test_the_interval_allows_for_periods_that_differ(plan_of, tmp_path, varies):
    """The errors are as large as 3 for a while, and then as small as 1."""
    sizes = 2 + np.sin(STEPS / 40) * varies
    plan_of(series(0 * STEPS, x=NOISE[1]).assign(y=sizes * NOISE[0]), time="date", test_share=0.1)
    for interval in model_of(tmp_path, "linear").manifest["intervals"].values():
        low, high = interval["rmse"]
        assert (low < 1.2 and high > 2.8) if varies else (1.3 < low < 2 < high < 2.7)


@pytest.mark.parametrize(
    ("periods", "starts"),
    [
        (["2023-Q4", "2024 q1", "2024Q2"], ["2023-10-01", "2024-01-01", "2024-04-01"]),
        (["2023-W53", "2024-W01", "2024W2"], ["2023-12-31", "2024-01-01", "2024-01-08"]),
        (["2023M12", "2024-H1", "2024-H2"], ["2023-12-01", "2024-01-01", "2024-07-01"]),
        (["2023-P13", "2024-P01", "2024-P2"], ["2023-02-06", "2024-01-01", "2024-01-04"]),
    ],
)
def test_a_period_is_the_date_on_which_it_starts(read, periods, starts):
    dataset = read({"when": periods * 20, "y": NOISE[0, :60]}, time="when")
    assert dataset.values[0][:3].tolist() == np.array(starts, "M8[D]").astype(float).tolist()


def test_texts_that_each_period_encodes_anew_are_cut_to_the_budget(read):
    notes = [f"a long note about the parcel number {at} of that day" for at in range(12_000)]
    frame = {"step": np.arange(12_000), "note": notes, "y": np.arange(12_000) + 0.5}
    assert len(read(frame, budget=2, split="random").weights) == 12_000
    assert 5000 <= len(read(frame, budget=2, time="step").weights) < 8000


def test_a_stored_forecast_of_version_4_predicts_the_same_and_runs_its_trials():
    stored = Path(__file__).parent / "stored/version_4"
    expected = json.loads((stored / "expected.json").read_text())
    predictions = load_model(stored / "bundle").predict(expected["rows"])
    np.testing.assert_allclose(predictions, expected["predictions"], atol=1e-3)
    score = validation_score(stored / "prepared_table", "linear")
    assert score == pytest.approx(expected["linear"], abs=1e-3)
