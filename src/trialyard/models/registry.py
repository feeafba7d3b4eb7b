"""Builds networks by name, and checks their options against the builder's signature."""

import contextlib
import inspect
import json
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar, overload

from pydantic import PydanticSchemaGenerationError, TypeAdapter, ValidationError
from torch import nn

from trialyard.core.errors import InputError, suggest
from trialyard.models.architectures import (
    ConvNet,
    Pretrained,
    ResidualConvNet,
    cnn,
    mlp,
    se_resnext50,
    se_resnext101,
    se_resnext152,
    small_cnn,
)

Builder = TypeVar("Builder", bound=Callable[..., nn.Module])

NETWORKS: dict[str, Callable[..., nn.Module]] = {
    "convnet": ConvNet,
    "cnn": cnn,
    "small_cnn": small_cnn,
    "mlp": mlp,
    "pretrained": Pretrained,
    "residual_convnet": ResidualConvNet,
    "se_resnext50": se_resnext50,
    "se_resnext101": se_resnext101,
    "se_resnext152": se_resnext152,
}
FROM_DATA = ("in_shape", "outputs")

TYPE_NAMES = {
    "integer": "a whole number",
    "number": "a number",
    "boolean": "true or false",
    "string": "text",
    "array": "a list",
    "object": "a JSON object",
    "null": "null",
}
BOUND_NAMES = {
    "minimum": "at least",
    "exclusiveMinimum": "above",
    "maximum": "at most",
    "exclusiveMaximum": "below",
}


@overload
def register(target: str) -> Callable[[Builder], Builder]: ...
@overload
def register(target: Builder) -> Builder: ...
def register(target: Any) -> Any:
    """Add a function or class to the networks that `build` knows.

    Use it as a decorator: ``@register`` takes the builder's own name, and ``@register("name")``
    another. The builder takes `in_shape`, `outputs` and any options of its own, and returns a
    module. Options with a type annotation are converted and checked.

    Parameters
    ----------
    target : callable or str
        The builder, or the name to register it under.

    Returns
    -------
    callable
        The builder itself, or for a name, a decorator that registers one.

    Raises
    ------
    InputError
        If the builder does not take `in_shape` and `outputs`, or if another module has registered
        the name. It is a ValueError.

    Examples
    --------
    >>> from torch import nn
    >>> from trialyard.models import build, register
    >>> @register
    ... def linear(in_shape, outputs, bias: bool = True):
    ...     return nn.Linear(in_shape[0], outputs, bias)
    >>> build("linear", in_shape=(4,), outputs=3, bias="false")
    Linear(in_features=4, out_features=3, bias=False)
    """

    def add(builder: Builder) -> Builder:
        name = target if isinstance(target, str) else builder.__name__
        # A notebook cell that runs again may replace its own network, but nobody else's.
        if name in NETWORKS and NETWORKS[name].__module__ != builder.__module__:
            raise InputError(f"a network named {name!r} is already registered")
        try:
            inspect.signature(builder).bind_partial(in_shape=(), outputs=0)
        except TypeError:
            raise InputError(f"network {name!r} must take in_shape and outputs") from None
        NETWORKS[name] = builder
        return builder

    return add if isinstance(target, str) else add(target)


