"""Time and memory to read a table, up to each column's typed values, beside `pandas.read_csv`.

python -m benchmarks.table_reading [--rows 100000 1000000] [--repeats 3]

The table is made up: an id, numbers with blanks, categories of 5 and of 1,000 values, day-first
dates and short texts. Each run is a process of its own, and is measured from after its imports.
pandas leaves dates and texts as they are written. Neither side encodes anything.
"""

import argparse
import multiprocessing
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np
import pandas as pd

from benchmarks.common import print_table
from trialyard.data.sheets.column import Column
from trialyard.data.sheets.reading import read_table

KINDS = dict.fromkeys(["target", "colour", "shop"], "category") | {"day": "date", "note": "text"}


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


def with_trialyard(path):
    table = read_table(path)
    kinds = {name: KINDS.get(name, "number") for name in table.frame}
    return [table.values(Column(name=name, kind=kinds[name], order="day-first")) for name in kinds]


def measure(read, path):
    before, start, used = kilobytes("VmRSS"), time.perf_counter(), time.process_time()
    read(path)
    seconds = time.perf_counter() - start, time.process_time() - used
    return *seconds, (kilobytes("VmHWM") - before) / 1000


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, nargs="+", default=[100_000, 1_000_000])
    parser.add_argument("--repeats", type=int, default=3)
    flags = parser.parse_args()
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["trialyard.data.sheets.reading"])
    table = []
    for rows in flags.rows:
        with (
            tempfile.TemporaryDirectory() as folder,
            ProcessPoolExecutor(1, context, max_tasks_per_child=1) as pool,
        ):
            write_table(path := Path(folder, "table.csv"), rows)
            readers = [with_trialyard, pd.read_csv] * flags.repeats
            runs = np.array(list(pool.map(measure, readers, [path] * len(readers))))
        ours, pandas = np.median(runs[::2], 0), np.median(runs[1::2], 0)
        table.append(
            {
                "Rows": f"{rows:,}",
                "trialyard": "{:.2f} s, {:.2f} s of CPU, {:,.0f} MB".format(*ours),
                "pandas": "{:.2f} s, {:.2f} s of CPU, {:,.0f} MB".format(*pandas),
                "Ratios": "{:.1f}, {:.1f}, {:.1f}".format(*ours / pandas),
            }
        )
    print_table(table)


if __name__ == "__main__":
    main()
