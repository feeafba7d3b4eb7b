"""A run's settings, and the one training loop."""

from trialyard.training.loop import Epoch, fit
from trialyard.training.parameters import resolve
from trialyard.training.settings import Settings

__all__ = ["Epoch", "Settings", "fit", "resolve"]
