"""Regret on recorded learning curves after 5, 10 and 20 full trainings, beside other searches."""

import os

os.environ["OMP_NUM_THREADS"] = "1"  # before numpy loads
os.environ["ORT_DISABLE_TELEMETRY"] = "1"

import argparse
import itertools
import json
import logging
from pathlib import Path

import numpy as np
import pandas as pd

from benchmarks.common import print_table
from benchmarks.curves.searches import SEARCHES
from benchmarks.curves.tasks import FAMILIES, load

TRAININGS = (5, 10, 20)
FEWEST_RUNS = 24  # of a peer that may count as the best; a mean of fewer is mostly luck
FIRST_SEED = 1000  # the search was developed on seeds below it


def regrets(task, search, seed, workers):
    budgets = [count * task.steps for count in TRAININGS]
    return list(map(task.regret, SEARCHES[search](task, seed, workers, budgets)))


def run(args):
    """Add a line for each search to the file, unless it has one."""
    args.keep.touch()
    done = {tuple(json.loads(line)[:5]) for line in args.keep.read_text().splitlines()}
    tasks = {family: load(args.folder, family) for family in args.families} if args.runs else {}
    cases = itertools.product(range(args.runs), args.workers, args.only, args.families)
    for number, workers, search, family in cases:
        task, seed = tasks[family][number % len(tasks[family])], FIRST_SEED + number
        if (key := (family, task.name, search, workers, seed)) not in done:
            line = json.dumps([*key, *regrets(task, search, seed, workers)])
            with args.keep.open("a") as file:
                print(line, file=file)


def show(runs, workers):
    by_search = runs.groupby(["search", "family"])[list(TRAININGS)]
    means, errors, counts = by_search.mean(), by_search.sem(), by_search.size()
    rows = []
    for search in (name for name in SEARCHES if name in set(runs.search)):
        rows.append({f"{workers} at once": search, "runs": counts[search].min()})
        rows[-1] |= dict.fromkeys(FAMILIES, "")
        for family in (name for name in FAMILIES if name in means.loc[search].index):
            mean, error = means.loc[search, family], errors.loc[search, family].max()
            rows[-1][family] = f"{', '.join(f'{x:.2f}' for x in mean)} ± {error:.2f}"
    print_table(rows)
    is_peer = ~means.index.get_level_values("search").str.startswith("trialyard")
    is_peer &= counts >= FEWEST_RUNS
    if "trialyard" in set(runs.search) and is_peer.any():
        compare(means.loc["trialyard"], means[is_peer].groupby("family").min())


def compare(ours, best_peer):
    """Print our regret over the best peer's, and our time to its last regret over its own."""
    logs = np.log(ours / best_peer).dropna()
    print("\nOur regret over the best peer's:", np.exp(logs.mean(axis=1)).round(2).to_dict())
    equal_lengths = np.exp(logs.drop("lengths", errors="ignore").mean(axis=None))
    print(f"Its geometric mean over the families of equal lengths: {equal_lengths:.2f}")
    for family in logs.index:
        falling = np.minimum.accumulate(ours.loc[family].to_numpy())
        target = best_peer.loc[family, TRAININGS[-1]]
        needed = np.exp(np.interp(-np.log(target), -np.log(falling), np.log(TRAININGS)))
        bound = "under " if target > falling[0] else "over " if target < falling[-1] else ""
        print(f"Compute to its last regret, {family}: {bound}{needed / TRAININGS[-1]:.2f}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="holds curves/ and lcbench/")
    parser.add_argument("--keep", type=Path, required=True, help="the file of results")
    parser.add_argument("--runs", type=int, default=48, help="of each search on each family")
    parser.add_argument("--workers", type=int, nargs="+", default=[1, 4])
    parser.add_argument("--families", nargs="+", choices=FAMILIES, default=FAMILIES)
    parser.add_argument("--only", nargs="+", choices=SEARCHES, default=list(SEARCHES))
    args = parser.parse_args()
    logging.disable(logging.WARNING)
    run(args)
    columns = ["family", "task", "search", "workers", "seed", *TRAININGS]
    runs = pd.DataFrame(map(json.loads, args.keep.read_text().splitlines()), columns=columns)
    for workers, some in runs.groupby("workers"):
        show(some, workers)
