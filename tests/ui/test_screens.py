"""Each screen in a real browser, on stored experiments whose every value is known."""

import contextlib
import json
import math
import re
import signal
from types import SimpleNamespace

import pytest
import requests
from playwright.sync_api import expect

from harness import Lab, choice, free_port, wait_for
from tests.results.stored import Stored, simulated_search
from tests.ui.pages import column, downloaded, drawn, expect_said, press, start_ui, submit
from trialyard.results.experiment import open_experiment
from trialyard.results.formats import as_csv

MARKUP = "<img id=injected src=x>"


def home(lab, name):
    return lab.home / "nni-experiments" / name


def numbers(trials):
    return [str(trial.number) for trial in trials]


def store_five_experiments(lab):
    """One that is done, one that has failed, an empty one, and two that are damaged."""
    done = Stored(home(lab, "a"), experimentName="digits", maxTrialNumber=2)
    done.trial({"x": 1}, 0.25)
    done.trial({"x": 2}, 0.75)
    failed = Stored(home(lab, "b"), experimentName=MARKUP)
    failed.trial({"x": 1}, status="FAILED", message="Exit code 1.\nno data")
    for stored in (done, failed, Stored(home(lab, "c"))):
        stored.save()
    lab.write("home/nni-experiments/d/db/nni.sqlite", "not a database" * 100)
    lab.write("home/nni-experiments/e/log/nnimanager.log", "")


def test_the_list_follows_the_disk(lab, page):
    _, address = start_ui(lab)
    page.goto(address)
    expect(page.locator(".welcome")).to_contain_text("trialyard sweep --maximize")

    store_five_experiments(lab)
    press(page, "Name")
    expect(page.locator("a.name")).to_have_text([MARKUP, "c", "d", "digits", "e"])
    expect(column(page, "status")).to_have_text(["failed", "stopped", "damaged", "done", "damaged"])
    expect(page.locator("tr", has_text="digits")).to_contain_text(re.compile(r"2 of 20.75.* kB"))
    assert page.locator("#injected").count() == 0


@pytest.fixture(scope="module")
def five(tmp_path_factory):
    """A dashboard over those experiments."""
    with contextlib.closing(Lab(tmp_path_factory.mktemp("five"))) as lab:
        store_five_experiments(lab)
        yield SimpleNamespace(lab=lab, address=start_ui(lab)[1])


def test_a_damaged_experiment_is_found_explained_and_deleted_once_confirmed(five, page):
    lab, address = five.lab, five.address
    page.goto(address)
    press(page, "Name")
    page.keyboard.press("/")
    page.keyboard.type("damaged")
    page.reload()
    expect(page.locator("a.name")).to_have_text(["d", "e"])
    page.click("a.name >> nth=0")
    expect(page.locator(".notice.bad")).to_contain_text("as NNI's database")
    press(page, "Delete")
    page.keyboard.press("Enter")  # the focus starts on Cancel
    expect(page.get_by_role("dialog")).to_have_count(0)
    assert home(lab, "d").exists()
    press(page, "Delete")
    submit(page, "Delete it")
    expect_said(page, "Deleted d.")
    expect(page.locator("a.name")).to_have_count(4)
    assert not home(lab, "d").exists()

    page.goto(f"{address}experiments/d")
    expect(page.locator(".notice.bad")).to_contain_text("There is no experiment 'd'")
    page.goto(address)
    expect(page.locator("a.name")).to_have_count(4)
    assert page.locator("#injected").count() == 0


def test_an_experiment_without_a_score_says_why(five, page):
    address = five.address
    page.goto(f"{address}experiments/b")
    expect(page.locator("#failures")).to_contain_text("1 trialno data")
    expect(page.locator("#failures")).to_be_in_viewport()
    expect(page.locator("#best")).to_contain_text("No trial has finished with a score")
    page.goto(f"{address}experiments/c")
    expect(page.locator("#progress")).to_contain_text("No trial has a score")


