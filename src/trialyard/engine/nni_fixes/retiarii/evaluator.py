"""NNI 2's FunctionalEvaluator."""

import copy
import functools
from typing import Any

from nni.nas import evaluator


class FunctionalEvaluator(evaluator.FunctionalEvaluator):
    """Its function is given something that builds the model, where NNI 3 gives the model."""

    _traced = True

    def evaluate(self, model: Any) -> Any:
        is_built = hasattr(model, "state_dict") and not isinstance(model, type)
        return super().evaluate(functools.partial(copy.deepcopy, model) if is_built else model)

    def _execute(self, model: Any) -> Any:
        return super().evaluate(getattr(model, "executable_model", model))
