"""The hypervolume of the Pareto front after 50 and 200 trials, beside Optuna's default sampler."""

import os

os.environ["OMP_NUM_THREADS"] = "1"  # before numpy loads

import argparse
import functools
import math
import warnings

import numpy as np
import optuna
from sklearn.datasets import load_digits
from sklearn.ensemble import RandomForestClassifier
from sklearn.model_selection import train_test_split

from benchmarks.common import print_table
from benchmarks.curves.searches import optuna_point
from trialyard.search import Tuner

TRIALS = (50, 200)


def zdt3(point):
    """Zitzler, Deb and Thiele (2000): a front in five pieces."""
    first, *rest = point.values()
    g = 1 + 9 * np.mean(rest)
    return first, g - math.sqrt(first * g) - first * math.sin(10 * math.pi * first)


def dtlz2(point):
    """Deb, Thiele, Laumanns and Zitzler (2002): three goals, and an eighth of a sphere."""
    first, second, *rest = point.values()
    radius = 1 + sum((x - 0.35) ** 2 for x in rest)  # moved off the middle, where our search starts
    a, b = first * math.pi / 2, second * math.pi / 2
    return radius * np.array([math.cos(a) * math.cos(b), math.cos(a) * math.sin(b), math.sin(a)])


@functools.cache
def digits():
    return train_test_split(*load_digits(return_X_y=True), test_size=0.5, random_state=0)


def forest(point):
    """Real training: a random forest's error on scikit-learn's digits, and its size."""
    train, validation, labels, truth = digits()
    model = RandomForestClassifier(**point, random_state=0).fit(train, labels)
    nodes = sum(tree.tree_.node_count for tree in model.estimators_)
    return 1 - model.score(validation, truth), math.log10(nodes)


def unit_cube(size):
    return {f"x{n}": {"_type": "uniform", "_value": [0, 1]} for n in range(size)}


FOREST_SPACE = {
    "n_estimators": {"_type": "qloguniform", "_value": [1, 32, 1]},
    "max_leaf_nodes": {"_type": "qloguniform", "_value": [4, 256, 1]},
    "min_samples_leaf": {"_type": "qloguniform", "_value": [1, 32, 1]},
    "max_features": {"_type": "loguniform", "_value": [0.02, 0.5]},
    "max_samples": {"_type": "uniform", "_value": [0.1, 1]},
}
# Each with its space and its reference point. Every goal is minimised.
PROBLEMS = {
    "ZDT3": (zdt3, unit_cube(6), (1.1, 3)),
    "DTLZ2": (dtlz2, unit_cube(6), (1.5, 1.5, 1.5)),
    "Forest": (forest, FOREST_SPACE, (0.3, 4)),
}


def with_trialyard(function, space, goals, seed):
    names = [f"goal{n}" for n in range(goals)]
    tuner = Tuner(seed=seed, minimize=names)
    tuner.update_search_space(space)
    for number in range(TRIALS[-1]):
        point = tuner.generate_parameters(number)
        yield (values := list(map(float, function(point))))
        tuner.receive_trial_result(number, point, dict(zip(names, values, strict=True)))
        tuner.trial_end(number, True)


def with_optuna(function, space, goals, seed):
    study = optuna.create_study(directions=["minimize"] * goals)
    study.sampler = type(study.sampler)(seed=seed)
    for _ in range(TRIALS[-1]):
        trial = study.ask()
        yield (values := list(map(float, function(optuna_point(trial, space)))))
        study.tell(trial, values)


def hypervolume(points, reference):
    """Exact: slices along the last goal."""
    points = points[(points < reference).all(1)]
    if not len(points) or len(reference) == 1:
        return reference[0] - points.min(initial=reference[0])
    points = points[points[:, -1].argsort()]
    depths = np.diff(np.append(points[:, -1], reference[-1]))
    areas = (hypervolume(points[: n + 1, :-1], reference[:-1]) for n in range(len(points)))
    return sum(depth * area for depth, area in zip(depths, areas, strict=True))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=8)
    args = parser.parse_args()
    optuna.logging.set_verbosity(optuna.logging.ERROR)
    warnings.simplefilter("ignore")
    print("Optuna's default:", type(optuna.create_study(directions=["minimize"] * 2).sampler))
    for name, (function, space, reference) in PROBLEMS.items():
        rows = []
        for search in (with_trialyard, with_optuna):
            seeds = range(1000, 1000 + args.seeds)
            runs = [np.array(list(search(function, space, len(reference), seed))) for seed in seeds]
            rows.append({name: search.__name__.removeprefix("with_")})
            for trials in TRIALS:
                volumes = [hypervolume(run[:trials], np.array(reference)) for run in runs]
                error = np.std(volumes, ddof=1) / math.sqrt(args.seeds)
                rows[-1][f"{trials} trials"] = f"{np.mean(volumes):.4f} ± {error:.4f}"
        print_table(rows)
