"""One function, searched by each tool with two jobs: TOOL TRIALS REPORTS.

With no reports it fits a scikit-learn model, whose time does not depend on its parameters. With
some it only waits and reports. `loop` calls it without a search, and `fork` in a new process each
time. The best score is printed last.
"""

import gc
import multiprocessing
import os
import sys
import time
from pathlib import Path

from sklearn.datasets import load_digits
from sklearn.linear_model import SGDClassifier

JOBS, PASSES, PAUSE_SECONDS = 2, 20, 0.005
RANGES = {"alpha": (1e-7, 1e-2), "eta0": (1e-4, 1), "power_t": (0.05, 0.8)}
MIDDLE = {name: (low * high) ** 0.5 for name, (low, high) in RANGES.items()}
STORAGE = "study.db"
STARTS = Path(os.environ["STARTS"])  # outside the working folder, of which a trial has a copy
STARTED = time.time()

tool, trials, reports = sys.argv[1], int(sys.argv[2]), int(sys.argv[3])
images, labels = load_digits(return_X_y=True)


def fit(parameters):
    with STARTS.open("a") as starts:
        print(time.time(), file=starts)
    fixed = {"loss": "log_loss", "learning_rate": "invscaling", "max_iter": PASSES, "tol": None}
    model = SGDClassifier(**parameters, **fixed, random_state=0)
    return model.fit(images[:1300] / 16, labels[:1300]).score(images[1300:] / 16, labels[1300:])


def wait(_):
    """Each curve lies above all before it, so no trial is stopped."""
    lead = time.time() - STARTED
    for step in range(reports):
        time.sleep(PAUSE_SECONDS)
        yield lead + step


def in_jobs(work):
    """Return the best of what `work(count)` gives in each job's process."""
    with multiprocessing.get_context("fork").Pool(JOBS) as pool:
        return max(pool.map(work, [trials // JOBS] * JOBS))


def loop(count):
    return max(max(wait(MIDDLE)) if reports else fit(MIDDLE) for _ in range(count))


def fork(count):
    """The least that a process for each trial costs: from a warm parent, and with no clean-up."""
    score = fit(MIDDLE)
    gc.freeze()
    for _ in range(count - 1):
        if os.fork() == 0:
            fit(MIDDLE)
            os._exit(0)
        assert os.wait()[1] == 0
    return score


def with_trialyard(**options):
    import trialyard

    space = {name: f"loguniform{bounds}" for name, bounds in RANGES.items()}
    result = trialyard.optimize(
        wait if reports else fit, space, maximize="score", trials=trials, jobs=JOBS, **options
    )
    assert result.trials["status"].tolist() == ["SUCCEEDED"] * trials
    return result.best.score


def objective(trial):
    parameters = {name: trial.suggest_float(name, *RANGES[name], log=True) for name in RANGES}
    if not reports:
        return fit(parameters)
    for step, score in enumerate(wait(parameters)):
        trial.report(score, step)
        trial.should_prune()
    return score


def optuna_study(count=0, threads=1):
    import optuna

    study = optuna.create_study(
        study_name="s", storage=f"sqlite:///{STORAGE}", direction="maximize", load_if_exists=True
    )
    study.optimize(objective, count, n_jobs=threads)
    return count and study.best_value


def rustuna_study(count=0):
    import rustuna

    storage = rustuna.storages.SQLite3Storage(STORAGE, create_database=not count)
    study = rustuna.create_study(
        study_name="s", storage=storage, direction="maximize", load_if_exists=True
    )
    study.optimize(objective, count)
    return count and study.best_trial.values[0]


def in_processes(study):
    study()  # which makes the database, before the jobs can race to
    return in_jobs(study)


TOOLS = {
    "loop": lambda: in_jobs(loop),
    "fork": lambda: in_jobs(fork),
    "trialyard": with_trialyard,
    "reused": lambda: with_trialyard(reuse_workers=True),
    "threads": lambda: optuna_study(trials, JOBS),
    "processes": lambda: in_processes(optuna_study),
    "rustuna": lambda: in_processes(rustuna_study),
}

if __name__ == "__main__":
    print(TOOLS[tool]())
