"""`evaluate` sets like against like, and says what it has not checked."""

import json
import shutil

import numpy as np
import pandas as pd
import pytest
from sklearn import metrics

from tests.serving.bundles import INPUTS, RELEASED
from tests.tables.test_predicting import trained
from trialyard import load_model
from trialyard.models.bundles.manifest import read_manifest, write_manifest
from trialyard.serving.evaluation import evaluate_model
from trialyard.serving.evaluation_output import as_json, as_tables, write_page
from trialyard.serving.labelled import ColumnFlags

# Each word that the browser has broken over two lines, other than at a hyphen.
BROKEN_WORDS = """() => {
    const texts = document.createTreeWalker(document.body, NodeFilter.SHOW_TEXT), broken = [];
    while (texts.nextNode()) {
        if (texts.currentNode.parentElement.closest('script, svg, pre')) continue;
        for (const word of texts.currentNode.data.matchAll(/[\\w.]{2,20}/g)) {
            const range = new Range();
            range.setStart(texts.currentNode, word.index);
            range.setEnd(texts.currentNode, word.index + word[0].length);
            const lines = new Set([...range.getClientRects()].map(box => box.top));
            if (lines.size > 1) broken.push(word[0]);
        }
    }
    return broken;
}"""


def claims(rows, seed):
    """A tenth are bad, and those cost nine times as much."""
    rng = np.random.default_rng(seed)
    x, z = rng.normal(size=(2, rows)).round(3)
    bad = rng.random(rows) < 1 / (1 + np.exp(2.4 - 0.7 * x))
    return pd.DataFrame({"x": x, "z": z, "cost": 1 + 8 * bad, "bad": bad.astype(int)})


TRAINING, NEW = claims(600, 0), claims(900, 1)


@pytest.fixture(scope="module")
def weighted(tmp_path_factory):
    return trained(tmp_path_factory.mktemp("weighted"), TRAINING, weight="cost")


@pytest.fixture(scope="module")
def plain(tmp_path_factory):
    return trained(tmp_path_factory.mktemp("plain"), TRAINING, drop=["cost"])


@pytest.fixture
def evaluate(tmp_path):
    def evaluate(bundle, frame, **columns):
        frame.to_csv(tmp_path / "new.csv", index=False)
        return evaluate_model(load_model(bundle), tmp_path / "new.csv", ColumnFlags(**columns))

    return evaluate


def test_a_weighted_model_is_scored_with_its_weights(weighted, evaluate, tmp_path):
    predicted, old = load_model(weighted).predict(NEW), shutil.copytree(weighted, tmp_path / "old")
    manifest = read_manifest(old)
    manifest.weighted = manifest.table.pop("weight") and None  # as up to version 3
    write_manifest(old, manifest)
    renamed = NEW.rename(columns={"cost": "w"})
    for found in (
        evaluate(weighted, NEW),
        evaluate(old, NEW),
        evaluate(weighted, renamed, weight="w"),
    ):
        expected = metrics.accuracy_score(NEW["bad"], predicted, sample_weight=NEW["cost"])
        assert found.scores["accuracy"].value == pytest.approx(expected)
        assert all(one.recorded and not one.is_worse for one in found.scores.values())
        assert f"weighted by {found.weight!r}" in as_tables(found)


def test_scores_that_are_weighted_otherwise_are_not_compared(weighted, plain, evaluate):
    for found, why in (
        (evaluate(weighted, NEW.drop(columns="cost")), "by 'cost' and these are unweighted"),
        (evaluate(weighted, NEW.assign(cost=None)), "by 'cost' and these are unweighted"),
        (evaluate(weighted, NEW.assign(w=NEW.index), weight="w"), "these are weighted by 'w'"),
        (evaluate(plain, NEW, weight="cost"), "unweighted and these are weighted by 'cost'"),
    ):
        assert why in found.warnings[0]
        assert not any(one.recorded or one.is_worse for one in found.scores.values())


