"""Limits, the queue and the space of a running search, while others change them too."""

import contextlib
import json
import re
from types import SimpleNamespace

import pytest
import requests
from playwright.sync_api import expect

from harness import Experiment, Lab, choice, free_port, wait_for
from tests.ui.pages import downloaded, expect_refused, expect_said, press, printed_address, submit
from tests.ui.test_actions import GATED, NET, only_experiment, uniform
from trialyard.core.errors import InputError
from trialyard.engine.manager.past import past_of
from trialyard.ui.actions import queue_form
from trialyard.ui.forms import with_edits

SPACE = {"x": uniform(0, 1), "opt": choice("adam", "sgd"), "net": NET, "size": choice([1, 2], [3])}
TUNER = {"name": "Random", "classArgs": {"optimize_mode": "maximize", "seed": 0}}


@pytest.fixture(scope="module")
def shared(tmp_path_factory):
    """A search by `nnictl` with one trial that has ended, and one that runs on."""
    with contextlib.closing(Lab(tmp_path_factory.mktemp("steered"))) as lab:
        lab.write("report-0", ""), lab.write("end-0", "")
        search = lab.create(GATED, SPACE, tuner=TUNER, maxTrialNumber=40)
        wait_for(lambda: len(search.trials()) == 2)
        address = re.search(r"Dashboard: (\S+)", search.output)[1]
        yield SimpleNamespace(lab=lab, search=search, address=address)


def update(search, kind, **params):
    return search.request("PUT", f"experiment?update_type={kind}", json={"params": params})


@pytest.fixture
def search(shared):
    """That search, with the settings that it began with."""
    limits = {"maxTrialNumber": 40, "maxExperimentDuration": None, "trialConcurrency": 1}
    shared.search.request("PUT", "limits", json=limits).raise_for_status()
    update(shared.search, "SEARCH_SPACE", searchSpace=SPACE).raise_for_status()
    return shared.search


def config_of(search):
    return search.get("experiment")["params"]


def before_and_after(page):
    return page.get_by_role("dialog").locator(".limits tr:has(th[scope=row]) td")


def test_a_limit_below_what_is_used_is_refused_and_nothing_changes(shared, search, page):
    page.goto(shared.address)
    press(page, "Limits")
    submit(page, "Change them", Trial_limit="1", Trials_at_once="2")
    expect_refused(page, "The trial limit must be at least 2, since the search has started 2")
    wait_for(lambda: search.get("experiment")["execDuration"] > 1)
    submit(page, "Change them", Trial_limit="50", Time_limit="1s")
    expect_refused(page, "The time limit must be above the")
    assert "at least 2" in update(search, "MAX_TRIAL_NUM", maxTrialNumber=1).json()["error"]
    assert not update(search, "MAX_EXEC_DURATION", maxExperimentDuration=1).ok
    config = config_of(search)
    assert (config["maxTrialNumber"], config["trialConcurrency"]) == (40, 1)
    assert "maxExperimentDuration" not in config


def test_an_open_form_keeps_what_was_changed_meanwhile(shared, search, page):
    page.goto(shared.address)
    press(page, "Limits")
    update(search, "MAX_TRIAL_NUM", maxTrialNumber=100).raise_for_status()
    page.get_by_label("Time limit", exact=True).fill("2h")
    expect(before_and_after(page)).to_have_text(["100", "100", "none", "2 h 0 min", "1", "1"])
    submit(page, "Change them", Trial_limit="50")
    expect_refused(page, "The trial limit has been changed since this form was opened")
    submit(page, "Change them", Trial_limit="40")
    expect_said(page, "The time limit goes from none to 2 h 0 min.")
    assert config_of(search)["maxTrialNumber"] == 100

    press(page, "Space")
    update(search, "SEARCH_SPACE", searchSpace=SPACE | {"opt": choice("rms")}).raise_for_status()
    submit(page, "Use this space", Search_space=json.dumps(SPACE | {"x": uniform(0, 2)}))
    expect_said(page, "New trials come from the new space.")
    assert config_of(search)["searchSpace"] == SPACE | {"opt": choice("rms"), "x": uniform(0, 2)}


