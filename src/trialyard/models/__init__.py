"""Networks, the registry that builds them by name, and the bundles that hold trained models."""

from typing import TYPE_CHECKING

from trialyard.core.imports import export_lazily

if TYPE_CHECKING:
    from trialyard.models.registry import build, register

__all__ = ["build", "register"]

export_lazily(__name__, {"build": ".registry", "register": ".registry"})
