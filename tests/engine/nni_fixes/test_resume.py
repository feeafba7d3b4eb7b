"""Stopping, crashing and resuming lose nothing and repeat nothing."""

import json
import random
import sqlite3
import subprocess

import pytest
from nni.experiment.data import TrialJob

from benchmarks.faults import KINDS, OWN_MOUNTS, play_round
from harness import Experiment, choice, free_port, wait_for
from spies import ECHO, GATED, SPY, SPY_ASSESSOR, SPY_TUNER, spied, waiting_at_gate

pytestmark = pytest.mark.slow

QUICK = ("manager", "tuner", "trial", "full-disk")


@pytest.mark.parametrize(
    "kind", [pytest.param(kind, marks=[] if kind in QUICK else pytest.mark.slow) for kind in KINDS]
)
def test_an_interruption_at_a_random_moment_loses_nothing(lab, kind):
    if kind == "full-disk" and subprocess.run([*OWN_MOUNTS, "true"]).returncode:
        pytest.skip("a small disk needs a mount namespace, and none can be made")
    assert play_round(lab, kind, random.Random(kind), "trialyard-exec") == {}


@pytest.mark.parametrize(
    "launcher", [pytest.param("python", marks=pytest.mark.slow), "trialyard-exec"]
)
def test_two_crashes_in_a_row_leave_no_process_and_no_trial_behind(lab, launcher):
    space = {"x": choice(0, 1, 2, 3, 4)}
    settings = {"trialCommand": f"{launcher} trial.py", "trialConcurrency": 2, "maxTrialNumber": 5}
    experiment = lab.create(GATED, space, **settings)
    wait_for(lambda: len(waiting_at_gate(experiment)) == 2)
    for _ in range(2):
        experiment.manager.kill()
        wait_for(lambda: not lab.processes())
        assert experiment.id not in lab.run("nnictl", "experiment", "list").stdout
        experiment.resume()
    lab.write("go", "")

    trials = experiment.wait()
    assert [(t.number, t.status, t.curve, t.final) for t in trials] == [
        (x, "SUCCEEDED", [x, x + 0.5], x) for x in range(5)
    ]
    assert (trials[2].folder / "trial.stdout").read_text().count("started") >= 2


def test_a_stop_keeps_no_half_trained_result_and_the_assessor_remembers(lab):
    script = GATED.replace(
        '    while x >= 2 and not os.path.exists("go"):\n        time.sleep(0.02)\n',
        """\
    try:
        while x >= 2 and not os.path.exists("go"):
            time.sleep(0.02)
    except KeyboardInterrupt:
        nni.report_final_result(-100)
        raise SystemExit(0)
""",
    )
    lab.write("spy.py", SPY)
    experiment = lab.create(script, tuner=SPY_TUNER, assessor=SPY_ASSESSOR, maxTrialNumber=4)
    wait_for(lambda: waiting_at_gate(experiment))
    experiment.stop()
    assert [(t.status, t.finals) for t in experiment.trials()[2:]] == [("WAITING", [])]

    (lab.folder / "calls.jsonl").unlink()
    lab.write("go", "")
    experiment.resume()
    assert [(t.parameter_id, t.final) for t in experiment.wait()] == [(x, x) for x in range(4)]
    wait_for(lambda: spied(lab, "result") == [[3, 3]])
    assert spied(lab, "import") == [[0, 0], [1, 1], [2, 2]]
    assert spied(lab, "assess")[:3] == [[[0, 0.5]], [[1, 1.5]], [[2, 2.5]]]


def test_a_seeded_tpe_repeats_none_of_its_random_points(lab):
    script = ECHO + "    assert nni.get_sequence_id() != 1\n"
    space = {"x": {"_type": "uniform", "_value": [0, 1]}}
    tuner = {"name": "TPE", "classArgs": {"seed": 1}}
    experiment = lab.create(script, space, tuner=tuner, maxTrialNumber=4)
    experiment.wait()
    experiment.stop()
    experiment.resume()
    lab.run("nnictl", "update", "trialnum", "--value", 8)

    assert len({trial.parameters["x"] for trial in experiment.wait()}) == 8


def test_tpe_goes_on_live_and_resumed_after_a_used_choice_is_removed(lab):
    def space(*options):
        return {"x": choice(*options), "y": {"_type": "uniform", "_value": [0, 1]}}

    arguments = {"optimize_mode": "maximize", "seed": 0, "tpe_args": {"n_startup_jobs": 3}}
    tuner = {"name": "TPE", "classArgs": arguments}
    experiment = lab.create(ECHO, space(1, 2, 3, 4), tuner=tuner, maxTrialNumber=12)
    assert {3, 4} & {trial.final for trial in experiment.wait()}
    lab.run("nnictl", "update", "searchspace", "-f", lab.write("s.json", json.dumps(space(2, 1))))
    lab.run("nnictl", "update", "trialnum", "--value", 16)
    experiment.wait()
    experiment.stop()
    experiment.resume()
    lab.run("nnictl", "update", "trialnum", "--value", 20)
    later = [trial.final for trial in experiment.wait()[12:]]
    assert len(later) == 8
    assert set(later) <= {1, 2}


def test_an_experiment_stored_by_stock_nni_opens_and_resumes(lab, request):
    """In the fixture, trials 0 and 1 ran with each other's parameters, and trial 2 was running."""
    dump = request.path.with_name("stock_experiment.sql").read_text()
    database = lab.write("stored/stock/db/nni.sqlite", "")
    with sqlite3.connect(database) as connection:
        connection.executescript(dump.replace("/workspace", str(lab.folder)))
    lab.write("spy.py", SPY)
    lab.write("trial.py", ECHO)

    def open_with(command):
        port = free_port()
        lab.run("nnictl", command, "stock", "--experiment_dir", "stored", "--port", port)
        return Experiment(lab, port)

    viewed = open_with("view")
    assert len(viewed.get("trial-jobs")) == 3
    viewed.stop()
    trials = open_with("resume").wait()
    assert [(t.number, t.parameters["x"], t.final) for t in trials] == [
        (0, 0, 1),
        (1, 1, 0),
        (2, 2, 2),
        (3, 3, 3),
    ]
    assert sorted(spied(lab, "import")) == [[0, 0], [1, 1], [2, 2]]


def test_added_trials_that_still_wait_outlast_a_crash_and_a_stop(lab):
    experiment = lab.create(GATED, {"x": choice(2, 3)}, maxTrialNumber=3)
    wait_for(lambda: waiting_at_gate(experiment))
    answers = [experiment.request("POST", "trial-jobs", json={"x": 7}) for _ in range(3)]
    assert [answer.json().get("sequenceId") for answer in answers] == [1, 2, None]  # no room
    experiment.manager.kill()
    wait_for(lambda: not lab.processes())
    experiment.resume()
    experiment.stop()
    with sqlite3.connect(experiment.folder / "db/nni.sqlite") as db:  # one as NNI stores it
        db.execute("update TrialJobEvent set sequenceId = null where sequenceId = 2")
    lab.write("go", "")
    experiment.resume()
    assert [(t.number, t.final) for t in experiment.wait()] == [(0, 2), (1, 7), (2, 7)]

    with sqlite3.connect(experiment.folder / "db/nni.sqlite", timeout=60) as db:
        db.execute("update TrialJobEvent set data = json_remove(data, '$.parameter_index')")
    jobs = [TrialJob(**job) for job in experiment.get("trial-jobs")]
    assert [len(job.hyperParameters) for job in jobs] == [1, 1, 1]
