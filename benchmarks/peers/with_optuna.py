"""Optuna at its quickest: two workers forked from one import, sharing a journal file."""

import json
import multiprocessing
import sys

import loops
import optuna
from optuna.storages.journal import JournalFileBackend, JournalStorage

loop, points = sys.argv[1], json.loads(sys.argv[2])


def open_study():
    storage = JournalStorage(JournalFileBackend("study.log"))
    return optuna.create_study(storage=storage, study_name="grid", load_if_exists=True)


def objective(trial):
    features, lr = trial.suggest_int("features", 1, 4096), trial.suggest_float("lr", 0, 1)
    return loops.run(loop, {"features": features, "lr": lr}, trial.report)


def work(_):
    open_study().optimize(objective, n_trials=1)


for point in points:
    open_study().enqueue_trial(point)
with multiprocessing.get_context("fork").Pool(2) as workers:
    workers.map(work, points, chunksize=1)