def test_a_page_outlives_its_server(lab, page):
    done = Stored(home(lab, "a"))
    done.trial({"x": 2}, 0.75)
    done.save()
    server, address = start_ui(lab, port=(port := free_port()))
    page.goto(f"{address}experiments/a")
    expect(page.locator("#best .value")).to_have_text("0.75")
    server.send_signal(signal.SIGINT)
    assert (server.communicate(timeout=60)[1], server.returncode) == ("Ctrl-C ends it.\n", 0)
    expect(page.locator("#connection")).to_contain_text("The connection is lost")
    done.trial({"x": 3}, 0.9)
    done.save_news()
    start_ui(lab, port=port)
    expect(page.locator("#best .value")).to_have_text("0.9")
    expect(page.locator("#connection")).to_be_hidden()


@pytest.fixture(scope="module")
def large(tmp_path_factory):
    """A dashboard that opens at a search of 150 trials, which lies outside NNI's folder."""
    with contextlib.closing(Lab(tmp_path_factory.mktemp("large"))) as lab:
        stored = simulated_search(lab.folder / "elsewhere", trials=150, epochs=3)
        experiment = open_experiment(stored.save())
        yield SimpleNamespace(experiment=experiment, address=start_ui(lab, "elsewhere")[1])


def test_an_overview_agrees_with_results(large, page):
    ranked = large.experiment.ranked()
    page.goto(large.address)

    expect(page.locator("#best .value")).to_have_text(f"{ranked[0].score:.6g}")
    expect(page.locator("#count")).to_contain_text("147 succeeded, 3 failed")
    expect(page.locator("#trend .value")).to_have_text("No")
    expect(column(page, "trial")).to_have_text(numbers(ranked[:10]))
    assert drawn(page, "#progress")[-1]["y"][-1] == ranked[0].score
    assert drawn(page, "#curves")[-1]["y"] == [*ranked[0].curve, None]
    assert len(drawn(page, "#slices")[1]["y"]) == 147
    assert {one["name"]: len(one["x"]) for one in drawn(page, "#timeline")} == {
        "failed": 3,
        "succeeded": 147,
    }
    page.locator("#importance").scroll_into_view_if_needed()
    expect(page.locator(".shares span").first).to_have_text("lr")
    assert page.evaluate("document.documentElement.scrollWidth") == 1024


def test_a_brush_on_a_chart_filters_the_table(large, page):
    def brush(upper, lower):
        """From just above one of an axis's labels to just below another."""
        label = page.locator("#parallel .annotation").get_by_text
        start, end = (label(text, exact=True).first.bounding_box() for text in (upper, lower))
        page.mouse.move(x := start["x"] + start["width"] / 2, start["y"])
        page.mouse.down()
        page.mouse.move(x, end["y"] + end["height"], steps=3)
        page.mouse.up()

    ranked = large.experiment.ranked()
    page.goto(large.address)
    expect(column(page, "trial")).to_have_text(numbers(ranked[:10]))
    drawn(page, "#parallel")
    brush("256", "128")
    expect(page.locator(".filter")).to_have_value("width=128,256")
    brush("0.1", "0.01")
    expect(page.locator(".filter")).to_have_value(re.compile(r"width=128,256 lr=0.00\d+\.\.0.1\d+"))
    low, high = map(float, page.input_value(".filter").split("lr=")[1].split(".."))
    kept = [t for t in ranked if t.parameters["width"] > 64 and low <= t.parameters["lr"] <= high]
    expect(column(page, "trial")).to_have_text(numbers(kept[:10]))
    expect(page.locator(".brushes i")).to_have_count(2)
    page.get_by_role("link", name="Trials", exact=True).click()
    expect(column(page, "trial")).to_have_text(numbers(kept))


