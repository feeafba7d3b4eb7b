"""Every score is stored once, under its own parameters, with the true reason for its end."""

import json
import math

import pytest

from harness import choice, wait_for
from spies import SPY, SPY_ASSESSOR, SPY_TUNER, spied


def test_scores_stay_with_their_parameters_when_trials_start_unevenly_or_die(lab):
    script = """
        import os, random, time

        number = int(os.environ["NNI_TRIAL_SEQ_ID"])
        time.sleep(random.Random(number).random() * 0.6)
        if number % 4 == 1:
            os._exit(3)
        import nni

        x = nni.get_next_parameter()["x"]
        assert nni.get_next_parameter()["x"] == x
        for _ in range(20):
            nni.report_intermediate_result(x)
        nni.report_final_result(x)
    """
    space = {"x": choice(*range(100, 120))}
    trials = lab.create(script, space, trialConcurrency=5, maxTrialNumber=20).wait()

    assert [trial.status for trial in trials] == ["SUCCEEDED", "FAILED", *["SUCCEEDED"] * 2] * 5
    for trial in (trial for trial in trials if trial.status == "SUCCEEDED"):
        assert trial.final == trial.parameters["x"]
        assert trial.curve == [trial.parameters["x"]] * 20


def test_metrics_sent_the_moment_a_trial_starts_are_stored(lab):
    metric = {"type": "PERIODICAL", "sequence": 0, "value": "7", "parameter_id": 0}
    body = json.dumps({"type": "metric", "metric": json.dumps(metric)})
    lab.write(
        "quick.sh",
        f"""
        address=${{NNI_TRIAL_COMMAND_CHANNEL#http://localhost:}}
        exec 5<>/dev/tcp/127.0.0.1/${{address%%/*}}
        printf 'PUT /%s HTTP/1.0\\r\\nHost: localhost\\r\\nContent-Type: application/json\\r\\n' \\
            "${{address#*/}}" >&5
        printf 'Content-Length: {len(body)}\\r\\n\\r\\n%s' '{body}' >&5
        read -r _ <&5
        """,
    )
    lab.write("spy.py", SPY)
    settings = {"trialCommand": ". ./quick.sh", "trialConcurrency": 4, "maxTrialNumber": 40}
    assert [trial.curve for trial in lab.create(tuner=SPY_TUNER, **settings).wait()] == [[7]] * 40


def test_only_the_first_final_result_counts_and_tpe_survives(lab):
    script = """
        import nni

        x = nni.get_next_parameter()["x"]
        nni.report_final_result(x)
        nni.report_final_result(-1)
    """
    space = {"x": {"_type": "uniform", "_value": [0, 1]}}
    tuner = {"name": "TPE", "classArgs": {"optimize_mode": "maximize"}}
    trials = lab.create(script, space, tuner=tuner, trialConcurrency=4, maxTrialNumber=30).wait()
    assert [trial.finals for trial in trials] == [[trial.parameters["x"]] for trial in trials]
    assert len(trials) == 30


@pytest.mark.parametrize("launcher", ["python", "trialyard-exec"])
def test_each_ending_has_its_true_status_and_reason(lab, launcher):
    script = """
        import os, signal, sys, time, nni

        x = nni.get_next_parameter()["x"]
        signal.signal(signal.SIGINT, lambda *_: sys.exit(0))  # as Lightning does
        if x == 0:
            nni.report_intermediate_result(-5)
            time.sleep(600)
        if x == 1:
            nni.report_intermediate_result(4)
            time.sleep(600)
        if x in (2, 3):
            os.kill(os.getpid(), {2: signal.SIGKILL, 3: signal.SIGSEGV}[x])
        if x == 4:
            raise ValueError("the layer is too wide")
    """
    lab.write("spy.py", SPY)
    experiment = lab.create(
        script,
        trialCommand=f"{launcher} trial.py",
        tuner=SPY_TUNER,
        assessor=SPY_ASSESSOR,
        trialConcurrency=2,
        maxTrialNumber=6,
        maxTrialDuration="8s",
    )
    expected = [
        ("EARLY_STOPPED", "assessor"),
        ("EARLY_STOPPED", "time limit of 8 s"),
        ("FAILED", "SIGKILL"),
        ("FAILED", "SIGSEGV"),
        ("FAILED", "Exit code 1"),
        ("SUCCEEDED", "no final result"),
    ]
    trials = experiment.wait()
    for trial, (status, reason) in zip(trials, expected, strict=True):
        assert (trial.status, reason in trial.message) == (status, True), trial
    assert trials[4].message.endswith("ValueError: the layer is too wide")
    wait_for(lambda: len(spied(lab, "end")) == 6)
    assert sorted(spied(lab, "result")) == [[0, -5], [1, 4]]  # the stopped trials' last scores


