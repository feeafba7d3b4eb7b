"""What the manager adds to NNI's: privacy and honest answers."""

import os
import re
import signal
import sqlite3
import subprocess
from urllib.parse import urljoin

import pytest
import requests

from harness import Experiment, choice, free_port, wait_for
from spies import ECHO, GATED, waiting_at_gate

LEARNER = """
    import json, pathlib
    from trialyard.search import Tuner

    class Learner(Tuner):
        def observe_trial(self, key, point, outcome):
            with pathlib.Path(__file__).with_name("learnt").open("a") as file:
                if outcome.status.has_ended:
                    print(point["x"], outcome.final, file=file)
"""


def test_no_node_runs_and_two_queued_trials_teach_the_tuner_their_own_scores(lab):
    lab.write("mine.py", LEARNER)
    script = GATED + "    time.sleep(0.5)  # so that both results are in before either trial ends\n"
    settings = {"tuner": {"className": "mine.Learner"}, "trialConcurrency": 2}
    experiment = lab.create(script, {"x": choice(0)}, **settings)
    experiment.wait()
    for x in (5, 6):
        experiment.request("POST", "trial-jobs", json={"x": x}).raise_for_status()
    wait_for(lambda: len(waiting_at_gate(experiment)) == 2)
    assert not [process for process in lab.processes() if process.name() == "node"]
    lab.write("go", "")
    wait_for(lambda: len((lab.folder / "learnt").read_text().splitlines()) == 3)
    assert sorted((lab.folder / "learnt").read_text().splitlines()) == ["0 0", "5 5", "6 6"]


def test_a_report_that_cannot_be_stored_fails_and_a_resume_goes_on(lab):
    script = """
        import os, signal, time, nni

        signal.signal(signal.SIGINT, signal.SIG_IGN)
        nni.report_intermediate_result(nni.get_next_parameter()["x"])
        while not os.path.exists("go"):
            time.sleep(0.02)
        nni.report_final_result(7)
        open("acknowledged", "w")
    """
    experiment = lab.create(script, {"x": choice(2)})
    wait_for(lambda: waiting_at_gate(experiment))
    refusal = "before insert on MetricData begin select raise(fail, 'no room'); end"
    with sqlite3.connect(experiment.folder / "db/nni.sqlite", timeout=60) as database:
        database.execute(f"create trigger broken {refusal}")
    lab.write("go", "")
    experiment.wait("ERROR")
    assert "Cannot store results" in experiment.get("check-status")["errors"][0]
    experiment.stop()
    assert not (lab.folder / "acknowledged").exists()
    with sqlite3.connect(experiment.folder / "db/nni.sqlite") as database:
        database.execute("drop trigger broken")
    experiment.resume()
    assert [trial.final for trial in experiment.wait()] == [7]
    experiment.stop()
    assert os.listdir(experiment.folder / "db") == ["nni.sqlite"]  # which can be copied alone


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can act as a second user")
def test_a_second_user_is_refused_by_the_routes_the_page_and_the_trials_channel(lab):
    script = (
        "    import os\n    open('channel', 'w').write(os.environ['NNI_TRIAL_COMMAND_CHANNEL'])"
    )
    experiment = lab.create(script + GATED, {"x": choice(2)})
    [trial] = wait_for(lambda: waiting_at_gate(experiment))
    channel = (lab.folder / "channel").read_text()
    origin, secret = channel.rsplit("/", 1)

    def answer_to_a_stranger(method, url):
        port, path = re.search(r":(\d+)(.*)", url).groups()
        request = f"{method} {path} HTTP/1.0\\r\\nHost: localhost\\r\\n\\r\\n"
        command = f"exec 5<>/dev/tcp/127.0.0.1/{port}; printf '{request}' >&5; head -1 <&5"
        return subprocess.check_output(["bash", "-c", command], user="nobody", cwd="/").split()[1]

    assert answer_to_a_stranger("GET", f"{experiment.url}/") == b"403"
    assert answer_to_a_stranger("DELETE", f"{experiment.url}/api/v1/nni/experiment") == b"403"
    assert answer_to_a_stranger("GET", f"{origin}/{trial.id}") == b"404"
    assert experiment.status() == "RUNNING"
    assert requests.get(channel).status_code == 200
    files = (path for path in experiment.folder.rglob("*") if path.is_file())
    assert not [path for path in files if secret.encode() in path.read_bytes()]
    experiment.request("DELETE", f"trial-jobs/{trial.id}").raise_for_status()
    assert requests.get(channel).status_code == 404  # once its run has ended


def test_nnictl_prints_the_dashboard_and_the_web_ui_links_to_it(lab, page):
    experiment = lab.create(ECHO, maxTrialNumber=1)
    experiment.wait()
    dashboard = re.search(r"Dashboard: (\S+)", experiment.output)[1]
    page.goto(experiment.url)
    page.get_by_role("link", name="trialyard's dashboard").click()
    page.wait_for_url(f"{dashboard}*")
    back = page.get_by_role("link", name="NNI's page").get_attribute("href")
    assert requests.get(urljoin(dashboard, back)).url.startswith(experiment.url)
    experiment.stop()
    wait_for(lambda: not lab.processes())


def test_a_foreground_search_links_to_its_own_dashboard(lab):
    config, port = lab.config(GATED, {"x": choice(2)}), free_port()
    running = lab.spawn("trialyard", "run", config, "--port", port)
    dashboard = next(line for line in running.stdout if "Dashboard: " in line).split()[-1]
    link = f"http://127.0.0.1:{port}/dashboard"
    wait_for(lambda: requests.get(link, allow_redirects=False).headers.get("location") == dashboard)
    lab.write("go", "")
    running.communicate()


def test_trials_of_a_search_that_a_background_job_started_can_be_interrupted(lab):
    script = """
        import signal, nni

        nni.report_final_result(int(signal.getsignal(signal.SIGINT) is signal.default_int_handler))
    """
    port, ignore = free_port(), lambda: signal.signal(signal.SIGINT, signal.SIG_IGN)
    lab.run("nnictl", "create", "--config", lab.config(script), "--port", port, preexec_fn=ignore)
    assert [trial.final for trial in Experiment(lab, port).wait()] == [1]
