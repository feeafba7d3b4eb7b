"""Twelve problems without learning curves: six test functions, and six models on real data.

Each has a space and a loss to minimise. A test function's best loss is 0.
"""

import functools
import math
import warnings
from collections.abc import Callable
from typing import NamedTuple

import numpy as np


class Problem(NamedTuple):
    space: dict
    loss: Callable
    noise: float = 0  # the deviation of what a search sees; its regret is that of the true loss
    is_real: bool = False


def spec(kind, *values):
    return {"_type": kind, "_value": list(values)}


def box(count, low, high):
    return {f"x{number}": spec("uniform", low, high) for number in range(count)}


def branin(x0, x1):
    valley = (x1 - 5.1 / (4 * math.pi**2) * x0**2 + 5 / math.pi * x0 - 6) ** 2
    return valley + 10 * (1 - 1 / (8 * math.pi)) * math.cos(x0) + 10 - 5 / (4 * math.pi)


HARTMANN_WIDTHS = np.array(
    [
        [10, 3, 17, 3.5, 1.7, 8],
        [0.05, 10, 17, 0.1, 8, 14],
        [3, 3.5, 1.7, 10, 17, 8],
        [17, 8, 0.05, 10, 0.1, 14],
    ]
)
HARTMANN_CENTRES = 1e-4 * np.array(
    [
        [1312, 1696, 5569, 124, 8283, 5886],
        [2329, 4135, 8307, 3736, 1004, 9991],
        [2348, 1451, 3522, 2883, 3047, 6650],
        [4047, 8828, 8732, 5743, 1091, 381],
    ]
)


def hartmann(**point):
    distances = (HARTMANN_WIDTHS * (list(point.values()) - HARTMANN_CENTRES) ** 2).sum(1)
    return 3.32237 - float(np.exp(-distances) @ [1, 1.2, 3, 3.2])


def rosenbrock(**point):
    x = np.array(list(point.values()))
    return float((100 * (x[1:] - x[:-1] ** 2) ** 2 + (1 - x[:-1]) ** 2).sum())


def ackley(**point):
    """Its optimum is moved away from the middle, where our search starts."""
    x = np.array(list(point.values())) - 16 * np.cos(np.arange(len(point)) * 2.4)
    bowl = -20 * math.exp(-0.2 * math.sqrt(np.mean(x**2)))
    return bowl - math.exp(np.mean(np.cos(2 * math.pi * x))) + 20 + math.e


def categories(optimizer, activation, layers, width, lr):
    """Each optimizer has its own best rate, so the best one looks poor at the others' rates."""
    penalty, rate = {"a": (0.25, -2), "b": (0, -4), "c": (0.4, -1.5), "d": (0.15, -3)}[optimizer]
    size = 0.05 * (layers - 5) ** 2 + 0.1 * math.log2(width / 96) ** 2
    return (
        penalty + {"p": 0.1, "q": 0.3, "r": 0}[activation] + size + (math.log10(lr) - rate) ** 2 / 4
    )