def test_weights_that_go_with_the_class_draw_a_warning(weighted, plain, evaluate):
    said = " ".join(evaluate(weighted, NEW).training_warnings)
    share = TRAINING["bad"].mean()
    assert (
        f"'1' has {share:.0%} of the rows and {9 * share / (1 + 8 * share):.0%} of 'cost'" in said
    )
    assert "cost" not in " ".join(read_manifest(plain).warnings)


def test_training_rows_are_told_and_the_others_scored_apart(plain, evaluate):
    assert evaluate(plain, NEW).overlap is None
    alone = evaluate(plain, TRAINING.iloc[::-1, ::-1])
    assert alone.warnings[0].startswith("All 600 examples were in the model's training data")
    assert not any(one.recorded for one in alone.scores.values())

    mixed = evaluate(plain, pd.concat([TRAINING, NEW.assign(bad=1)]))
    assert mixed.overlap.trained == pytest.approx(600, abs=70)
    assert mixed.overlap.examples == pytest.approx(0.75 * 900, abs=50)
    new = mixed.overlap.scores["accuracy"]
    assert (new.constant, new.is_worse, mixed.scores["accuracy"].is_worse) == (1, True, True)
    assert new.value < 0.1 < 0.3 < mixed.scores["accuracy"].value
    assert f"Scores on {mixed.overlap.examples} new examples:" in as_tables(mixed)


def test_no_drift_differs_from_no_check(plain, evaluate):
    printed = as_tables(found := evaluate(plain, NEW))
    assert ("Drift: none found." in printed, found.not_checked) == (True, [])
    assert "which takes 20 rows" in as_tables(evaluate(plain, NEW[:5]))
    for name, data in (("table", "parcels.csv"), ("image", "images")):
        found = evaluate_model(load_model(RELEASED / name), INPUTS / data, ColumnFlags())
        assert json.loads(as_json(found))["drift_checked"] is False
        assert "none found" not in as_tables(found)
        assert "Not checked: Drift, since" in as_tables(found)


def test_a_score_that_was_recorded_without_an_interval_is_no_yardstick(tmp_path):
    for copy in range(30):
        for label, wrong in (("down", "across"), ("across", "down")):
            (tmp_path / wrong).mkdir(exist_ok=True)
            shutil.copy(INPUTS / f"images/{label}/0.png", tmp_path / wrong / f"{copy}.png")
    found = evaluate_model(load_model(RELEASED / "image"), tmp_path, ColumnFlags())
    assert (found.scores["accuracy"].value, found.scores["accuracy"].is_worse) == (0, False)
    assert "which have no interval" in found.not_checked[-1]


def test_the_page_explains_itself_and_fits_a_phone(plain, evaluate, page, tmp_path):
    found = evaluate(plain, NEW)
    write_page(found, plain, tmp_path / "new.csv", tmp_path / "page.html")
    page.set_viewport_size({"width": 390, "height": 800})
    page.goto((tmp_path / "page.html").as_uri())
    assert "predicts bad in this data" in page.inner_text("header")
    assert f"Constant guess\n{1 - NEW['bad'].mean():.4f}" in page.inner_text(".tiles")
    assert page.locator(".meanings dt").all_inner_texts()[:7] == [*found.scores]
    assert "Drift: none found" in page.inner_text("#checks")
    assert page.evaluate(BROKEN_WORDS) == []
    assert page.evaluate("document.documentElement.scrollWidth") == 390


def test_the_page_replaces_only_an_earlier_one(plain, lab):
    NEW.to_csv(lab.folder / "new.csv", index=False)
    shutil.copytree(plain, lab.folder / "model")
    for _ in range(2):
        lab.run("trialyard", "evaluate", "model", "new.csv", "-o", "page.html")
    for command, name in (("evaluate", "report.html"), ("predict", "model/report.html")):
        report = lab.write(name, "<h1>The search</h1>")
        refused = lab.run("trialyard", command, "model", "new.csv", "-o", name, check=False)
        assert (refused.returncode, report.read_text()) == (2, "<h1>The search</h1>")
        assert "choose another output" in refused.stderr
