"""nnictl's commands work, or exit non-zero with the cause."""

import argparse
import csv
import json
import shutil
import subprocess

import pytest

from harness import Experiment, choice, free_port, wait_for
from spies import ECHO, GATED, SPY, waiting_at_gate

pytestmark = pytest.mark.slow


def test_commands_follow_a_custom_folder_and_a_url_prefix(lab):
    result = {"default": 1, "loss": -2, "x": 7}
    script = f"import nni; nni.get_next_parameter(); nni.report_final_result({result})"
    space = {"x": choice("=1+1", "plain")}
    config = lab.config(script, space, experimentWorkingDirectory="elsewhere", maxTrialNumber=2)
    port = free_port()
    lab.run("nnictl", "create", "-c", config, "-p", port, "--url_prefix", "team/a")
    wait_for(lambda: '"DONE"' in lab.run("nnictl", "experiment", "status").stdout)

    assert f"http://127.0.0.1:{port}/team/a/" in lab.run("nnictl", "webui", "url").stdout
    (Experiment(lab, port).folder / "log/nnictl_stdout.log").write_text("a line\n")
    assert "a line" in lab.run("nnictl", "log", "stdout").stdout
    lab.run("nnictl", "experiment", "export", "-t", "csv", "-f", "out.csv", "--intermediate")
    with (lab.folder / "out.csv").open() as file:
        rows = [
            (row["x"], row["loss"], row["metrics.x"], row["intermediate"])
            for row in csv.DictReader(file)
        ]
    assert rows == [("'=1+1", "-2", "7", "[]"), ("plain", "-2", "7", "[]")]


def test_commands_on_a_stopped_experiment_fail_and_spare_the_next_one_on_its_port(lab):
    stopped = lab.create(ECHO, maxTrialNumber=1)
    stopped.wait()
    stopped.stop()
    lab.run("nnictl", "create", "-c", "config.yml", "-p", stopped.port)
    for command in (
        ["trial", "ls"],
        ["experiment", "export", "-t", "json", "-f", "out.json"],
        ["experiment", "status"],
        ["update", "trialnum", "-v", 9],
    ):
        result = lab.run("nnictl", *command, stopped.id, check=False)
        assert result.returncode == 1
        assert f"nnictl view {stopped.id}" in result.stderr
    assert Experiment(lab, stopped.port).get("experiment")["params"]["maxTrialNumber"] == 1

    lab.run("nnictl", "view", stopped.id, "-p", free_port())
    (lab.folder / "link").symlink_to("out.json")
    lab.run("nnictl", "experiment", "export", stopped.id, "-t", "json", "-f", "link")
    assert json.loads((lab.folder / "out.json").read_text())[0]["parameter"] == {"x": 1}


def test_bad_input_is_one_line_and_changes_nothing(lab):
    experiment = lab.create(ECHO)
    broken = {"x": {"_type": "unifrom", "_value": [0, 1]}}
    lab.write("space.json", json.dumps(broken))
    for command, cause in [
        (["create", "-c", "config.yml", "-p", experiment.port], "is in use"),
        (["create", "-c", "missing.yml"], "missing.yml: cannot be read"),
        (["update", "searchspace", "-f", "space.json"], "space.json: x: unknown _type"),
        (["update", "concurrency", "-v", "many"], "many"),
        (["resume", experiment.id[:-1], "-p", free_port()], f"did you mean '{experiment.id}'"),
        (["resume", experiment.id, "-e", experiment.folder.parent], "nnictl stop"),
    ]:
        result = lab.run("nnictl", *command, check=False)
        [line] = result.stderr.splitlines()
        assert (result.returncode, cause in line) == (2, True), line

    profile = experiment.get("experiment")
    profile["params"]["searchSpace"] = broken
    from_ui = experiment.request("PUT", "experiment?update_type=SEARCH_SPACE", json=profile)
    assert "did you mean 'uniform'" in from_ui.json()["error"]
    assert experiment.get("experiment")["params"]["searchSpace"] == {"x": choice(1)}
    assert list(lab.listed()) == [experiment.id]

    profile["params"].update(searchSpace={"x": {"_type": "randint", "_value": ["1", "3e0"]}})
    experiment.request("PUT", "experiment?update_type=SEARCH_SPACE", json=profile)
    assert experiment.get("experiment")["params"]["searchSpace"]["x"]["_value"] == [1, 3]


TOOLS = [
    ("algo register -m config.yml", "needs algoType", 2),
    ("algo register -m bad.yml", "cannot import spy.Gone", 2),
    ("algo register -m good.yml", "registered"),
    ("algo list", "SpyTuner"),
    ("algo show Spy", "spy.SpyTuner"),
    ("algo unregister Spy", "unregistered"),
    ("trainingservice register --package spy", "nni_training_service_info", 1),
    ("trainingservice unregister --package spy", "not a registered", 1),
    ("trainingservice list",),
    ("platform clean -c config.yml", "local platform"),
    ("package", "nnictl algo", 1),
    ("ss_gen -t true", "trialyard sweep", 1),
    ("jupyter-extension install", "ships no", 1),
    ("jupyter-extension uninstall", "not installed", 1),
    ("hello", "nni_hello_hpo"),
]


def expect(lab, line, says="", code=0, answer=""):
    process = lab.spawn("nnictl", *line.split(), stdin=subprocess.PIPE)
    output = "".join(process.communicate(answer, timeout=120))
    assert (process.returncode, says in output) == (code, True), f"{line}\n{output}"
    assert "Traceback" not in output


