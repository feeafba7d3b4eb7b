"""The training loop, its settings, and the recipe by which `trialyard tune` trains on images."""

from typing import TYPE_CHECKING

from trialyard.core.imports import export_lazily

if TYPE_CHECKING:
    from trialyard.training.fitting import Epoch, fit
    from trialyard.training.settings import Settings, resolve

__all__ = ["Epoch", "Settings", "fit", "resolve"]

export_lazily(
    __name__,
    {"Epoch": ".fitting", "Settings": ".settings", "fit": ".fitting", "resolve": ".settings"},
)
