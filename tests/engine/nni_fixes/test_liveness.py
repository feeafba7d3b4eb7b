"""An experiment ends, with a reason, and leaves nothing behind."""

import contextlib
import sqlite3

import psutil
import pytest

from harness import choice, free_port, wait_for
from spies import ECHO, GATED, SPY, SPY_ASSESSOR, SPY_TUNER, waiting_at_gate

pytestmark = pytest.mark.slow


@pytest.mark.parametrize(
    "line",
    [
        "            pass",
        '            log("space", space)',
        '            return {"x": parameter_id}',
        '            log("result", parameters["x"], value)',
        '            log("assess", history)',
    ],
    ids=["constructor", "space", "generate", "result", "assessor"],
)
def test_an_exception_in_an_algorithm_ends_in_error_with_the_cause(lab, line):
    lab.write("spy.py", SPY.replace(line, '            raise KeyError("no such knob")'))
    experiment = lab.create(ECHO, tuner=SPY_TUNER, assessor=SPY_ASSESSOR)
    experiment.wait("ERROR")
    assert "no such knob" in experiment.get("check-status")["errors"][0]


TROUBLED = """
    import os, pathlib, signal, time
    from nni.algorithms.hpo.gridsearch_tuner import GridSearchTuner

    class Troubled(GridSearchTuner):
        def generate_parameters(self, parameter_id, **options):
            if parameter_id == 1 and not pathlib.Path(__file__).with_name("go").exists():
                while not pathlib.Path(__file__).with_name("now").exists():
                    time.sleep(0.02)
                {trouble}
            return super().generate_parameters(parameter_id, **options)
"""


def with_troubled_tuner(lab, trouble):
    """Its first trial waits at the gate, and then the tuner has its trouble."""
    lab.write("mine.py", TROUBLED.format(trouble=trouble))
    tuner = {"className": "mine.Troubled"}
    experiment = lab.create(GATED, {"x": choice(2, 3)}, tuner=tuner)
    wait_for(lambda: waiting_at_gate(experiment))
    lab.run("nnictl", "update", "concurrency", "--value", 2)
    lab.write("now", "")
    return experiment


def test_trials_in_flight_are_stored_after_the_tuner_has_ended(lab):
    experiment = with_troubled_tuner(lab, "raise SystemExit('no licence')")
    experiment.wait("ERROR")
    assert "no licence" in experiment.get("check-status")["errors"][0]
    lab.write("go", "")
    wait_for(lambda: [trial.status for trial in experiment.trials()] == ["SUCCEEDED"])


@pytest.mark.parametrize("trouble", ["os.kill(os.getpid(), signal.SIGSEGV)", "time.sleep(600)"])
def test_a_tuner_that_crashes_or_hangs_leaves_a_search_that_resumes(lab, trouble):
    experiment = with_troubled_tuner(lab, trouble)
    if "sleep" in trouble:
        experiment.stop()
    wait_for(lambda: not lab.processes())
    lab.write("go", "")
    experiment.resume()
    assert [trial.final for trial in experiment.wait()] == [2, 3]


@pytest.mark.parametrize(("budget", "run"), [(3, 3), (500, 10)])
def test_a_search_that_only_fails_stops_shows_the_error_and_exits_1(lab, budget, run):
    config = lab.config("import trch", {"x": choice(*range(500))}, maxTrialNumber=budget)
    result = lab.run("nnictl", "create", "-c", config, "-p", free_port(), "-f", check=False)
    assert result.returncode == 1
    assert f"No trial succeeded and {run} failed" in result.stdout
    assert "No module named 'trch'" in result.stdout
    wait_for(lambda: not lab.processes())


@pytest.mark.parametrize("launcher", ["python", "trialyard-exec"])
def test_a_trials_children_end_with_it_and_only_a_running_trial_can_be_canceled(lab, launcher):
    script = """
        import subprocess, time, nni

        child = subprocess.Popen(["sleep", "600"], stdout=subprocess.DEVNULL)
        nni.report_intermediate_result(child.pid)
        time.sleep(600 * nni.get_next_parameter()["x"])
    """
    space = {"x": choice(0, 1, 2)}
    experiment = lab.create(script, space, trialCommand=f"{launcher} trial.py | cat")

    def child_of(number):
        return wait_for(lambda: [t.curve[0] for t in experiment.trials()[number:] if t.curve])[0]

    def has_ended(pid):
        return pid not in [process.pid for process in lab.processes()]

    wait_for(lambda: has_ended(child_of(0)))  # its trial exited
    assert not has_ended(child_of(1))
    finished, running = experiment.trials()
    assert lab.run("nnictl", "trial", "kill", "-T", finished.id, check=False).returncode == 1
    lab.run("nnictl", "trial", "kill", "-T", running.id)
    wait_for(lambda: has_ended(child_of(1)))
    child_of(2)
    assert [trial.status for trial in experiment.trials()[:2]] == ["SUCCEEDED", "USER_CANCELED"]
    experiment.stop()
    wait_for(lambda: not lab.processes())


def test_descriptors_stay_flat(lab):
    lab.write("spy.py", SPY)
    experiment = lab.create(trialCommand="true", tuner=SPY_TUNER, maxTrialNumber=5)
    experiment.wait()
    before = experiment.manager.num_fds()
    lab.run("nnictl", "update", "trialnum", "--value", 105)
    assert len(experiment.wait()) == 105
    assert experiment.manager.num_fds() <= before + 4  # this test's own connections


