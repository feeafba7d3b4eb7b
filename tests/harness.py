"""Runs real experiments in a temporary home, and ends every process that they start."""

import contextlib
import json
import os
import random
import shutil
import socket
import sqlite3
import subprocess
import sys
import textwrap
import time
import uuid
from pathlib import Path

import psutil
import requests
import yaml

ROOT = Path(__file__).parents[1]
BIN = Path(sys.executable).parent
ACTIVATION = ("VIRTUAL_ENV", "CONDA_PREFIX")  # a sweep would run its trials in that environment

# Each of pytest's workers has its own ports, below those that Linux hands out by itself.
_worker = int(os.environ.get("PYTEST_XDIST_WORKER", "gw0").removeprefix("gw"))
_workers = int(os.environ.get("PYTEST_XDIST_WORKER_COUNT", "1"))
_own_ports = range(20_000 + _worker, 32_768, _workers)
_ports = iter(random.SystemRandom().sample(_own_ports, len(_own_ports)))


def free_port():
    """A port that stays free until it is used: each is given once, even among parallel tests."""
    for port in _ports:
        with contextlib.suppress(OSError), socket.socket() as probe:
            probe.bind(("127.0.0.1", port))
            return port
    raise RuntimeError("no free port is left")


def wait_for(condition, timeout=120):
    """Return the condition's first true value."""
    started = time.monotonic()
    while not (value := condition()):
        if (waited := time.monotonic() - started) > timeout:
            code = condition.__code__
            raise TimeoutError(f"gave up on {code.co_filename}:{code.co_firstlineno}")
        time.sleep(min(0.05 + waited / 20, 0.2))  # asking takes time from the awaited work
    return value


def choice(*values):
    return {"_type": "choice", "_value": list(values)}


@contextlib.contextmanager
def chromium():
    """A browser that reaches loopback only."""
    from playwright.sync_api import sync_playwright

    offline = "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1, EXCLUDE localhost"
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(
            executable_path=shutil.which("chromium") or shutil.which("google-chrome"),
            args=[offline, "--disable-quic"],
        )
        yield browser
        browser.close()


class Lab:
    """A folder and a home of its own. The virtual environment is not on its PATH."""

    def __init__(self, folder, programs=BIN):
        self.folder = Path(folder)
        self.programs = programs
        self.home = self.folder / "home"
        self.home.mkdir(parents=True, exist_ok=True)
        self.env = {
            **{name: x for name, x in os.environ.items() if name not in ACTIVATION},
            "HOME": str(self.home),
            "PATH": os.defpath,
            "LAB_ID": uuid.uuid4().hex,
        }

    def write(self, name, text):
        path = self.folder / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(textwrap.dedent(text))
        return path

    def spawn(self, program, *args, **options):
        """Start one of the environment's programs: `python`, `nnictl`, `trialyard`."""
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
        options = {"cwd": self.folder, "env": self.env, **pipes, **options}
        return subprocess.Popen([self.programs / program, *map(str, args)], **options)

    def run(self, program, *args, check=True, timeout=300, **options):
        process = self.spawn(program, *args, **options)
        out, err = process.communicate(timeout=timeout)
        assert not (check and process.returncode), f"{args} failed:\n{out}\n{err}"
        return subprocess.CompletedProcess(args, process.returncode, out, err)

    def config(self, script="", space=None, **settings):
        """Write `trial.py` and `config.yml`: a grid search, unless `settings` say otherwise."""
        self.write("trial.py", script)
        config = {
            "searchSpace": space or {"x": choice(1)},
            "trialCommand": "trialyard-exec trial.py",
            "trialConcurrency": 1,
            "tuner": {"name": "GridSearch", "classArgs": {"optimize_mode": "maximize"}},
            "trainingService": {"platform": "local"},
            **settings,
        }
        given = {key: value for key, value in config.items() if value is not None}
        return self.write("config.yml", yaml.safe_dump(given, sort_keys=False))

    def create(self, script="", space=None, **settings):
        return self.start(self.config(script, space, **settings))

    def start(self, config):
        port = free_port()
        output = self.run("nnictl", "create", "--config", config, "--port", port)
        return Experiment(self, port, output.stdout + output.stderr)

    def start_shipped(self, name, **settings):
        """Start `experiments/NAME.yml` with some of its settings changed."""
        folder = ROOT / "experiments"
        config = yaml.safe_load((folder / f"{name}.yml").read_text())
        for key in ("searchSpaceFile", "trialCodeDirectory"):
            config[key] = str(folder / config[key])
        if "searchSpace" in settings:
            del config["searchSpaceFile"]
        given = {key: value for key, value in (config | settings).items() if value is not None}
        return self.start(self.write(f"{name}.yml", yaml.safe_dump(given)))

    def listed(self):
        return json.loads((self.home / "nni-experiments/.experiment").read_text())

    def processes(self, command=""):
        """The live processes that descend from this lab, known by an inherited variable.

        `command` is a part of their command line. Any of them may end while it is read.
        """
        found = []
        for process in psutil.process_iter():
            with contextlib.suppress(psutil.Error):
                is_own = process.environ().get("LAB_ID") == self.env["LAB_ID"]
                if is_own and command in " ".join(process.cmdline()):
                    found.append(process)
        return found

    def close(self):
        while processes := self.processes():
            for process in processes:
                with contextlib.suppress(psutil.Error):
                    process.kill()
            time.sleep(0.01)


