"""The report, in a browser that has no network."""

import math
import re
import shutil
from pathlib import Path

import pytest

from harness import choice
from tests.results.stored import Stored, simulated_search, stored_rerun
from trialyard.core.errors import InputError
from trialyard.core.files import MODEL_FOLDER
from trialyard.core.space import Choice, distributions_of, parse
from trialyard.models.bundles.diagnostics import write_diagnostics
from trialyard.models.bundles.folder import new_bundle
from trialyard.models.bundles.manifest import Manifest
from trialyard.report.charts import MOST_CURVES, edge_of, search_clock, search_data
from trialyard.report.page import write_report
from trialyard.results.experiment import open_experiment
from trialyard.results.formats import finite_or_none

MARKUP = "</script><b id=injected>{{7*7}}</b>"
VERSIONS_1 = Path(__file__).parents[1] / "results/versions-v1.json"


def column(page, number):
    return page.locator(f"#table td:nth-child({number})").all_inner_texts()


def save_model(trial, classes, actual, predicted):
    task = "classification" if classes else "regression"
    manifest = Manifest(kind="network", task=task, classes=classes, settings={"seed": 41})
    with new_bundle(trial / MODEL_FOLDER, manifest) as folder:
        write_diagnostics(folder, actual, predicted, len(classes))


@pytest.fixture
def whole_search(show, tmp_path):
    stored = simulated_search(tmp_path / "search", trials=150, epochs=3)
    best = stored.trial({"lr": 0.01, "momentum": 0.99, "width": 128, "optimizer": "sgd"}, 0.95)
    save_model(best, ["cat", MARKUP], actual=[0, 0, 0, 1], predicted=[0, 1, 1, 1])
    shutil.copy(VERSIONS_1, stored.folder / "versions.json")
    (stored.folder / "log").mkdir()
    (stored.folder / "log/dispatcher.log").write_text("[...] INFO (tpe) Using random seed 1234\n")
    show(stored)


def test_a_report_tells_the_whole_search(page, whole_search):
    assert page.inner_text("#best-score") == "0.95"
    variables = 'OMP_NUM_THREADS=6 TRIALYARD_PRECISION=fp32 TRIALYARD_PARAMETERS=\'{"lr": 0.01,'
    assert variables in page.inner_text("#command")
    [edge] = page.locator(".edge").all_inner_texts()
    assert edge.startswith("momentum = 0.99 lies on the upper edge")
    assert page.locator(".bars span").all_inner_texts()[:2] == ["lr", "width"]
    steps = page.evaluate("document.getElementById('progress-chart').data.at(-1)")
    assert (steps["x"][-1], steps["y"][-1], steps["y"]) == (151, 0.95, sorted(steps["y"]))
    assert page.locator("#curves-chart .scatterlayer .js-line").count() == 150
    assert (
        page.locator("#parallel-chart .scatterlayer .js-line").count() == 148 + 1
    )  # the best, once more
    assert page.locator(".matrix td[class]").all_inner_texts() == ["1", "2", "0", "1"]
    assert page.locator("#failures summary b").all_inner_texts() == ["3 trials"]
    for fact in ("torch 2.9.0", "Tuner's seed\t1234", "Best trial's seed\t41"):
        assert fact in page.inner_text("#versions")


def test_the_command_is_copied_and_the_table_sorts_pages_and_filters(page, whole_search):
    page.click("#copy")
    page.wait_for_function("document.getElementById('copy').textContent === 'Copied'")
    page.focus("#filter")
    page.keyboard.press("Control+V")
    assert page.input_value("#filter") == page.text_content("#command").replace("\n", " ")
    page.fill("#filter", "")

    page.click("#table th:has-text('Trial')")
    assert column(page, 2) == [str(number) for number in range(100)]
    page.click("#next")
    assert column(page, 2)[-1] == "150"
    page.dblclick("#table th:has-text('Score')")
    assert column(page, 5)[0] == "0.95"
    page.fill("#filter", "memoryerror")
    assert column(page, 2) == ["49", "99", "149"]

    page.set_viewport_size({"width": 360, "height": 800})
    page.wait_for_function("document.documentElement.scrollWidth <= 360")


def test_text_stays_text_and_every_kind_of_search_has_a_page(page, show, tmp_path):
    stored = Stored(tmp_path / "text", "minimize", experimentName=MARKUP, trialCommand=MARKUP)
    for x in range(5):
        point = {MARKUP: MARKUP * x, "<i>x</i>": [x], "net": {"_name": "a", f"n{x % 2}": x}}
        trial = stored.trial(point, {"default": 10.0**-x, MARKUP: MARKUP}, [math.nan, 1])
    stored.trial({"big": 10**400}, math.inf, [math.inf])
    stored.trial({}, status="FAILED", message=MARKUP)
    save_model(trial, [], actual=[1, 2], predicted=[1.5, 4])
    show(stored)

    assert page.locator("#injected").count() == 0
    assert page.inner_text("h1") == MARKUP
    assert column(page, 7)[0] == MARKUP * 4
    assert "<i>x</i>" in page.text_content("#parallel-chart")
    assert page.evaluate("document.getElementById('residuals-chart').data[0].y") == [-0.5, -2]
    assert "This search recorded none" in page.inner_text("#versions")

    failed = Stored(tmp_path / "failed")
    failed.trial({"x": 1}, status="FAILED", message="Exit code 1.\nno data")
    show(failed)
    assert "1 failed. Trial 0: no data" in page.inner_text("#best")

    show(Stored(tmp_path / "empty"))
    assert page.inner_text("#position") == "No trials"


