"""Regret on recorded learning curves after 5, 10 and 20 full trainings, beside other searches."""

import os

os.environ["OMP_NUM_THREADS"] = "1"  # before numpy loads
os.environ["ORT_DISABLE_TELEMETRY"] = "1"

import argparse
import itertools
import json
import logging
import math
from pathlib import Path

import numpy as np
import pandas as pd

from benchmarks.common import print_table
from benchmarks.curves.searches import SEARCHES, simulate
from benchmarks.curves.tasks import FAMILIES, load

TRAININGS = (5, 10, 20)
FIRST_SEED = 1000  # the search was developed on seeds below it


def regrets(task, search, seed, workers):
    finished = simulate(task, SEARCHES[search](task, seed), TRAININGS[-1] * task.steps, workers)
    found = ([loss for step, loss in finished if step <= n * task.steps] for n in TRAININGS)
    return [task.regret(min(losses, default=math.inf)) for losses in found]


def run(args):
    """One line for each search in the file, so that a later call adds only what is missing."""
    args.keep.touch()
    done = {tuple(json.loads(line)[:5]) for line in args.keep.read_text().splitlines()}
    tasks = {family: load(args.folder, family) for family in FAMILIES} if args.runs else {}
    cases = itertools.product(range(args.runs), args.workers, args.only, FAMILIES)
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
        for family in FAMILIES:
            mean, error = means.loc[search, family], errors.loc[search, family].max()
            rows[-1][family] = f"{', '.join(f'{x:.2f}' for x in mean)} ± {error:.2f}"
    print_table(rows)
    ours = [name for name in set(runs.search) if name.startswith("trialyard")]
    if "trialyard" in ours and len(rows) > len(ours):
        best_peer = means.drop(ours).groupby("family").min()
        ratios = (means.loc["trialyard"] / best_peer).mean()
        print("\nOur regret over the best peer's:", np.round(ratios.to_numpy(), 2))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="holds curves/ and lcbench/")
    parser.add_argument("--keep", type=Path, required=True, help="the file of results")
    parser.add_argument("--runs", type=int, default=48, help="of each search on each family")
    parser.add_argument("--workers", type=int, nargs="+", default=[1, 4])
    parser.add_argument("--only", nargs="+", choices=SEARCHES, default=list(SEARCHES))
    args = parser.parse_args()
    logging.disable(logging.WARNING)
    run(args)
    columns = ["family", "task", "search", "workers", "seed", *TRAININGS]
    runs = pd.DataFrame(map(json.loads, args.keep.read_text().splitlines()), columns=columns)
    for workers, some in runs.groupby("workers"):
        show(some, workers)
