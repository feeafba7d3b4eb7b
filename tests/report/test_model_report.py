"""The part of the report that describes an exported model."""

import json
import shutil
from pathlib import Path

import pytest

from tests.report.test_report import MARKUP
from tests.results.stored import Stored
from tests.serving.test_comparing import BROKEN_WORDS
from trialyard.models.bundles.diagnostics import FILE, read_insights, write_diagnostics
from trialyard.models.bundles.folder import find_exported, new_bundle
from trialyard.models.bundles.manifest import Manifest, read_manifest
from trialyard.report.model import rounded

INSIGHTS = Path(__file__).with_name("insights-v1.json")
RELEASED = Path(__file__).parents[1] / "released/stored/bundles"


def export(folder, experiment):
    table = read_manifest(RELEASED / "table").table | {"experiment": experiment, "target": MARKUP}
    table["members"] = [
        {"file": "a", "family": "linear", "weight": 0.25},
        {"file": "b", "family": "boosted", "weight": 0.75, "trial": 1},
    ]
    manifest = Manifest(
        kind="table",
        task="classification",
        classes=["no", MARKUP],
        table=table,
        scores={
            "validation": {"f1": 0.5, "accuracy": 0.93},
            "test": {"f1": None, "accuracy": 0.91},
        },
        intervals={"test": {"accuracy": (0.88, 0.94)}},
        baselines={
            "constant guess": {"test": {"accuracy": 0.75}},
            "last value": {"test": {"accuracy": 0.8}},
        },
        warnings=[MARKUP],
    )
    with new_bundle(folder, manifest) as draft:
        write_diagnostics(draft, [0, 0, 0, 1], [0, 1, 1, 1], 2)
        text = INSIGHTS.read_text()
        for name in ('"yes"', '"shop"', '"north"'):
            text = text.replace(name, json.dumps(MARKUP))
        (draft / FILE).write_text(text)


def drawn(page, chart):
    return page.evaluate(f"document.getElementById('{chart}-chart').data")


@pytest.fixture
def ensemble(show, tmp_path):
    stored = Stored(tmp_path / "search", trialCodeDirectory=str(tmp_path / "my model"))
    stored.trial({"model": {"_name": "forest"}}, 0.9)
    stored.trial({"model": {"_name": "boosted", "leaves": 31}}, 0.8)
    export(tmp_path / "my model", "search")
    show(stored)


def test_the_page_leads_with_the_exported_ensemble(page, ensemble, tmp_path):
    tile = page.inner_text("main > :first-child > :first-child")
    assert tile == "Test accuracy\n0.9100\n95% interval: 0.8800 to 0.9400"
    assert f"A model that predicts {MARKUP[:20]}" in page.inner_text("header")
    assert "Constant guess\n0.7500\ntest accuracy\nLast value\n0.8000" in page.inner_text("dl")
    explained = page.locator(".meanings dt").all_inner_texts()
    assert explained == ["accuracy", "f1", "constant guess", "last value", "in brackets"]
    assert page.locator(".warning").all_inner_texts() == [MARKUP]
    assert "f1\t-\t0.5000" in page.inner_text("#scores")
    assert "5-fold cross-validation" in page.inner_text("#scores")
    members = [row.split() for row in page.locator("#members tr:has(td)").all_inner_texts()]
    assert members == [
        ["boosted", "75%", "1", "0.8000"],
        ["linear", "25%", "a", "quick", "fit", "-"],
    ]
    assert page.text_content("#members details span") == "leaves=31"
    assert f"trialyard predict '{tmp_path}/my model' INPUT" in page.inner_text("#members")
    assert "It is no part of the exported model" in page.inner_text("#best")


def test_the_page_explains_the_exported_ensemble_on_any_screen(page, ensemble):
    assert page.locator(".rises td:first-child").all_inner_texts() == ["size", MARKUP, "day"]
    assert page.inner_text(".rises .unsure td:last-child") == "0.010 (-0.010 to 0.030)"
    assert "on 200 to 400 held-out rows, with up to 2 shuffles" in page.inner_text("#columns")
    assert [trace["y"] for trace in drawn(page, "effect-0")] == [[0.1, 0.3, 0.6], [0.2]]
    assert "</script>" in page.text_content("#effect-1-chart")
    assert "2022" in page.text_content("#effect-2-chart")
    assert drawn(page, "calibration")[0]["y"] == [0.1, 0.75]
    assert "flags 30.0% of the rows and finds 80.0%" in page.inner_text("#threshold")
    assert page.locator(".matrix td[class]").all_inner_texts() == ["1", "2", "0", "1"]
    assert page.locator("#injected").count() == 0

    page.set_viewport_size({"width": 360, "height": 800})
    page.wait_for_function("document.documentElement.scrollWidth <= 360")
    assert page.evaluate(BROKEN_WORDS) == []


def test_a_model_of_quick_fits_has_no_best_trial_to_miss(page, show, tmp_path):
    export(tmp_path / "model", "search")
    show(Stored(tmp_path / "search", trialCodeDirectory=str(tmp_path / "model")))
    assert "Ensemble of 2" in page.inner_text("#model-tiles")
    assert "Best trial" not in page.inner_text("main")

    show(Stored(tmp_path / "other", trialCodeDirectory=str(tmp_path / "model")))
    assert page.locator("#members").count() == 0
    assert "has run no trial" in page.inner_text("#best")


@pytest.mark.parametrize("name", ["table", "image"])
def test_a_released_bundle_is_described_by_what_it_has(page, show, tmp_path, name):
    folder = shutil.copytree(RELEASED / name, tmp_path / "model")
    manifest = json.loads((folder / "manifest.json").read_text())
    manifest["trial"] = {"experiment": "search", "id": "t0", "number": 0, "score": 0.5}
    (folder / "manifest.json").write_text(json.dumps(manifest))
    show(Stored(tmp_path / "search", trialCodeDirectory=str(folder)))

    accuracy = manifest["scores"]["validation"]["accuracy"]
    assert f"{accuracy:.3f}" in page.inner_text("#scores")
    assert page.locator("#classes tr:has(td)").count() == len(manifest["classes"])
    assert page.locator("#columns, #calibration, #unmeasured").count() == 0


def test_a_folder_without_a_bundle_has_no_exported_model(tmp_path):
    for config in ({}, {"trialCodeDirectory": str(tmp_path / "gone")}):
        assert find_exported("search", config) is None


def test_insights_that_are_damaged_or_newer_are_passed_over(tmp_path):
    text = INSIGHTS.read_text()
    for content in (text[:50], text.replace('"version": 1', '"version": 2')):
        (tmp_path / FILE).write_text(content)
        assert read_insights(tmp_path) is None


@pytest.mark.parametrize(
    ("value", "text"), [(0, "0"), (0.5, "0.500"), (-12345.6, "-12,346"), (2e-9, "2e-09")]
)
def test_a_figure_keeps_its_significant_digits(value, text):
    assert rounded(value) == text
