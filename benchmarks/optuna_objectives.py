"""The same Optuna objectives under `trialyard.optimize` and under Optuna, at equal trials."""

import argparse
import json
import statistics

import numpy as np

from benchmarks.common import PEERS, print_table, temporary_lab
from trialyard.data import load

OBJECTIVES = ("sklearn_error", "lightgbm_loss", "torch_loss")
ROWS = 3000  # to train on, and as many to validate


def write_data(path):
    images, labels = (one.numpy() for one in next(load("fashion-mnist").train.batches(2 * ROWS)))
    pixels = images.reshape(-1, 7, 4, 7, 4).mean((2, 4)).reshape(-1, 49).astype("float32")
    np.savez(path, pixels[:ROWS], labels[:ROWS], pixels[ROWS:], labels[ROWS:])


def search(lab, *arguments):
    output = lab.run("python", PEERS / "objectives.py", *arguments, timeout=1800).stdout
    return json.loads(output.splitlines()[-1])


def mean_and_error(values):
    error = statistics.stdev(values) / len(values) ** 0.5
    return f"{statistics.fmean(values):.4f} ± {error:.4f}"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("objectives", nargs="*", default=OBJECTIVES)
    parser.add_argument("--seeds", type=int, default=6)
    parser.add_argument("--trials", type=int, default=30)
    flags, rows = parser.parse_args(), []
    with temporary_lab() as lab:
        lab.env["OMP_NUM_THREADS"] = "1"
        write_data(lab.folder / "fashion.npz")
        for name in flags.objectives:
            for tool in ("trialyard", "optuna"):
                runs = [search(lab, tool, name, seed, flags.trials) for seed in range(flags.seeds)]
                losses, reports = zip(*runs, strict=True)
                rows.append(
                    {
                        "Objective": name,
                        "Tool": tool,
                        "Best loss": mean_and_error(losses),
                        "Steps trained": round(statistics.fmean(reports)),
                    }
                )
    print_table(rows)


if __name__ == "__main__":
    main()
