"""`trialyard tune` beside AutoGluon's medium and best presets, on the same cores.

A quarter of each table's rows is held out. Results are added to a file as they come, and a second
run continues from there.
"""

import argparse
import json
import math
import os
import queue
import statistics
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pandas as pd
from sklearn.metrics import roc_auc_score
from sklearn.model_selection import train_test_split

from benchmarks.common import PEERS, print_table, temporary_lab
from benchmarks.large_tables import LARGE
from tests.harness import free_port

TABLES = {  # the target, which is None for the last column of a file with no header; the metric
    "abalone": (None, "rmse"),
    "bank_marketing": ("y", "roc-auc"),
    "beijing_pm25": ("pm2.5", "rmse"),
    "cell_segmentation": ("Class", "roc-auc"),
    "life_expectancy": ("Life expectancy", "rmse"),
    "mammography": (None, "roc-auc"),
    "penguins_raw": ("Species", "log-loss"),
    "spambase": ("type", "roc-auc"),
    "taxis": ("tip", "rmse"),
    "titanic": ("Survived", "roc-auc"),
    "vehicle": ("Class", "log-loss"),
    "vowel": ("Class", "log-loss"),
    "weight_lifting": ("classe", "log-loss"),
    "winequality-red": ("quality", "log-loss"),
    "winequality-white": (None, "rmse"),
    "made_up_long": ("y", "roc-auc"),
    "made_up_wide": ("y", "rmse"),
    "fashion_pixels": ("y", "log-loss"),
}
PRESETS = ("medium", "best")
NO_MODEL = b"No models were trained"  # AutoGluon ran out of time, so its other preset counts
PATIENCE, TIMED_OUT = 10, 124  # budgets, after which a tool has no model either; timeout's status


def cut(folder, table, seed):
    """Training rows, held-out rows, and the target's name."""
    target, metric = TABLES[table]
    if table in LARGE:
        frame = LARGE[table]()
    else:
        [path] = folder.glob(f"{table}.csv*")
        frame = pd.read_csv(path, sep=None, engine="python", header=0 if target else None)
    frame.columns = [name.strip() if target else f"x{name}" for name in frame.columns]
    target = target or frame.columns[-1]
    frame = frame.dropna(subset=target)
    strata = None if metric == "rmse" else frame[target]
    return *train_test_split(frame, test_size=0.25, random_state=seed, stratify=strata), target


def error(predictions, actual, metric):
    if metric == "rmse":
        return float(np.sqrt(np.mean((predictions["prediction"] - actual.to_numpy()) ** 2)))
    names = "probability_" + actual.astype(str).to_numpy()
    if metric == "roc-auc":
        return 1 - roc_auc_score(names == names[0], predictions[names[0]])
    given = predictions.reindex(columns=names[np.unique(names, return_index=True)[1]], fill_value=0)
    chances = given.to_numpy()[np.arange(len(names)), given.columns.get_indexer(names)]
    return float(-np.log(chances.clip(1e-15)).mean())


def measure(flags, table, tool, cores):
    train, test, target = cut(flags.folder, table, flags.seed)
    metric, pinned = TABLES[table][1], ["taskset", "-c", ",".join(map(str, cores))]
    seconds = setting(flags, tool)["seconds"]
    with temporary_lab() as lab:

        def run(*command):
            words = ["timeout", str(PATIENCE * seconds), *pinned, *map(str, command)]
            done = subprocess.run(words, cwd=lab.folder, env=lab.env, capture_output=True)
            log = flags.results.with_name(f"{table}-{tool}-{seconds}.log")
            with log.open("ab") as file:
                file.write(done.stdout + done.stderr)
            if NO_MODEL not in done.stderr and done.returncode != TIMED_OUT:
                done.check_returncode()
            return done.stdout

        train.to_csv(lab.folder / "train.csv", index=False)
        test.drop(columns=target).to_csv(lab.folder / "test.csv", index=False)
        path = lab.folder / "predictions.csv"
        if tool == "trialyard":
            program, started = lab.programs / "trialyard", time.monotonic()
            options = ["--target", target, "--metric", metric, "--budget", f"{seconds}s"]
            options += ["--split", "random"]  # as the held-out rows are
            run(program, "tune", "train.csv", *options, "--port", free_port(), "-o", "model")
            took = time.monotonic() - started
            run(program, "predict", "model", "test.csv", "-o", path)
        else:
            script = PEERS / "with_autogluon.py"
            output = run(flags.autogluon, script, tool, target, metric, seconds)
            took = json.loads(output.splitlines()[-1]) if path.exists() else seconds
        found = error(pd.read_csv(path), test[target], metric) if path.exists() else math.inf
    row = {"table": table, "tool": tool, **setting(flags, tool)}
    row |= {"error": found, "took": round(took, 1)}
    with flags.results.open("a") as file:
        print(json.dumps(row), file=file)


def setting(flags, tool):
    seconds = flags.seconds if tool == "trialyard" else flags.peer_seconds
    return {"seconds": seconds, "cores": flags.cores, "seed": flags.seed}


def stored(flags):
    rows = map(json.loads, flags.results.read_text().splitlines())
    rows = (row for row in rows if setting(flags, row["tool"]).items() <= row.items())
    return {(row["table"], row["tool"]): row for row in rows}


def show(flags):
    results, rows, ratios = stored(flags), [], []
    for table in flags.only:
        if all((table, tool) in results for tool in ("trialyard", *PRESETS)):
            runs = {tool: results[table, tool] for tool in ("trialyard", *PRESETS)}
            ratios.append(runs["trialyard"]["error"] / min(runs[p]["error"] for p in PRESETS))
            cells = {tool: f"{r['error']:.4g} ({r['took']:.0f} s)" for tool, r in runs.items()}
            rows.append({"Table": table, **cells, "Ratio": f"{ratios[-1]:.2f}"})
    if rows:
        print_table(rows)
        mean, median = statistics.geometric_mean(ratios), statistics.median(ratios)
        print(f"\nGeometric mean {mean:.3f}, median {median:.3f}, largest {max(ratios):.3f}")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="holds the tables")
    parser.add_argument("--autogluon", help="the Python of an environment that has it")
    parser.add_argument("--seconds", type=int, default=30, help="for trialyard")
    parser.add_argument("--peer-seconds", type=int, default=60, help="for each preset")
    parser.add_argument("--cores", type=int, default=1, help="for each tool; the rest run others")
    parser.add_argument("--seed", type=int, default=0, help="of the split")
    parser.add_argument("--only", nargs="+", choices=TABLES, default=list(TABLES))
    parser.add_argument("--tools", nargs="+", default=["trialyard", *PRESETS])
    parser.add_argument("--results", type=Path, default=Path("runs/tables.jsonl"))
    flags = parser.parse_args()
    flags.results.parent.mkdir(parents=True, exist_ok=True)
    flags.results.touch()
    cores, free = sorted(os.sched_getaffinity(0)), queue.Queue()
    for first in range(0, len(cores) - flags.cores + 1, flags.cores):
        free.put(cores[first : first + flags.cores])

    def on_free_cores(job):
        taken = free.get()
        try:
            measure(flags, *job, taken)
        finally:
            free.put(taken)

    jobs = [(table, tool) for tool in flags.tools for table in flags.only]
    with ThreadPoolExecutor(free.qsize()) as pool:
        list(pool.map(on_free_cores, [job for job in jobs if job not in stored(flags)]))
    show(flags)


if __name__ == "__main__":
    main()
