"""An evaluator made of a plain function."""

from collections.abc import Callable
from typing import Any

from nni.nas import evaluator

from trialyard.core.errors import InputError
from trialyard.models.bundles.networks.saving import autosave_once


class FunctionalEvaluator(evaluator.FunctionalEvaluator):
    """An evaluator that calls ``function(model, **arguments)``.

    Parameters
    ----------
    function : callable
        It trains and scores the model, and reports to NNI itself.
    optimize_mode : {"maximize", "minimize"}, optional
        Tells an architecture search whether a high or a low result is better. It is not passed to
        `function`.
    **arguments
        Further arguments of `function`.

    Raises
    ------
    InputError
        If `function` is not callable. It is a ValueError.

    Examples
    --------
    >>> from torch import nn
    >>> from trialyard.evaluators import FunctionalEvaluator
    >>> def count_weights(model, scale):
    ...     return sum(weight.numel() for weight in model.parameters()) / scale
    >>> FunctionalEvaluator(count_weights, "minimize", scale=10).fit(nn.Linear(64, 10))
    65.0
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
        """Call the function on a model.

        If it trained the model with `trialyard.training.fit` in a search, the model is saved for
        `trialyard export`.

        Parameters
        ----------
        model : object
            The function's first argument, which it gets as it is.

        Returns
        -------
        object
            What the function returns.
        """
        result = super().evaluate(model)
        autosave_once(model, {})  # if the function used `fit`, but never asked for `Epoch.final`
        return result

    def fit(self, model: Any) -> Any:
        """Call the function on a model. It is another name for `evaluate`."""
        return self.evaluate(model)
