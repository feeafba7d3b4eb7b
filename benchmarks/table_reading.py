"""Time and memory to read and encode a table, from 100,000 to 1,000,000 rows.

python -m benchmarks.table_reading [--rows 100000 300000 1000000] [--repeats 2]

The table is made up: an id, numbers with blanks, categories of 5 and of 1,000 values, day-first
dates and short texts. Each run is a process of its own, and is measured from after its imports.
Beside it, pandas reads the same file and encodes nothing.
"""

import argparse
import multiprocessing
import statistics
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np
import pandas as pd

from benchmarks.common import print_table
from trialyard.tables.options import Options
from trialyard.tables.prepare import prepare


def write_table(path, rows):
    rng = np.random.default_rng(0)

    def picks(values):
        return pd.Series(values).take(rng.integers(len(values), size=rows)).array

    words = [f"word{n}" for n in range(300)]
    frame = pd.DataFrame({f"x{n}": rng.normal(size=rows).round(4) for n in range(4)})
    frame["target"] = np.where(frame["x0"] + rng.normal(size=rows) > 0, "yes", "no")
    frame["x1"] = frame["x1"].mask(rng.random(rows) < 0.1)
    frame["colour"] = picks(["red", "green", "blue", "black", "white"])
    frame["shop"] = picks([f"shop-{n}" for n in range(1000)])
    frame["day"] = picks(pd.date_range("2020-01-01", periods=1500).strftime("%d/%m/%Y"))
    frame["note"] = picks(words) + " " + picks(words) + " " + picks(words)
    frame.to_csv(path, index_label="id")


def kilobytes(field):
    lines = Path("/proc/self/status").read_text().splitlines()
    return next(int(line.split()[1]) for line in lines if line.startswith(field))


def measure(path):
    before, start = kilobytes("VmRSS"), time.perf_counter()
    prepare(path, path.parent / "work", Options(target="target"))
    seconds, megabytes = time.perf_counter() - start, (kilobytes("VmHWM") - before) / 1000
    start = time.perf_counter()
    pd.read_csv(path)
    return seconds, megabytes, time.perf_counter() - start


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, nargs="+", default=[100_000, 300_000, 1_000_000])
    parser.add_argument("--repeats", type=int, default=2)
    flags = parser.parse_args()
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["trialyard.tables.prepare"])
    table = []
    for rows in flags.rows:
        with (
            tempfile.TemporaryDirectory() as folder,
            ProcessPoolExecutor(1, context, max_tasks_per_child=1) as pool,
        ):
            write_table(path := Path(folder, "table.csv"), rows)
            runs = pool.map(measure, [path] * flags.repeats)
            seconds, megabytes, pandas = map(statistics.median, zip(*runs, strict=True))
        table.append(
            {
                "Rows": f"{rows:,}",
                "Read and encode": f"{seconds:.1f} s",
                "A row": f"{seconds / rows * 1e6:.1f} µs",
                "Peak memory": f"{megabytes:,.0f} MB",
                "Memory a row": f"{megabytes / rows * 1e6:,.0f} B",
                "pandas, reading only": f"{pandas:.2f} s",
            }
        )
    print_table(table)


if __name__ == "__main__":
    main()
