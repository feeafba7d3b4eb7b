"""`trialyard tune fashion-mnist`, and its bundle's accuracy on the 10,000 test images.

python -m benchmarks.tune_fashion [--budget 10m] [--repeats 1]
"""

import argparse
import json
import time

import numpy as np

import trialyard
from benchmarks.common import print_table, temporary_lab
from trialyard.data import load
from trialyard.tune.task import parse_budget


def tune(budget, seed):
    data = load("fashion-mnist")  # so that no download counts against the budget
    with temporary_lab() as lab:
        flags = ["--budget", budget, "--seed", seed, "-o", "model"]
        limit, started = parse_budget(budget), time.time()
        said = lab.run("trialyard", "tune", "fashion-mnist", *flags, timeout=2 * limit + 60).stdout
        seconds = time.time() - started
        print(said, flush=True)
        manifest = json.loads((lab.folder / "model/manifest.json").read_text())
        predicted = trialyard.load_model(lab.folder / "model").predict(data.test.inputs.numpy())
    actual = np.array(data.classes)[data.test.targets.numpy()]
    return {
        "Budget": budget,
        "Seed": seed,
        "Seconds": f"{seconds:.0f}",
        "Share of the budget": f"{seconds / limit:.0%}",
        "Width": manifest["parameters"]["width"],
        "Validation accuracy": f"{manifest['scores']['validation']['accuracy']:.4f}",
        "Test accuracy": f"{np.mean(np.asarray(predicted) == actual):.4f}",
    }


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--budget", nargs="+", default=["10m"])
    parser.add_argument("--repeats", type=int, default=1)
    arguments = parser.parse_args()
    seeds = range(arguments.repeats)
    print_table([tune(budget, seed) for budget in arguments.budget for seed in seeds])
