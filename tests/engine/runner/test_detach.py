"""A detached search outlives its terminal, and `attach` follows any search to its end."""

import os
import pty
import shutil
import signal
from pathlib import Path

import pytest
import requests

from harness import choice, free_port, wait_for
from tests.results.stored import Stored
from trialyard.engine.runner.detached import LOG, RECORD

GATED = """
    import os, time, nni
    x = nni.get_next_parameter()["x"]
    while not os.path.exists("go"):
        time.sleep(0.05)
    nni.report_final_result(x)
"""
SPACE = {"x": choice(1, 2)}


def only_folder(lab):
    [id_] = lab.listed()
    return lab.home / "nni-experiments" / id_


def attached(lab):
    process = lab.spawn("trialyard", "attach")
    assert process.stdout.readline().startswith("Following ")
    return process


def test_a_search_outlives_its_terminal_and_whoever_follows_it(lab):
    terminal, end = pty.openpty()
    command = ["run", lab.config(GATED, SPACE), "--detach", "--port", free_port()]
    ends = {"stdin": end, "stdout": end, "stderr": end}
    run = lab.spawn("trialyard", *command, preexec_fn=lambda: os.login_tty(0), **ends)
    assert run.wait(120) == 0
    assert f"trialyard attach {only_folder(lab).name}" in os.read(terminal, 10_000).decode()
    os.close(terminal), os.close(end)

    (first := attached(lab)).send_signal(signal.SIGINT)
    assert f"nnictl stop {only_folder(lab).name}" in first.communicate(timeout=120)[0]
    assert first.returncode == 130
    second = attached(lab)
    lab.write("go", "")
    shown = second.communicate(timeout=120)[0]

    assert (second.returncode, lab.processes()) == (0, [])
    for text in (shown, (only_folder(lab) / LOG).read_text()):
        assert text.count("trial 1 succeeded: 2") == text.count("Best: trial 1") == 1
    assert "Best: trial 1" in lab.run("trialyard", "attach").stdout


def test_attach_tells_of_a_stop_and_of_a_kill(lab):
    lab.run("trialyard", "run", lab.config(GATED, SPACE), "--detach", "--port", free_port())
    following, id_ = attached(lab), only_folder(lab).name
    lab.run("nnictl", "stop", id_)
    assert f"trialyard resume {id_}" in following.communicate(timeout=120)[0]
    assert following.returncode == 1

    lab.run("trialyard", "resume", "--detach", "--port", free_port())
    following = attached(lab)
    [command] = lab.processes("resume --detach")
    command.kill()
    assert "the command was cut off" in following.communicate(timeout=120)[1]
    assert following.returncode == 1


def test_attach_ends_with_a_search_whose_manager_stays_up(lab):
    lab.create(GATED, SPACE)
    following = attached(lab)
    lab.write("go", "")
    assert "Best: trial 1" in following.communicate(timeout=120)[0]
    assert following.returncode == 0


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("run missing.yml --detach", "missing.yml"),
        ("sweep --detach --maximize acc -- python missing.py uniform(0,1)", "missing.py"),
        ("tune missing.csv -o model --detach", "missing.csv"),
        ("attach missing", "unknown experiment"),
    ],
)
def test_bad_input_is_refused_in_the_foreground(lab, command, message):
    refused = lab.run("trialyard", *command.split(), check=False)
    assert (refused.returncode, refused.stderr.count("error: "), lab.processes()) == (2, 1, [])
    assert message in refused.stderr


def test_a_detached_sweeps_log_holds_no_secret(lab):
    lab.write("train.py", "print('acc', 0.5)")
    command = ["python", "train.py", "--token", "made-up", "--x", "choice(1)"]
    flags = ["--detach", "--maximize", "acc", "--trials", 1, "--port", free_port()]
    lab.run("trialyard", "sweep", *flags, "--", *command)
    assert "python train.py --token '***' --x 1" in lab.run("trialyard", "attach").stdout
    logs = list((only_folder(lab) / "log").iterdir())
    assert only_folder(lab) / LOG in logs
    assert not [file for file in logs if "made-up" in file.read_text()]


def test_a_token_is_printed_into_no_log(lab):
    lab.env["TRIALYARD_HOST"], log = "127.0.0.1", lab.folder / "nohup.out"
    with log.open("w") as output:
        lab.spawn("trialyard", "ui", "--port", free_port(), stdout=output)
    _, address, *_, file = wait_for(
        lambda: log.read_text().endswith("\n") and log.read_text()
    ).split()
    token = (file := Path(file.rstrip(")"))).read_text()

    assert (token in log.read_text(), file.stat().st_mode & 0o077) == (False, 0)
    assert [requests.get(address, query).status_code for query in ({}, {"token": token})] == [
        401,
        200,
    ]


def test_a_record_of_version_1_is_read(lab):
    folder = Stored(lab.folder / "one").save()
    lab.write(folder / LOG, "before\nafter\n")
    shutil.copy(Path(__file__).with_name("detached-v1.json"), folder / RECORD)
    ended = lab.run("trialyard", "attach", folder, check=False)
    assert (ended.returncode, ended.stdout) == (3, "after\n")


@pytest.mark.slow
def test_a_detached_tune_writes_its_model(lab):
    flags = ["-o", "model", "--budget", "25s", "--detach", "--port", free_port()]
    assert "goes on in the background" in lab.run("trialyard", "tune", "diabetes", *flags).stdout
    assert "Wrote the model to model" in lab.run("trialyard", "attach").stdout
    assert (lab.folder / "model/manifest.json").exists()