def test_a_finished_search_goes_on_when_it_is_given_more_to_do(lab):
    experiment = lab.create(ECHO, {"x": choice(0, 1, 2, 3)}, maxTrialNumber=2, trialConcurrency=2)

    def scores():
        return sorted(trial.final for trial in experiment.wait())

    assert scores() == [0, 1]
    refused = lab.run("nnictl", "update", "trialnum", "--value", 1, check=False)
    assert (refused.returncode, "must be at least 2, since" in refused.stderr) == (2, True)
    lab.run("nnictl", "update", "trialnum", "--value", 50)
    assert scores() == [0, 1, 2, 3]  # and is done, though the budget is not used up
    space = lab.write("more.yml", "x: {_type: choice, _value: [1e1, 3]}")
    lab.run("nnictl", "update", "searchspace", "--filename", space)
    assert scores() == [0, 1, 2, 3, 10]
    experiment.request("POST", "trial-jobs", json={"x": 77}).raise_for_status()
    assert scores() == [0, 1, 2, 3, 10, 77]


def test_a_tuner_that_waits_for_each_result_gets_through_its_points(lab):
    tuner = """
        import nni
        from nni.algorithms.hpo.random_tuner import RandomTuner

        class OneAtATime(RandomTuner):
            given = scored = 0

            def generate_parameters(self, *_, **__):
                if self.given > self.scored or self.given == 6:
                    raise nni.NoMoreTrialError
                self.given += 1
                return {"x": self.given}

            def receive_trial_result(self, *_, **__):
                self.scored += 1
    """
    lab.write("mine.py", tuner)
    experiment = lab.create(ECHO, tuner={"className": "mine.OneAtATime"}, trialConcurrency=3)
    assert [trial.final for trial in experiment.wait()] == [1, 2, 3, 4, 5, 6]


def test_a_stop_lets_a_busy_tuner_answer_and_exit(lab):
    tuner = f"""
        import atexit, pathlib, time
        from nni.tuner import Tuner

        folder = pathlib.Path({str(lab.folder)!r})
        atexit.register((folder / "exited").touch)

        class Busy(Tuner):
            def update_search_space(self, space):
                pass

            def generate_parameters(self, parameter_id, **_):
                (folder / "thinking").touch()
                while not (folder / "go").exists():
                    time.sleep(0.05)
                return {{"x": 1}}
    """
    lab.write("mine.py", tuner)
    experiment = lab.create(ECHO, tuner={"className": "mine.Busy"})
    wait_for(lambda: (lab.folder / "thinking").exists())
    experiment.manager.terminate()
    wait_for(lambda: "STOPPING" in (experiment.folder / "log/nnimanager.log").read_text())
    lab.write("go", "")
    wait_for(lambda: not lab.processes())
    assert (lab.folder / "exited").exists()
    assert "Failed to send" not in (experiment.folder / "log/dispatcher.log").read_text()
    assert not experiment.trials()


def test_a_failed_search_stays_failed_until_it_is_mended_and_resumed(lab):
    experiment = lab.create("import trch", {"x": choice(0, 1, 2)}, maxTrialNumber=2)
    experiment.wait("ERROR")
    experiment.stop()
    experiment.resume()
    experiment.wait("ERROR")
    update = lab.run("nnictl", "update", "trialnum", "--value", 3, check=False)
    assert (update.returncode, "stop and resume" in update.stderr) == (1, True)
    lab.write("trial.py", ECHO)
    experiment.stop()
    experiment.resume()
    assert experiment.wait()[-1].final == 2


def test_the_time_limit_ends_a_search_and_can_be_raised(lab):
    lab.write("spy.py", SPY)
    experiment = lab.create(trialCommand="sleep 0.2", tuner=SPY_TUNER, maxExperimentDuration="1s")
    before = len(experiment.wait())
    lab.run("nnictl", "update", "duration", "--value", "1h")
    wait_for(lambda: len(experiment.trials()) > before)


def test_a_reader_that_holds_the_database_loses_no_result(lab):
    script = GATED + '    open("reported", "w")\n'
    experiment = lab.create(script, {"x": choice(2)}, maxTrialNumber=1)
    wait_for(lambda: waiting_at_gate(experiment))
    with contextlib.closing(sqlite3.connect(experiment.folder / "db/nni.sqlite")) as reader:
        reader.execute("begin")
        reader.execute("select * from MetricData").fetchall()
        lab.write("go", "")
        seconds = experiment.get("experiment")["execDuration"]
        wait_for(lambda: experiment.get("experiment")["execDuration"] > seconds + 2)
        assert not (lab.folder / "reported").exists()  # a crash would still lose it
    [trial] = experiment.wait()
    assert (trial.curve, trial.final) == ([2, 2.5], 2)


def test_a_strangers_process_with_the_managers_id_is_left_alone(lab):
    experiment = lab.create(ECHO, maxTrialNumber=1)
    experiment.wait()
    listing = lab.home / "nni-experiments/.experiment"
    manager = experiment.manager
    manager.kill()
    with lab.spawn("python", "-c", "input()", stdin=-1) as stranger:
        listing.write_text(listing.read_text().replace(f": {manager.pid},", f": {stranger.pid},"))
        experiment.stop()
        assert psutil.Process(stranger.pid).status() != psutil.STATUS_ZOMBIE
        assert lab.listed()[experiment.id]["status"] == "STOPPED"
