"""Repairs of what NNI's config says of the `remote` platform, which no longer holds."""

import warnings
from types import ModuleType
from typing import Any

from trialyard.engine.nni_fixes.tools import Function, wrap


def drop_password_warning(_: ModuleType) -> None:
    """NNI warns that its web UI shows an SSH password, which this manager masks."""
    warnings.filterwarnings("ignore", "SSH password will be exposed", module=r"nni\.")


def need_no_manager_address(config: ModuleType) -> None:
    """NNI asks that machines can reach this one, and fails on a network without a default route.

    Trials report through a tunnel, so they need no address.
    """

    @wrap(config.ExperimentConfig)
    def _canonicalize(original: Function, self: Any, parents: Any) -> None:
        if self.nni_manager_ip is not None:
            return original(self, parents)
        self.nni_manager_ip = ""  # NNI looks for an address only if this is None
        try:
            return original(self, parents)
        finally:
            for section in (self, self.training_service):
                if getattr(section, "nni_manager_ip", None) == "":
                    section.nni_manager_ip = None
