"""The families of models that a table's search tries."""

from typing import Annotated, Literal

from pydantic import Field, ValidationError

from trialyard.core.errors import InputError, suggest
from trialyard.tables.encoder import Scaling
from trialyard.tables.families.base import Count, Family, FitJob, Fitted, Penalty, Positive
from trialyard.tables.families.kernel import Kernel
from trialyard.tables.families.linear import Linear, Words
from trialyard.tables.families.symmetric import CatBoost
from trialyard.tables.families.trees import Boosted, Forest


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
    bins: Annotated[int, Field(ge=0, le=256)] = 0  # of each number's piecewise linear encoding
    optimizer: Literal["adamw", "muon"] = "adamw"
    scaling: Scaling = "squashed"

    def fit(self, job: FitJob) -> Fitted:
        from trialyard.tables.families.network import Hyperparameters, train  # loads torch

        return train(Hyperparameters(**self.model_dump(include={*Hyperparameters._fields})), job)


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