def test_a_rerun_is_reported_by_its_candidates(page, show, tmp_path):
    show(stored_rerun(tmp_path / "again", {17: [0.5, 0.99, 0.4], 2: [0.8, 0.86, 0.82]}))

    assert page.inner_text("#best-score") == "0.826667"
    assert "trial 17\t0.63\t-0.1544 to 1.414\tmay be as good" in page.inner_text("#candidates")
    assert column(page, 1) == ["trial 2"] * 3 + ["trial 17"] * 3
    assert not re.search("best (trial|so far|score)", page.inner_text("main"), re.IGNORECASE)


def test_many_long_axis_names_stay_apart_and_in_view(page, show, tmp_path):
    stored = Stored(tmp_path / "wide")
    for x in range(3):
        stored.trial({"model": {f"{n}_learning_rate": x for n in range(10)}}, x)
    page.set_viewport_size({"width": 1280, "height": 800})
    show(stored)

    titles = page.locator("#parallel-chart .annotation-text", has_text=re.compile("model|score"))
    boxes = [title.bounding_box() for title in titles.all()]
    edges = [edge for box in boxes for edge in (box["x"], box["x"] + box["width"])]
    assert len(boxes) == 11
    assert edges == sorted(edges)
    assert edges[-1] < 1240


def test_the_command_writes_only_the_page(lab):
    stored = Stored(lab.home / "nni-experiments/only")
    stored.trial({"x": 1}, 0.5)
    experiment = open_experiment(stored.save())
    before = stored.database.read_bytes()

    lab.run("trialyard", "report", "-o", "page.html")

    assert 'id="best-score">0.5<' in (lab.folder / "page.html").read_text()
    for path in (stored.database, lab.folder, lab.folder / "page.html/inner.html"):
        with pytest.raises(InputError, match=str(path)):
            write_report(experiment, path)
    assert stored.database.read_bytes() == before


def test_a_long_search_draws_few_dots_and_every_improvement(page, show, tmp_path):
    stored = Stored(tmp_path)
    for number in range(2500):
        stored.trial({}, 1 if number == 1232 else 0)
    show(stored)

    _, finished, best = page.evaluate("document.getElementById('progress-chart').data")

    assert len(finished["x"]) == 2000
    assert "2,000 of 2,500 trials" in page.inner_text("#progress")
    assert best["customdata"] == [0, 1232, 1232]  # the line goes on to the end


def test_time_spent_stopped_is_no_search_time(tmp_path):
    stored = Stored(tmp_path)
    for id_, start, end in [("a", 1, 300), ("b", 2, 100), ("c", 9000, 9010)]:
        stored.start(start, id_, id_, {})
        stored.event(end, id_, "SUCCEEDED")

    assert search_clock(open_experiment(stored.save())) == {"b": 100, "a": 300, "c": 310}


@pytest.mark.parametrize(
    ("kind", "values", "value", "edge"),
    [
        ("uniform", [0, 1], 0.02, "lower"),
        ("uniform", [0, 1], 0.9, None),
        ("loguniform", [1e-5, 1], 0.002, None),
        ("loguniform", [1e-5, 1], 0.7, "upper"),
        ("randint", [1, 5], 4, "upper"),
        ("quniform", [0, 11, 5], 10, "upper"),
        ("choice", [64, 16, 32], 16, "lower"),
        ("choice", [64, 16, 32], 32, None),
        ("choice", [0, 1], 1, None),
        ("choice", ["a", "b", "c"], "a", None),
        ("normal", [0, 1], 0, None),
        ("uniform", [1, 1], 1, None),
        ("uniform", [0, 1], 10**400, None),
        ("quniform", [0, math.inf, 1], 0, None),
        ("quniform", [0, 1, 5e-324], 1, "upper"),
    ],
)
def test_an_edge_is_judged_on_the_ranges_own_scale(kind, values, value, edge):
    assert edge_of(parse({"_type": kind, "_value": values}), value) == edge


def test_only_the_chosen_branch_of_a_nested_space_has_ranges():
    space = {"net": choice({"_name": "a", "n": choice(1, 2)}, {"_name": "b", "n": choice(3, 4)})}
    *_, inner = distributions_of(space, {"net": {"_name": "b", "n": 3}})
    assert inner == (("net", "n"), Choice([3, 4]))


def test_an_axis_has_the_scale_that_the_space_gives_it(page, show, tmp_path):
    space = {kind: {"_type": kind, "_value": [0.0001, 1]} for kind in ("uniform", "loguniform")}
    stored = Stored(tmp_path, searchSpace=space)
    for value in (0.0001, 0.01, 1):
        stored.trial(dict.fromkeys(space, value), 1)
    show(stored)

    lines = page.evaluate("document.getElementById('parallel-chart').data")
    points = (point for line in lines for point in zip(line["y"], line["customdata"], strict=True))
    linear, log, _score = [y for y, number in points if number == 1]

    assert (linear, log) == pytest.approx((0.0099, 0.5), abs=1e-4)


def test_the_page_draws_the_same_whether_or_not_every_curve_was_read(tmp_path):
    folder = simulated_search(tmp_path / "search", MOST_CURVES + 50, epochs=3).save()
    whole, lazy = (open_experiment(folder, curves) for curves in (True, False))
    drawn = search_data(lazy, lazy.ranked())
    assert len(drawn["curves"]) == MOST_CURVES < drawn["withCurves"]
    assert finite_or_none(drawn) == finite_or_none(search_data(whole, whole.ranked()))
