"""The multilayer perceptron."""

import math

from pydantic import NonNegativeInt, PositiveInt
from torch import nn

from trialyard.models.registry import register


@register
def mlp(
    in_shape: tuple[int, ...], outputs: int, features: PositiveInt = 512, layers: NonNegativeInt = 2
) -> nn.Module:
    """`layers` hidden layers of `features` units each."""
    modules: list[nn.Module] = [nn.Flatten()]
    width = math.prod(in_shape)
    for _ in range(layers):
        modules += [nn.Linear(width, features), nn.ReLU()]
        width = features
    return nn.Sequential(*modules, nn.Linear(width, outputs))
