"""The kinds of model that a table's search tries, each built from a trial's parameters."""

from pydantic import ValidationError

from trialyard.core.errors import InputError, suggest
from trialyard.tables.families.base import Family
from trialyard.tables.families.boosted import Boosted
from trialyard.tables.families.forest import Forest
from trialyard.tables.families.kernel import Kernel
from trialyard.tables.families.linear import Linear, Words
from trialyard.tables.families.network import Network
from trialyard.tables.families.symmetric import CatBoost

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
    """Of a nested choice of the search space: `{"_name": "boosted", "trees": 200}`."""
    return str(given.get("_name") if isinstance(given, dict) else given)


def family_of(given: object) -> Family:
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
