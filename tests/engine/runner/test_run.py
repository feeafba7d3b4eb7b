"""`trialyard run` on real searches, and the other commands on what it leaves."""

import contextlib
import json
import os
import pty
import re
import signal
import socket
import subprocess
import time

import psutil
import pytest

from harness import Lab, choice, free_port, wait_for
from tests.results.stored import START, Stored
from trialyard.engine.runner.progress import Progress
from trialyard.models.bundles.manifest import read_manifest
from trialyard.results.experiment import open_experiment
from trialyard.results.provenance import read_starts, repeat_command

WORD = 'it\'s "$HOME" `id` é'
MIXED = """
    import nni
    given = nni.get_next_parameter()
    x = given["x"]
    if x == 3:
        raise ValueError("three is [bold]unlucky\\x1b[2J")
    score = float("nan") if x == 4 else (x - 2) ** 2 + len(given["word"]) + nni.get_sequence_id()/8
    nni.report_intermediate_result(score + 1)
    nni.report_final_result(score)
"""
# The second trial runs for as long as the file `go` is missing.
STALLING = """
    import nni, pathlib, time
    x = nni.get_next_parameter()["x"]
    while x == 2 and not pathlib.Path("go").exists():
        pathlib.Path("waiting").touch()
        time.sleep(0.05)
    nni.report_final_result(x)
"""


def results(lab, *exp):
    return json.loads(lab.run("trialyard", "results", *exp, "--format", "json").stdout)


@pytest.fixture(scope="module")
def search(tmp_path_factory):
    with contextlib.closing(Lab(tmp_path_factory.mktemp("run") / "it's here")) as lab:
        config = lab.config(
            MIXED,
            {"x": choice(1, 2, 3, 4), "word": choice(WORD)},
            tuner={"name": "GridSearch", "classArgs": {"optimize_mode": "minimize"}},
            experimentWorkingDirectory=str(lab.folder / "work"),
        )
        with contextlib.ExitStack() as held:
            with contextlib.suppress(OSError):  # busy either way
                held.enter_context(socket.create_server(("127.0.0.1", 8080)))
            output = lab.run("trialyard", "run", config).stdout
        left = lab.processes()
        [id_] = lab.listed()
        yield lab, open_experiment(lab.folder / "work" / id_), output, left


def test_a_run_shows_its_progress_and_ends_with_the_best_trial(search):
    lab, experiment, output, left = search
    score = len(WORD) + 1 / 8

    assert left == []
    assert f"Web UI: http://127.0.0.1:{lab.listed()[experiment.id]['port']}\n" in output
    assert re.search(r"trial 2 failed: ValueError: three is \[bold]unlucky\\x1b\[2J \|", output)
    assert re.search(rf"3/4 trials done, best {score} \(trial 1\), about .* left", output)
    assert f"Best: trial 1 ({experiment.best().id}), score {score}\n  x=2" in output
    assert f"trialyard report {experiment.id} -o report.html" in output
    assert "\x1b" not in output
    endings = [(row["parameters"]["x"], row["status"]) for row in results(lab)]
    assert endings == [(2, "SUCCEEDED"), (1, "SUCCEEDED"), (4, "DIVERGED"), (3, "FAILED")]


def test_progress_tells_of_each_trial_once(search):
    progress = Progress(search[1].folder, deadline=time.time())

    assert [trial.number for trial in progress.news()] == [0, 1, 2, 3]
    assert list(progress.news()) == []
    assert progress.seconds_left() == 0


def test_a_slow_start_does_not_stretch_the_time_left(tmp_path, monkeypatch):
    stored = Stored(tmp_path, maxTrialNumber=10)
    for number, end in enumerate([60, 62, 64]):
        stored.start(0, f"t{number}", number, {})
        stored.event(end, f"t{number}", "SUCCEEDED")
    monkeypatch.setattr(time, "time", lambda: START / 1000)
    progress = Progress(stored.save(), deadline=None)
    monkeypatch.setattr(time, "time", lambda: START / 1000 + 64)

    assert len(list(progress.news())) == 3
    assert progress.seconds_left() == 7 * 2


@pytest.mark.parametrize("before", ["", "cd . && "])
def test_the_repeat_command_gives_the_best_score_again(search, before):
    lab, experiment, *_ = search
    experiment = open_experiment(experiment.folder)
    experiment.config["trialCommand"] = before + experiment.config["trialCommand"]
    [start] = read_starts(experiment.folder)
    command = repeat_command(experiment, experiment.best(), start["cores"])

    env = lab.env | {"PATH": f"{lab.programs}:{os.defpath}"}
    output = subprocess.check_output(["sh", "-c", command], cwd="/", env=env, text=True)

    assert f"Final result: {experiment.best().score}" in output
    assert start["versions"]["nni"] == "3.0"


