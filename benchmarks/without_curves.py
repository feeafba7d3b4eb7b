"""Regret after 30 and 100 trials that report only a result, beside Optuna's TPE and GPSampler."""

import os

os.environ["OMP_NUM_THREADS"] = "1"  # before numpy loads

import argparse
import functools
import itertools
import json
import time
from pathlib import Path

import numpy as np
import pandas as pd

from benchmarks.common import print_table
from benchmarks.curves.searches import optuna_point
from benchmarks.problems import PROBLEMS
from trialyard.search import Tuner

TRIALS = (30, 100)
FIRST_SEED = 1000  # the search was developed on seeds below it


def trialyard(space, evaluate, seed):
    tuner = Tuner("minimize", seed)
    tuner.update_search_space(space)
    for number in range(TRIALS[-1]):
        point = tuner.generate_parameters(number)
        tuner.receive_trial_result(number, point, evaluate(point))


def with_optuna(sampler, space, evaluate, seed):
    import optuna

    optuna.logging.set_verbosity(optuna.logging.ERROR)
    study = optuna.create_study(sampler=getattr(optuna.samplers, sampler)(seed=seed))
    study.optimize(lambda trial: evaluate(optuna_point(trial, space)), TRIALS[-1])


SEARCHES = {
    "trialyard": trialyard,
    "TPE": functools.partial(with_optuna, "TPESampler"),
    "GPSampler": functools.partial(with_optuna, "GPSampler"),
}


def measure(problem, search, seed):
    """Return the true loss of the trial that looks best at each count, and the search's own CPU."""
    rng, results, training = np.random.default_rng(seed), [], []

    def evaluate(point):
        started = time.process_time()
        loss = problem.loss(**point)
        results.append((loss + problem.noise * rng.normal(), loss))
        training.append(time.process_time() - started)
        return results[-1][0]

    started = time.process_time()
    search(problem.space, evaluate, seed)
    seconds = time.process_time() - started - sum(training)
    return [*(min(results[:count])[1] for count in TRIALS), seconds]


def run(args):
    """Add a line for each search to the file, unless it has one."""
    args.keep.touch()
    done = {tuple(json.loads(line)[:3]) for line in args.keep.read_text().splitlines()}
    seeds = range(FIRST_SEED, FIRST_SEED + args.runs)
    for seed, name, search in itertools.product(seeds, PROBLEMS, args.only):
        if (name, search, seed) not in done:
            line = [name, search, seed, *measure(PROBLEMS[name], SEARCHES[search], seed)]
            with args.keep.open("a") as file:
                print(json.dumps(line), file=file)


def show(runs):
    """Print mean regrets. A real problem's is measured from the best that any search found."""
    rows, ahead, level = [], np.zeros(len(TRIALS), int), np.zeros(len(TRIALS), int)
    for name, problem in PROBLEMS.items():
        some = runs[runs.problem == name].set_index("search")[list(TRIALS)]
        regrets = (some - problem.is_real * some.min(axis=None)).groupby("search")
        means, errors = regrets.mean(), regrets.sem()
        rows.append({"Problem": name})
        for search in (search for search in SEARCHES if search in means.index):
            rows[-1][search] = ", ".join(f"{mean:.2g}" for mean in means.loc[search])
        for index, count in enumerate(TRIALS if "trialyard" in means.index[1:] else ()):
            peer = means[count].drop("trialyard").idxmin()
            excess = means[count]["trialyard"] - means[count][peer]
            ahead[index] += excess <= 0
            level[index] += excess <= np.hypot(*errors[count][["trialyard", peer]].fillna(0))
    print_table(rows)
    print(f"\nNo worse than the better peer on {ahead}, or within a standard error on {level}.")
    print("Median CPU seconds:", runs.groupby("search").seconds.median().round(2).to_dict())
    print("Seeds:", runs.groupby("search").seed.nunique().to_dict())


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--keep", type=Path, required=True, help="the file of results")
    parser.add_argument("--runs", type=int, default=8, help="of each search on each problem")
    parser.add_argument("--only", nargs="+", choices=SEARCHES, default=list(SEARCHES))
    args = parser.parse_args()
    run(args)
    columns = ["problem", "search", "seed", *TRIALS, "seconds"]
    show(pd.DataFrame(map(json.loads, args.keep.read_text().splitlines()), columns=columns))