def test_a_copy_with_an_option_that_has_left_is_refused_and_a_queued_one_withdrawn(
    shared, search, page
):
    space = {"x": uniform(0, 1), "opt": choice("rms", "lion"), "net": NET}
    update(search, "SEARCH_SPACE", searchSpace=space).raise_for_status()
    page.goto(f"{shared.address}/trials/0")
    press(page, "Queue an edited copy")
    expect(page.get_by_role("dialog")).to_contain_text("It will lack size")
    submit(page, "Queue it")
    expect_refused(page, f"opt = {search.trials()[0].parameters['opt']} is outside the space")
    submit(page, "Queue it", opt="lion")
    expect_said(page, "Queued trial")
    [queued] = past_of(search.folder, {}).added
    assert queued.issued["parameters"]["opt"] == "lion"

    api = shared.address.replace("/experiments", "/api/experiments")
    assert requests.delete(f"{api}/queue/{queued.number}").json() == {
        "message": f"Withdrew trial {queued.number}."
    }
    assert past_of(search.folder, {}).added == []  # so no resume runs it


def test_nnis_rerun_form_shows_and_keeps_nested_values_and_says_why_it_is_refused(search, browser):
    page = browser.new_page()  # NNI's page asks a CDN for fonts, which the fixture forbids
    page.set_default_timeout(90_000)

    def fill_and_submit(**texts):
        page.get_by_title("Customized trial").first.click()
        expect(page.locator("input[name=net]")).to_have_value(re.compile(r'^\{"_name":"'))
        for name, text in texts.items():
            page.locator(f"input[name={name}]").fill(text)
        press(page, "Submit")

    def expect_answer(text):
        expect(page.get_by_text(text)).to_be_visible()
        press(page, "OK")
        expect(page.locator(".hyper-box")).to_have_count(0)

    page.goto(f"{search.url}/detail")
    fill_and_submit(x="abc")
    expect_answer("x must be a number, not abc.")
    update(search, "MAX_TRIAL_NUM", maxTrialNumber=2).raise_for_status()
    fill_and_submit(x="0.125")
    expect_answer("The trial limit of 2 leaves no room")
    update(search, "MAX_TRIAL_NUM", maxTrialNumber=3).raise_for_status()
    fill_and_submit(net='{"_name": "mlp", "rate": 2}', size="[3]")
    expect_answer("Submit successfully")
    page.close()

    [queued] = past_of(search.folder, {}).added
    search.request("DELETE", f"queue/{queued.number}").raise_for_status()
    edits = {"net": {"_name": "mlp", "rate": 2.0}, "size": [3]}
    assert repr(queued.issued["parameters"]) == repr(search.trials()[0].parameters | edits)


@pytest.mark.slow
def test_after_stop_a_printed_dashboard_reports_resumes_and_deletes(lab, page):
    limits = {"maxTrialNumber": 40, "maxExperimentDuration": "1h"}
    config = lab.config(GATED, SPACE, tuner=TUNER, **limits)
    lab.write("report-0", ""), lab.write("end-0", "")
    run = lab.spawn("trialyard", "run", config, "--port", free_port())
    page.goto(printed_address(run))
    expect(page.locator("#count .value")).to_have_text("1 of 40")

    def stop():
        press(page, "Stop")
        submit(page, "Stop the search")
        expect_said(page, "Stopped the search.")

    stop()
    assert "trialyard resume" in run.communicate(timeout=120)[0]
    page.reload()
    assert 'id="best-score"' in downloaded(page, "Download the report").read_text()
    press(page, "Resume")
    page.get_by_label("More trials", exact=True).fill("8")
    expect(before_and_after(page)).to_have_text(["40", "48", "1 h 0 min", "1 h 0 min", "1", "1"])
    submit(page, "Resume")
    expect_said(page, "Resumed the search. The trial limit goes from 40 to 48.")
    config = only_experiment(lab).config
    assert (config["maxTrialNumber"], config["maxExperimentDuration"]) == (48, "1h")

    stop()
    press(page, "Delete")
    submit(page, "Delete it")
    expect(page.locator(".welcome")).to_be_visible()
    assert lab.listed() == {}
    page.goto("about:blank")
    wait_for(lambda: not lab.processes())


