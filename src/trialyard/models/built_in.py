"""The registry, with every built-in network in it."""

from trialyard.models import (  # noqa: F401
    convnet,
    convolutional,
    mlp,
    pretrained,
    residual,
    se_resnext,
)
from trialyard.models.registry import build, register

__all__ = ["build", "register"]
