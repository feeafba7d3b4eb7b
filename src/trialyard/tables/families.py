"""The kinds of model that a table's search tries, each built from a trial's parameters.

Training takes `steps`: trees, epochs or the solver's iterations. A trial that is short of time
builds its model with fewer.
"""

from dataclasses import dataclass
from typing import Annotated, Any, ClassVar, Literal

import numpy as np
from pydantic import BaseModel, ConfigDict, Field, ValidationError
from sklearn import ensemble, linear_model, neural_network
from sklearn.compose import TransformedTargetRegressor
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer, StandardScaler

from trialyard.errors import InputError, suggest

Count = Annotated[int, Field(ge=1)]
Positive = Annotated[float, Field(gt=0, allow_inf_nan=False)]
Share = Annotated[float, Field(gt=0, le=1)]


@dataclass(frozen=True)
class Job:
    is_class: bool
    rows: int
    steps: int
    seed: int


class Family(BaseModel):
    model_config = ConfigDict(extra="forbid")

    step_parameter: ClassVar[str]
    enough_steps: ClassVar[int]  # beyond these, time is better spent on more rows

    @property
    def name(self) -> str:
        return type(self).__name__.lower()

    @property
    def steps(self) -> int:
        return getattr(self, self.step_parameter)

    def build(self, job: Job) -> Any:
        raise NotImplementedError


class Linear(Family):
    enough_steps = 60
    l2: Positive = 1.0

    @property
    def steps(self) -> int:
        return 200

    def build(self, job: Job) -> Any:
        if job.is_class:
            return linear_model.LogisticRegression(C=1 / self.l2, max_iter=job.steps)
        return _on_scaled_target(linear_model.Ridge(self.l2))


class Boosted(Family):
    """The defaults are scikit-learn's."""

    step_parameter = "trees"
    enough_steps = 60
    trees: Count = 100
    learning_rate: Positive = 0.1
    leaves: Annotated[int, Field(ge=2)] = 31
    min_leaf: Count = 20
    feature_share: Share = 1.0
    l2: Annotated[float, Field(ge=0)] = 0.0

    def build(self, job: Job) -> Any:
        kinds = ensemble.HistGradientBoostingRegressor, ensemble.HistGradientBoostingClassifier
        hurried = min(self.learning_rate * self.trees / job.steps, 0.3)  # fewer, longer steps
        return kinds[job.is_class](
            max_iter=job.steps,
            learning_rate=max(self.learning_rate, hurried),
            max_leaf_nodes=self.leaves,
            min_samples_leaf=min(self.min_leaf, max(job.rows // 8, 1)),
            max_features=self.feature_share,
            l2_regularization=self.l2,
            early_stopping=False,  # it would hold back rows
            random_state=job.seed,
        )


class Forest(Family):
    step_parameter = "trees"
    enough_steps = 30
    splits: Literal["random", "best"] = "random"  # extra trees, or a random forest
    trees: Count = 60
    min_leaf: Count = 1
    feature_share: Share = 0.4

    def build(self, job: Job) -> Any:
        kinds = {
            "random": (ensemble.ExtraTreesRegressor, ensemble.ExtraTreesClassifier),
            "best": (ensemble.RandomForestRegressor, ensemble.RandomForestClassifier),
        }
        return kinds[self.splits][job.is_class](
            n_estimators=job.steps,
            min_samples_leaf=max(self.min_leaf, job.rows // 4_000),  # bounds the model's size
            max_features=self.feature_share,
            random_state=job.seed,
        )


class Network(Family):
    """A multilayer perceptron, trained with Adam."""

    step_parameter = "epochs"
    enough_steps = 8
    width: Count = 64
    layers: Count = 2
    epochs: Count = 30
    learning_rate: Positive = 0.003
    l2: Annotated[float, Field(ge=0)] = 0.01

    def build(self, job: Job) -> Any:
        batch_size = min(int(np.clip(job.rows // 8, 8, 256)), job.rows)
        network = (neural_network.MLPRegressor, neural_network.MLPClassifier)[job.is_class](
            hidden_layer_sizes=(self.width,) * self.layers,
            max_iter=job.steps,
            learning_rate_init=self.learning_rate,
            alpha=self.l2 * batch_size,  # scikit-learn divides it by the batch size
            batch_size=batch_size,
            random_state=job.seed,
        )
        tamed = make_pipeline(FunctionTransformer(np.arcsinh), network)  # outliers count less
        return tamed if job.is_class else _on_scaled_target(tamed)


FAMILIES: dict[str, type[Family]] = {
    "linear": Linear,
    "boosted": Boosted,
    "forest": Forest,
    "network": Network,
}


def family_of(given: object) -> Family:
    """From a nested choice of the search space: `{"_name": "boosted", "trees": 200}`."""
    settings = dict(given) if isinstance(given, dict) else {"_name": given}
    name = str(settings.pop("_name", None))
    if name not in FAMILIES:
        raise InputError(f"model {name!r} is not known; {suggest(name, FAMILIES)}")
    try:
        return FAMILIES[name].model_validate(settings)
    except ValidationError as error:
        first = error.errors()[0]
        key, known = first["loc"][0], FAMILIES[name].model_fields
        problem = first["msg"] if key in known else f"not known; {suggest(key, known)}"
        raise InputError(f"parameter {key!r} of the {name} model: {problem}") from None


def outputs_of(estimator: Any, inputs: np.ndarray, classes: int) -> np.ndarray:
    """A column for each class, also one that its training rows lacked, or a column of numbers."""
    if not classes:
        return estimator.predict(inputs).astype(float).reshape(-1, 1)
    probabilities = np.zeros((len(inputs), classes))
    probabilities[:, estimator.classes_] = estimator.predict_proba(inputs)
    return probabilities / probabilities.sum(1, keepdims=True)


def _on_scaled_target(regressor: Any) -> Any:
    return TransformedTargetRegressor(regressor, transformer=StandardScaler(), check_inverse=False)
