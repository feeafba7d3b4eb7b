"""Public names that are imported on first use, so that a package's light modules need no torch."""

import importlib
import sys


def export_lazily(package: str, homes: dict[str, str]) -> None:
    """Give `package` an attribute for each name in `homes`, from the module that it maps to."""

    def __getattr__(name: str) -> object:
        if name not in homes:
            raise AttributeError(f"module {package!r} has no attribute {name!r}")
        return getattr(importlib.import_module(homes[name], package), name)

    namespace = vars(sys.modules[package])
    namespace.update(__getattr__=__getattr__, __dir__=lambda: sorted({*namespace, *homes}))