def test_a_result_outlasts_the_time_limit_and_a_verdict_outlasts_a_stop(lab):
    script = """
        import os, pathlib, signal, time, nni

        checkpoints = pathlib.Path(os.environ["NNI_OUTPUT_DIR"], "checkpoints")
        checkpoints.mkdir()
        (checkpoints / ".trialyard").touch()
        x = nni.get_next_parameter()["x"]
        if x == 0:
            nni.report_final_result(1)
        else:
            if x == 2:
                signal.signal(signal.SIGINT, lambda *_: pathlib.Path("signalled").touch())
            nni.report_intermediate_result(-1)
        time.sleep(600)
    """
    lab.write("spy.py", SPY)
    settings = {"tuner": SPY_TUNER, "assessor": SPY_ASSESSOR, "maxTrialDuration": "8s"}
    experiment = lab.create(script, maxTrialNumber=3, **settings)
    wait_for((lab.folder / "signalled").exists)
    experiment.stop()

    trials = experiment.trials()
    assert [trial.status for trial in trials] == ["SUCCEEDED", "EARLY_STOPPED", "EARLY_STOPPED"]
    assert [(trial.folder / "checkpoints").exists() for trial in trials[:2]] == [True, False]


SCORES = """
    import nni

    scores = [0.5, float("nan"), {"default": 0.2, "loss": 3}, float("inf"), 1, -float("inf")]
    nni.report_final_result(scores[nni.get_next_parameter()["x"]])
"""


@pytest.mark.parametrize(
    ("mode", "ranking", "worst"),
    [("maximize", [4, 0, 2], -math.inf), ("minimize", [2, 0, 4], math.inf)],
)
def test_a_diverged_score_is_the_worst_in_either_direction(lab, mode, ranking, worst):
    lab.write("spy.py", SPY)
    tuner = {**SPY_TUNER, "classArgs": {"optimize_mode": mode}}
    trials = lab.create(SCORES, tuner=tuner, maxTrialNumber=6).wait()

    def listed(end):
        rows = json.loads(lab.run("nnictl", "trial", "ls", end, 3).stdout)
        return [row["sequenceId"] for row in rows]

    assert listed("--head") == ranking
    assert sorted(listed("--tail")) == [1, 3, 5]
    assert ["Diverged" in trial.message for trial in trials] == [False, True] * 3
    assert [value for _, value in spied(lab, "result")[1::2]] == [worst] * 3


def test_medianstop_follows_the_tuners_direction_and_diverged_trials_do_not_disable_it(lab):
    script = """
        import time, nni

        nni.get_next_parameter()
        score = [float("nan"), float("nan"), 5, 1, 9][nni.get_sequence_id()]
        nni.report_intermediate_result(score)
        time.sleep(20 if score == 9 else 0.3)
        nni.report_final_result(score)
    """
    tuner = {"name": "GridSearch", "classArgs": {"optimize_mode": "minimize"}}
    settings = {"tuner": tuner, "assessor": {"name": "Medianstop"}, "maxTrialNumber": 5}
    trials = lab.create(script, {"x": choice(*range(5))}, **settings).wait()
    assert [trial.status for trial in trials[2:]] == ["SUCCEEDED", "SUCCEEDED", "EARLY_STOPPED"]


def test_tensors_are_numbers_and_other_metrics_fail_their_trial_at_the_call(lab):
    script = """
        import numpy, torch, nni

        nni.get_next_parameter()
        metrics = [
            torch.tensor(0.5, requires_grad=True),
            numpy.array([[0.25]]),
            {"default": numpy.float32(0.75), "per_class": torch.tensor([1, 2])},
            None,
            "0.5",
            {"accuracy": 0.5},
            torch.zeros(2),
        ]
        nni.report_final_result(metrics[nni.get_sequence_id()])
    """
    space = {"x": choice(*range(7))}
    tuner = {"name": "TPE", "classArgs": {"optimize_mode": "maximize"}}
    trials = lab.create(script, space, tuner=tuner, maxTrialNumber=7).wait()

    assert [t.final for t in trials[:3]] == [0.5, 0.25, {"default": 0.75, "per_class": [1, 2]}]
    for trial in trials[3:]:
        assert (trial.status, trial.finals) == ("FAILED", [])
        assert "a metric must be a number" in trial.message
