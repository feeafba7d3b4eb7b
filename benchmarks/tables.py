"""`trialyard tune` beside FLAML, default HistGradientBoosting and a linear model, on five tables.

python -m benchmarks.tables FOLDER [--seconds 60] [--splits 5] [--only NAME] [--results FILE]

FOLDER holds penguins_raw.csv, titanic.csv and winequality-red.csv. Each split is one fold of a
5-fold cut: a tool gets the other four as a file, and is scored on this one. trialyard and its peers
run side by side, each on one core of its own. Results are added to FILE as they come, and a second
run continues from there.
"""

import argparse
import io
import json
import os
import statistics
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

from benchmarks.common import print_table, temporary_lab
from tests.harness import free_port

FILES = {  # the file, its separator and its target
    "penguins": ("penguins_raw.csv", ",", "Species"),
    "titanic": ("titanic.csv", ",", "Survived"),
    "wine quality": ("winequality-red.csv", ";", "quality"),
}
TABLES = (*FILES, "diabetes", "breast cancer")
REGRESSIONS = ("diabetes",)
PEERS = ("boosting", "linear", "FLAML")


def cut(folder, table, split):
    """Training rows, held-out rows, and the target's name."""
    import pandas as pd
    from sklearn import datasets, model_selection

    if table in FILES:
        file, separator, target = FILES[table]
        frame = pd.read_csv(folder / file, sep=separator)
    else:
        load = getattr(datasets, f"load_{table.replace(' ', '_')}")
        frame, target = load(as_frame=True).frame, "target"
    kind = model_selection.KFold if table in REGRESSIONS else model_selection.StratifiedKFold
    train, test = list(kind(5, shuffle=True, random_state=0).split(frame, frame[target]))[split]
    return frame.iloc[train], frame.iloc[test], target


def by_trialyard(train, test, target, is_regression, seconds):
    """With no flag but the target: the task and the metric are its own choice."""
    import pandas as pd

    with temporary_lab() as lab:
        train.to_csv(lab.folder / "train.csv", index=False)
        test.to_csv(lab.folder / "test.csv", index=False)
        flags = ["--target", target, "--budget", f"{seconds}s", "--port", free_port()]
        start = time.monotonic()
        lab.run("trialyard", "tune", "train.csv", *flags, "-o", "model")
        took = time.monotonic() - start
        output = lab.run("trialyard", "predict", "model", "test.csv").stdout
    return pd.read_csv(io.StringIO(output))["prediction"], took


def by_flaml(train, test, target, is_regression, seconds):
    """Its clock starts after its imports and the reading, and stops before its last refit."""
    from flaml import AutoML

    def plain(frame):  # FLAML knows texts only as objects, and LightGBM refuses brackets in names
        texts = dict.fromkeys(frame.select_dtypes("str"), object)
        return frame.astype(texts).set_axis([f"x{n}" for n in range(frame.shape[1])], axis=1)

    task, metric = ("regression", "rmse") if is_regression else ("classification", "accuracy")
    search, start = AutoML(), time.monotonic()
    inputs, targets = plain(train.drop(columns=target)), train[target].to_numpy()
    settings = {"time_budget": seconds, "n_jobs": 1, "seed": 0, "verbose": 0}
    search.fit(inputs, targets, task=task, metric=metric, **settings)
    return search.predict(plain(test)), time.monotonic() - start


def by_default(kinds):
    """One of scikit-learn's models, behind the encoding that skrub recommends for it."""

    def predict(train, test, target, is_regression, seconds):
        from skrub import tabular_pipeline

        start = time.monotonic()
        model = tabular_pipeline(kinds[is_regression])
        model.fit(train.drop(columns=target), train[target])
        return model.predict(test), time.monotonic() - start

    return predict


def tool(name):
    from sklearn import ensemble, linear_model

    boosting = ensemble.HistGradientBoostingClassifier, ensemble.HistGradientBoostingRegressor
    return {
        "trialyard": by_trialyard,
        "FLAML": by_flaml,
        "boosting": by_default([kind(random_state=0) for kind in boosting]),
        "linear": by_default(
            [linear_model.LogisticRegression(max_iter=1000), linear_model.RidgeCV()]
        ),
    }[name]


def work(core, names, flags):
    os.sched_setaffinity(0, {core})  # before numpy loads, and for every process that starts here
    import numpy as np

    for split in range(flags.splits):
        for table in flags.only or TABLES:
            for name in names:
                if (table, name, split) in stored(flags):
                    continue
                train, test, target = cut(flags.folder, table, split)
                is_regression, actual = table in REGRESSIONS, test[target].to_numpy()
                predicted, took = tool(name)(
                    train, test.drop(columns=target), target, is_regression, flags.seconds
                )
                predicted = np.asarray(predicted)
                if is_regression:
                    score = np.sqrt(np.mean((predicted - actual) ** 2))
                else:
                    score = 100 * np.mean(predicted == actual)
                row = {"table": table, "tool": name, "split": split, "budget": flags.seconds}
                line = json.dumps({**row, "score": float(score), "seconds": round(took, 1)})
                with flags.results.open("a") as file:
                    file.write(line + "\n")
                print(line, flush=True)


def stored(flags):
    rows = map(json.loads, flags.results.read_text().splitlines())
    return {(r["table"], r["tool"], r["split"]): r for r in rows if r["budget"] == flags.seconds}


def summary(flags, table):
    results, splits = stored(flags), range(flags.splits)
    sign = -1 if table in REGRESSIONS else 1
    scores = {
        name: [results[table, name, split]["score"] for split in splits]
        for name in ("trialyard", *PEERS)
    }
    means = {name: statistics.mean(some) for name, some in scores.items()}
    best = max(PEERS, key=lambda name: sign * means[name])
    gains = [sign * (a - b) for a, b in zip(scores["trialyard"], scores[best], strict=True)]
    error = statistics.stdev(gains) / len(gains) ** 0.5 if len(gains) > 1 else float("nan")
    longest = max(results[table, "trialyard", split]["seconds"] for split in splits)
    return {
        "Table": table,
        "Score": "RMSE" if table in REGRESSIONS else "accuracy, %",
        **{name: f"{mean:.2f}" for name, mean in means.items()},
        "Gain on the best peer ± standard error": f"{statistics.mean(gains):+.2f} ± {error:.2f}",
        "Longest tune": f"{longest:.0f} s",
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--seconds", type=int, default=60)
    parser.add_argument("--splits", type=int, default=5, choices=range(1, 6))
    parser.add_argument("--only", action="append", choices=TABLES)
    parser.add_argument("--results", type=Path, default=Path("runs/tables.jsonl"))
    flags = parser.parse_args()
    flags.results.parent.mkdir(parents=True, exist_ok=True)
    flags.results.touch()
    cores = sorted(os.sched_getaffinity(0))[:2]
    with ProcessPoolExecutor(len(cores)) as pool:  # with one core, they take turns
        list(pool.map(work, [cores[0], cores[-1]], [["trialyard"], PEERS], [flags] * 2))
    print_table([summary(flags, table) for table in flags.only or TABLES])


if __name__ == "__main__":
    main()
