"""`trialyard ls` and `rm`, names, and how any command ends when it is cut short."""

import json
import os
import pty
import resource
import shutil
import signal
import subprocess
from datetime import datetime

import pytest

import trialyard
from harness import choice, free_port, wait_for
from spies import GATED, waiting_at_gate
from tests.results.stored import START, Stored
from trialyard.core.errors import InputError
from trialyard.core.files import FolderLock
from trialyard.engine.config.loading import load_config


@pytest.fixture
def home(lab, monkeypatch):
    """Experiments in every state, and a folder that is none."""
    monkeypatch.setenv("HOME", str(lab.home))
    home, listed = lab.home / "nni-experiments", {}

    def store(id_, name, *endings, parent=home, **config):
        stored = Stored(parent / id_, experimentName=name, **config)
        for number, status in enumerate(endings):
            score = number + 0.5 if status == "SUCCEEDED" else None
            stored.trial({"x": 1}, score, status=status).mkdir(parents=True)
        entry = {"id": id_, "experimentName": name, "logDir": str(parent), "status": "STOPPED"}
        listed[id_] = entry | {"startTime": 1000 * (len(listed) + 1)}
        return stored.save()

    store("full", "twin", "SUCCEEDED", "SUCCEEDED", "FAILED", maxTrialNumber=3)
    store("cut", "twin", "SUCCEEDED", "RUNNING", maxTrialNumber=3)
    store("bad", "\x1b[31m", "FAILED", maxTrialNumber=3)
    store("far", "away", "SUCCEEDED", parent=lab.folder / "elsewhere", maxExperimentDuration="1h")
    store("unlisted", "copied", "SUCCEEDED", maxTrialNumber=9)
    del listed["unlisted"]
    (store("torn", None) / "db/nni.sqlite").write_text("not a database")
    shutil.rmtree(store("gone", None))
    lab.write("home/nni-experiments/early/log/experiment.log", "")
    lab.write("home/nni-experiments/notes/todo.txt", "mine")
    (home / "_latest").symlink_to("cut")
    (home / ".experiment").write_text(json.dumps(listed))
    return home


def ls(lab):
    rows = json.loads(lab.run("trialyard", "ls", "--format", "json").stdout)
    return {row["id"]: row for row in rows}


def test_an_empty_list_shows_how_to_start(lab):
    assert "trialyard sweep" in lab.run("trialyard", "ls").stdout
    assert ls(lab) == {}


def test_ls_shows_each_state_and_counts_no_linked_file(lab, home, request):
    shutil.copy(request.path.with_name("status-v1.json"), home / "unlisted/status.json")
    (home / "full/data").symlink_to(lab.write("data/big.bin", "x" * 10**6).parent)
    rows = ls(lab)

    assert {id_: row["status"] for id_, row in rows.items()} == {
        **{"full": "done", "cut": "stopped", "bad": "failed", "far": "done", "unlisted": "done"},
        **dict.fromkeys(("torn", "gone", "early"), "damaged"),
    }
    full = rows["full"]
    assert list(full) == ["id", "name", "status", "trials", "best", "started", "bytes"]
    assert (full["name"], full["trials"], full["best"]) == ("twin", 3, 1.5)
    assert datetime.fromisoformat(full["started"]).timestamp() == START / 1000
    assert 0 <= full["bytes"] - (home / "full/db/nni.sqlite").stat().st_size < 1000
    assert (rows["bad"]["best"], rows["unlisted"]["name"]) == (None, "copied")

    table = lab.run("trialyard", "ls").stdout
    assert table.split()[:7] == ["name", "id", "status", "trials", "best", "age", "disk"]
    assert ["twin", "full", "done", "3", "1.5"] in [row.split()[:5] for row in table.splitlines()]
    assert "\x1b" not in table


def test_a_name_finds_its_latest_experiment_even_beside_a_folder_of_that_name(lab, home, request):
    lab.write("twin/train.py", "")
    assert "twin (cut)" in lab.run("trialyard", "results", "twin").stdout
    assert trialyard.load_results("copied").attrs["id"] == "unlisted"
    tuner = {"className": "trialyard.search.Tuner", "classArgs": {"warm_start": "twin"}}
    config, _ = load_config(lab.config(tuner=tuner))
    assert config.tuner.class_args["warm_start"] == str(home / "cut")
    lab.run("trialyard", "report", "twin")
    shutil.copytree(request.path.parents[1] / "models/bundles/bundle-v1", lab.folder / "away")
    again = lab.run("trialyard", "export", "away", "-o", "away", "--force", check=False)
    assert (again.returncode, "(t0), has no model" in again.stderr) == (1, True)
    for typed, hint in [
        ("twim", "did you mean 'twin'"),
        ("", "unknown"),
        ("early", "never started"),
    ]:
        with pytest.raises(InputError, match=hint):
            trialyard.load_results(typed)


