"""How a table is encoded, and what a trial makes of it."""

from functools import partial
from itertools import cycle, islice

import numpy as np
import pandas as pd
import pytest
from sklearn.metrics import balanced_accuracy_score, f1_score, r2_score
from sklearn.tree import DecisionTreeClassifier

from tables.fits import fit, model_of, validation_score
from tables.samples import LABELS, orders
from trialyard import load_model
from trialyard.core.errors import InputError
from trialyard.data.sheets.column import Column
from trialyard.results.experiment import Experiment
from trialyard.tables.encoder import Encoder, Features, fit_encoder
from trialyard.tables.ensemble import calibrate_single
from trialyard.tables.families import FAMILIES, family_of
from trialyard.tables.families.portfolio import search_space
from trialyard.tables.families.trees import _as_arrays
from trialyard.tables.learners import load_bagged_model
from trialyard.tables.prepared import cross_validate, open_table
from trialyard.tables.selection import SELECTION_BIAS_NOTE, export_best
from trialyard.tune.estimator_process import WARNING

NOISE = np.random.default_rng(0).normal(size=60).round(4)


def test_a_constant_guess_is_scored(plan_of):
    plan = plan_of({"x": NOISE, "y": ["a", "a", "b"] * 20})
    assert plan.constant["validation"]["accuracy"] == pytest.approx(2 / 3)


def test_the_encoder_sees_only_training_rows_and_is_stored_exactly(tmp_path):
    kinds = {"x": "number", "c": "category", "d": "date", "t": "text"}
    columns = [Column(name=name, kind=kind, many=True) for name, kind in kinds.items()]
    shops = pd.Series([f"shop s{n % 15}" for n in range(60)])
    values = [pd.Series(NOISE), shops, pd.Series(NOISE * 400), shops]
    changed = [one.mask(one.index >= 40, "new" if one is shops else 1e6) for one in values]
    encoder, expected = fit_encoder(columns, values, np.arange(40), seed=0)
    encoder.save(tmp_path)
    for features in (
        fit_encoder(columns, changed, np.arange(40), seed=0)[1][:40],
        Encoder.load(tmp_path, columns).encode([one[:40] for one in values]),
    ):
        for scaling in ("plain", "ranks"):
            np.testing.assert_array_equal(features.dense(scaling), expected[:40].dense(scaling))
        np.testing.assert_array_equal(features.words.toarray(), expected[:40].words.toarray())


def test_an_outlier_leaves_the_other_numbers_apart():
    numbers = pd.Series(np.r_[np.arange(99), 1e15])
    _, features = fit_encoder([Column(name="x", kind="number")], [numbers], np.arange(100), seed=0)
    assert np.diff(features.numbers[:, 0]).min() > 0.01


def test_a_last_bit_does_not_move_the_median_off_zero():
    numbers = pd.Series(np.log1p(np.arange(100) % 5))
    encoder, _ = fit_encoder([Column(name="x", kind="number")], [numbers], np.arange(100), seed=0)
    assert not encoder.encode([np.nextafter(numbers[2], [0, 9])]).numbers.any()


def rare_class(rows, seed):
    rng = np.random.default_rng(seed)
    is_rare = rng.random(rows) < 0.04
    return pd.DataFrame({"x": rng.normal(size=rows) + 1.5 * is_rare, "y": 1 - is_rare})


@pytest.mark.parametrize("metric", ["balanced-accuracy", "f1"])
def test_the_threshold_finds_a_rare_class_and_leaves_its_probabilities_true(
    plan_of, tmp_path, metric
):
    plan_of(rare_class(3000, seed=0), metric=metric)
    model, new = model_of(tmp_path, "linear"), rare_class(20_000, seed=1)
    assert model.predict_proba(new)[:, 0].mean() == pytest.approx(0.04, abs=0.008)
    measure = partial(f1_score, pos_label=0) if metric == "f1" else balanced_accuracy_score
    kept = measure(new["y"], model.predict(new))
    assert kept > measure(new["y"], model.predict(new, threshold=0.5)) + 0.1


