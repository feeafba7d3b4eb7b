"""A direct run and a search, alone and while other programs take half of the cores."""

import argparse
import contextlib
import subprocess
import sys
import time

from benchmarks.common import medians, print_table, temporary_lab
from tests.harness import ROOT, choice
from trialyard.core.process import usable_cores
from trialyard.data import load

TRAINING = [ROOT / "trials/mnist_cnn.py", "--dataset", "fashion-mnist", "--epochs", 1]
SPINS = {"trialyard": {}, "libgomp's default": {"GOMP_SPINCOUNT": "300000"}}


@contextlib.contextmanager
def busy(cores):
    others = [subprocess.Popen([sys.executable, "-c", "while True: pass"]) for _ in range(cores)]
    try:
        yield
    finally:
        for other in others:
            other.kill()
            other.wait()


def direct_run(lab):
    lab.run("python", *TRAINING, timeout=900)


def search(lab):
    """One trial at a time, so that each has a thread for every core."""
    command = " ".join(map(str, ["trialyard-exec", *TRAINING]))
    config = lab.config(space={"lr": choice(0.01, 0.03)}, trialCommand=command)
    lab.run("trialyard", "run", config, timeout=900)


def seconds(work, variables):
    found = {}
    for name, cores in {"alone": 0, "busy": max(1, usable_cores() // 2)}.items():
        with temporary_lab() as lab, busy(cores):
            lab.env.pop("OMP_NUM_THREADS", None)
            lab.env |= variables
            started = time.time()
            work(lab)
            found[name] = time.time() - started
    return found


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--repeats", type=int, default=2)
    load("fashion-mnist")
    cases = {
        (work.__name__, spin): lambda work=work, spin=spin: seconds(work, SPINS[spin])
        for work in (direct_run, search)
        for spin in SPINS
    }
    found = medians(parser.parse_args().repeats, cases)
    print_table(
        [
            {
                "Work": case[0].replace("_", " "),
                "Spinning": case[1],
                "Seconds alone": f"{found[case, 'alone']:.1f}",
                "Busy": f"{found[case, 'busy']:.1f}",
                "Ratio": f"{found[case, 'busy'] / found[case, 'alone']:.2f}",
            }
            for case in cases
        ]
    )
