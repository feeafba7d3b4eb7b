"""The Fashion search on Optuna: TPE with its median pruner, in two forked workers."""

import multiprocessing
import sys

import loops
import optuna
from optuna.storages.journal import JournalFileBackend, JournalStorage

seed = int(sys.argv[1])


def open_study(worker):
    return optuna.create_study(
        storage=JournalStorage(JournalFileBackend("study.log")),
        study_name="fashion",
        direction="maximize",
        sampler=optuna.samplers.TPESampler(seed=2 * seed + worker),
        pruner=optuna.pruners.MedianPruner(),
        load_if_exists=True,
    )


def objective(trial):
    def report(accuracy, epoch):
        trial.report(accuracy, epoch)
        if epoch < 4 and trial.should_prune():
            raise optuna.TrialPruned

    point = {
        "features": trial.suggest_categorical("features", [128, 256, 512, 1024]),
        "lr": trial.suggest_float("lr", 1e-4, 0.1, log=True),
        "momentum": trial.suggest_float("momentum", 0, 1),
    }
    return loops.run("tutorial", point | {"epochs": 5}, report)


def work(worker):
    open_study(worker).optimize(objective)


open_study(0)
with multiprocessing.get_context("fork").Pool(2) as workers:
    workers.map(work, range(2), chunksize=1)