@functools.cache
def split(name):
    """Return the scaled training and validation halves of one of scikit-learn's data sets."""
    from sklearn import datasets, model_selection, preprocessing

    warnings.simplefilter("ignore")  # many points do not converge
    X, y = getattr(datasets, f"load_{name}")(return_X_y=True)
    y = preprocessing.scale(y) if name == "diabetes" else y
    rows = min(len(y) // 2, 400)
    return model_selection.train_test_split(
        preprocessing.scale(X), y, train_size=rows, random_state=0
    )


def error(model, name):
    """Return the validation error: the squared error, the Brier score or the error rate."""
    X, X_valid, y, y_valid = split(name)
    model.fit(X, y)
    if name == "diabetes":
        return float(np.mean((model.predict(X_valid) - y_valid) ** 2))
    if not hasattr(model, "predict_proba"):
        return float(np.mean(model.predict(X_valid) != y_valid))
    truth = y_valid[:, None] == model.classes_
    return float(((model.predict_proba(X_valid) - truth) ** 2).sum(1).mean())


def svr(**point):
    from sklearn.svm import SVR

    return error(SVR(max_iter=20_000, **point), "diabetes")


def svc(**point):
    from sklearn.svm import SVC

    return error(SVC(max_iter=20_000, **point), "digits")


def boosting(name, **point):
    import lightgbm

    kind = lightgbm.LGBMRegressor if name == "diabetes" else lightgbm.LGBMClassifier
    return error(kind(n_estimators=40, subsample_freq=1, n_jobs=1, verbose=-1, **point), name)


def neighbours(components, whiten, **point):
    from sklearn import decomposition, neighbors, pipeline

    reduced = decomposition.PCA(components, whiten=whiten, svd_solver="covariance_eigh")
    model = neighbors.KNeighborsClassifier(algorithm="brute", **point)
    return error(pipeline.make_pipeline(reduced, model), "digits")


def perceptron(width, **point):
    from sklearn.neural_network import MLPClassifier

    return error(
        MLPClassifier([width], max_iter=8, batch_size=64, random_state=0, **point), "digits"
    )


BOOSTING = {
    "learning_rate": spec("loguniform", 0.003, 1),
    "num_leaves": spec("qloguniform", 2, 32, 1),
    "min_child_samples": spec("qloguniform", 2, 80, 1),
    "reg_lambda": spec("loguniform", 1e-3, 100),
    "colsample_bytree": spec("uniform", 0.1, 1),
    "subsample": spec("uniform", 0.3, 1),
}
KERNELS = {"C": spec("loguniform", 1e-3, 1e3), "gamma": spec("loguniform", 1e-5, 10)}
PROBLEMS = {
    "Branin": Problem({"x0": spec("uniform", -5, 10), "x1": spec("uniform", 0, 15)}, branin),
    "Hartmann 6": Problem(box(6, 0, 1), hartmann),
    "Hartmann 6 with noise": Problem(box(6, 0, 1), hartmann, noise=0.2),
    "Rosenbrock 4": Problem(box(4, -5, 10), rosenbrock),
    "Ackley 10, shifted": Problem(box(10, -32, 32), ackley),
    "Categories and integers": Problem(
        {
            "optimizer": spec("choice", *"abcd"),
            "activation": spec("choice", *"pqr"),
            "layers": spec("randint", 1, 8),
            "width": spec("qloguniform", 16, 1024, 1),
            "lr": spec("loguniform", 1e-5, 1),
        },
        categories,
    ),
    "SVR on diabetes": Problem(KERNELS | {"epsilon": spec("loguniform", 0.01, 2)}, svr, 0, True),
    "SVC on digits": Problem(
        KERNELS
        | {"kernel": spec("choice", "rbf", "poly", "sigmoid"), "coef0": spec("uniform", -1, 1)},
        svc,
        is_real=True,
    ),
    "LightGBM on diabetes": Problem(BOOSTING, functools.partial(boosting, "diabetes"), 0, True),
    "LightGBM on breast cancer": Problem(
        BOOSTING, functools.partial(boosting, "breast_cancer"), is_real=True
    ),
    "Neighbours on digits": Problem(
        {
            "components": spec("randint", 2, 56),
            "whiten": spec("choice", False, True),
            "n_neighbors": spec("qloguniform", 1, 64, 1),
            "weights": spec("choice", "uniform", "distance"),
            "metric": spec("choice", "euclidean", "cosine"),
        },
        neighbours,
        is_real=True,
    ),
    "Perceptron on digits": Problem(
        {
            "width": spec("qloguniform", 8, 128, 1),
            "activation": spec("choice", "relu", "tanh", "logistic"),
            "solver": spec("choice", "adam", "sgd"),
            "learning_rate_init": spec("loguniform", 1e-4, 1),
            "alpha": spec("loguniform", 1e-6, 10),
        },
        perceptron,
        is_real=True,
    ),
}
