"""Regret on the LCBench surrogate after a budget of full trainings, beside other searches."""

import os

os.environ["OMP_NUM_THREADS"] = "1"  # before numpy loads
os.environ["ORT_DISABLE_TELEMETRY"] = "1"

import argparse
import logging
import multiprocessing
from functools import partial
from pathlib import Path

import numpy as np
import optuna
from nni.algorithms.hpo.medianstop_assessor import MedianstopAssessor
from nni.algorithms.hpo.random_tuner import RandomTuner
from nni.algorithms.hpo.tpe_tuner import TpeTuner

from benchmarks.common import print_table
from benchmarks.lcbench import EPOCHS, SPACE, Task, task_ids
from tests.simulation import Search
from trialyard.search import Assessor, Tuner


def through_nni(algorithms, task, seed, epochs, **options):
    """Returns the (epochs used, accuracy) of each trial that reached the last epoch."""
    search = Search(task.space, task.curve, *algorithms(seed), **options).run(epochs=epochs)
    return [(trial.ended_at, trial.final) for trial in search.finished]


def through_optuna(pruner, task, seed, epochs):
    sampler = optuna.samplers.TPESampler(seed=seed)
    study = optuna.create_study(  # Hyperband hashes the study's name
        study_name=f"{task.code}-{seed}", direction="maximize", sampler=sampler, pruner=pruner()
    )
    used, results = 0, []
    while used < epochs:
        trial = study.ask()
        for epoch, accuracy in enumerate(task.curve(optuna_point(trial)), start=1):
            used += 1
            trial.report(accuracy, epoch)
            if epoch == EPOCHS:
                study.tell(trial, accuracy)
                results.append((used, accuracy))
            elif trial.should_prune():
                study.tell(trial, state=optuna.trial.TrialState.PRUNED)
                break
    return results


def optuna_point(trial):
    def suggest(name, kind, low, high, *_):
        if kind == "randint":
            return trial.suggest_int(name, low, high - 1)
        draw = trial.suggest_int if kind[0] == "q" else trial.suggest_float
        return draw(name, low, high, log="log" in kind)

    return {name: suggest(name, spec["_type"], *spec["_value"]) for name, spec in SPACE.items()}


def nni_search(algorithms):
    return partial(through_nni, algorithms)


def optuna_search(pruner, **arguments):
    return partial(through_optuna, partial(getattr(optuna.pruners, pruner), **arguments))


UP = {"optimize_mode": "maximize"}
SEARCHES = {
    "trialyard": nni_search(lambda seed: (Tuner(seed=seed, **UP), Assessor(**UP))),
    "NNI: TPE, Medianstop": nni_search(
        lambda seed: (TpeTuner(seed=seed, **UP), MedianstopAssessor(start_step=4, **UP))
    ),
    "Random search": nni_search(lambda seed: (RandomTuner(seed=seed), None)),
    "Optuna: TPE, median": optuna_search("MedianPruner", n_warmup_steps=4),
    "Optuna: TPE, Hyperband": optuna_search("HyperbandPruner", max_resource=EPOCHS),
    "Optuna: TPE, Hyperband from epoch 4": optuna_search(
        "HyperbandPruner", min_resource=4, max_resource=EPOCHS
    ),
    "Optuna: TPE, halving from epoch 4": optuna_search(
        "SuccessiveHalvingPruner", min_resource=4, reduction_factor=3
    ),
}
OURS_AND_NNI = list(SEARCHES)[:2]
# name -> the searches, their budgets in full trainings, and how the trials run
SETTINGS = {
    "one-worker": (list(SEARCHES), (10, 20), {}),
    "four-workers": (OURS_AND_NNI, (10, 20), {"workers": 4}),
    "no-intermediate": (OURS_AND_NNI, (20, 60), {"intermediate": False}),
    "categorical": (OURS_AND_NNI, (10, 20), {}),
}


def regrets(folder, setting, name, seeds, task_id):
    _, budgets, options = SETTINGS[setting]
    task, rows = Task(folder, task_id, setting == "categorical"), []
    for seed in seeds:
        results = SEARCHES[name](task, seed * 100 + task.code, budgets[-1] * EPOCHS, **options)
        within = [[score for used, score in results if used <= b * EPOCHS] for b in budgets]
        rows.append([task.regret(max(scores, default=task.median)) for scores in within])
    return rows


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="holds model.onnx and its two JSON files")
    parser.add_argument("--seeds", type=int, default=10)
    parser.add_argument("--first-seed", type=int, default=1000)
    parser.add_argument("--settings", nargs="+", choices=SETTINGS, default=list(SETTINGS))
    parser.add_argument("--only", nargs="+", choices=SEARCHES, default=list(SEARCHES))
    parser.add_argument("--processes", type=int, default=2)
    args = parser.parse_args()
    logging.disable(logging.WARNING)
    seeds = range(args.first_seed, args.first_seed + args.seeds)
    with multiprocessing.get_context("fork").Pool(args.processes) as pool:
        for setting in args.settings:
            names, budgets, _ = SETTINGS[setting]
            rows = []
            for name in (name for name in names if name in args.only):
                work = partial(regrets, args.folder, setting, name, seeds)
                table = np.array(pool.map(work, task_ids(args.folder), 1))  # task, seed, budget
                errors = np.sqrt(table.var(1, ddof=1).mean(0) / table[..., 0].size)
                cells = zip(budgets, table.mean((0, 1)), errors, strict=True)
                rows.append(
                    {setting: name} | {f"{b} trainings": f"{m:.3f} ± {e:.3f}" for b, m, e in cells}
                )
            print_table(rows)