def subcommands(parser, path=()):
    groups = [one for one in parser._actions if isinstance(one, argparse._SubParsersAction)]
    if not groups:
        return {path}
    first_names = {sub: name for name, sub in reversed(groups[0].choices.items())}
    return {leaf for sub, name in first_names.items() for leaf in subcommands(sub, (*path, name))}


def test_every_subcommand_on_a_live_and_a_stopped_experiment(lab):
    from nni.tools.nnictl.nnictl import get_parser

    tried = set()

    def nnictl(line, *expected, **options):
        words = line.split()
        tried.update({tuple(words[:1]), tuple(words[:2])})
        expect(lab, line, *expected, **options)

    lab.env.update(PYTHONUNBUFFERED="1", TERM="dumb")
    lab.write("code/trial.py", GATED.replace('"go"', repr(str(lab.folder / "go"))))
    settings = {"experimentWorkingDirectory": "runs", "trialCodeDirectory": "code"}
    lab.config("", {"x": choice(0, 1, 2, 3)}, maxTrialNumber=4, **settings)
    nnictl(f"create -c config.yml -p {(port := free_port())} -u team", "nnictl stop")
    experiment = Experiment(lab, port)
    id_ = experiment.id
    [held] = wait_for(lambda: waiting_at_gate(experiment))
    lab.write("space.json", json.dumps({"x": choice(0, 1, 2, 3, 4)}))
    lab.write("known.json", '[{"parameter": {"x": 9}, "value": 9}]')
    need_a_manager = {
        f"experiment show {id_}": '"maxTrialNumber":4',
        f"experiment status {id_}": "RUNNING",
        f"trial ls {id_}": held.id,
        f"log trial {id_} -T {held.id}": str(held.folder),
        f"webui url {id_}": f"{port}/team",
        f"experiment export {id_} -t json -f out.json": "",
        f"experiment import {id_} -f known.json": "Imported 1 result",
        f"update searchspace {id_} -f space.json": "success",
        f"update duration {id_} -v 1.5h": "success",
        f"update trialnum {id_} -v 5": "success",
        f"trial kill {id_} -T {held.id}": "",
        f"update concurrency {id_} -v 2": "success",
    }
    need_none = {
        f"config show {id_}": '"maxExperimentDuration": 5400',
        f"log stdout {id_} --tail 1": "",
        f"log stderr {id_} --path": "nnictl_stderr.log",
        "experiment list --all": id_,
    }
    for line, says in (need_a_manager | need_none).items():
        nnictl(line, says)
    nnictl("experiment import -f space.json", "must be a list", 2)
    for line in ("experiment delete", "experiment save", "view", "resume"):
        nnictl(f"{line} {id_}", f"nnictl stop {id_}", 2, "y\n")
    tried.add(("top",))
    top = lab.spawn("nnictl", "top", "-t", 1)
    assert any(held.id in line for line, _ in zip(top.stdout, range(40), strict=False))
    top.kill()

    nnictl(f"stop {id_}")
    for line in need_a_manager:
        nnictl(line, f"{id_} is stopped", 1)
    for line, says in need_none.items():
        nnictl(line, says)
    nnictl(f"experiment save {id_} -p saved --saveCodeDir", "Saved")
    load = f"experiment load -p saved/nni_experiment_{id_}.zip -c moved"
    nnictl(load, "already", 2)
    nnictl("experiment load -p known.json -c moved", "not a whole archive", 2)
    nnictl(f"experiment delete {id_}", "nothing was deleted", 2)
    nnictl(f"experiment delete {id_}", "Nothing was deleted", answer="n\n")
    nnictl(f"experiment delete {id_}", "Deleted", answer="y\n")
    assert (list(experiment.folder.parent.iterdir()), lab.listed()) == ([], {})

    shutil.rmtree(lab.folder / "code")
    nnictl(load, "Loaded")
    resumed = lab.spawn("nnictl", "resume", id_, "--foreground", "-p", port := free_port())
    wait_for(lambda: lab.listed()[id_]["port"] == port and lab.processes("trial.py"))
    assert resumed.poll() is None
    lab.write("go", "")
    output = resumed.communicate()[0]
    assert f"] Resuming experiment, Experiment ID: {id_}\n" in output  # with no colour codes
    assert "The search is done" in output
    assert [t.finals for t in Experiment(lab, port).trials()] == [[0], [1], [], [3], [4]]
    nnictl("experiment delete --all", id_, answer="yes\n")
    assert lab.listed() == {}
    tried |= {tuple(case[0].split()[:count]) for case in TOOLS for count in (1, 2)}
    assert subcommands(get_parser()) <= tried


def test_the_subcommands_that_need_no_experiment(lab):
    """`platform clean` is tried for the local platform only: the others need other machines."""
    lab.config()
    lab.env["NNI_CONFIG_DIR"] = str(lab.home / "nni")
    lab.write("spy.py", SPY)
    lab.env["PYTHONPATH"] = str(lab.folder)
    lab.write("good.yml", "{algoType: tuner, builtinName: Spy, className: spy.SpyTuner}")
    lab.write("bad.yml", "{algoType: tuner, builtinName: Spy, className: spy.Gone}")
    for case in TOOLS:
        expect(lab, *case)
