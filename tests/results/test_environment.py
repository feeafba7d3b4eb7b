"""A resume gives trials the search's variables, and no secret is stored for that."""

import json
import os
from pathlib import Path

import pytest
import requests

from harness import choice, free_port, wait_for
from tests.results.stored import Stored
from tests.ui.pages import start_ui
from trialyard.core.errors import InputError, TrialyardError
from trialyard.results.experiment import open_experiment
from trialyard.results.provenance import ENVIRONMENT_FILE, record_environment, restore_environment

VERSION_1 = Path(__file__).with_name("environment-v1.json").read_text()
SECRETS = {
    "HF_TOKEN": "made-up",
    "PGPASSWORD": "made-up",
    "AWS_SECRET_ACCESS_KEY": "made-up",
    "SERVICE_CREDS": "made-up",
    "DATABASE_URL": "postgres://me:made-up@host/db",
    "EXTRA_ARGS": "--token made-up",
    "SLACK_WEBHOOK": "https://host.example/made-up",
    "INNOCENT": "made-up-4f9a1c77e02b5d38a6",
    "TRIALYARD_TOKEN": "made-up",
    "https_proxy": "http://made-up@host",
}


@pytest.fixture
def shell(monkeypatch):
    return lambda **variables: monkeypatch.setattr(os, "environ", variables)


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "train.py").write_text("os.environ['SPLIT_KEY']")
    config = {"trialCommand": "python train.py", "trialCodeDirectory": str(tmp_path)}
    return Stored(tmp_path / "one", **config).save()


def test_no_secret_is_stored(folder, shell):
    plain = {"MAX_TOKENS": "512", "TOKENIZERS_PARALLELISM": "false", "DATA": "/data/v2", "E": ""}
    shell(**SECRETS, **plain)
    record_environment(folder)
    assert "made-up" not in (folder / ENVIRONMENT_FILE).read_text()
    assert json.loads((folder / ENVIRONMENT_FILE).read_text())["values"] == plain
    assert restore_environment(folder) == SECRETS | plain


def test_version_1_is_written_and_restored(folder, shell, capsys):
    shell(SUBSET="small", CUDA_VISIBLE_DEVICES="1", HF_TOKEN="old", SPLIT_KEY="a", SSH_TTY="1")
    record_environment(folder)
    assert json.loads((folder / ENVIRONMENT_FILE).read_text()) == json.loads(VERSION_1)

    present = {"SPLIT_KEY": "a", "SSH_TTY": "2", "NEW_TOKEN": "new"}
    shell(**present, SUBSET="all", EPOCHS="1")
    assert restore_environment(folder) == present | {"SUBSET": "small", "CUDA_VISIBLE_DEVICES": "1"}
    said = capsys.readouterr().err
    assert "trials get CUDA_VISIBLE_DEVICES, EPOCHS, SUBSET as at the search's start" in said
    assert "not stored: HF_TOKEN\n" in said

    shell(
        **(same := {"SPLIT_KEY": "a", "SUBSET": "small", "HF_TOKEN": "new"}),
        CUDA_VISIBLE_DEVICES="",
    )
    assert restore_environment(folder) == same | {"CUDA_VISIBLE_DEVICES": ""}
    assert capsys.readouterr().err == ""


@pytest.mark.parametrize("variables", [{}, {"SPLIT_KEY": "b"}])
def test_what_the_code_uses_and_cannot_be_restored_is_refused(folder, shell, variables):
    (folder / ENVIRONMENT_FILE).write_text(VERSION_1)
    shell(**variables)
    with pytest.raises(InputError, match="code uses SPLIT_KEY, which is unset or has another"):
        restore_environment(folder)


def test_a_missing_record_is_begun_and_a_damaged_one_is_named(folder, shell):
    shell(SUBSET="small")
    assert restore_environment(folder) == {"SUBSET": "small"}
    shell()
    assert restore_environment(folder) == {"SUBSET": "small"}
    for text in ("", "[]", VERSION_1.replace('"1"', "1")):
        (folder / ENVIRONMENT_FILE).write_text(text)
        with pytest.raises(InputError, match="is damaged"):
            restore_environment(folder)
    (folder / ENVIRONMENT_FILE).write_text('{"version": 2}')
    with pytest.raises(TrialyardError, match="upgrade trialyard"):
        restore_environment(folder)


def test_scores_stay_comparable_from_another_shell_and_from_the_page(lab):
    script = """
        import os, nni
        nni.get_next_parameter()
        nni.report_final_result(int(os.getenv("SCALE", 1)) + int(os.getenv("BONUS", 0)))
    """
    config = lab.config(script, {"x": choice(1, 2, 3)}, maxTrialNumber=1)
    lab.run("trialyard", "run", config, "--port", free_port(), env=lab.env | {"SCALE": "7"})
    lab.env["BONUS"] = "100"
    resumed = lab.run("trialyard", "resume", "--more", 1, "--port", free_port())
    assert "trials get BONUS, SCALE as at" in resumed.stderr

    [id_] = lab.listed()
    api = f"{start_ui(lab)[1]}api/experiments/{id_}"
    answer = requests.post(f"{api}/resume", json={"more": "1", "time": "", "jobs": ""})
    assert "trials get BONUS, SCALE as at" in answer.json()["message"]
    wait_for(lambda: requests.get(api).json()["summary"].get("ended") == 3)
    trials = open_experiment(lab.home / "nni-experiments" / id_).trials
    assert [trial.score for trial in trials] == [7, 7, 7]
