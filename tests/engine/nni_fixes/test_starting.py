"""Starting needs no active environment, no idle machine and no luck with proxies."""

import json
import os
import sys

import pytest

from harness import Experiment, free_port, wait_for
from spies import ECHO, SPY, SPY_TUNER, before_the_manager
from trialyard.core.process import usable_cores

pytestmark = pytest.mark.slow


def test_trials_use_nnictls_python_divide_the_cores_and_bypass_a_proxy(lab):
    script = """
        import os, sys, nni

        nni.report_final_result({"default": 0, "python": sys.prefix, **os.environ})
    """
    lab.env.pop("OMP_NUM_THREADS")
    nobody = f"http://127.0.0.1:{free_port()}"
    lab.env.update(http_proxy=nobody, HTTP_PROXY=nobody, no_proxy="", NO_PROXY="")
    experiment = lab.create(script, trialCommand="python trial.py", trialConcurrency=2)
    seen = experiment.wait()[0].final
    assert "Warning" not in experiment.output
    assert seen["python"] == sys.prefix
    assert 1 <= (cores := usable_cores()) <= len(os.sched_getaffinity(0))
    assert seen["OMP_NUM_THREADS"] == str(max(1, cores // 2))


def test_a_slow_manager_and_a_slow_tuner_are_waited_for(lab):
    before_the_manager(lab, "time.sleep(4)")
    lab.write("spy.py", "    import time; time.sleep(11)" + SPY)
    assert lab.create(ECHO, tuner=SPY_TUNER, maxTrialNumber=1).wait()[0].final == 0


def test_the_python_api_runs_an_experiment_and_refuses_a_broken_one(lab):
    lab.write("trial.py", ECHO)
    launch = """
        import json, sys
        from nni.experiment import Experiment

        experiment = Experiment("local")
        experiment.config.trial_command = "python trial.py"
        experiment.config.trial_concurrency = 1
        experiment.config.search_space = {"x": {"_type": sys.argv[1], "_value": (3, 4)}}
        experiment.config.tuner.name = "GridSearch"
        assert experiment.run(int(sys.argv[2]))
        try:
            experiment.update_search_space({"x": {"_type": "uniform", "_value": [2, 1]}})
        except ValueError as error:
            print(json.dumps([[r.value for r in experiment.export_data()], str(error)]))
    """
    lab.write("launch.py", launch)
    refused = lab.run("python", "launch.py", "choise", free_port(), check=False)
    assert refused.returncode == 2
    assert refused.stderr.splitlines() == [
        "error: experiment.config: x: unknown _type 'choise'; did you mean 'choice'?"
    ]
    output = lab.run("python", "launch.py", "choice", free_port()).stdout
    scores, error = json.loads(next(line for line in output.splitlines() if line[:2] == "[["))
    assert scores == [3, 4]
    assert "low is above high" in error
    wait_for(lambda: not lab.processes())


def test_a_version_1_config_with_a_bom_and_crlf_runs_from_a_path_with_spaces(lab):
    lab.write("mes données/trial.py", ECHO)
    lab.write("mes données/space.json", '{"x": {"_type": "quniform", "_value": [16, 32, 16]}}')
    config = lab.folder / "mes données/old.yml"
    lines = [
        "authorName: default",
        "trainingServicePlatform: local",
        "trialConcurrency: 1",
        "maxTrialNum: 2",
        "searchSpacePath: space.json",
        "useAnnotation: no",
        "tuner: {builtinTunerName: GridSearch}",
        "trial: {command: python trial.py, codeDir: .}",
    ]
    config.write_bytes("\r\n".join(lines).encode("utf-8-sig"))
    assert sorted(repr(trial.final) for trial in lab.start(config).wait()) == ["16", "32"]


def test_experiments_that_start_together_are_all_listed(lab):
    config = lab.config(ECHO)
    ports = [free_port() for _ in range(3)]
    for process in [lab.spawn("nnictl", "create", "-c", config, "-p", port) for port in ports]:
        process.communicate()
    assert [Experiment(lab, port).wait()[0].final for port in ports] == [1, 1, 1]
