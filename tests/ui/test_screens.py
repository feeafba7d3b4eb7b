"""Each screen in a real browser, on stored experiments whose every value is known."""

import contextlib
import html
import json
import math
import re
import signal
import sqlite3
from types import SimpleNamespace

import pytest
import requests
from playwright.sync_api import expect

from harness import Lab, choice, free_port, wait_for
from sweeping import sweep
from tests.results.stored import Stored, simulated_search, stored_rerun
from tests.ui.pages import column, downloaded, drawn, expect_said, press, start_ui, submit
from trialyard.engine.manager.store import PROGRESS_TABLE
from trialyard.results.experiment import open_experiment
from trialyard.results.folders import lock_experiment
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


PREFIX = "sentence-transformers/all-MiniLM-"


def store_a_loss(lab):
    """Its loss is a straight line in `depth`, and diverges at the largest."""
    command = "python -m trialyard.sweep.command_trial --metric=loss --seed=0 -- sh train.sh"
    stored = Stored(home(lab, "loss"), "minimize", trialCommand=command)
    for number, depth in enumerate([1, 2, 10, 1, 2, 10, 20]):
        point = {"depth": depth, "model": PREFIX + ["L6-v2", "L12-v2"][number % 2]}
        loss = math.nan if depth == 20 else depth
        stored.trial(point, loss, [2 * loss, loss])
    stored.trial({"depth": 3}, status="FAILED", message="Exit code 1.\nValueError: no data")
    stored.save()


def store_trials_in_flight(lab):
    """Returns the folder of a search that has a trial in every state."""
    service = {"platform": "local", "trialGpuNumber": 1, "maxTrialNumberPerGpu": 4}
    stored = Stored(home(lab, "live"), trainingService=service)
    stored.trial({"x": 0}, 0.5, [0.5])
    for number in range(1, 5):
        stored.trial({"x": number}, curve=[0.1, 0.25], status="RUNNING")
    stored.event(6, "t1", "RUNNING", message="GPU 3")
    stored.event(6, "t2", "WAITING", {"ending": {"paused": True}}, message="Paused.")
    stored.event(6, "t3", "EARLY_STOPPED", {"ending": {"timedOut": True}})
    stored.event(6, "t4", "WAITING", message="Waiting in Slurm's queue as job 12 (Priority).")
    stored.event(6, "", "ADD_CUSTOMIZED", {"x": 7, "hf_token": "hunter2hunter2"}, 5)
    stored.save()
    with contextlib.closing(sqlite3.connect(stored.database)) as database, database:
        database.execute(PROGRESS_TABLE)
        database.execute("insert into MetricProgress values ('t1', 1, 0.4), ('t3', 1, 0.2)")
    return stored.folder


@pytest.fixture(scope="module")
def kinds(tmp_path_factory):
    """The address of a dashboard over searches of several kinds, and a rerun of one."""
    with contextlib.closing(Lab(tmp_path_factory.mktemp("kinds"))) as lab:
        store_a_loss(lab)
        goals = {"maximize": "acc", "require": "ms <= 8"}
        tuner = {"className": "trialyard.search.Tuner", "classArgs": goals}
        search = Stored(home(lab, "search"), experimentName="digits", tuner=tuner)
        for number in range(18):
            result = {"default": number / 20, "acc": number / 20, "ms": 9 if number == 3 else 1}
            search.trial({"x": number}, result, [result])
        search.save()
        scores = {17: [0.5, 0.99, 0.4], 2: [0.8, 0.86, 0.82]}
        stored_rerun(home(lab, "again"), scores).save()
        with lock_experiment(store_trials_in_flight(lab)):
            yield start_ui(lab)[1]


def test_a_rerun_shows_its_candidates_and_its_search_links_to_it(kinds, page):
    page.goto(f"{kinds}experiments/search")
    expect(page.locator(".related")).to_contain_text("trial 2 leads, with a mean of 0.826667")
    page.get_by_role("link", name="Open the rerun").click()

    expect(page.locator("#best")).to_contain_text("0.826667trial 2, 95% interval 0.7508 to 0.9026")
    expect(page.locator("#verdict .value")).to_have_text("Unclear")
    expect(page.locator("#candidates tbody tr")).to_contain_text(
        ["trial 20.8266670.7508 to 0.9026leads3 of 3", "trial 170.63-0.1544 to 1.414may be as good"]
    )
    assert [one["y"] for one in drawn(page, "#means")[2:]] == [[0.5, 0.4, 0.99], [0.63]]
    page.get_by_role("link", name="Runs", exact=True).click()
    expect(column(page, "score")).to_have_text(["0.82", "0.8", "0.86", "0.5", "0.4", "0.99"])
    expect(column(page, "candidate")).to_have_text(["trial 2"] * 3 + ["trial 17"] * 3)
    page.go_back()
    page.locator("#candidates").get_by_role("link", name="trial 17").click()
    expect(page).to_have_url(f"{kinds}experiments/search/trials/17")


