"""A run's settings, and `fit`."""

from trialyard.training.fitting import Epoch, fit
from trialyard.training.parameters import resolve
from trialyard.training.settings import Settings

__all__ = ["Epoch", "Settings", "fit", "resolve"]