@pytest.mark.slow
def test_the_interval_of_a_tuned_threshold_covers_its_score_on_new_rows(plan_of, tmp_path):
    new, covered = rare_class(100_000, seed=99), 0
    grid = np.linspace(-3, 4, 701)
    for seed in range(20):
        plan_of(rare_class(3000, seed), metric="f1")
        model = model_of(tmp_path, "linear")
        border = grid[np.argmax(model.predict(grid[:, None]) == 0)]
        low, high = model.manifest["intervals"]["validation"]["f1"]
        assert high < low + 0.25
        covered += low < f1_score(new["y"] == 0, new["x"] >= border) < high
    assert covered >= 17


@pytest.mark.parametrize("family", ["forest", "kernel"])
def test_probabilities_are_calibrated_whatever_the_family(plan_of, tmp_path, family):
    plan_of(rare_class(2500, seed=0), 60, metric="roc-auc")
    new = rare_class(20_000, seed=1)
    chances = model_of(tmp_path, family).predict_proba(new)[:, 0]
    for some in (chances < 0.04, chances >= 0.04):
        assert chances[some].mean() == pytest.approx(1 - new["y"][some].mean(), rel=0.4)


@pytest.mark.parametrize("family", FAMILIES)
def test_weights_count_in_training_and_in_the_score(plan_of, tmp_path, family):
    x, is_heavy = np.random.default_rng(0).normal(size=400), np.arange(400) % 2 == 0
    frame = {"x": x, "w": np.where(is_heavy, 1000, 1), "y": np.where(is_heavy, x, -x)}
    plan_of(frame, 1, weight="w", metric="r2")
    assert validation_score(tmp_path / "prepared", family) > 0.8  # unweighted, the halves cancel


def test_dates_far_past_the_training_period_do_no_harm(plan_of, tmp_path):
    rng = np.random.default_rng(0)
    start = pd.Timestamp("2023-03-01") + pd.to_timedelta(rng.uniform(0, 30, 600), "D")
    hours = rng.uniform(1, 5, 600)
    frame = pd.DataFrame({"start": start, "end": start + pd.to_timedelta(hours, "h")})
    y = hours + rng.normal(0, 0.3, 600)
    plan_of(frame.map(lambda one: one.round("s")).assign(y=y))
    model = model_of(tmp_path, "linear")
    for days in (0, 150, 3000):
        assert r2_score(y, model.predict(frame + pd.Timedelta(days=days))) > 0.9


def test_a_date_in_parts_shows_its_weekday(plan_of, tmp_path):
    days = pd.date_range("2021-01-01", periods=400)
    plan_of({"Year": days.year, "Month": days.month, "Day": days.day, "y": days.day_of_week > 4})
    assert validation_score(tmp_path / "prepared", "boosted") == 1


def test_short_texts_are_read_by_their_words_though_misspelt(plan_of, tmp_path):
    rng = np.random.default_rng(0)
    words = np.array(["".join(rng.choice(list("abcdefghij"), 8)) for _ in range(120)])
    picks = rng.integers(120, size=(900, 3))
    texts = [" ".join(row) for row in words[picks]]
    plan_of({"text": texts, "y": (picks < 20).any(1)})
    model = model_of(tmp_path, "words")
    assert model.manifest["scores"]["validation"]["accuracy"] > 0.95
    assert (model.predict([f"{word}x" for word in words]) == "True").tolist() == [
        at < 20 for at in range(120)
    ]


def test_no_ensemble_makes_noise_look_predictable(plan_of, tmp_path):
    rng = np.random.default_rng(0)
    plan_of(pd.DataFrame(rng.normal(size=(80, 5))).add_prefix("x").assign(y=rng.normal(size=80)))
    nothing = Experiment("empty", tmp_path, {}, [])
    lines = export_best(open_table(tmp_path / "prepared"), 60, nothing, tmp_path / "model")
    manifest = load_model(tmp_path / "model").manifest
    assert manifest["scores"]["validation"]["r2"] < 0
    assert manifest["warnings"][-1] == "No model beats a constant guess."
    assert lines[-1] == WARNING + manifest["warnings"][-1]  # which the estimators look for
    assert lines[-3] == SELECTION_BIAS_NOTE  # before the coverage of the intervals


def test_a_class_of_one_row_is_named_and_breaks_nothing(plan_of, tmp_path):
    plan = plan_of({"x": NOISE, "y": ["b", *["a", "c"] * 29, "a"]}, metric="roc-auc")
    assert "'b' (first row 2)" in plan.warnings[0]
    for family in FAMILIES:
        assert 0 < validation_score(tmp_path / "prepared", family) < 1