def build(
    name: str | Mapping[str, Any], *, in_shape: Sequence[int], outputs: int, **options: Any
) -> nn.Module:
    """Build a built-in or registered network, with random weights.

    Parameters
    ----------
    name : str or mapping
        ``"mlp"``, ``"cnn"``, ``"small_cnn"``, ``"convnet"``, ``"residual_convnet"``,
        ``"se_resnext50"``, ``"se_resnext101"``, ``"se_resnext152"``, ``"pretrained"``, or a name
        given to `register`. A mapping is the value of a nested choice in a search space, such as
        ``{"_name": "mlp", "features": 128}``, and its options override `options`.
    in_shape : sequence of int
        The shape of one input, without the batch dimension.
    outputs : int
        The number of classes or numeric targets.
    **options
        The network's own options. A tuner's ``512.0`` and a flag's ``"512"`` both serve as 512.

    Returns
    -------
    torch.nn.Module

    Raises
    ------
    InputError
        If the name or an option is unknown, if an option's value is out of range, or if the network
        cannot take inputs of `in_shape`. It is a ValueError.

    Examples
    --------
    >>> from trialyard.models import build
    >>> model = build("mlp", in_shape=(1, 8, 8), outputs=10, features=32, layers=1)
    >>> model[-1]
    Linear(in_features=32, out_features=10, bias=True)
    """
    if isinstance(name, Mapping):
        options |= name
        name = options.pop("_name", "")
    if not isinstance(name, str) or name not in NETWORKS:
        raise InputError(f"unknown network {name!r}; use one of {', '.join(NETWORKS)}")
    builder = NETWORKS[name]
    signature = inspect.signature(builder, eval_str=True)
    declared = {
        key: parameter for key, parameter in signature.parameters.items() if key not in FROM_DATA
    }
    takes_any = any(parameter.kind is parameter.VAR_KEYWORD for parameter in declared.values())
    for key, value in options.items():
        if key in FROM_DATA or not (key in declared or takes_any):
            hint = suggest(key, declared) if declared else "it has none"
            raise InputError(f"network {name!r} has no option {key!r}; {hint}")
        if key in declared and declared[key].annotation is not inspect.Parameter.empty:
            options[key] = read_value(key, value, declared[key].annotation)
    arguments = {"in_shape": tuple(in_shape), "outputs": outputs, **options}
    try:
        signature.bind(**arguments)
    except TypeError as error:
        raise InputError(f"network {name!r}: {error}") from None
    network = builder(**arguments)
    if is_built_in(name):
        defaults = {
            key: one.default for key, one in declared.items() if one.default is not one.empty
        }
        recipe = {"name": name, "in_shape": list(in_shape), "outputs": outputs}
        vars(network)["_built_as"] = recipe | {"options": defaults | options}, repr(network)
    return network


def is_built_in(name: str) -> bool:
    return name in NETWORKS and NETWORKS[name].__module__.startswith(f"{__package__}.")


def built_as(network: nn.Module) -> dict[str, Any] | None:
    """Return the arguments that `build` made a built-in network from, unless it has changed."""
    recipe, layers = vars(network).get("_built_as", (None, None))
    return recipe if recipe and layers == repr(network) else None


def read_value(name: str, value: Any, annotation: Any) -> Any:
    """Convert `value` to `annotation`: tuners give 512.0 for 512, and flags and YAML give text."""
    try:
        adapter = TypeAdapter(annotation)
    except PydanticSchemaGenerationError:  # a class of the user's own: nothing to check it by
        return value
    candidates = [value]
    if isinstance(value, str):
        with contextlib.suppress(ValueError, RecursionError):
            candidates.insert(0, json.loads(value))
        candidates.append(value.strip().lower())
    for candidate in candidates:
        with contextlib.suppress(ValidationError):
            result = adapter.validate_python(candidate)
            if isinstance(result, bool) or not isinstance(candidate, bool):  # true is no number
                return result
    raise InputError(f"{name} must be {allowed(annotation)}, got {value!r}")


def allowed(annotation: Any) -> str:
    """Describe in words the values that `annotation` accepts."""
    try:
        return _describe(TypeAdapter(annotation).json_schema())
    except (RuntimeError, TypeError):  # pydantic has no JSON schema for it
        return str(annotation)


def _describe(schema: dict[str, Any]) -> str:
    if "anyOf" in schema:
        return " or ".join(map(_describe, schema["anyOf"]))
    if "enum" in schema:
        return f"one of {', '.join(map(str, schema['enum']))}"
    bounds = " and ".join(
        f"{words} {schema[key]:,.10g}" for key, words in BOUND_NAMES.items() if key in schema
    )
    kind = TYPE_NAMES.get(schema.get("type", ""), "a value")
    return f"{kind}, {bounds}" if bounds else kind
