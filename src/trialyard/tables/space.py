"""A table's search space, and the points that are tried first."""

from typing import Any

from trialyard.tables.schema import Plan


def search_space(plan: Plan) -> dict[str, Any]:
    large = plan.folds == 1
    families = [
        {"_name": "linear", "l2": _log(0.001, 1000)},
        {
            "_name": "boosted",
            "trees": _whole(30, 1000 if large else 300),
            "learning_rate": _log(0.02, 0.3),
            "leaves": _whole(3, 255 if large else 48),
            "min_leaf": _whole(2, 200 if large else 60),
            "feature_share": _share(0.15),
            "l2": _log(0.001, 30),
        },
        {
            "_name": "forest",
            "splits": {"_type": "choice", "_value": ["random", "best"]},
            "min_leaf": _whole(1, 20),
            "feature_share": _share(0.1),
        },
        {
            "_name": "network",
            "width": _whole(16, 256),
            "layers": _whole(1, 3),
            "epochs": _whole(8, 100),
            "learning_rate": _log(0.0005, 0.02),
            "l2": _log(0.000001, 0.1),
        },
    ]
    return {"model": {"_type": "choice", "_value": families}}


def starting_points(plan: Plan) -> list[dict[str, Any]]:
    """One of each family, so that all get a score, and then a second guess at each."""
    large = plan.folds == 1
    decay = min(max(round(3 / plan.rows, 6), 0.000001), 0.1)  # more rows need less

    def boosted(trees: int, rate: float, leaves: int, least: int, share: float, l2: float) -> dict:
        sizes = {"trees": trees, "learning_rate": rate, "leaves": leaves, "min_leaf": least}
        return {"_name": "boosted", **sizes, "feature_share": share, "l2": l2}

    def network(width: int, layers: int, epochs: int, l2: float) -> dict:
        sizes = {"width": width, "layers": layers, "epochs": epochs}
        return {"_name": "network", **sizes, "learning_rate": 0.003, "l2": l2}

    models = [
        {"_name": "linear", "l2": 1.0},
        boosted(100, 0.1, 31, 20, 1.0, 0.001),  # scikit-learn's defaults
        network(64, 2, 30, decay),
        {"_name": "forest", "splits": "random", "min_leaf": 1, "feature_share": 0.4},
        boosted(400, 0.06, 48, 40, 0.5, 1.0) if large else boosted(120, 0.05, 6, 10, 0.4, 1.0),
        {"_name": "forest", "splits": "best", "min_leaf": 2, "feature_share": 0.3},
        {"_name": "linear", "l2": 20.0},
        network(128, 1, 40, min(3 * decay, 0.1)),
    ]
    return [{"model": model} for model in models]


def _log(low: float, high: float) -> dict[str, Any]:
    return {"_type": "loguniform", "_value": [low, high]}


def _whole(low: int, high: int) -> dict[str, Any]:
    return {"_type": "qloguniform", "_value": [low, high, 1]}


def _share(low: float) -> dict[str, Any]:
    return {"_type": "uniform", "_value": [low, 1.0]}
