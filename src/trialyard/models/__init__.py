"""Networks, and the registry that builds them by name."""

from trialyard.models import convolutional, mlp, se_resnext  # noqa: F401  (they register)
from trialyard.models.registry import build, register

__all__ = ["build", "register"]
