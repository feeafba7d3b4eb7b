"""An evaluator made of a plain function."""

from collections.abc import Callable
from typing import Any

from nni.nas import evaluator

from trialyard.core.errors import InputError
from trialyard.models.bundles.networks.saving import autosave_once


class FunctionalEvaluator(evaluator.FunctionalEvaluator):
    """Calls `function(model, **arguments)`, which reports to NNI itself.

    `optimize_mode` tells an architecture search whether a high or a low result is better.
    """

    _traced = True  # NNI's documented mark of a class that can serialise itself

    def __init__(
        self, function: Callable[..., Any], optimize_mode: str | None = None, **arguments: Any
    ) -> None:
        if not callable(function):
            raise InputError(f"function must be callable, got {function!r}")
        super().__init__(function, **arguments)
        self.optimize_mode = optimize_mode

    @property
    def trace_kwargs(self) -> dict[str, Any]:
        return {**super().trace_kwargs, "optimize_mode": self.optimize_mode}

    def evaluate(self, model: Any) -> Any:
        result = super().evaluate(model)
        autosave_once(model, {})  # if the function used `fit`, but never asked for `Epoch.final`
        return result

    def fit(self, model: Any) -> Any:
        """Hand the function this very object, and return what the function returns."""
        return self.evaluate(model)
