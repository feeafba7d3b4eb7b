"""Networks, and the registry that builds them by name."""

from trialyard.models import convnet, convolutional, mlp, pretrained, se_resnext  # noqa: F401
from trialyard.models.registry import build, register

__all__ = ["build", "register"]
