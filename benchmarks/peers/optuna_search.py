"""A search by Optuna's TPE with Hyperband, in two forked workers.

Its arguments are `fashion` or `convnet`, a seed, and for `fashion` a function of `loops`.
"""

import json
import multiprocessing
import sys
import time

import optuna
from optuna.storages.journal import JournalFileBackend, JournalStorage

task, seed = sys.argv[1], int(sys.argv[2])
if task == "fashion":
    import loops

    EPOCHS = 5
else:
    from convnet import EPOCHS, train


def open_study(worker):
    return optuna.create_study(
        storage=JournalStorage(JournalFileBackend("study.log")),
        study_name=f"{task}-{seed}",  # which Hyperband hashes to choose brackets
        direction="maximize",
        sampler=optuna.samplers.TPESampler(seed=2 * seed + worker),
        pruner=optuna.pruners.HyperbandPruner(max_resource=EPOCHS),
        load_if_exists=True,
    )


def accuracies(trial):
    if task == "fashion":
        return getattr(loops, sys.argv[3])(
            features=trial.suggest_categorical("features", [128, 256, 512, 1024]),
            lr=trial.suggest_float("lr", 1e-4, 0.1, log=True),
            momentum=trial.suggest_float("momentum", 0, 1),
            epochs=EPOCHS,
        )
    return train(
        lr=trial.suggest_float("lr", 1e-4, 1, log=True),
        momentum=trial.suggest_float("momentum", 0, 0.99),
        weight_decay=trial.suggest_float("weight_decay", 1e-6, 0.1, log=True),
        dropout=trial.suggest_float("dropout", 0, 0.8),
        channels=trial.suggest_int("channels", 4, 32, log=True),
    )


def objective(trial):
    for epoch, accuracy in enumerate(accuracies(trial), 1):
        trial.report(accuracy, epoch)
        if epoch < EPOCHS and trial.should_prune():
            raise optuna.TrialPruned
    with open("results.jsonl", "a") as results:
        print(json.dumps([time.time(), accuracy]), file=results)
    return accuracy


def work(worker):
    open_study(worker).optimize(objective)


open_study(0)
with multiprocessing.get_context("fork").Pool(2) as workers:
    workers.map(work, range(2), chunksize=1)