OPTIMIZE = """
    import os, time, trialyard

    def objective(p):
        while not os.path.exists(os.path.expanduser("~/../all")):
            time.sleep(0.05)
        assert type(p["hidden"]) is tuple and callable(p["act"])
        return sum(p["hidden"])

    space = {"hidden": [(1, 2, 3), (4,)], "act": [min, max], "opt": ["adam"]}
    result = trialyard.optimize(objective, space, maximize="sum", budget=1000)
    print(result.best.parameters["hidden"], *sorted({*result.trials.status}))
"""


@pytest.mark.slow
def test_optimize_keeps_its_tuples_and_parameters_and_runs_what_is_queued_past_its_budget(lab):
    run = lab.spawn("python", lab.write("search.py", OPTIMIZE))
    api = printed_address(run).replace("/experiments", "/api/experiments")
    wait_for(lambda: only_experiment(lab).trials)
    manager = Experiment(lab, lab.listed()[only_experiment(lab).id]["port"])
    space = only_experiment(lab).space

    def edit(space):
        return requests.post(f"{api}/space", json={"space": json.dumps(space)}).json()

    lacking = {name: space[name] for name in ("hidden", "act")}
    assert "opt: cannot be removed" in edit(lacking)["error"]
    assert "cannot be removed" in update(manager, "SEARCH_SPACE", searchSpace=lacking).text
    assert '"sum" names none of them' in edit(space | {"act": choice("min", "sum")})["error"]
    assert "message" in edit(space | {"hidden": choice([8, 9], "(7,7)"), "opt": choice("sgd")})
    assert only_experiment(lab).space["hidden"] == choice("(8, 9)", "(7, 7)")

    texts = {"hidden": '"(8, 9)"', "act": '"min"', "opt": '"sgd"'}
    assert requests.post(f"{api}/queue", json=texts).ok
    limit = manager.get("experiment")["execDuration"] + 3
    update(manager, "MAX_EXEC_DURATION", maxExperimentDuration=limit).raise_for_status()
    wait_for(lambda: manager.get("experiment")["execDuration"] > limit + 1)
    lab.write("all", "")
    assert run.communicate(timeout=120)[0].splitlines()[-1] == "(8, 9) SUCCEEDED"


@pytest.mark.parametrize(
    ("current", "edited", "merged"),
    [
        ({"a": 1, "b": 5, "c": 6}, {"a": 3, "b": 2}, {"a": 3, "b": 5, "c": 6}),
        ({"a": 1}, {"a": 1.0, "b": 2}, {"a": 1.0}),
        ({"a": 7, "b": 2}, {"a": 7}, {"a": 7}),
        ({"a": 1, "b": 5}, {"a": 1}, None),
        ({"a": 1}, {"a": 1, "b": 3}, None),
    ],
)
def test_only_a_forms_edits_count_and_two_edits_of_one_value_are_refused(current, edited, merged):
    with contextlib.nullcontext() if merged else pytest.raises(InputError, match="b has been"):
        assert repr(with_edits(current, {"a": 1, "b": 2}, edited)) == repr(merged)


def test_the_form_of_a_batch_search_starts_from_the_trials_own_point():
    space = {"combine_params": choice({"x": 1, "y": 2}, {"y": 4, "x": 3})}
    experiment = SimpleNamespace(config={"tuner": {"name": "Batch"}}, space=space)
    form = queue_form(experiment, {"x": 3, "y": 4})
    assert (form["fields"][0]["text"], form["dropped"]) == ('{"y": 4, "x": 3}', [])
