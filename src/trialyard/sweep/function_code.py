"""The code that the trials of `optimize` run: the function, its options and its modules."""

import inspect
import os
import sys
from collections.abc import Callable, Mapping
from pathlib import Path
from types import ModuleType
from typing import Any

from trialyard.engine.backends.warm.imports import is_installed
from trialyard.results.code import Revision, revision_of
from trialyard.sweep.fingerprint import Fingerprint
from trialyard.sweep.sources import Sources


def code_of(
    function: Callable[..., Any], objects: Mapping[str, Mapping[str, Any]]
) -> tuple[Revision, dict[str, ModuleType]]:
    """Return the revision of a function and its options, and the user's own modules that it reaches."""
    own = Fingerprint(function, is_deep=True)
    options = {
        f"{name}={label}": Fingerprint(option, is_deep=True)
        for name, labelled in objects.items()
        for label, option in labelled.items()
    }
    modules: dict[str, ModuleType] = {}
    imported, places = Sources(), {os.getcwd()}
    roots = [
        Path(path).absolute() for path in sys.path if not is_installed(f"{Path(path).absolute()}/")
    ]
    for part in (own, *options.values()):
        modules |= part.modules
        places |= part.paths
        for name in part.imports:
            imported.add_module(name, roots)
    # A trial's `__file__` is the caller's, so a model that it saves beside it is not its own.
    if script := getattr(sys.modules["__main__"], "__file__", None):
        places.add(os.path.dirname(os.path.abspath(script)))
    files = imported.files | {Path(inspect.getfile(module)) for module in modules.values()}
    revision = revision_of(files, places | imported.places, own.digest)
    return revision._replace(options={name: x.digest for name, x in options.items()}), modules
