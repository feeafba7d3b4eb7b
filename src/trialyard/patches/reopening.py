"""Repairs of `Experiment.resume`, `run_or_resume` and `view`."""

from pathlib import Path
from types import ModuleType
from typing import Any

from trialyard.errors import TrialyardError
from trialyard.patches.experiment import hide_traceback
from trialyard.patches.tools import Function, wrap
from trialyard.results.activity import refuse_in_use


def name_the_holder(module: ModuleType) -> None:
    """For an experiment that is still up, NNI says that its config failed to load."""

    @wrap(module.Experiment)
    def load_checkpoint(original: Function, self: Any) -> None:
        entry = module.Experiments().get_all_experiments().get(self.id, {})
        try:
            if entry.get("logDir"):
                refuse_in_use(Path(entry["logDir"], self.id).expanduser())
        except TrialyardError:
            hide_traceback()
            raise
        original(self)
