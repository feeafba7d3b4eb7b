"""One process at a time runs an architecture search."""

import atexit
import contextlib
import os
from collections.abc import Iterator
from pathlib import Path
from types import ModuleType
from typing import Any

from trialyard.core.files import FolderInUse
from trialyard.core.status import SearchStatus
from trialyard.engine.nni_fixes.experiment import hide_traceback
from trialyard.engine.nni_fixes.tools import Function, wrap
from trialyard.results.activity import lock_experiment
from trialyard.results.last_status import write_last_status


@contextlib.contextmanager
def _searching(folder: Path, action: str) -> Iterator[None]:
    """As a manager would: with the lock, and with a note of how the search ended."""
    if action == "view":
        yield
        return
    with lock_experiment(folder):
        write_last_status(folder, SearchStatus.RUNNING)
        try:
            yield
        except Exception:
            write_last_status(folder, SearchStatus.ERROR)
            raise
        write_last_status(folder, SearchStatus.DONE)


def search_alone(module: ModuleType) -> None:
    """Two scripts with one id write over each other's checkpoints. A manager holds the folder's
    lock; without one the script does, while it searches."""

    @wrap(module.NasExperiment)
    def start(original: Function, self: Any, *args: Any, **options: Any) -> None:
        is_extra_rank = os.environ.get("LOCAL_RANK", "0") != "0"  # DDP runs the script again
        self._was_refused = False
        try:
            with contextlib.ExitStack() as held:
                if not (self._nni_manager_required() or is_extra_rank):
                    held.enter_context(_searching(self._checkpoint_directory.parent, self._action))
                original(self, *args, **options)
        except FolderInUse:
            self._was_refused = self._engine is None
            hide_traceback()
            raise

    @wrap(module.NasExperiment)
    def stop(original: Function, self: Any) -> None:
        if getattr(self, "_was_refused", False):  # the checkpoint and the entry are the other's
            return atexit.unregister(self.stop)
        original(self)
