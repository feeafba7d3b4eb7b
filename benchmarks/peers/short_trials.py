"""One function, searched by each tool with two jobs: TOOL TRIALS REPORTS.

With no reports it fits a scikit-learn model, whose time does not depend on its parameters. With
some it only waits and reports. `loop` calls it without a search. The best score is printed last.
"""

import multiprocessing
import sys
import time

from sklearn.datasets import load_digits
from sklearn.linear_model import SGDClassifier

JOBS, PASSES, PAUSE_SECONDS = 2, 20, 0.01
RANGES = {"alpha": (1e-7, 1e-2), "eta0": (1e-4, 1), "power_t": (0.05, 0.8)}
STORAGE = "sqlite:///study.db"
STARTED = time.time()

tool, trials, reports = sys.argv[1], int(sys.argv[2]), int(sys.argv[3])
images, labels = load_digits(return_X_y=True)


def fit(parameters):
    with open("starts", "a") as starts:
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


def loop():
    middle = {name: (low * high) ** 0.5 for name, (low, high) in RANGES.items()}
    return max(max(wait(middle)) if reports else fit(middle) for _ in range(trials))


def with_trialyard():
    import trialyard

    space = {name: f"loguniform{bounds}" for name, bounds in RANGES.items()}
    function = wait if reports else fit
    result = trialyard.optimize(function, space, maximize="score", trials=trials, jobs=JOBS)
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


def work(count, threads):
    import optuna

    optuna.load_study(study_name="s", storage=STORAGE).optimize(objective, count, n_jobs=threads)


def with_optuna(processes):
    import optuna

    study = optuna.create_study(study_name="s", storage=STORAGE, direction="maximize")
    with multiprocessing.get_context("fork").Pool(processes) as pool:
        pool.starmap(work, [(trials // processes, JOBS // processes)] * processes)
    return study.best_value


TOOLS = {
    "loop": loop,
    "trialyard": with_trialyard,
    "threads": lambda: with_optuna(1),
    "processes": lambda: with_optuna(JOBS),
}

if __name__ == "__main__":
    print(TOOLS[tool]())
