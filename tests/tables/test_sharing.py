"""A bundle gives away no training row."""

import json

import numpy as np
import pandas as pd
import pytest
from scipy.spatial.distance import cdist

from tables.fits import model_of, validation_score
from trialyard.tables.encoder import Encoder
from trialyard.tables.families import trees
from trialyard.tables.learners import load_bagged_model


@pytest.fixture
def rows():
    rng = np.random.default_rng(0)
    frame = pd.DataFrame(rng.normal(size=(200, 6)).round(3), columns=list("abcdef"))
    return frame.assign(y=(np.sin(2 * frame["a"]) + frame["b"] + rng.normal(0, 0.1, 200)).round(5))


def stored(folder, family):
    """The model, its learners, and how it encodes a frame."""
    model = model_of(folder, family)
    encoder = Encoder.load(folder / "model", model.schema.columns)
    bag = load_bagged_model(folder / f"model/{family}.zip", model.schema.folds, 0)
    return model, bag, lambda frame: encoder.encode(model.read(frame).values)


@pytest.mark.parametrize("copies", [1, 6])
def test_no_centre_of_a_kernel_is_a_row(plan_of, tmp_path, rows, copies):
    plan_of(pd.concat([rows] * copies), 1, metric="r2")
    model, bag, encode = stored(tmp_path, "kernel")
    assert model.manifest["scores"]["validation"]["r2"] > 0.95
    for learner in bag.learners:
        recovered = learner.centres @ np.linalg.pinv(learner.projection.astype(float))
        misses = cdist(learner.inputs(encode(rows)), recovered, "chebyshev").min(1)
        assert misses.min() > 0.02  # in deviations, of the column that is missed most
        assert np.median(misses) > 0.3


def test_no_leaf_of_a_forest_marks_one_row(plan_of, tmp_path, rows, monkeypatch):
    """The leaves that shared a row's own target would together enclose that row tightly."""
    plan_of(rows, 1, metric="r2")
    model, bag, _ = stored(tmp_path, "forest")
    assert all(len(learner.leaves) <= len(rows) / 20 for learner in bag.learners)
    monkeypatch.setattr(trees, "_round_leaves", lambda *_: None)
    exact = validation_score(tmp_path / "prepared", "forest")
    assert model.manifest["scores"]["validation"]["r2"] == pytest.approx(exact, abs=0.02)


def test_the_residuals_do_not_list_the_targets(plan_of, tmp_path, rows):
    plan_of(rows, 1)
    model_of(tmp_path, "linear")
    actual = json.loads((tmp_path / "model/diagnostics.json").read_text())["actual"]
    assert np.isin(actual, rows["y"]).mean() < 0.05
    np.testing.assert_allclose(np.sort(actual), np.sort(rows["y"]), atol=rows["y"].std() / 50)
