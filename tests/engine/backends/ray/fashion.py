"""The Fashion search on a cluster, with a worker killed while it trains. Also a benchmark's."""

import contextlib
import json
import sqlite3
import time
from collections import Counter
from types import SimpleNamespace

import yaml

from tests.engine.backends.machines import MachineExperiment, log_of, nodes_of
from tests.harness import wait_for

PORT = 8080  # the machine's network is its own


def search_through_a_death(
    cluster, lab, address, flags=(), after_trials=0, timeout=600, **settings
):
    """`settings` change the shipped config. The worker dies once `after_trials` have ended."""
    lab.run("trialyard", "init", "work")
    config = lab.folder / "work/experiments/fashion.yml"
    merged = yaml.safe_load(config.read_text()) | settings
    config.write_text(yaml.safe_dump({key: one for key, one in merged.items() if one is not None}))

    started = time.time()
    command = lab.spawn("trialyard", "run", config, "--ray", address, "--port", PORT, *flags)
    assert "Web UI" in command.stdout.readline(), command.communicate()
    experiment = MachineExperiment(lab, PORT)

    def victim():
        assert command.poll() is None, command.communicate()
        with contextlib.suppress(sqlite3.OperationalError):  # no tables yet
            trials = experiment.trials()
            running = [trial for trial in trials if trial.status == "RUNNING"]
            if len(trials) - len(running) >= after_trials:
                return next((one for one in running if 1 <= len(one.curve) <= 2), None)

    doomed = nodes_of(wait_for(victim, timeout=240))[-1]
    stored = Counter(experiment.query("select * from MetricData"))
    cluster.kill_worker(doomed)
    said = command.communicate(timeout=timeout)
    assert command.returncode == 0, said
    seconds = time.time() - started

    trials = experiment.trials()
    numbers = "select trialJobId, type, sequence from MetricData"
    retried = [trial for trial in trials if len(nodes_of(trial)) > 1]
    lab.run("trialyard", "export", "-o", "model")
    manifest = json.loads((lab.folder / "model/manifest.json").read_text())
    return SimpleNamespace(
        trials=trials,
        seconds=seconds,
        retried=len(retried),
        resumed=sum("resuming from" in log_of(trial, "trial.stderr") for trial in retried),
        faults={
            "Trials lost": sum(one.status not in ("SUCCEEDED", "EARLY_STOPPED") for one in trials),
            "Metrics lost": (
                stored - Counter(experiment.query("select * from MetricData"))
            ).total(),
            "Metrics stored twice": sum(n - 1 for n in Counter(experiment.query(numbers)).values()),
        },
        exported_score=manifest["scores"]["validation"]["accuracy"],
        exported_test_score=manifest["scores"]["test"]["accuracy"],
    )
