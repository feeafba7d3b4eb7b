"""Each action, from a real browser on a real search."""

import contextlib
import json
import re
import signal
import subprocess
import zipfile
from types import SimpleNamespace
from urllib.parse import urlsplit

import pytest
import requests
from playwright.sync_api import expect

from harness import Lab, choice, free_port, wait_for
from tests.results.stored import Stored
from tests.ui.pages import (
    column,
    downloaded,
    drawn,
    expect_refused,
    expect_said,
    press,
    printed_address,
    start_ui,
    submit,
)
from trialyard.core.errors import InputError
from trialyard.core.files import MODEL_FOLDER
from trialyard.models.bundles.folder import new_bundle
from trialyard.models.bundles.manifest import Manifest, Origin
from trialyard.results.experiment import open_experiment
from trialyard.trial import DEADLINE_VARIABLE
from trialyard.ui.forms import fields_of, parameters_from

# Each trial goes on when the test writes a file.
GATED = """
    import os, time, nni

    def wait(name):
        while not (os.path.exists(f"{name}-{nni.get_sequence_id()}") or os.path.exists("all")):
            time.sleep(0.05)

    x = nni.get_next_parameter()["x"]
    print("<b>first</b> line", flush=True)
    nni.report_intermediate_result({"default": x / 2, "loss": 3})
    wait("report")
    print("second line", flush=True)
    nni.report_intermediate_result({"default": x, "loss": 2})
    wait("end")
    nni.report_final_result(x)
"""
SWEPT = """
    import os, sys, time

    assert os.path.isdir(sys.argv[4])
    print(f"acc={int(sys.argv[2])}", flush=True)
    while not os.path.exists(os.path.expanduser("~/../all")):  # its own folder is a copy
        time.sleep(0.05)
"""
TUNER = {"name": "Random", "classArgs": {"optimize_mode": "maximize", "seed": 0}}
NET = choice({"_name": "mlp", "rate": choice(1.0, 2.0)}, {"_name": "cnn"})


def uniform(low, high):
    return {"_type": "uniform", "_value": [low, high]}


def only_experiment(lab):
    [id_] = wait_for(lambda: (lab.home / "nni-experiments/.experiment").exists() and lab.listed())
    return open_experiment(lab.home / "nni-experiments" / id_)


def start_gated_search(lab):
    """Returns a foreground search and its address, once its only trial has reported."""
    config = lab.config(GATED, {"x": uniform(0, 1), "net": NET}, tuner=TUNER, maxTrialNumber=1)
    run = lab.spawn("trialyard", "run", config, "--port", free_port())
    address = printed_address(run)
    wait_for(lambda: any(trial.curve for trial in only_experiment(lab).trials))
    assert lab.processes("trialyard.ui") == []
    return run, address


@pytest.fixture(scope="module")
def running(tmp_path_factory):
    with contextlib.closing(Lab(tmp_path_factory.mktemp("running"))) as lab:
        run, address = start_gated_search(lab)
        yield SimpleNamespace(lab=lab, run=run, address=address)


def test_a_running_trials_page_follows_its_log_and_its_curves(running, page):
    page.goto(f"{running.address}/trials/0")
    expect(page.locator(".log")).to_contain_text("<b>first</b> line")
    expect(page.locator("figcaption")).to_have_text(["score", "loss"])
    running.lab.write("report-0", "")
    expect(page.locator(".log")).to_contain_text(re.compile("first.*second line", re.DOTALL))
    wait_for(lambda: drawn(page, "figure:has-text('loss')")[0]["y"] == [3, 2])
    expect(page.locator("#files")).to_contain_text("trial.log")


def test_a_trial_outside_the_space_is_not_queued(running, page):
    page.goto(f"{running.address}/trials/0")
    press(page, "Queue an edited copy")
    submit(page, "Queue it", x="7", net='{"_name": "mlp"}')
    expect_refused(page, "x = 7 is outside the space, which has 0 to 1.\nnet.rate is missing.")


def test_a_space_with_reversed_bounds_is_refused(running, page):
    page.goto(running.address)
    press(page, "Space")
    submit(page, "Use this space", Search_space=json.dumps({"x": uniform(3, 2)}))
    expect_refused(page, "low is above high")


def test_one_bad_limit_changes_none(running, page):
    page.goto(running.address)
    press(page, "Limits")
    submit(page, "Change them", Trial_limit="3", Time_limit="soon", Trials_at_once="3")
    expect_refused(page, "The time limit 'soon' is no duration")
    assert only_experiment(running.lab).config["trialConcurrency"] == 1
    expect(page.get_by_label("Trial limit", exact=True)).to_have_value("3")  # to be corrected