class Experiment:
    def __init__(self, lab, port, output=""):
        self.lab, self.port, self.output = lab, port, output
        entry = [entry for entry in lab.listed().values() if entry.get("port") == port][-1]
        self.id = entry["id"]
        self.folder = Path(entry["logDir"]) / self.id
        self.headers = {}

    @property
    def url(self):
        return f"http://127.0.0.1:{self.port}"

    @property
    def manager(self):
        return psutil.Process(self.lab.listed()[self.id]["pid"])

    def request(self, method, api, **options):
        options = {"headers": self.headers, "timeout": 60, **options}
        return requests.request(method, f"{self.url}/api/v1/nni/{api}", **options)

    def get(self, api):
        response = self.request("GET", api)
        response.raise_for_status()
        return response.json()

    def status(self):
        return self.get("check-status")["status"]

    def wait(self, status="DONE", timeout=240):
        """Wait for the end of the search, check how it ended, and return its trials."""
        wait_for(lambda: self.status() in ("DONE", "ERROR"), timeout)
        assert self.status() == status, self.get("check-status")
        return self.trials()

    def query(self, sql):
        with contextlib.closing(sqlite3.connect(self.folder / "db/nni.sqlite", timeout=60)) as db:
            return db.execute(sql).fetchall()

    def trials(self):
        """The trials as NNI's database has them, so this works with the manager down too."""
        trials = {}
        events = "select trialJobId, event, data, sequenceId, message from TrialJobEvent"
        for id_, event, data, number, message in self.query(f"{events} order by rowid"):
            if id_ and id_ not in trials:
                record = json.loads(data)
                trials[id_] = Trial(self, id_, number, record["parameter_id"], record["parameters"])
            if id_:
                trials[id_].status, trials[id_].message = event, message or ""
        metrics = "select trialJobId, type, data from MetricData order by rowid"
        for id_, kind, data in self.query(metrics):
            if trial := trials.get(id_):
                values = trial.finals if kind == "FINAL" else trial.curve
                values.append(json.loads(json.loads(data)))
        return list(trials.values())

    def stop(self):
        self.lab.run("nnictl", "stop", self.id)

    def resume(self):
        self.port = free_port()
        self.lab.run("nnictl", "resume", self.id, "--port", self.port)


class Trial:
    def __init__(self, experiment, id_, number, parameter_id, parameters):
        self.id, self.number = id_, number
        self.parameter_id, self.parameters = parameter_id, parameters
        self.folder = experiment.folder / "environments/local-env/trials" / id_
        self.status = self.message = ""
        self.curve, self.finals = [], []

    @property
    def final(self):
        [value] = self.finals
        return value

    def __repr__(self):
        return f"<{self.status} {self.parameters} {self.curve} {self.finals} {self.message}>"


def until_the_first_trial(process):
    said = ""
    while "trial 0 " not in said and (line := process.stdout.readline()):
        said += line
    assert "trial 0 succeeded" in said, said + process.communicate()[1]
    return said
