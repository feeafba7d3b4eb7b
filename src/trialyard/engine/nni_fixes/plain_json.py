"""A short way through `nni.dump` and `nni.load`, which every report takes five times."""

import contextlib
import json
from types import ModuleType
from typing import Any

from trialyard.engine.nni_fixes.tools import Function, wrap


def _without_objects(entries: dict[str, Any]) -> dict[str, Any]:
    if any(key.startswith("__") for key in entries):  # as each encoded object is marked
        raise ValueError
    return entries


def skip_the_hooks(serializer: ModuleType) -> None:
    """On each call NNI inspects the signatures of a dozen hooks, which plain JSON never needs."""

    @wrap(serializer)
    def dump(original: Function, obj: Any, *args: Any, **options: Any) -> Any:
        if not args and not options:
            with contextlib.suppress(TypeError):
                return json.dumps(obj)
        return original(obj, *args, **options)

    @wrap(serializer)
    def load(original: Function, string: Any = None, **options: Any) -> Any:
        if isinstance(string, str) and not options:
            with contextlib.suppress(ValueError):  # NNI also takes comments
                return json.loads(string, object_hook=_without_objects)
        return original(string, **options)