def test_a_tables_filter_order_and_columns_outlast_a_reload_and_shape_its_csv(large, page):
    page.goto(f"{large.address}/trials")
    page.fill(".filter", "width=128,256 lr=0.01..0.1")
    kept = [
        trial
        for trial in large.experiment.ranked()
        if trial.parameters["width"] > 64 and 0.01 <= trial.parameters["lr"] <= 0.1
    ]
    expect(column(page, "trial")).to_have_text(numbers(kept))
    page.dblclick("th:has-text('momentum') button")
    page.click("summary:has-text('Columns')")
    page.get_by_label("optimizer").uncheck()
    page.get_by_label("Id", exact=True).check()
    page.reload()
    kept.sort(key=lambda trial: -trial.parameters["momentum"])
    expect(column(page, "id")).to_have_text([trial.id for trial in kept])
    assert column(page, "optimizer").count() == 0
    assert downloaded(page, "CSV").read_bytes().decode() == as_csv(kept)


def test_a_filter_names_an_unknown_column_and_applies_the_rest(large, page):
    ranked = large.experiment.ranked()
    page.goto(f"{large.address}/trials")
    page.fill(".filter", "nope>1 trial >= 140 optimizer!=sgd")
    expect(page.locator("#trials")).to_contain_text("No column is named nope")
    expect(column(page, "trial")).to_have_count(
        sum(t.number >= 140 and t.parameters["optimizer"] == "adam" for t in ranked)
    )


def test_a_cause_of_failure_leads_to_its_trials(large, page):
    experiment = large.experiment
    page.goto(f"{large.address}/trials")
    page.fill(".filter", "trial >= 140")
    page.get_by_role("link", name="Overview").click()
    page.get_by_role("link", name="Show them in the table").click()
    expect(column(page, "trial")).to_have_text(["49", "99", "149"])
    page.get_by_role("link", name="99", exact=True).press("Enter")
    expect(page.locator("#error")).to_contain_text("MemoryError: asked for 99 MB")
    expect(page.locator("figcaption")).to_have_text(["score", "val_loss", "train_loss"])
    expect(page.locator("#repeat")).to_contain_text(json.dumps(experiment.trials[99].parameters))


def test_the_dark_theme_redraws_the_charts_and_is_remembered(large, page):
    page.goto(f"{large.address}/trials/99")
    light = drawn(page, "#curves")[0]["line"]["color"]
    press(page, "Dark")
    wait_for(lambda: drawn(page, "#curves")[0]["line"]["color"] != light)
    page.reload()
    expect(page.locator("html")).to_have_attribute("data-theme", "dark")


@pytest.fixture(scope="module")
def address(tmp_path_factory):
    """That of a dashboard over a search with values of every kind, and a plain one."""
    lab = Lab(tmp_path_factory.mktemp("odd"))
    goals = {"maximize": "acc", "minimize": "ms", "require": "ms <= 8"}
    tuner = {"className": "trialyard.search.Tuner", "classArgs": goals}
    odd = Stored(home(lab, "odd"), tuner=tuner, searchSpace={"gone": choice(1)})
    values = [None, [1, 2.0], "1", 1, 1.0, 10**30, MARKUP]
    for number, (value, ms) in enumerate(zip(values, [1, 2, 5, 4, 6, 7, 9], strict=True)):
        net = {"_name": "mlp", "width": 8} if number % 2 else {"_name": "cnn", "kernel": number}
        result = {"default": number, "acc": number, "ms": ms}
        odd.trial({"x": value, "net": net, "score": 5, MARKUP: number}, result, [math.nan, number])
    other = Stored(home(lab, "other"))
    other.trial({"x": 1.0, "score": 5, "own": True}, 0.5, [0.25, 0.5])
    other.event(2, "", "IMPORT_DATA", [{"parameter": {"x": 2}, "value": 0.9}])
    odd.save()
    other.save()
    with contextlib.closing(lab):
        yield start_ui(lab)[1]


