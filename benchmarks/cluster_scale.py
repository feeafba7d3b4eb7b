"""Many sleeping trials at once on a head and two workers, beside Ray Tune.

Each gets a new cluster, whose nodes share this machine's cores with the manager. Allow 100 MiB of
memory for each trial that runs at once.
"""

import argparse
import contextlib
import json
import shutil
import sys
import tempfile
import time
from collections import Counter

import psutil

from benchmarks.common import PEERS, print_table
from tests.engine.backends.machines import ADDRESS, Cluster, why_no_namespaces
from tests.harness import choice

TRIAL = """
    import nni, sleeping

    nni.report_final_result(sleeping.sleep(nni.get_next_parameter()["x"], *{arguments!r}))
"""
SAMPLE_SECONDS = 3  # reading every process's memory takes time from the trials


class Usage:
    """Of everything that the search runs on the manager's machine, apart from Ray's head."""

    def __init__(self, lab):
        self.lab, self.peak_bytes, self.cpu_seconds = lab, 0, Counter()

    def follow(self, is_over):
        """Returns when the search was over."""
        sampled = 0
        while not is_over():
            if time.time() - sampled > SAMPLE_SECONDS:
                self.sample()
                sampled = time.time()
            time.sleep(0.2)
        ended = time.time()
        self.sample()
        return ended

    def sample(self):
        total = 0
        for process in self.lab.processes():
            with contextlib.suppress(psutil.Error):
                total += process.memory_full_info().pss
                self.cpu_seconds[process.pid] = sum(process.cpu_times()[:2])
        self.peak_bytes = max(self.peak_bytes, total)


def with_trialyard(lab, usage, count, gate, concurrency, seconds):
    shutil.copy(PEERS / "sleeping.py", lab.folder)
    experiment = lab.create(
        TRIAL.format(arguments=(gate, concurrency, seconds)),  # as a flag, the gate would be copied
        {"x": choice(*range(count))},
        trialCommand=f"trialyard-exec --ray {ADDRESS} trial.py",
        trialConcurrency=concurrency,
    )
    ended = usage.follow(lambda: experiment.status() in ("DONE", "ERROR"))
    finals = [trial.final for trial in experiment.wait() if trial.status == "SUCCEEDED"]
    return ended, [(final["started"], final["ended"]) for final in finals]


def with_tune(lab, usage, count, gate, concurrency, seconds):
    peer = PEERS / "sleep_with_ray.py"
    with (lab.folder / "log").open("w") as log:
        arguments = (ADDRESS, count, gate, concurrency, seconds)
        process = lab.spawn("python", peer, *arguments, stdout=log, stderr=log)
    spans = lab.folder / "spans.json"
    ended = usage.follow(lambda: spans.exists() or process.poll() is not None)
    assert process.wait() == 0, (lab.folder / "log").read_text()
    return ended, json.loads(spans.read_text())


SEARCHES = {"trialyard": with_trialyard, "tune": with_tune}


def measure(name, count, concurrency, seconds):
    shared = tempfile.TemporaryDirectory(dir="/var/tmp")  # each machine has its own /tmp
    with contextlib.closing(Cluster()) as cluster, shared as gate:
        cluster.start(f"--num-cpus={-(-concurrency // 2)}")
        lab = cluster.head.lab()
        usage, started = Usage(lab), time.time()
        ended, spans = SEARCHES[name](lab, usage, count, gate, concurrency, seconds)
    busiest = max(usage.cpu_seconds.values())
    all_up = sorted(start for start, _ in spans)[concurrency - 1]
    return {
        "": name,
        "Concurrency": concurrency,
        "Finished": f"{len(spans)} of {count}",
        "Most asleep at once": max(sum(a <= at < b for a, b in spans) for at, _ in spans),
        "Seconds until then": f"{all_up - started:.0f}",
        "Trials/s from then on": f"{len(spans) / (ended - all_up):.1f}",
        "Manager's MiB": f"{usage.peak_bytes / 2**20:.0f}",
        "Its busiest process, CPU ms a trial": f"{1000 * busiest / count:.0f}",
    }


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--concurrency", type=int, nargs="+", default=[64])
    parser.add_argument("--rounds", type=int, default=5, help="trials, in concurrencies")
    parser.add_argument("--seconds", type=float, default=5, help="that each trial sleeps")
    parser.add_argument("--only", nargs="+", choices=SEARCHES, default=list(SEARCHES))
    args = parser.parse_args()
    if reason := why_no_namespaces():
        sys.exit(f"no network namespace can be made: {reason}")
    rows = []
    for concurrency in args.concurrency:
        for name in args.only:
            rows.append(measure(name, args.rounds * concurrency, concurrency, args.seconds))
            print(rows[-1], file=sys.stderr, flush=True)
    print_table(rows)