def test_rm_deletes_nothing_unless_all_is_in_order(lab, home):
    (lab.folder / "link").symlink_to(home / "full")
    before = sorted(lab.folder.rglob("*")), lab.listed()
    with FolderLock(home / "bad"):
        for arguments, cause in [
            (["full"], "add --yes"),
            (["full", "twin", "--yes"], "give ids: cut full"),
            (["full", "bad", "--yes"], f"in use by process {os.getpid()}"),
            (["full", "notes", "--yes"], "unknown experiment"),
            (["full", "", "--yes"], "unknown experiment"),
            ([home, "--yes"], "is not an experiment's folder"),
            (["link", "--yes"], "is a link"),
        ]:
            result = lab.run("trialyard", "rm", *arguments, check=False, stdin=subprocess.DEVNULL)
            assert (result.returncode, cause in result.stderr) == (2, True), result.stderr
    assert (sorted(lab.folder.rglob("*")), lab.listed()) == before


def test_rm_deletes_all_of_an_experiment_and_nothing_else(lab, home):
    kept = lab.write("data/kept.txt", "")
    (home / "cut/data").symlink_to(kept.parent)
    (home / "cut/environments/data").symlink_to(kept.parent)
    shutil.copytree(home / "full", lab.folder / "copies/full")
    lab.write("home/nni-experiments/gone/mine.txt", "")
    lab.run(
        "trialyard", "rm", "cut", "cut", "away", "torn", "gone", "early", "copies/full", "--yes"
    )

    left = [".experiment", "bad", "full", "gone", "notes", "unlisted"]
    assert sorted(name for name in os.listdir(home) if "lock" not in name) == left
    assert list(lab.listed()) == ["full", "bad"]
    assert kept.exists()
    assert os.listdir(lab.folder / "elsewhere") == os.listdir(lab.folder / "copies") == []


def test_rm_asks_on_a_terminal(lab, home):
    for answer, code in ((b"\n", 1), (b"y\n", 0)):
        keyboard, terminal = pty.openpty()
        os.write(keyboard, answer)
        result = lab.run("trialyard", "rm", "full", stdin=terminal, check=False)
        os.close(keyboard)
        os.close(terminal)
        assert "Delete 1 experiment" in result.stderr
        assert (result.returncode, (home / "full").exists()) == (code, bool(code))


def test_a_real_search_is_listed_as_it_goes_and_is_spared_while_it_is_up(lab):
    def refusal():
        return lab.run("trialyard", "rm", "mine", "--yes", check=False).stderr

    space = {"x": choice(1, 2)}
    experiment = lab.create(GATED, space, experimentName="mine", maxTrialNumber=9)
    wait_for(lambda: waiting_at_gate(experiment))
    assert ls(lab)[experiment.id]["status"] == "running"
    assert f"nnictl stop {experiment.id}" in refusal()
    lab.write("go", "")
    experiment.wait()
    experiment.stop()
    lab.run("nnictl", "view", experiment.id, "--port", free_port())
    [row] = ls(lab).values()
    assert (row["status"], row["trials"], row["best"]) == ("done", 2, 2)
    assert "being viewed" in refusal()
    experiment.stop()
    assert refusal() == ""
    assert (experiment.folder.exists(), lab.listed()) == (False, {})


@pytest.mark.parametrize("command", [["results", "full", "--format", "csv"], ["ls"], ["--help"]])
def test_output_that_cannot_be_written_is_no_traceback(lab, home, command):
    lab.env.pop("PYTHONUNBUFFERED", None)
    with open("/dev/full", "w") as full:
        result = lab.run("trialyard", *command, stdout=full, check=False)
    assert result.returncode == 1
    assert result.stderr == "error: cannot write the output: No space left on device\n"

    reader, writer = os.pipe()
    os.close(reader)
    result = lab.run("trialyard", *command, stdout=writer, check=False)
    os.close(writer)
    assert (result.returncode, result.stderr) == (1, "")


def test_results_that_fit_only_in_part_are_an_error(lab, home):
    def limit():
        resource.setrlimit(resource.RLIMIT_FSIZE, (50, 50))

    lab.env["PYTHONUNBUFFERED"] = "1"
    with (lab.folder / "out.csv").open("w") as file:
        result = lab.run("trialyard", "results", "full", stdout=file, check=False, preexec_fn=limit)
    assert (result.returncode, "cannot write the output" in result.stderr) == (1, True)


@pytest.mark.parametrize(
    ("module", "code"),
    [
        ("typer", "press()"),
        ("sqlite3", "try: press()\nexcept BaseException: raise ImportError('as numpy does')"),
        ("sqlite3", "class A:\n    def __del__(self): press()\nA(); time.sleep(60)"),
    ],
    ids=["first", "as another error", "in a finaliser"],
)
def test_ctrl_c_during_an_import_is_quiet(lab, module, code):
    press = "import signal, time\npress = lambda: signal.raise_signal(signal.SIGINT)\n"
    lab.env["PYTHONPATH"] = str(lab.write(f"slow/{module}.py", press + code).parent)
    result = lab.run("trialyard", "results", check=False)
    assert (result.returncode, result.stderr.strip()) == (128 + signal.SIGINT, "")
