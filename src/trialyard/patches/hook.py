"""Patches each NNI module right after its first import.

`trialyard_hook.pth` sends imports of `nni` here and loads nothing in other programs.
"""

import importlib
from collections.abc import Sequence
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from types import ModuleType

# NNI's module -> the functions in this package that repair it, as "module.function".
PATCHES: dict[str, list[str]] = {
}


class _PatchingLoader(SourceFileLoader):
    def exec_module(self, module: ModuleType) -> None:
        super().exec_module(module)
        for patch in PATCHES[self.name]:
            home, _, function = patch.rpartition(".")
            getattr(importlib.import_module(f"{__package__}.{home}"), function)(module)


def find_spec(name: str, path: Sequence[str] | None) -> ModuleSpec | None:
    spec = PathFinder.find_spec(name, path) if name in PATCHES else None
    if spec and spec.origin:
        spec.loader = _PatchingLoader(name, spec.origin)
    return spec
