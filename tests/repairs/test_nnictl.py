"""nnictl's commands work, or exit non-zero with the cause."""

import csv
import json

from harness import Experiment, choice, free_port, wait_for
from spies import ECHO


def test_commands_follow_a_custom_folder_and_a_url_prefix(lab):
    script = (
        "import nni; nni.get_next_parameter(); nni.report_final_result({'default': 1, 'loss': -2})"
    )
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
        rows = [(row["x"], row["loss"], row["intermediate"]) for row in csv.DictReader(file)]
    assert rows == [("'=1+1", "-2", "[]"), ("plain", "-2", "[]")]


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
