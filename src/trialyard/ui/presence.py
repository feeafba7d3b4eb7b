"""Who runs an experiment, cheaply enough to ask every second."""

import functools
import time
from pathlib import Path
from typing import NamedTuple

import psutil

from trialyard.core.files import Holder, holder
from trialyard.results.folders import Activity, LiveManager, Managers, activity_of, live_managers

RESCAN_SECONDS = 5  # for managers that hold no lock


class Presence(NamedTuple):
    activity: Activity
    manager: LiveManager | None


@functools.lru_cache(maxsize=32)
def _managers(_holder: Holder | None, _period: float) -> Managers:
    return live_managers()


def presence_of(folder: Path) -> Presence:
    """Looks through the machine's processes only now and then, or when the lock changes hands."""
    known = _managers(holder(folder), time.monotonic() // RESCAN_SECONDS)
    managers = {place: one for place, one in known.items() if psutil.pid_exists(one.pid)}
    return Presence(activity_of(folder, managers), managers.get(folder.resolve()))
