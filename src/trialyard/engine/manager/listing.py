"""Keeps an experiment's entry in NNI's list of experiments up to date."""

import contextlib
from pathlib import Path
from typing import Any

from trialyard.engine.manager.machine import State


def publish(folder: Path, state: State, end_time: int | None) -> None:
    """It never stops a search, which on a full disk has more to say than this."""
    from nni.tools.nnictl.config_utils import Experiments

    with contextlib.suppress(Exception):
        listing = Experiments()
        with listing.lock:
            listing.experiments = listing.read_file()
            entry = listing.experiments[folder.name]
            entry.update(status=state.value, endTime=end_time or entry.get("endTime"))
            listing.write_file()


def all_experiments() -> list[dict[str, Any]]:
    """Return the list, in which those whose managers have died count as stopped."""
    from nni.tools.nnictl import nnictl_utils

    nnictl_utils.update_experiment()
    return list(nnictl_utils.Experiments().get_all_experiments().values())
