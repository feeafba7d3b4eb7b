"""The families of models that a table's search tries, and the space of their parameters."""

from typing import Annotated, Any

from pydantic import Field, ValidationError

from trialyard.core.errors import InputError, suggest
from trialyard.core.space import choice, log_range
from trialyard.tables.encoder import Scaling
from trialyard.tables.families.base import Count, Family, FitJob, Fitted, Penalty, Positive
from trialyard.tables.families.kernel import Kernel
from trialyard.tables.families.linear import Linear, Words
from trialyard.tables.families.symmetric import CatBoost
from trialyard.tables.families.trees import Boosted, Forest
from trialyard.tables.schema import Plan


class Network(Family):
    """A multilayer perceptron in the manner of RealMLP.

    It is defined here because the module that trains it imports torch.
    """

    library = "trialyard.tables.families.network"

    width: Count = 128
    layers: Count = 3
    epochs: Count = 100  # at most
    learning_rate: Positive = 0.005
    l2: Penalty = 0.02  # AdamW's weight decay
    dropout: Annotated[float, Field(ge=0, lt=1)] = 0.1
    frequency: Penalty = 1.0  # of the waves that each number also enters as; 0 for none
    scaling: Scaling = "squashed"

    def fit(self, job: FitJob) -> Fitted:
        from trialyard.tables.families.network import Hyperparameters, train  # loads torch

        return train(Hyperparameters(**self.model_dump()), job)


FAMILIES: dict[str, type[Family]] = {
    "linear": Linear,
    "words": Words,
    "boosted": Boosted,
    "catboost": CatBoost,
    "forest": Forest,
    "kernel": Kernel,
    "network": Network,
}


def family_name(given: object) -> str:
    """Return the name in a nested choice, such as `{"_name": "boosted", "trees": 200}`."""
    return str(given.get("_name") if isinstance(given, dict) else given)


def family_of(given: object) -> Family:
    """Build the family that a trial's parameters describe."""
    name, settings = family_name(given), dict(given) if isinstance(given, dict) else {}
    settings.pop("_name", None)
    if name not in FAMILIES:
        raise InputError(f"model {name!r} is not known; {suggest(name, FAMILIES)}")
    try:
        return FAMILIES[name].model_validate(settings)
    except ValidationError as error:
        first = error.errors()[0]
        key, known = first["loc"][0], FAMILIES[name].model_fields
        problem = first["msg"] if key in known else f"not known; {suggest(key, known)}"
        raise InputError(f"parameter {key!r} of the {name} model: {problem}") from None


# A table's search space, and the portfolio of points that are tried first.

LARGE = 12_000  # rows, from which trees grow deeper, and a kernel has time for only some rows


def search_space(plan: Plan) -> dict[str, Any]:
    families = [{"_name": name, **ranges} for name, ranges in _ranges(plan).items()]
    return {"model": {"_type": "choice", "_value": families}}


def starting_points(plan: Plan) -> list[dict[str, Any]]:
    """Return the points to try first: each family, and then what an ensemble gains from."""
    is_large = plan.rows > LARGE
    deep = {"leaves": 127, "min_leaf": 5, "feature_share": 0.9, "learning_rate": 0.1}
    random = {"random_splits": True, "min_leaf": 4, "feature_share": 0.45, "l2": 0.01}
    calm = {"scaling": "ranks", "dropout": 0.25, "l2": 0.3, "epochs": 50}
    smooth = {"scaling": "ranks", "frequency": 0.0, "layers": 2, "dropout": 0.2, "epochs": 50}
    portfolio: list[tuple[str, dict[str, Any]]] = [
        ("linear", {"scaling": "squashed" if plan.classes else "plain"}),
        ("words", {}),
        ("boosted", deep if is_large else {}),
        ("kernel", {"scaling": "ranks", "rounds": 1}),
        ("network", {"epochs": 70}),
        ("forest", {"feature_share": 1.0 if is_large else 0.5}),
        ("boosted", {"leaves": 63, "l2": 1.0} if is_large else random),
        ("catboost", {"depth": 8} if is_large else {}),
        ("words", {"l2": 0.3, "others": 0.2}),
        ("kernel", {}),
        ("network", calm),
        ("boosted", {"linear_leaves": True, "leaves": 6, "min_leaf": 30, "l2": 1.0}),
        ("kernel", {"power": 2.0, "rotates": True, "rounds": 1}),
        ("network", smooth),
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
    ranges = _ranges(plan)
    return [
        {"model": {"_name": name, **FAMILIES[name](**given).model_dump(include=set(ranges[name]))}}
        for name, given in portfolio
        if name in ranges
    ]


def _ranges(plan: Plan) -> dict[str, dict[str, Any]]:
    scaling, flag = choice("squashed", "ranks"), choice(False, True)
    words = (
        {"words": {"l2": log_range(0.03, 30), "others": log_range(0.05, 3)}}
        if plan.has_words
        else {}
    )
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
        },
        "network": {
            "width": _whole(48, 384),
            "layers": _whole(1, 4),
            "epochs": _whole(20, 300),
            "learning_rate": log_range(0.001, 0.02),
            "l2": log_range(0.005, 2),
            "dropout": _range(0, 0.4),
            "frequency": _range(0, 5),
            "scaling": scaling,
        },
    }


def _whole(low: int, high: int) -> dict[str, Any]:
    return {"_type": "qloguniform", "_value": [low, high, 1]}


def _range(low: float, high: float) -> dict[str, Any]:
    return {"_type": "uniform", "_value": [low, high]}