def test_axes_keep_distances_and_labels_apart_and_put_divergence_at_the_bad_end(kinds, page):
    page.goto(f"{kinds}experiments/loss")
    expect(page.locator("#best dt")).to_have_text("Best loss")
    drawn(page, "#parallel")
    marks = page.locator("#parallel .chart").evaluate("chart => chart.layout.annotations")
    depth, model, score = (
        {one["text"]: one["y"] for one in marks if one["x"] == x and "<b>" not in one["text"]}
        for x in range(3)
    )
    assert depth == pytest.approx({"1": 0, "10": 9 / 19, "20": 1})  # 2 is too near for a label
    assert list(model) == ["…L6-v2", "…L12-v2"]
    assert score["diverged"] > score["10"] > score["2"] == pytest.approx(1 / 9)

    diverged, _, finished, _ = drawn(page, "#slices")
    assert [19 * x + 1 for x in finished["x"]] == pytest.approx(finished["y"], abs=0.13)
    assert diverged["customdata"] == [6]
    points = page.locator("#slices figure").first.locator(".point")
    *dots, cross = points.evaluate_all("all => all.map(one => one.getBoundingClientRect().y)")
    assert cross < min(dots)


def test_compare_shows_flaws_and_keeps_a_loss_and_an_accuracy_apart(kinds, page):
    keys = ["loss/7", "search/3", "loss/0", *(f"search/{number}" for number in range(9, 18))]
    page.goto(f"{kinds}compare?{'&'.join(f'trial={key}' for key in keys)}&experiment=again")

    rows = page.locator(".compared tbody tr")
    expect(rows.nth(0)).to_contain_text("failed succeeded breaks a limit")
    expect(rows.nth(1).locator("td").nth(1)).to_have_text("ms <= 8")
    expect(rows.nth(2).locator("td").first).to_have_text("ValueError: no data")
    expect(rows.nth(3).locator("td")).to_contain_text(["\u2013", "0.15acc", "1loss"])
    expect(page.locator("#curves figcaption:visible")).to_have_text(["loss", "acc", "ms"])
    assert [one["y"] for one in drawn(page, "#curves")] == [[2, 1]]
    expect(page.locator("#race figure:visible")).to_have_count(2)
    assert [one["y"][-1] for one in drawn(page, "#race")] == [1]
    expect(page.locator("#race")).to_contain_text("a rerun, with a best mean of 0.826667")
    swatches = page.locator(":is(.compared, #race) .swatch")
    colors = swatches.evaluate_all("all => all.map(one => getComputedStyle(one).backgroundColor)")
    assert len(set(colors)) == len(keys) + 3


def test_trials_in_flight_show_their_progress_place_and_wait(kinds, page):
    page.goto(f"{kinds}experiments/live")
    expect(page.locator(".heading")).to_contain_text("each trial has 1 GPU, which up to 4 trials")
    expect(page.locator("#running")).to_contain_text(re.compile(r"trial 10.25at 40%, .*, GPU 3"))
    expect(page.locator("#paused")).to_contain_text("trial 20.25at report 2")
    expect(page.locator("#waiting")).to_contain_text("trial 4Waiting in Slurm's queue as job 12")
    expect(page.locator("#queued")).to_contain_text("trial 5x=7  hf_token=***")
    expect(page.locator("#count")).to_contain_text("1\xa0timed out")
    page.get_by_role("link", name="Trials", exact=True).click()
    expect(column(page, "status")).to_contain_text(["timed out at 20%", "paused", "running at 40%"])
    expect(column(page, "place")).to_contain_text(["GPU 3"])
    page.goto(f"{kinds}experiments/live/trials/3")
    expect(page.locator("#share .value")).to_have_text("20%")


def test_every_screen_fits_a_phone(kinds, page):
    page.set_viewport_size({"width": 360, "height": 740})
    screens = {
        "": "a.name",
        "experiments/live": "#queued .values",
        "experiments/again": "#candidates td",
        "experiments/loss/trials": 'td[data-column="score"]',
        "experiments/loss/trials/7": "#error",
        "compare?trial=loss/0&trial=search/3": ".compared td .badge",
    }
    for screen, selector in screens.items():
        page.goto(kinds + screen)
        box = page.locator(selector).first.bounding_box()
        assert box["x"] + box["width"] <= 360, screen
        assert page.evaluate("document.documentElement.scrollWidth") == 360, screen


def test_a_sweep_shows_its_score_line_and_files_or_else_the_terminals_advice(lab, page):
    lab.write("train.sh", 'echo "weights $1" > model.txt; echo "epoch 1/1 val_acc: 0.$1"')
    sweep(lab, "--maximize val_acc --name good", "sh train.sh 'choice(4,7)'")
    failed = sweep(lab, "--maximize accuracy --name bad", "sh train.sh 'choice(4,7)'", check=False)
    page.goto(address := start_ui(lab)[1])

    page.get_by_role("link", name="good").click()
    expect(page.locator("#score-reading code")).to_have_text("epoch 1/1 val_acc: 0.7")
    link = page.locator("#best-files").get_by_role("link", name="model.txt").get_attribute("href")
    assert requests.get(address + link[1:]).text == "weights 7\n"
    page.go_back()
    page.get_by_role("link", name="bad").click()
    advice = failed.stderr.partition("error: ")[2].strip()
    assert "Give one of its names as the score" in advice
    assert page.locator("#failure pre").text_content() == advice
    expect(page.get_by_role("button", name="Download the best model")).to_have_count(0)

    shown = {"good": ["| epoch 1/1 val_acc: 0.7", "It saved output/model.txt"], "bad": [advice]}
    for name, texts in shown.items():
        lab.run("trialyard", "report", name)
        report = html.unescape((lab.folder / "report.html").read_text().partition("<script")[0])
        assert [text for text in texts if text not in report] == []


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
