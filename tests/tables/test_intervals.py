"""Prediction intervals hold as many new values as they promise."""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from tables.fits import model_of
from trialyard import load_model
from trialyard.core.errors import InputError
from trialyard.tables.encoder import Encoder, Features
from trialyard.tables.intervals import Intervals, fit_intervals, measure_coverage
from trialyard.tables.scoring import GroundTruth

NOISES = {
    "even": lambda rng, y_pred, x: rng.normal(0, 30, len(x)),
    "in proportion": lambda rng, y_pred, x: y_pred * rng.normal(0, 0.1, len(x)),
    "skewed": lambda rng, y_pred, x: y_pred * (rng.lognormal(0, 0.7, len(x)) - 1),
    "by a feature": lambda rng, y_pred, x: rng.standard_t(3, len(x)) * (5 + 45 * (x[:, 2] > 0)),
}


def draw(rng, rows, noise="even", groups=None):
    x, y_pred = rng.normal(size=(rows, 4)), rng.lognormal(7, 0.8, rows)
    errors, clusters = NOISES[noise](rng, y_pred, x), np.arange(rows)
    if groups:
        clusters = clusters % groups
        errors = 0.2 * errors + rng.normal(0, 30, groups)[clusters]
    return GroundTruth(y_pred + errors, np.ones(rows), clusters), y_pred, Features.of_matrix(x)


def coverage_of(intervals, sample, level):
    truth, y_pred, features = sample
    return measure_coverage(truth, y_pred, intervals.bounds(y_pred, features, level), level)


@pytest.mark.parametrize("noise", NOISES)
def test_each_fifth_gets_what_was_asked(noise):
    rng = np.random.default_rng(0)
    intervals, validated = fit_intervals(*draw(rng, 5000, noise))
    intervals, new = Intervals.parse(intervals.dump()), draw(rng, 20_000, noise)
    assert validated.share == pytest.approx(0.9, abs=0.01)
    for level in (0.5, 0.8, 0.9, 0.99):
        found = coverage_of(intervals, new, level)
        assert found.share == pytest.approx(level, abs=0.02)
        assert found.fifths == pytest.approx([level] * 5, abs=0.05)


def test_an_interval_is_wider_where_a_feature_makes_errors_larger():
    rng = np.random.default_rng(1)
    intervals, _ = fit_intervals(*draw(rng, 3000, "by a feature"))
    truth, y_pred, features = draw(rng, 5000, "by a feature")
    lower, upper = intervals.bounds(y_pred, features, 0.9).T
    is_noisy = features.numbers[:, 2] > 0
    is_inside = (lower <= truth.y_true) & (truth.y_true <= upper)
    assert np.median((upper - lower)[is_noisy]) > 4 * np.median((upper - lower)[~is_noisy])
    assert [is_inside[is_noisy].mean(), is_inside[~is_noisy].mean()] == pytest.approx(
        [0.9, 0.9], abs=0.05
    )


@pytest.mark.parametrize(("rows", "groups"), [(30, None), (600, 20)])
def test_few_independent_rows_still_give_the_level_on_average(rows, groups):
    rng, shares = np.random.default_rng(2), []
    new = draw(rng, 4000, groups=groups and 4000)
    for _ in range(60):
        intervals, _ = fit_intervals(*draw(rng, rows, groups=groups))
        shares.append(coverage_of(intervals, new, 0.8).share)
    assert np.mean(shares) == pytest.approx(0.81, abs=0.03)


def test_bounds_hold_the_prediction_grow_with_the_level_and_ignore_other_rows():
    rng = np.random.default_rng(3)
    intervals, _ = fit_intervals(*draw(rng, 1200, "skewed"))
    _, y_pred, features = draw(rng, 200, "skewed")
    bounds = np.array([intervals.bounds(y_pred, features, x) for x in (0.01, 0.5, 0.9, 0.998)])
    ordered = np.vstack([bounds[::-1, :, 0], y_pred, bounds[:, :, 1]])
    assert (np.diff(ordered, axis=0) >= 0).all()
    assert ordered.min() >= 0  # as every target was
    assert (intervals.bounds(y_pred[7:8], features[7:8], 0.9) == bounds[2, 7]).all()


def test_exact_predictions_get_no_width():
    truth, y_pred, features = draw(np.random.default_rng(4), 1500)
    for exact in (y_pred, 0 * y_pred):
        _, coverage = fit_intervals(truth._replace(y_true=exact), exact, features)
        assert (coverage.share, coverage.width) == (1, 0)


@pytest.mark.parametrize("level", [0, 1, 90, -0.5, float("nan"), "0.9", 0.96])
def test_a_level_that_the_rows_cannot_give_is_refused(level):
    intervals, _ = fit_intervals(*draw(np.random.default_rng(5), 39))
    assert intervals.check(0.95) == 0.95
    with pytest.raises(InputError, match=r"up to a level of 0\.95|between 0 and 1"):
        intervals.check(level)


@pytest.mark.parametrize("options", [{"group": "shop"}, {"time": "day"}])
def test_a_bundles_intervals_hold_for_new_groups_and_later_rows(plan_of, tmp_path, options):
    """Each shop lasts for some days, and has a level that a model can learn but not foresee."""
    rng = np.random.default_rng(6)
    shop = np.arange(6000) // 10
    frame = pd.DataFrame({"shop": shop, "day": shop + 0.5, "x": rng.normal(size=6000).round(3)})
    frame["size"] = rng.normal(size=600).round(4)[shop]
    frame["y"] = 3 * frame["x"] + rng.normal(size=600)[shop] + rng.normal(0, 0.1, 6000)
    drop = ("day",) if "group" in options else ("shop",)
    plan_of(frame[:2500], 5, test_share=0.2, drop=drop, **options)
    model, new = model_of(tmp_path, "boosted"), frame[2500:]
    features = Encoder.load(tmp_path / "model", model.schema.columns).encode(model.read(new).values)
    lower, upper = Intervals.load(tmp_path / "model").bounds(model.predict(new), features, 0.9).T
    assert new["y"].between(lower, upper).mean() == pytest.approx(0.9, abs=0.05)
    assert model.schema.coverage.keys() == {"validation", "test"}


@pytest.mark.parametrize("name", ["version_5", "version_5_derived"])  # the latter has a refit too
def test_a_stored_bundle_of_version_5_gives_the_same_predictions_and_intervals(name):
    stored = Path(__file__).parent / "stored" / name
    expected = json.loads((stored / "expected.json").read_text())
    model, rows = load_model(stored / "bundle"), expected["rows"]
    assert model.schema.version == 5
    np.testing.assert_allclose(y_pred := model.predict(rows), expected["predictions"], atol=1e-3)
    features = Encoder.load(stored / "bundle", model.schema.columns).encode(model.read(rows).values)
    bounds = Intervals.load(stored / "bundle").bounds(y_pred, features, 0.9)
    np.testing.assert_allclose(bounds, expected["bounds"], atol=1e-3)
