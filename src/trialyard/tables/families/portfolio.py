"""A table's search space, and the portfolio of points that are tried first."""

from typing import Any

from trialyard.core.space import choice, log_range
from trialyard.tables.families import FAMILIES
from trialyard.tables.schema import Plan

LARGE = 12_000  # rows, from which trees grow deeper, and a kernel has time for only some rows
WIDE, BEST_NUMBERS = 80, 48  # numbers; of more, some models see only the most useful
MANY_CODES = 30  # of a category, from which target encoding helps
FORMULAS = 12

Entry = tuple[str, dict[str, Any]]  # a family, and what differs from its defaults

MUON = {"optimizer": "muon", "epochs": 40, "frequency": 0.0, "l2": 0.3}
BINNED = MUON | {"bins": 8, "learning_rate": 0.025, "layers": 2, "width": 96}
RANKED = MUON | {"scaling": "ranks", "learning_rate": 0.03, "dropout": 0.15, "width": 64}


def search_space(plan: Plan) -> dict[str, Any]:
    families = [{"_name": name, **ranges} for name, ranges in _ranges(plan).items()]
    return {"model": {"_type": "choice", "_value": families}}


def starting_points(plan: Plan) -> list[dict[str, Any]]:
    """Return the points to try first, in the order in which an ensemble gains most from them."""
    ranges, points = _ranges(plan), []
    for name, given in [*(_when_short_of_time(plan) if plan.is_short_of_time else []), *_all(plan)]:
        if name in ranges:
            values = FAMILIES[name](**given).model_dump(include=set(ranges[name]))
            point = {"model": {"_name": name, **values}}
            points += [] if point in points else [point]
    return points


def _derivations(plan: Plan) -> tuple[dict[str, Any], dict[str, Any]]:
    """Return the settings for large categories, and those for many numbers."""
    encoded = {"target_encoding": max(plan.sizes, default=0) > MANY_CODES}
    return encoded, {"best_numbers": BEST_NUMBERS * (plan.numbers > WIDE)}


def _when_short_of_time(plan: Plan) -> list[Entry]:
    """Return the models that learn most in a few passes over the rows."""
    encoded, selected = _derivations(plan)
    small = {"leaves": 20, "min_leaf": 20, "learning_rate": 0.1, "l2": 1.0}
    return [
        ("words", {}),
        ("boosted", small | encoded | selected),
        ("network", BINNED | encoded | selected),
        ("network", RANKED),
    ]


def _all(plan: Plan) -> list[Entry]:
    (encoded, selected), formulas = _derivations(plan), {"formulas": FORMULAS}
    is_large = plan.rows > LARGE
    deep = {"leaves": 127, "min_leaf": 5, "feature_share": 0.9, "learning_rate": 0.1}
    random = {"random_splits": True, "min_leaf": 4, "feature_share": 0.45, "l2": 0.01}
    first, second = (deep, {"leaves": 63, "l2": 1.0}) if is_large else ({}, random)
    calm = {"scaling": "ranks", "dropout": 0.25, "l2": 0.3, "epochs": 50}
    return [
        ("linear", {"scaling": "squashed" if plan.classes else "plain"}),
        ("words", {}),
        ("boosted", first),
        ("network", BINNED | encoded),
        ("boosted", second | formulas | selected),
        ("kernel", {"scaling": "ranks", "rounds": 1}),
        ("network", RANKED | selected),
        ("forest", {"feature_share": 1.0 if is_large else 0.5}),
        ("words", {"l2": 0.3, "others": 0.2}),
        ("boosted", {"linear_leaves": True, "leaves": 6, "min_leaf": 30, "l2": 1.0}),
        ("boosted", first | formulas | encoded),
        ("kernel", {"power": 2.0, "rotates": True, "rounds": 1} | selected),
        ("network", RANKED | formulas),
        ("network", {"epochs": 70} | selected),
        ("catboost", {"depth": 8} if is_large else {}),
        ("kernel", {}),
        ("network", calm),
        ("boosted", {"leaves": 6, "feature_share": 0.3, "l2": 3.0}),
        ("kernel", {"power": 1.5, "rounds": 0}),
        ("forest", {"splits": "best", "feature_share": 0.3}),
        ("linear", {"scaling": "ranks", "l2": 0.1}),
        ("words", {"l2": 3.0, "others": 1.5}),
        ("boosted", {"leaves": 90, "min_leaf": 3, "learning_rate": 0.025, "feature_share": 0.3}),
        ("network", {"width": 256, "epochs": 200, "frequency": 3.0, "l2": 0.2}),
        ("catboost", {"depth": 4, "learning_rate": 0.05}),
        ("boosted", {"random_splits": True, "leaves": 100, "min_leaf": 2, "feature_share": 1.0}),
        ("network", calm | {"width": 256, "layers": 2, "learning_rate": 0.002, "epochs": 150}),
        ("catboost", {"depth": 8, "learning_rate": 0.035}),
    ]


def _ranges(plan: Plan) -> dict[str, dict[str, Any]]:
    scaling, flag = choice("squashed", "ranks"), choice(False, True)
    words = (
        {"words": {"l2": log_range(0.03, 30), "others": log_range(0.05, 3)}}
        if plan.has_words
        else {}
    )
    derived = {"formulas": choice(0, FORMULAS)}
    derived |= {"target_encoding": flag} if plan.sizes else {}
    selected = {"best_numbers": choice(0, BEST_NUMBERS)} if plan.numbers > WIDE else {}
    return {
        "linear": {"l2": log_range(0.001, 1000), "scaling": choice("plain", "squashed", "ranks")},
        **words,
        "boosted": {
            "learning_rate": log_range(0.015, 0.15),
            "leaves": _whole(3, 255),
            "min_leaf": _whole(1, 100),
            "feature_share": _range(0.15, 1),
            "l2": log_range(0.01, 30),
            "random_splits": flag,
            "linear_leaves": flag,
            **derived,
            **selected,
        },
        "catboost": {
            "learning_rate": log_range(0.02, 0.15),
            "depth": _whole(3, 9),
            "l2": log_range(0.5, 20),
        },
        "forest": {
            "splits": choice("random", "best"),
            "min_leaf": _whole(1, 10),
            "feature_share": _range(0.1, 1),
        },
        "kernel": {
            "power": choice(1.0, 1.5, 2.0),
            "rounds": choice(0, 1, 2, 3),
            "rotates": flag,
            "scaling": scaling,
            **selected,
        },
        "network": {
            "width": _whole(48, 384),
            "layers": _whole(1, 4),
            "epochs": _whole(20, 300),
            "learning_rate": log_range(0.001, 0.03),
            "l2": log_range(0.005, 2),
            "dropout": _range(0, 0.4),
            "frequency": _range(0, 5),
            "bins": choice(0, 8),
            "optimizer": choice("adamw", "muon"),
            "scaling": scaling,
            **derived,
            **selected,
        },
    }


def _whole(low: int, high: int) -> dict[str, Any]:
    return {"_type": "qloguniform", "_value": [low, high, 1]}


def _range(low: float, high: float) -> dict[str, Any]:
    return {"_type": "uniform", "_value": [low, high]}