def test_ctrl_c_on_a_terminal_stops_the_search_and_says_how_to_resume(lab):
    config = lab.config(STALLING, {"x": choice(1, 2)})
    screen, terminal = pty.openpty()
    lab.env |= {"TERM": "xterm", "COLUMNS": "100"}
    run = lab.spawn("trialyard", "run", config, "--port", free_port(), stdout=terminal)
    os.close(terminal)
    shown = b""
    while b"1/2 trials done, best 1 (trial 0)" not in shown:
        shown += os.read(screen, 4096)
    wait_for((lab.folder / "waiting").exists)
    wait_for(lambda: [row["status"] for row in results(lab)] == ["SUCCEEDED", "RUNNING"])

    run.send_signal(signal.SIGINT)
    with contextlib.suppress(OSError), open(screen, "rb", buffering=0) as rest:
        while more := rest.read(4096):
            shown += more

    assert (run.communicate()[1], run.returncode, lab.processes()) == ("", 130, [])
    assert b"\x1b[?25h" in shown  # the cursor is back
    assert [row["status"] for row in results(lab)] == ["SUCCEEDED", "INTERRUPTED"]
    lab.write("go", "")
    lab.run(*re.search(r"trialyard resume .*", shown.decode())[0].split())
    assert [row["score"] for row in results(lab)] == [2, 1]


def test_sigterm_during_the_start_leaves_no_process(lab):
    run = lab.spawn("trialyard", "run", lab.config(STALLING), "--port", free_port())
    wait_for(lambda: list(lab.home.glob("nni-experiments/*/log")))
    run.terminate()
    output, errors = run.communicate(timeout=60)

    assert (errors, run.returncode, lab.processes()) == ("", 143, [])
    assert "trialyard resume" in output


def test_a_closed_terminal_stops_the_search(lab):
    config = lab.config(STALLING, {"x": choice(2)})
    screen, terminal = pty.openpty()
    lab.env["TERM"] = "xterm"
    streams = {"stdout": terminal, "stderr": terminal}
    run = lab.spawn("trialyard", "run", config, "--port", free_port(), **streams)
    os.close(terminal)
    while not (lab.folder / "waiting").exists():
        os.read(screen, 4096)
    os.close(screen)  # from here on each write fails
    run.send_signal(signal.SIGHUP)

    assert (run.wait(60), lab.processes()) == (129, [])
    assert [row["status"] for row in results(lab)] == ["INTERRUPTED"]


def test_a_search_outlives_the_reader_of_its_output(lab):
    config = lab.config(STALLING, {"x": choice(2, 3)})
    run = lab.spawn("trialyard", "run", config, "--port", free_port())
    assert "Web UI" in run.stdout.readline()
    run.stdout.close()
    lab.write("go", "")

    assert (run.communicate(timeout=60)[1], run.returncode) == ("", 0)
    assert [row["score"] for row in results(lab)] == [3, 2]


def test_a_live_search_exports_its_best_so_far_and_ends_at_nnictl_stop(lab):
    saves = "import torch, trialyard; trialyard.save_model(torch.nn.Linear(x, 1))"
    script = STALLING.replace("nni.report_final", f"{saves}\n    nni.report_final")
    config = lab.config(script, {"x": choice(3, 2)})
    run = lab.spawn("trialyard", "run", config, "--port", free_port())
    wait_for((lab.folder / "waiting").exists)

    wrote = lab.run("trialyard", "export", "-o", "model").stdout.splitlines()[0]
    assert wrote.startswith("Wrote trial 0 of")
    assert set(wrote.partition(": ")[2].split(", ")) == set(os.listdir(lab.folder / "model"))
    assert read_manifest(lab.folder / "model").parameters == {"x": 3}
    assert [row["status"] for row in results(lab)] == ["SUCCEEDED", "RUNNING"]

    lab.run("nnictl", "stop")
    output, errors = run.communicate(timeout=60)
    assert (errors, run.returncode, lab.processes()) == ("", 1, [])
    assert re.search(r"trialyard export .*\n\nStopped.*\n  trialyard resume", output)


def test_a_killed_manager_fails_the_run(lab):
    config = lab.config(STALLING, {"x": choice(2)})
    run = lab.spawn("trialyard", "run", config, "--port", free_port())
    wait_for((lab.folder / "waiting").exists)
    [manager] = psutil.Process(run.pid).children()
    manager.kill()
    errors = run.communicate(timeout=60)[1]

    assert (run.returncode, lab.processes()) == (1, [])
    assert re.search(r"manager died.*\n  trialyard resume", errors)
    assert [row["status"] for row in results(lab)] == ["INTERRUPTED"]


def test_a_deadline_ends_the_search(lab):
    lab.config(STALLING, {"x": choice(2)})
    program = f"""
        import pathlib, time
        from trialyard.engine.runner.search import run_search
        run_search(pathlib.Path("config.yml"), port={free_port()}, deadline=time.time() + 1)
    """
    lab.run("python", lab.write("search.py", program), timeout=60)

    assert lab.processes() == []
    assert [entry["status"] for entry in lab.listed().values()] == ["STOPPED"]


@pytest.mark.parametrize(
    ("script", "cause"),
    [
        ("raise SystemExit('no data')", "no data"),
        ("import nni; nni.report_final_result(float('inf'))", "1 diverged"),
    ],
)
def test_a_search_with_no_best_trial_fails_and_says_why(lab, script, cause):
    run = lab.run("trialyard", "run", lab.config(script), "--port", free_port(), check=False)

    assert (run.returncode, lab.processes()) == (1, [])
    assert cause in run.stderr
    assert "Traceback" not in run.stderr
    assert cause in lab.run("trialyard", "results").stderr


def test_a_port_that_was_asked_for_is_not_replaced(lab):
    with socket.create_server(("127.0.0.1", 0)) as held:
        port = held.getsockname()[1]
        run = lab.run("trialyard", "run", lab.config(), "--port", port, check=False)

    assert run.returncode == 2
    assert f"port {port} is in use" in run.stderr
