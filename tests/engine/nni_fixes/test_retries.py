"""A trial that dies for a reason outside its parameters runs again, and no other does."""

import errno
import http.client
import json

import pytest

import trialyard.engine.nni_fixes.reporting
from harness import choice, free_port, wait_for
from spies import SPY, SPY_ASSESSOR, SPY_TUNER, spied
from trialyard.core.errors import InputError
from trialyard.engine.config.trials import settle_retries
from trialyard.results.experiment import open_experiment
from trialyard.search import Assessor

COUNT_RUNS = """
    import errno, os, pathlib, signal, sys

    runs = pathlib.Path(os.environ["NNI_OUTPUT_DIR"], "runs")
    with runs.open("a") as file:
        file.write("x")
    run = runs.stat().st_size
"""
TROUBLES = """
    import nni

    x = nni.get_next_parameter()["x"]
    if x == 0:  # starts over, and departs from its lost run at the second point
        for score in [1, 2, 3, 4] if run == 1 else [1, 5]:
            nni.report_intermediate_result(score)
        if run < 3:
            os.kill(os.getpid(), [signal.SIGKILL, signal.SIGTERM][run - 1])
    if x == 1:
        raise OSError(errno.ESTALE, "no English here")
    if x == 2:
        open("Input/output error")
    nni.report_final_result(x)
    if x == 3:
        os.kill(os.getpid(), signal.SIGHUP)
"""


def runs_of(trials):
    return [(trial.folder / "runs").stat().st_size for trial in trials]


@pytest.mark.parametrize("launcher", ["python", "trialyard-exec"])
def test_only_lost_runs_are_retried_and_neither_budget_nor_tuner_hears_of_them(lab, launcher):
    lab.write("spy.py", SPY)
    experiment = lab.create(
        COUNT_RUNS + TROUBLES,
        trialCommand=f"{launcher} trial.py",
        tuner=SPY_TUNER,
        assessor=SPY_ASSESSOR,
        trialConcurrency=2,
        maxTrialNumber=4,
    )
    trials = experiment.wait()
    assert [trial.status for trial in trials] == ["SUCCEEDED", "FAILED", "FAILED", "SUCCEEDED"]
    assert ([trial.number for trial in trials], runs_of(trials)) == ([0, 1, 2, 3], [3, 3, 1, 1])
    assert trials[0].curve == [1, 5]
    wait_for(lambda: len(spied(lab, "end")) == 4)
    assert sorted(spied(lab, "end")) == [[0, True], [1, False], [2, False], [3, True]]
    assert spied(lab, "assess")[-1] == [[1, 5]]
    lost = open_experiment(experiment.folder).trials[1]
    assert lost.error.endswith("no English here (after 3 attempts)")
    assert (lost.ending.cause, lost.ending.attempts) == ("ESTALE", 3)


def test_a_resume_keeps_the_number_of_retries(lab):
    lab.env["TRIALYARD_RETRIES"] = "1"
    command = 'echo -n x >>"$NNI_OUTPUT_DIR/runs"; kill -KILL $$'
    experiment = lab.create("", {"x": choice(0, 1)}, trialCommand=command, maxTrialNumber=1)
    [trial] = experiment.wait("ERROR")
    assert trial.message.endswith("Gave up after 2 attempts.")
    experiment.stop()
    del lab.env["TRIALYARD_RETRIES"]
    lab.run("trialyard", "resume", experiment.id, "--more", 1, "--port", free_port(), check=False)
    assert runs_of(experiment.trials()) == [3, 2]  # a resume gives a lost trial one more run


def test_a_swept_script_and_a_function_are_retried_after_an_io_error(lab):
    lab.write(
        "train.py",
        COUNT_RUNS
        + '    assert run > 1 or open("/dev/full", "wb", 0).write(b"x")\n    print("a=1")',
    )
    flags = ["--maximize", "a", "--trials", 1, "--port", free_port()]
    lab.run("trialyard", "sweep", *flags, "--", "python", "train.py", "--x", "choice(1,2)")
    program = """
        import os, trialyard

        def objective(parameters):
            if not os.path.exists(failed := os.environ["NNI_OUTPUT_DIR"] + "/failed"):
                open(failed, "w").close()
                raise ConnectionResetError
            return 1

        trialyard.optimize(objective, {"x": [1, 2]}, maximize="a", trials=1)
    """
    lab.run("python", lab.write("program.py", program))
    for id_ in lab.listed():
        [trial] = open_experiment(lab.home / "nni-experiments" / id_).trials
        assert (trial.score, trial.ending.attempts) == (1, 2)


def wrapped(error):
    outer = RuntimeError("cannot load")
    outer.__context__ = error
    return outer


@pytest.mark.parametrize(
    ("error", "causes"),
    [
        (wrapped(OSError(errno.EIO, "")), ["EIO"]),
        (http.client.RemoteDisconnected(), ["ECONNRESET"]),
        (wrapped(OSError(errno.ENOENT, "No space left on device")), []),
        (OSError([], "any object may stand for the number"), []),
    ],
)
def test_an_io_error_is_known_by_its_number(monkeypatch, error, causes):
    reported = []
    monkeypatch.setattr(trialyard.engine.nni_fixes.reporting, "report_lost_run", reported.append)
    trialyard.engine.nni_fixes.reporting.report_if_io_error(error)
    assert reported == causes


def test_our_assessor_judges_a_trial_that_starts_over_by_its_new_curve():
    assessor = Assessor()
    for score in range(1, 10):
        assessor.assess_trial(f"earlier {score}", [score] * 27)
        assessor.trial_end(f"earlier {score}", True)

    def verdicts(score):
        return [assessor.assess_trial("retried", [score] * n).value for n in range(1, 27)]

    assert all(verdicts(10))
    assert not all(verdicts(0))


def test_the_stored_number_opens_and_a_wrong_one_is_refused(tmp_path, monkeypatch):
    assert settle_retries(tmp_path) == 2
    (tmp_path / "retries.json").write_text('{"version": 1, "retries": 5}')
    assert settle_retries(tmp_path) == 5
    (tmp_path / "retries.json").write_text(json.dumps({"version": 2, "retries": 5}))
    with pytest.raises(InputError, match="upgrade"):
        settle_retries(tmp_path)
    monkeypatch.setenv("TRIALYARD_RETRIES", "-1")
    with pytest.raises(InputError, match="from 0 up"):
        settle_retries(tmp_path)
