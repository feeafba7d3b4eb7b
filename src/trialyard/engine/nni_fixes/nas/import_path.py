"""A trial is sent classes by name, but looks for their modules only in the working directory.

So it does not find those beside a script that was started from another folder.
"""

import os
import sys
from types import ModuleType
from typing import Any

from trialyard.engine.nni_fixes.tools import Function, wrap

_VARIABLE = "TRIALYARD_IMPORT_PATH"  # not PYTHONPATH, before which the working directory would come


def pass_to_the_manager(module: ModuleType) -> None:
    """Its local trials inherit its environment."""

    @wrap(module.NasExperiment)
    def _start_nni_manager(original: Function, self: Any, *args: Any, **options: Any) -> None:
        os.environ[_VARIABLE] = os.pathsep.join(map(os.path.abspath, sys.path))
        try:
            original(self, *args, **options)
        finally:
            del os.environ[_VARIABLE]


def use_in_trials(module: ModuleType) -> None:
    """Fetching the parameters is what imports the modules."""

    @wrap(module.nni)
    def get_next_parameter(original: Function) -> Any:
        if path := os.environ.get(_VARIABLE):
            sys.path[:] = dict.fromkeys([*path.split(os.pathsep), *sys.path])
        return original()
