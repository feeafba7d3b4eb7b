"""The CPU time of `trialyard predict` for a file of a million rows, beside AutoGluon's.

The models are those of `benchmarks.serving`, and the file repeats a table's held-out rows. Each
time is of a whole command on one core: it starts, reads the file, predicts and writes.
"""

import resource

import numpy as np
import pandas as pd

from benchmarks.common import PEERS
from benchmarks.serving import main, on_one_core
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


if __name__ == "__main__":
    main(__doc__, measure, timed_rows=1_000_000)