@pytest.mark.slow
def test_a_foreground_search_is_steered_from_the_address_that_it_prints(lab, page):
    run, address = start_gated_search(lab)
    page.goto(f"{address}/trials/0")
    press(page, "Queue an edited copy")
    submit(page, "Queue it", x="1", net='{"_name": "mlp", "rate": 2}')
    expect_said(page, "Queued trial 1, and raised the trial limit to 2")
    page.get_by_role("link", name="Overview").click()
    expect(page.locator("#count")).to_contain_text("1 running, 1 queued")

    press(page, "Space")
    submit(page, "Use this space", Search_space=json.dumps({"x": uniform(2, 3), "y": choice(1.0)}))
    expect_said(page, "New trials come from the new space.")
    press(page, "Limits")
    submit(page, "Change them", Trial_limit="3", Time_limit="2h", Trials_at_once="3")
    expect_said(
        page, "The trial limit goes from 2 to 3. The time limit goes from none to 2 h 0 min."
    )
    expect(column(page, "status")).to_have_text(["running"] * 3)
    expect(page.locator("#time")).to_contain_text(re.compile("Time left.*about (1 h 5|2 h)"))

    press(page, "Stop trial 0")
    submit(page, "Stop the trial")
    expect_said(page, "Stopped trial 0.")
    lab.write("all", "")
    run.communicate(timeout=120)
    assert (run.returncode, lab.processes()) == (0, [])
    expect(page.locator("#connection")).to_contain_text("ended with its search")
    expect(column(page, "status")).to_have_text(["succeeded", "succeeded", "canceled"])
    expect(column(page, "y")).to_contain_text(["1.0"])

    _, queued, new = (experiment := only_experiment(lab)).trials
    assert json.dumps(queued.parameters) == '{"x": 1.0, "net": {"_name": "mlp", "rate": 2.0}}'
    assert (2 <= new.parameters["x"] <= 3, repr(new.parameters["y"])) == (True, "1.0")
    assert experiment.config["maxExperimentDuration"] == "7200s"
    assert (experiment.folder / "log/dashboard.log").read_text() == ""


@pytest.mark.slow
def test_a_search_is_stopped_resumed_and_deleted_and_what_was_confirmed_stays(lab, page):
    lab.env["TRIALYARD_HOST"] = "127.0.0.1"  # so the dashboard needs a token, and so do managers
    search = lab.create(GATED, {"x": choice(1, 2, 3, 4, 5)}, maxTrialNumber=2, experimentName="g")
    server, address = start_ui(lab, "g", port=(port := free_port()))
    page.goto(address)
    expect(column(page, "status")).to_have_text(["running"])
    assert "token" not in page.url
    api = f"http://127.0.0.1:{port}/api/experiments/{search.id}"
    assert "still running" in page.request.delete(api).json()["error"]

    press(page, "Queue a trial")
    submit(page, "Queue it", x="5")
    expect_said(page, "Queued trial 1.")
    press(page, "Stop")
    submit(page, "Stop the search")
    expect_said(page, "Stopped the search.")
    expect(column(page, "status")).to_have_text(["interrupted"])
    expect(page.locator("h1 .badge")).to_have_text("stopped")

    press(page, "Resume")
    submit(page, "Resume", More_trials="-1")
    expect_refused(page, "More trials must be a whole number")
    submit(page, "Resume", More_trials="1")
    expect_said(page, "Resumed the search. The trial limit goes from 2 to 3.")
    expect(page.locator("#count .value")).to_have_text("0 of 3")
    server.send_signal(signal.SIGHUP)
    assert f"nnictl stop {search.id}" in server.communicate(timeout=60)[1]
    lab.write("all", "")
    wait_for(lambda: not lab.processes())
    assert [trial.final for trial in search.trials()] == [1, 5, 2]

    _, address = start_ui(lab, "g", port=port)
    expect(page.locator("#connection")).to_contain_text("A token is required")
    page.goto(address)
    expect(page.locator("h1 .badge")).to_have_text("done")
    assert 'id="best-score">5<' in downloaded(page, "Download the report").read_text()
    press(page, "Download the best model")
    expect_said(page, "has no model: its script saved none")
    press(page, "Delete")
    submit(page, "Delete it")
    expect(page.locator(".welcome")).to_be_visible()
    assert (search.folder.exists(), lab.listed()) == (False, {})


