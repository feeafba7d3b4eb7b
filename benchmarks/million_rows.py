"""The CPU time of `trialyard predict` for a file of a million rows, beside AutoGluon's.

The models are those of `benchmarks.serving`, and the file repeats a table's held-out rows. Each
time is of a whole command on one core: it starts, reads the file, predicts and writes.
"""

import argparse
import resource
from pathlib import Path

import numpy as np
import pandas as pd

from benchmarks.common import PEERS, print_table, temporary_lab
from benchmarks.serving import on_one_core, train
from benchmarks.tables import TABLES
from trialyard import load_model


def cpu_seconds(lab, folder, *command):
    before = sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])
    on_one_core(lab, folder, *command)
    return f"{sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2]) - before:.1f} s"


def measure(lab, flags, table, folder):
    test, many, output = pd.read_csv(folder / "test.csv"), lab.folder / "many.csv", lab.folder / "o"
    test.iloc[np.arange(flags.rows) % len(test)].to_csv(many, index=False)
    members = load_model(folder / "bundle").manifest["table"]["members"]
    ours = lab.programs / "trialyard", "predict", "bundle", many, "-o", output.with_suffix(".csv")
    peer = flags.autogluon, PEERS / "predict_autogluon.py", many, output
    return {
        "Table": table,
        "Members": ", ".join(one["family"] for one in members),
        "trialyard": cpu_seconds(lab, folder, *ours),
        "AutoGluon": cpu_seconds(lab, folder, *peer) if flags.autogluon else "-",
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="holds the tables")
    parser.add_argument("--autogluon", help="the Python of an environment that has it")
    parser.add_argument("--seconds", type=int, default=30, help="of training, for each tool")
    parser.add_argument("--rows", type=int, default=1_000_000)
    parser.add_argument(
        "--only", nargs="+", choices=TABLES, default=["titanic", "taxis", "bank_marketing"]
    )
    parser.add_argument("--models", type=Path, default=Path("runs/serving"), help="keeps them")
    flags = parser.parse_args()
    rows = []
    for table in flags.only:
        folder = flags.models.absolute() / f"{table}-{flags.seconds}"
        with temporary_lab() as lab:
            train(lab, flags, table, folder)
            rows.append(measure(lab, flags, table, folder))
    print_table(rows)


if __name__ == "__main__":
    main()