@pytest.mark.parametrize(
    ("frame", "options"),
    [
        ({"x": [0] * 59 + [1.5], "y": ["a", "b"] * 30}, {}),
        ({"x": ["p"] * 59 + ["q"], "y": NOISE}, {}),
        ({"x": [np.nan] * 58 + [1.5, 2.5], "y": NOISE}, {}),
        ({"x": NOISE, "day": range(60), "y": np.r_[np.zeros(40), NOISE[:20]]}, {"time": "day"}),
    ],
)
def test_a_fold_with_nothing_to_learn_fails_no_family(plan_of, tmp_path, frame, options):
    plan_of(frame, 1, **options)
    for family in FAMILIES:
        assert np.isfinite(validation_score(tmp_path / "prepared", family)), family


@pytest.mark.parametrize("metric", ["mae", "rmse", "accuracy"])
def test_every_switch_of_the_search_space_fits_every_loss(plan_of, tmp_path, metric):
    plan = plan_of({"x": NOISE, "y": np.digitize(NOISE, [-0.5, 0.5])}, 1, metric=metric)
    for ranges in search_space(plan)["model"]["_value"]:
        name = ranges.pop("_name")
        switches = {key: one["_value"] for key, one in ranges.items() if one["_type"] == "choice"}
        for values in islice(zip(*map(cycle, switches.values()), strict=True), 4):
            family = family_of({"_name": name, **dict(zip(switches, values, strict=True))})
            fitted = cross_validate(family, open_table(tmp_path / "prepared"), 0)
            assert np.isfinite(fitted.outputs).all(), family


@pytest.mark.parametrize(
    ("options", "least"),
    [
        ({"target": "Rating"}, 0.55),
        ({"target": "High"}, 0.7),
        ({"target": "Merit", "metric": "r2"}, 0.3),
        ({"target": "Merit", "metric": "r2", "time": "Ordered On"}, 0.1),
    ],
)
def test_each_family_learns_and_is_stored_exactly(plan_of, tmp_path, options, least):
    frame = orders(300)
    merit = frame["Rating"].map(LABELS.index)
    targets = {"Rating": frame.pop("Rating"), "High": merit > 0, "Merit": 1e9 + merit + 0.5}
    plan = plan_of(frame.assign(**{options["target"]: targets[options["target"]]}), 1, **options)
    for family in FAMILIES:
        table, fitted = fit(tmp_path / "prepared", family)
        assert len(fitted.bag.learners) == plan.folds + ("time" in options)
        assert calibrate_single(table, fitted.outputs)[1].score() > least, family
        fitted.bag.save(tmp_path / "models.zip")
        loaded = load_bagged_model(tmp_path / "models.zip", [0], len(plan.classes))
        outputs = loaded.outputs(0, table.rows(0, "validation").features)
        np.testing.assert_array_equal(outputs, fitted.outputs[: len(outputs)], family)


def test_a_stored_forest_predicts_as_scikit_learn_does():
    rng = np.random.default_rng(0)
    inputs, targets = rng.normal(size=(300, 4)).astype("f4").round(1), rng.choice([0, 1, 3], 300)
    trees = [
        DecisionTreeClassifier(min_samples_leaf=2, max_features=2, random_state=seed)
        for seed in range(5)
    ]
    new = np.r_[inputs, inputs + np.float32(0.05)]  # some lie right on a threshold
    expected = np.mean([tree.fit(inputs, targets).predict_proba(new) for tree in trees], 0)
    outputs = _as_arrays(trees, 4).outputs(Features.of_matrix(new))
    np.testing.assert_allclose(outputs, np.insert(expected, 2, 0, 1), atol=1e-6)


def test_each_family_gives_a_smaller_model_where_time_is_up(plan_of, tmp_path):
    frame = pd.DataFrame(np.random.default_rng(0).integers(99, size=(4000, 10))).add_prefix("x")
    plan_of(frame, 1)
    for family in FAMILIES:
        _, fitted = fit(tmp_path / "prepared", family, seconds=0)
        assert np.isfinite(fitted.outputs).all()
        assert fitted.rows <= 1200 or fitted.steps <= 1, family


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
