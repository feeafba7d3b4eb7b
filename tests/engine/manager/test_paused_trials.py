"""Real searches pause unedited scripts, train nothing twice, and leave no process frozen."""

import json

import psutil
import pytest
from playwright.sync_api import expect

from harness import wait_for
from ui.pages import column, start_ui

EPOCHS, TRIALS = 12, 14

# Logs each epoch outside its folder. While two other trials are paused, it waits for a file `go`.
TRAINING = """
    import math, os, sqlite3, sys, time
    {start}

    trial, folder = os.environ["NNI_TRIAL_JOB_ID"], os.environ["NNI_OUTPUT_DIR"]
    database = sqlite3.connect(folder.split("/environments/")[0] + "/db/nni.sqlite", timeout=60)
    paused = '''select count(*) from TrialJobEvent where message = 'Paused.' and rowid in
        (select max(rowid) from TrialJobEvent where trialJobId != ? group by trialJobId)'''

    def log(text):
        with open(os.path.expanduser(f"~/.log-{{trial}}"), "a") as file:
            print(text, file=file)

    try:
        for epoch in range(1, {epochs} + 1):
            while not os.path.exists(os.path.expanduser("~/.go")):
                if database.execute(paused, [trial]).fetchall()[0][0] < 2:
                    break
                log("waits")
                time.sleep(0.05)
            score = (1 - (x - 0.7) ** 2) * (1 - math.exp(-epoch / (1 + 4 * x)))
            log(epoch)
            {report}
        {finish}
    finally:
        log("finally")
"""
WITH_NNI = TRAINING.format(
    start="import nni; x = nni.get_next_parameter()['x']",
    epochs=EPOCHS,
    report="nni.report_intermediate_result(score)",
    finish="nni.report_final_result(score)",
)
PRINTING = TRAINING.format(
    start="x = float(sys.argv[1])",
    epochs=EPOCHS,
    report=f'print(f"epoch {{epoch}}/{EPOCHS} acc={{score}}"); time.sleep(0.15)',
    finish="",
)
SEARCH = {
    "tuner": {"className": "trialyard.search.Tuner", "classArgs": {"seed": 0}},
    "assessor": {"className": "trialyard.search.Assessor"},
    "maxTrialNumber": TRIALS,
}
SPACE = {"x": {"_type": "uniform", "_value": [0, 1]}}


def logs(lab):
    return {path.name[5:]: path.read_text().split() for path in lab.home.glob(".log-*")}


def wait_at_the_gate(lab):
    """Return the frozen processes, once two trials are paused."""
    wait_for(lambda: any("waits" in lines for lines in logs(lab).values()))
    return [one for one in lab.processes() if one.status() == psutil.STATUS_STOPPED]


def results(lab, *arguments):
    return json.loads(lab.run("trialyard", "results", *arguments, "--format", "json").stdout)


def with_status(trials, status):
    return {trial["id"]: trial for trial in trials if trial["status"] == status}


def check_that_nothing_trained_twice(lab, trials):
    for trial in trials:
        *epochs, last = [line for line in logs(lab)[trial["id"]] if line != "waits"]
        assert (epochs, last) == ([str(n + 1) for n in range(len(epochs))], "finally")
        assert trial["status"] == "EARLY_STOPPED" or len(trial["curve"]) == EPOCHS


def test_paused_trials_are_shown_go_on_and_end_with_the_search(lab, page):
    experiment = lab.create(WITH_NNI, SPACE, **SEARCH)
    frozen = wait_at_the_gate(lab)
    paused = with_status(results(lab), "PAUSED")
    assert len(frozen) == len(paused) == 2
    assert all(trial["score"] == trial["curve"][-1] for trial in paused.values())
    assert {job["trialJobId"] for job in experiment.get("trial-jobs?status=WAITING")} == set(paused)

    _, address = start_ui(lab)
    page.goto(f"{address.rstrip('/')}/experiments/{experiment.id}")
    expect(page.get_by_text("2 paused")).to_be_visible(timeout=60_000)
    expect(column(page, "status").get_by_text("paused")).to_have_count(2, timeout=60_000)
    page.close()
    later = with_status(results(lab), "PAUSED")
    assert [one["seconds"] for one in later.values()] == [one["seconds"] for one in paused.values()]

    (lab.home / ".go").touch()
    experiment.wait()
    trials = results(lab)
    assert len(trials) == TRIALS
    check_that_nothing_trained_twice(lab, trials)
    starts = experiment.query("select trialJobId from TrialJobEvent where event = 'RUNNING'")
    assert len(starts) > len(set(starts))  # so some trial went on after its pause
    assert not any(process.is_running() for process in frozen)


@pytest.mark.parametrize("how", ["stop", "kill"])
def test_the_end_of_a_manager_leaves_nothing_frozen_and_keeps_each_curve(lab, how):
    experiment = lab.create(WITH_NNI, SPACE, **SEARCH)
    frozen = wait_at_the_gate(lab)
    paused = with_status(results(lab), "PAUSED")
    experiment.stop() if how == "stop" else experiment.manager.kill()
    wait_for(lambda: not set(frozen) & set(lab.processes()))
    assert {logs(lab)[id_][-1] == "finally" for id_ in paused} == {how == "stop"}

    stopped = with_status(results(lab), "EARLY_STOPPED")
    for id_, trial in paused.items():
        assert all(stopped[id_][key] == trial[key] for key in ("curve", "score", "seconds"))

    (lab.home / ".go").touch()
    experiment.resume()
    trials = {trial.id: trial for trial in experiment.wait()}
    assert len(trials) == TRIALS
    for id_, before in paused.items():  # each has run again, and further
        assert trials[id_].curve[: len(before["curve"])] == before["curve"]
        assert len(trials[id_].curve) > len(before["curve"])


def test_a_paused_trial_that_is_killed_keeps_its_score_and_does_not_run_again(lab):
    experiment = lab.create(WITH_NNI, SPACE, **SEARCH)
    frozen = wait_at_the_gate(lab)
    paused = with_status(results(lab), "PAUSED")
    for process in frozen:
        process.kill()
    wait_for(lambda: with_status(results(lab), "EARLY_STOPPED").keys() >= paused.keys())
    (lab.home / ".go").touch()
    for trial in experiment.wait():
        if trial.id in paused:
            assert (trial.status, trial.curve) == ("EARLY_STOPPED", paused[trial.id]["curve"])
            assert "while it was paused" in trial.message


@pytest.mark.slow
@pytest.mark.parametrize("program", [["python", "train.py"], ["sh", "train.sh"]])
def test_a_sweep_freezes_the_program_that_it_follows(lab, program):
    lab.write("train.py", PRINTING)
    lab.write("train.sh", f'{lab.programs}/python train.py "$1"\n')
    flags = "--maximize", "acc", "--trials", TRIALS, "--seed", 0
    sweep = lab.spawn("trialyard", "sweep", *flags, "--", *program, "uniform(0,1)")
    wait_at_the_gate(lab)
    paused = with_status(results(lab), "PAUSED")
    before = {id_: logs(lab)[id_] for id_ in paused}
    waits = sum(lines.count("waits") for lines in logs(lab).values())
    wait_for(lambda: sum(lines.count("waits") for lines in logs(lab).values()) > waits + 10)
    assert len(paused) == 2
    assert {id_: logs(lab)[id_] for id_ in paused} == before

    (lab.home / ".go").touch()
    output = sweep.communicate(timeout=300)
    assert sweep.returncode == 0, output
    check_that_nothing_trained_twice(lab, results(lab))
    assert not [one for one in lab.processes() if one.status() == psutil.STATUS_STOPPED]
