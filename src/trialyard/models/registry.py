"""Networks by name, with their options checked against the builder's signature."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar, overload

from torch import nn

from trialyard.core.errors import InputError, suggest
from trialyard.models.options import read_value

Builder = TypeVar("Builder", bound=Callable[..., nn.Module])

NETWORKS: dict[str, Callable[..., nn.Module]] = {}
FROM_DATA = ("in_shape", "outputs")


@overload
def register(target: str) -> Callable[[Builder], Builder]: ...
@overload
def register(target: Builder) -> Builder: ...
def register(target: Any) -> Any:
    """Decorate a function or class of `in_shape`, `outputs` and options, for `build` to find.

    `@register` uses its own name, and `@register("name")` another.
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
    """Build the network `name` for inputs of `in_shape`, which has no batch dimension.

    `name` may also be the value of a nested choice: `{"_name": "mlp", "features": 128}`.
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
    """The arguments that `build` made a built-in network from, unless a layer has changed since."""
    recipe, layers = vars(network).get("_built_as", (None, None))
    return recipe if recipe and layers == repr(network) else None


def image_shape(name: str, in_shape: tuple[int, ...], smallest: int = 1) -> tuple[int, ...]:
    """`in_shape`, once it is known to be that of images which the network `name` can take."""
    if len(in_shape) != 3 or min(in_shape[1:]) < smallest:
        raise InputError(
            f"network {name!r} needs images of at least {smallest}x{smallest} pixels, "
            f"got inputs of {'x'.join(map(str, in_shape))}"
        )
    return in_shape
