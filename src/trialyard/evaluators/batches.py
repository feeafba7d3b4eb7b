"""Finds the model's arguments and the targets in a batch, which is a pair or a dict."""

import inspect
from collections.abc import Mapping
from typing import Any, NamedTuple

from torch import Tensor, nn

from trialyard.core.errors import InputError, suggest
from trialyard.models.bundles.networks.metadata import unwrapped

TARGET_KEYS = ("label", "labels", "target", "targets", "y")


class Unpacked(NamedTuple):
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    targets: Tensor


def unpack(batch: Any, model: nn.Module, target: str | None) -> Unpacked:
    """`target` is the key of a dict's targets, where that is not a usual one."""
    if isinstance(batch, tuple | list) and len(batch) == 2:
        return Unpacked((batch[0],), {}, batch[1])
    if not isinstance(batch, Mapping):
        raise InputError("each batch must be a pair of inputs and targets, or a dict")
    inputs = dict(batch)
    targets = inputs.pop(_target_key(list(inputs), target))
    parameters = inspect.signature(unwrapped(model).forward).parameters
    if named := [key for key in inputs if key in parameters]:
        if any(one.kind is one.VAR_KEYWORD for one in parameters.values()):
            named += [key for key in inputs if isinstance(inputs[key], Tensor)]
        if set(named) != {next(iter(parameters))}:
            return Unpacked((), {key: inputs[key] for key in named}, targets)
    # One argument goes by position, as a bundle passes it.
    keys = named[:1] or [key for key, value in inputs.items() if isinstance(value, Tensor)]
    if len(keys) != 1:
        raise InputError(
            f"cannot tell which of the batch's keys {list(inputs)} the model takes; name the "
            "parameters of its forward after them, or let the data yield (inputs, targets)"
        )
    return Unpacked((inputs[keys[0]],), {}, targets)


def _target_key(keys: list[str], target: str | None) -> str:
    if target is not None:
        if target not in keys:
            raise InputError(f"the batch has no key {target!r}; {suggest(target, keys)}")
        return target
    usual = [key for key in keys if key in TARGET_KEYS]
    if len(usual) != 1:
        raise InputError(
            f"cannot tell which of the batch's keys {keys} holds the targets; name it with target="
        )
    return usual[0]
