"""The manager hands a plain `trialyard-exec` command to the warm server itself."""

import json

import psutil
import pytest

from harness import choice, wait_for
from spies import GATED, waiting_at_gate
from trialyard.core.files import DATABASE
from trialyard.results.experiment import open_experiment
from trialyard.results.provenance import repeat_command

DESCRIBING = """
    import json, os, sys, nni, psutil

    x = nni.get_next_parameter()["x"]
    manager = psutil.Process(int(os.environ["TRIALYARD_MANAGER_PID"]))
    commands = [" ".join(one.cmdline()) for one in manager.children()]
    clients = [one for one in commands if "trial.py" in one and "warm.server" not in one]
    os.write(1, json.dumps({
        "arguments": sys.argv[1:],
        "environment": dict(os.environ),
        "stdin": sys.stdin.read(),
        "supervisor": os.getppid(),
        "clients": len(clients),
        "descriptors": len(os.listdir("/proc/self/fd")),
    }).encode())
    nni.report_final_result(x)
"""


TELL_PARENT = "os.write(1, b'%d ' % os.getppid())"


def printed(trial):
    return json.loads((trial.folder / "trial.stdout").read_text())


def test_trials_need_no_client_and_share_a_supervisor(lab):
    command = """trialyard-exec trial.py 'two words é' "it's" --a=1,2"""
    trials = lab.create(DESCRIBING, {"x": choice(*range(6))}, trialCommand=command).wait()

    assert [trial.final for trial in trials] == list(range(6))
    for trial in trials:
        seen = printed(trial)
        assert seen["arguments"] == ["two words é", "it's", "--a=1,2"]
        assert (seen["clients"], seen["stdin"]) == (0, "")
        assert seen["environment"]["NNI_TRIAL_JOB_ID"] == trial.id
        assert seen["environment"]["NNI_OUTPUT_DIR"] == str(trial.folder)
    *_, before_last, last = map(printed, trials)  # the first may still teach it an import
    assert (last["supervisor"], last["descriptors"]) == (
        before_last["supervisor"],
        before_last["descriptors"],
    )


@pytest.mark.parametrize("word", ["$NNI_TRIAL_SEQ_ID", '"$NNI_TRIAL_SEQ_ID"', "`ls runs | wc -l`"])
def test_what_a_shell_expands_is_expanded_for_each_trial(lab, word):
    (lab.folder / "runs").mkdir()
    script = DESCRIBING + "    open(f'runs/{x}', 'w').close()\n"
    command = f"trialyard-exec trial.py {word}"
    trials = lab.create(script, {"x": choice(0, 1, 2)}, trialCommand=command).wait()
    assert [printed(trial)["arguments"] for trial in trials] == [["0"], ["1"], ["2"]]


def test_an_edit_reaches_a_supervisor_that_has_run_trials(lab):
    experiment = lab.create(GATED, {"x": choice(0, 1, 2, 3)})
    wait_for(lambda: waiting_at_gate(experiment))
    script = """
        import sys, nni

        def later():
            nni.report_final_result(nni.get_next_parameter()["x"] + 10 * was_loaded)

        was_loaded = "wave" in sys.modules
        import wave
        later()
    """
    lab.write("trial.py", script)
    lab.write("go", "")
    assert [trial.final for trial in experiment.wait()] == [0, 1, 2, 13]


def test_a_trial_whose_supervisor_is_killed_runs_again(lab):
    script = GATED.replace("import os, time, nni", "import os, time, nni\n    " + TELL_PARENT)
    experiment = lab.create(script, {"x": choice(2, 3)})
    wait_for(lambda: waiting_at_gate(experiment))
    log = experiment.trials()[0].folder / "trial.stdout"
    psutil.Process(int(log.read_text().split()[0])).kill()
    wait_for(lambda: log.read_text().count("started") == 2)
    lab.write("go", "")
    assert [trial.final for trial in experiment.wait()] == [2, 3]


def test_a_report_returns_only_once_it_is_stored(lab):
    script = f"""
        import os, pathlib, sqlite3, nni

        nni.get_next_parameter()
        path = pathlib.Path(os.environ["NNI_OUTPUT_DIR"]).parents[3] / "{DATABASE}"
        database, missing = sqlite3.connect(path, timeout=60), 0
        for count in range(1, 201):
            nni.report_intermediate_result(count)
            missing += count - database.execute("select count(*) from MetricData").fetchall()[0][0]
        nni.report_final_result(missing)
    """
    assert [trial.final for trial in lab.create(script).wait()] == [0]


def test_the_repeat_command_has_the_threads_from_before_the_concurrency_changed(lab):
    lab.env.pop("OMP_NUM_THREADS", None)
    script = GATED + "    os.write(1, os.environb[b'OMP_NUM_THREADS'])\n"
    experiment = lab.create(script, {"x": choice(0, 2, 1)})
    wait_for(lambda: waiting_at_gate(experiment))
    lab.run("nnictl", "update", "concurrency", experiment.id, "--value", 64)
    lab.write("go", "")
    experiment.wait()

    stored = open_experiment(experiment.folder)
    had = [(trial.folder / "trial.stdout").read_text().split()[-1] for trial in stored.trials]
    assert had[-1] == "1"
    for trial, threads in zip(stored.trials, had, strict=True):
        assert f"OMP_NUM_THREADS={threads} " in repeat_command(stored, trial, cores=1000)