def test_a_sweeps_trial_repeats_as_its_own_command_and_its_space_keeps_its_names(lab, page):
    lab.write("train.py", SWEPT)
    command = ["python", "train.py", "--n", "logint(2,8,start=4)", "--out", "{trial_dir}"]
    flags = ["--maximize", "acc", "--trials", 1, "--port", free_port()]
    sweep = lab.spawn("trialyard", "sweep", *flags, "--", *command)
    page.goto(address := printed_address(sweep))
    expect(page.locator("#running")).to_contain_text("trial 04at report 1")
    press(page, "Space")
    submit(page, "Use this space", Search_space=json.dumps({"m": choice(1)}))
    expect_refused(page, "exactly the parameters of its command: n.")
    page.keyboard.press("Escape")
    press(page, "Queue a trial")
    submit(page, "Queue it", n="7")
    expect_said(page, "Queued trial 1")
    lab.write("all", "")
    assert "--n 7 --out" in sweep.communicate(timeout=120)[0]
    port = urlsplit(address).port
    expect(page.locator("#connection")).to_contain_text(f"trialyard ui --port {port}")

    page.goto(f"{start_ui(lab, only_experiment(lab).id)[1]}/trials/0")
    expect(page.locator("figcaption")).to_have_text(["acc"])
    expect(page.locator("#repeat pre")).to_contain_text("python train.py --n 4 --out")
    pasted = page.inner_text("#repeat pre")
    env = lab.env | {"PATH": f"{lab.programs}:{lab.env['PATH']}"}
    assert subprocess.check_output(["sh", "-c", pasted], env=env, text=True) == "acc=4\n"
    page.get_by_role("link", name="Overview").click()
    expect(page.locator("#best")).to_contain_text("Best acc7")


def test_a_planned_search_keeps_its_time_limit_and_a_killed_one_leaves_no_dashboard(lab):
    lab.env[DEADLINE_VARIABLE] = "1e12"  # as `tune` sets it
    run = lab.spawn("trialyard", "run", lab.config(GATED), "--port", free_port())
    api = printed_address(run).replace("/experiments", "/api/experiments")
    wait_for(lambda: requests.get(api).json()["summary"]["takesChanges"])
    refusal = requests.post(f"{api}/limits", json={"trials": "", "time": "1h", "jobs": "1"})
    assert "planned this search for its budget" in refusal.json()["error"]
    assert lab.processes("trialyard.ui")
    run.kill()
    wait_for(lambda: not lab.processes())


def test_the_best_model_is_the_one_that_tune_made_of_this_search_or_else_the_best_trials(lab, page):
    def save(folder, weights, experiment=None):
        origin = experiment and Origin(experiment=experiment, id="t0", number=0, score=1)
        with new_bundle(folder, Manifest(kind="table", task="regression", trial=origin)) as draft:
            (draft / "weights").write_text(weights)

    def downloaded_weights():
        with zipfile.ZipFile(downloaded(page, "Download the best model")) as bundle:
            assert "model/manifest.json" in bundle.namelist()
            return bundle.read("model/weights").decode()

    stored = Stored(lab.folder / "search", trialCodeDirectory=str(lab.folder / "output"))
    for score in (1, 3, 2):
        save(stored.trial({}, score) / MODEL_FOLDER, f"scored {score}")
    page.goto(start_ui(lab, stored.save())[1])

    save(lab.folder / "output", "of another search", "other")
    assert downloaded_weights() == "scored 3"
    save(lab.folder / "output", "ensemble", "search")
    assert downloaded_weights() == "ensemble"


@pytest.mark.parametrize(
    ("change", "problem"),
    [
        ({"n": "2.5"}, "n must be a whole number, not 2.5"),
        ({"n": "5"}, "n = 5 is outside the space, which has 1 to 4, whole numbers"),
        ({"x": "NaN"}, "x must be a number, not NaN"),
        ({"x": "abc"}, 'x must be a number, not "abc"'),
        ({"x": "0,5"}, "Write it with a point"),
        ({"x": ""}, "x must be a number, and is empty"),
        ({"x": "true"}, "x must be a number, not true"),
        ({"q": "0.25"}, "q = 0.25 is no multiple of its step, which is 0.1"),
        ({"net": '{"_name": mlp}'}, "net is not JSON"),
        ({"net": '{"_name": "mlp", "rate": true}'}, "net.rate = true is outside"),
        ({"other": "1"}, "other is not in the space"),
        ({"net": '{"_name": "cnn", "rate": 1}'}, "net.rate is not in the space"),
        ({"net": '{"_name": "rnn"}'}, "which has mlp, cnn"),
        ({"net": '{"_name": "mlp", "rate": 3}'}, "net.rate = 3 is outside"),
        ({"size": "[2, 1]"}, r"which has null, \[1, 2\]"),
    ],
)
def test_a_queued_trial_must_lie_in_the_space(change, problem):
    whole = {"_type": "randint", "_value": [1, 5]}
    space = {"x": uniform(0, 1), "n": whole, "net": NET, "size": choice(None, [1, 2])}
    space["q"] = {"_type": "quniform", "_value": [0.05, 1, 0.1]}
    texts = {field["name"]: field["text"] for field in fields_of(space, {})} | {"x": ".5"}
    sound = {"x": 0.5, "n": 1, "net": {"_name": "mlp", "rate": 1.0}, "size": None}

    assert parameters_from(texts, space) == sound | {"q": 0.05}  # to which 0 is clipped
    assert parameters_from(texts | {"q": "0.3"}, space) == sound | {"q": 0.3}
    with pytest.raises(InputError, match=problem):
        parameters_from(texts | change, space)
