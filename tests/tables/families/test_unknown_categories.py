"""A category that a model never trained on is predicted near the base rate."""

import numpy as np
import pandas as pd
import pytest

from tables.fits import fit, model_of


def patients(rows=600):
    """One in twenty smokes, and three of 60 towns are dear."""
    rng = np.random.default_rng(0)
    smokes, town = rng.random(rows) < 0.05, rng.integers(0, 60, rows)
    return pd.DataFrame(
        {
            "smoker": np.where(smokes, "yes", "no"),
            "town": [f"town {one}" for one in town],
            "y": 14 + 100 * smokes + 100 * (town < 3) + rng.normal(size=rows),
        }
    )


@pytest.mark.parametrize("family", ["linear", "boosted", "catboost", "forest", "kernel", "network"])
def test_a_blank_or_unseen_category_gets_the_mean_of_the_others(plan_of, tmp_path, family):
    plan_of(frame := patients(), 1, split="random")
    model = model_of(tmp_path, family)
    for name in ("smoker", "town"):
        known = model.predict(frame.assign(**{"smoker": "no", "town": "town 9", name: frame[name]}))
        for cell in (None, "never seen"):
            row = {"smoker": "no", "town": "town 9", name: cell}
            assert model.predict(row) == pytest.approx(known.mean(), abs=2)
    assert model.predict({"smoker": None, "town": None}) == pytest.approx(frame["y"].mean(), abs=3)
    spelt = model.predict({"smoker": ["no", "N", "yes", "Y"], "town": ["town 9"] * 4})
    assert spelt[0] == pytest.approx(spelt[1])
    assert spelt[2] == pytest.approx(spelt[3])
    assert spelt[2] > spelt[0] + 30


@pytest.mark.parametrize("family", ["linear", "boosted", "catboost", "forest"])
def test_a_blank_number_is_the_median_where_training_had_no_blank(plan_of, tmp_path, family):
    frame = patients()
    plan_of(frame.assign(smoker=(frame["smoker"] == "no") * 1), 1, split="random")
    blank, median = model_of(tmp_path, family).predict({"smoker": [None, 1], "town": "town 9"})
    assert blank == pytest.approx(median, abs=1)


def test_a_blank_text_has_the_usual_length_where_training_had_no_blank(plan_of, tmp_path):
    rng = np.random.default_rng(0)
    notes = [" ".join(rng.choice(["box", "tin", "jar"], n)) for n in rng.integers(10, 30, 300)]
    lengths = np.array([len(note) for note in notes])
    plan_of({"note": notes, "y": lengths + rng.normal(size=300)}, 1, split="random")
    [blank] = model_of(tmp_path, "boosted").predict({"note": [None]})
    assert blank == pytest.approx(lengths.mean(), abs=lengths.std() / 2)


def test_a_probability_is_near_the_base_rate_too(plan_of, tmp_path):
    frame = patients().assign(y=lambda rows: np.digitize(rows["y"], [14, 60]))
    plan_of(frame, 1, split="random")
    [chances] = model_of(tmp_path, "boosted").predict_proba({"smoker": "?", "town": "Atlantis"})
    np.testing.assert_allclose(chances, np.bincount(frame["y"]) / len(frame), atol=0.06)


def test_many_rare_categories_show_what_a_new_one_means_but_not_a_blank(plan_of, tmp_path):
    shops = [f"shop {n if n < 40 else 100 + n % 4}" for n in range(400)]
    noise = np.random.default_rng(0).normal(size=400)
    plan_of({"shop": shops, "y": 100 * (np.arange(400) < 40) + noise}, 1, split="random")
    new, blank = model_of(tmp_path, "linear").predict({"shop": ["new shop", None]})
    assert (new, blank) == pytest.approx((100, 10), abs=5)


def test_a_category_that_a_fold_lacks_is_validated_as_a_new_one(plan_of, tmp_path):
    frame = patients()
    plan_of(frame.assign(region=frame["town"]), group="region")
    table, fitted = fit(tmp_path / "prepared", "linear")
    train, held = table.folds()[0]
    outputs = fitted.outputs[: len(held), 0]
    assert not np.isin(held.features.codes[:, 1], train.features.codes[:, 1]).any()
    is_plain = held.features.codes[:, 0] == 1  # no smoker
    expected = train.targets[train.features.codes[:, 0] == 1].mean()
    np.testing.assert_allclose(outputs[is_plain], expected, atol=2)


def test_a_boosted_model_of_categories_lists_lightgbm_among_its_requirements(plan_of, tmp_path):
    plan_of(patients(), 1, split="random")
    model_of(tmp_path, "boosted")
    assert "\nlightgbm" in (tmp_path / "model/requirements.txt").read_text()