def test_any_value_shows_as_it_is(address, page):
    page.goto(f"{address}experiments/odd?sort=trial")
    shown = ["null", "[1, 2.0]", '"1"', "1", "1.0", str(10**30), MARKUP]
    expect(column(page, "x")).to_have_text(shown)
    expect(column(page, "net.kernel")).to_have_text(["0", "–", "2", "–", "4", "–", "6"])  # noqa: RUF001
    expect(column(page, "parameters.score")).to_have_count(7)
    for text, passing in {"x=null": "0", "net.width=absent net.kernel<3": "02", "img": "6"}.items():
        page.fill(".filter", text)
        expect(column(page, "trial")).to_have_text(list(passing))
    assert page.locator("#injected").count() == 0


def test_the_charts_show_a_front_its_limits_and_absent_values(address, page):
    page.goto(f"{address}experiments/odd")
    expect(page.locator("#best .value")).to_have_text("5")
    front = {one["name"]: one["x"] for one in drawn(page, "#front")}
    assert front == {"breaks a limit": [9], "finished": [5], "front": [1, 2, 4, 6, 7]}
    drawn(page, "#parallel")
    expect(page.locator("#parallel .chart")).to_contain_text(re.compile("kernel.*absent.*ms"))
    assert page.locator("#injected").count() == 0


def test_trials_compare_across_experiments(address, page):
    page.goto(f"{address}experiments/odd")
    page.get_by_label("Compare trial 3").check()
    page.goto(f"{address}experiments/other/trials")
    expect(column(page, "status")).to_have_text(["succeeded", "imported"])
    page.get_by_label("Compare trial 0").check()
    page.locator("main").get_by_role("link", name="Compare 2").click()
    page.reload()
    expect(page.locator("tr.differs th")).to_have_text(["x", "net", "net.width", MARKUP, "own"])
    expect(page.locator("tr.differs").first).to_have_text("x11.0")
    expect(page.locator(".compared")).to_contain_text("score55")
    page.get_by_label("Only differences").check()
    expect(page.locator(".compared")).not_to_contain_text("score55")
    wait_for(lambda: [one["y"] for one in drawn(page, "#curves")] == [[None, 3], [0.25, 0.5]])
    wait_for(lambda: [one["y"][-1] for one in drawn(page, "#race")] == [0.5, 5])

    page.get_by_label("Experiment", exact=True).select_option("odd")
    press(page, "Add trial")
    press(page, "Remove odd, trial 3")
    expect(page.locator(".compared thead a")).to_have_text(["other, trial 0", "odd, trial 5"])
    assert page.locator("#injected").count() == 0


def test_experiments_compare_from_the_list(address, page):
    page.goto(address)
    for name in ("odd", "other"):
        page.get_by_label(f"Compare {name}").check()
    page.locator("main").get_by_role("link", name="Compare 2").click()
    expect(page.locator("#race tr")).to_have_count(2)
    assert page.locator("#injected").count() == 0


def test_an_update_holds_only_what_has_changed(lab):
    stored = simulated_search(home(lab, "large"), trials=2000, epochs=2)
    stored.save()
    api = f"{start_ui(lab)[1]}api/experiments/large"
    whole = requests.get(api).json()
    quiet = requests.get(api, {"cursor": whole["cursor"]}).json()
    stored.trial({"lr": 0.01, "momentum": 0.5, "width": 64, "optimizer": "sgd"}, 2, [1, 2])
    stored.save_news()
    update = requests.get(api, {"cursor": quiet["cursor"]})

    assert len(whole["trials"]) == 2000
    assert not {"trials", "summary"} & set(quiet)
    assert (list(update.json()["trials"]), update.json()["summary"]["best"]) == (["t2000"], 2)
    assert len(update.content) < 1000
    assert requests.post(f"{api}/curves", json={"t2000": 1}).json() == {"t2000": [[2, 2]]}
