"""Only the owner reaches the manager, and the manager reaches only its own files."""

import re

import psutil
import pytest
import requests
import websockets.exceptions
import websockets.sync.client

from harness import wait_for
from spies import ECHO


def listening(process):
    connections = process.net_connections()
    return {held.laddr.ip for held in connections if held.status == psutil.CONN_LISTEN}


def test_by_default_only_local_pages_on_loopback_get_in(lab):
    experiment = lab.create(ECHO, maxTrialNumber=1)
    experiment.wait()
    assert listening(experiment.manager) == {"127.0.0.1"}

    def status(**headers):
        return experiment.request("GET", "experiment", headers=headers).status_code

    assert status(Origin=experiment.url) == status(Host="localhost:9999") == 200
    assert status(Host="rebound.example") == status(Host="localhost.example") == 403
    assert status(Origin="http://site.example") == status(Origin="null") == 403
    assert status(Origin="http://127.0.0.1:1") == 403
    with pytest.raises(websockets.exceptions.InvalidStatus, match="403"):
        websockets.sync.client.connect(
            f"ws://127.0.0.1:{experiment.port}/tuner", origin="http://site.example"
        )


def test_with_a_host_everything_needs_the_token(lab):
    lab.env["TRIALYARD_HOST"] = "127.0.0.2"
    experiment = lab.create(ECHO, maxTrialNumber=1)
    address, token = re.search(r"(http://127.0.0.2:\d+)\?token=(\w+)", experiment.output).groups()
    del lab.env["TRIALYARD_HOST"]
    assert f"{address}?token={token}" in lab.run("nnictl", "webui", "url").stdout

    api = f"{address}/api/v1/nni/experiment"
    assert experiment.request("GET", "experiment").status_code == 401
    assert requests.get(api).status_code == requests.get(f"{api}?token=x").status_code == 401
    with requests.Session() as browser:
        browser.get(f"{address}?token={token}").raise_for_status()
        assert browser.get(api).status_code == 200
    with pytest.raises(websockets.exceptions.InvalidStatus, match="401"):
        websockets.sync.client.connect(f"ws://127.0.0.1:{experiment.port}/tuner")

    experiment.headers = {"Authorization": f"token {token}"}
    assert experiment.wait()[0].final == 1
    assert "DONE" in lab.run("nnictl", "experiment", "status").stdout
    [stored] = (lab.home / "nni-experiments/.tokens").iterdir()
    assert stored.stat().st_mode & 0o077 == 0


def test_only_a_trials_own_files_are_served(lab):
    experiment = lab.create(ECHO + "    print('hello')\n", maxTrialNumber=1)
    [trial] = experiment.wait()
    private = lab.write("private.txt", "not the trial's")
    (trial.folder / "link").symlink_to(private)
    outside = "..%2F" * 20 + str(private).replace("/", "%2F")

    assert "hello" in experiment.request("GET", f"trial-file/{trial.id}/trial.log").text
    for path in (f"{trial.id}/{outside}", f"{trial.id}/link", "..%2F..%2F..%2Fdb/nni.sqlite"):
        assert experiment.request("GET", f"trial-file/{path}").status_code == 404


def test_tensorboard_shows_known_trials_runs_on_loopback(lab):
    script = """
        import os
        from tensorboard.summary import Writer

        writer = Writer(os.path.join(os.environ["NNI_OUTPUT_DIR"], "tensorboard"))
        writer.add_scalar("loss", 0.5, step=1)
        writer.close()
    """
    experiment = lab.create(script, maxTrialNumber=1)
    [trial] = experiment.wait()
    unknown = experiment.request("POST", "tensorboard", json={"trials": f"{trial.id},a b"})
    assert unknown.status_code == 400
    assert not list(experiment.folder.rglob("a b"))

    task = experiment.request("POST", "tensorboard", json={"trials": trial.id}).json()
    assert listening(psutil.Process(task["pid"])) == {"127.0.0.1"}
    runs = f"http://127.0.0.1:{task['port']}/data/runs"
    assert wait_for(lambda: requests.get(runs).json()) == [f"0-{trial.id}"]
    experiment.manager.kill()
    wait_for(lambda: not lab.processes())
