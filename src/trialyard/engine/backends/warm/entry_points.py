"""Reads the installed packages' entry points once, in the warm server.

A library that looks for plugins reads a file of every package. scikit-learn does so at a process's
first fit, which costs a trial as much as its fork.
"""

import os
import sys
import sysconfig
from collections.abc import Callable
from typing import Any


class _Remembered:
    def __init__(self, read: Callable[..., Any]) -> None:
        self.read, self._packages = read, sysconfig.get_path("purelib")
        self._state, self._found = self._current_state(), read()

    def _current_state(self) -> list[Any]:
        changed = os.path.exists(self._packages) and os.stat(self._packages).st_mtime_ns
        return [changed, *sys.path, *sys.meta_path]

    def __call__(self, **selection: str) -> Any:
        if selection and self._state == self._current_state():
            return self._found.select(**selection)
        return self.read(**selection)


def remember_entry_points() -> None:
    """They are read anew once a trial changes its import path or installs a package."""
    if metadata := sys.modules.get("importlib.metadata"):
        read = metadata.entry_points
        read = read.read if isinstance(read, _Remembered) else read
        vars(metadata)["entry_points"] = _Remembered(read)
