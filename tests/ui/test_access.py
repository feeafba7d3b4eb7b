"""Only the owner reaches the dashboard, and the dashboard reaches only the trials' own files."""

import contextlib
import json
import os
import socket
from urllib.parse import urlsplit

import psutil
import pytest
import requests

from harness import free_port, wait_for
from tests.engine.backends.machines import Cluster, Machine, why_no_namespaces
from tests.results.stored import Stored
from tests.ui.pages import start_ui

VISITOR = """
    import json, sys, requests

    def status(url, **options):
        try:
            return requests.get(url, timeout=60, **options).status_code
        except requests.ConnectionError:
            return None

    api, token = sys.argv[1:]
    with requests.Session() as browser:
        opened = status(api) and browser.get(api, params={"token": token})
        with_cookie = opened and browser.get(api).status_code
    bearer = {"Authorization": f"Bearer {token}"}
    print(json.dumps({
        "nothing": status(api),
        "wrong": status(api, params={"token": "wröng"}),
        "header": status(api, headers=bearer),
        "cookie": with_cookie,
        "other site": status(api, headers=bearer | {"Origin": "http://site.example"}),
    }))
"""
FOREIGN_REQUESTS = """async src => {
    await fetch(`${src}/stop`, { method: 'POST', mode: 'no-cors' }).catch(() => {});
    for (const tag of ['script', 'iframe']) {
        const element = Object.assign(document.createElement(tag), { src });
        await new Promise(done => {
            element.onload = element.onerror = done;
            document.body.append(element);
        });
    }
}"""


@pytest.fixture
def served(lab):
    """The address of a dashboard, and the folder of its one trial."""
    stored = Stored(lab.home / "nni-experiments/one")
    (trial := stored.trial({"x": 1}, 1)).mkdir(parents=True)
    stored.start(1, "..", 1, {})
    stored.save()
    return start_ui(lab)[1], trial


def test_by_default_only_its_own_pages_on_loopback_get_in(lab, served, page):
    address, trial = served
    [server] = lab.processes()
    listening = (one for one in server.net_connections() if one.status == psutil.CONN_LISTEN)
    assert {one.laddr.ip for one in listening} == {"127.0.0.1"}

    def status(method="GET", **headers):
        return requests.request(
            method, f"{address}api/experiments/one", headers=headers
        ).status_code

    assert status(Origin=address.rstrip("/")) == status(Host="localhost:9999") == 200
    assert status(Host="rebound.example") == status(Host="localhost.example") == 403
    for origin in ("http://site.example", "null", "http://127.0.0.1:1"):
        assert status(Origin=origin) == status("DELETE", Origin=origin) == 403

    # A page from another port is another site's, though it gets the same cookies.
    other = lab.spawn("python", "-um", "http.server", "-b", "127.0.0.1", port := free_port())
    other.stdout.readline()
    network, answers = page.context.new_cdp_session(page), []
    page.goto(f"http://127.0.0.1:{port}/")
    network.on("Network.responseReceivedExtraInfo", lambda one: answers.append(one))
    network.send("Network.enable")
    page.evaluate(FOREIGN_REQUESTS, f"{address}api/experiments/one")

    def statuses():
        page.title()  # lets the browser's events in
        own = [one for one in answers if "Server" not in one["headers"]]
        return len(own) >= 3 and [one["statusCode"] for one in own]

    assert wait_for(statuses) == [403, 403, 403]
    page.evaluate("url => location.assign(url)", address)  # as a link does
    page.wait_for_selector("a.name")
    assert trial.exists()


def test_only_a_trials_own_files_are_served_and_none_runs(lab, served):
    address, trial = served
    private = lab.write("private.txt", "not the trial's")
    (trial / "link.txt").symlink_to(private)
    (trial / "linked").symlink_to(lab.folder)
    (trial / "page.html").write_text("<script>alert(1)</script>")
    (trial / "trial.log").write_bytes("é\né".encode()[:-1])
    os.mkfifo(trial / "pipe")
    api = f"{address}api/experiments/one/trials"

    assert [name for name, _ in requests.get(f"{api}/t0").json()["files"]] == [
        "page.html",
        "trial.log",
    ]
    for name in (
        "link.txt",
        "linked/private.txt",
        private,
        "../../../../db/nni.sqlite",
        "pipe",
        "\0",
    ):
        assert requests.get(f"{api}/t0/file", {"name": name}).status_code == 404
        assert requests.get(f"{api}/t0/log", {"name": name}).json()["text"] == ""
    assert requests.get(f"{api}/%2E%2E/file", {"name": "trials/t0/page.html"}).status_code == 404
    assert requests.get(f"{address}api/experiments/{lab.folder}").status_code == 404
    saved = requests.get(f"{api}/t0/file", {"name": "page.html"}).headers
    assert saved["Content-Type"] == "application/octet-stream"
    assert saved["Content-Disposition"].startswith("attachment")
    log = requests.get(f"{api}/t0/log", {"name": "trial.log"}).json()
    assert log == {"text": "é\n", "start": 0, "end": 3}


def test_a_port_in_use_or_an_unknown_experiment_is_named(lab):
    with socket.create_server(("127.0.0.1", port := free_port())):
        busy = lab.run("trialyard", "ui", "--port", port, check=False)
    unknown = lab.run("trialyard", "ui", "nope", check=False)

    assert (busy.returncode, unknown.returncode) == (2, 2)
    assert f"port {port} is in use" in busy.stderr
    assert "unknown experiment 'nope'" in unknown.stderr


def test_another_host_gets_in_only_where_it_is_opened_and_with_the_token():
    if reason := why_no_namespaces():
        pytest.skip(f"no network namespace can be made: {reason}")
    with contextlib.closing(Cluster()) as network:
        network.machines += [Machine(network, number, has_data=False) for number in (1, 2)]
        server, visitor = (machine.lab() for machine in network.machines)

        def visit(address):
            port, token = urlsplit(address).port, address.partition("token=")[2]
            api = f"http://{server.machine.ip}:{port}/api/experiments"
            script = visitor.write("visit.py", VISITOR)
            return json.loads(visitor.run("python", script, api, token).stdout)

        assert set(visit(start_ui(server)[1]).values()) == {None}
        server.env["TRIALYARD_HOST"] = "0.0.0.0"
        assert visit(start_ui(server)[1]) == {
            "nothing": 401,
            "wrong": 401,
            "header": 200,
            "cookie": 200,
            "other site": 403,
        }
