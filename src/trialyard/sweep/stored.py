"""The command of a sweep, as its experiment has stored it."""

import shlex
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from trialyard.core.process import SEED_VARIABLE
from trialyard.results.experiment import Experiment
from trialyard.results.provenance import is_rerun, seed_given
from trialyard.results.records import TrialRecord
from trialyard.sweep import TRIAL_DIR
from trialyard.sweep.command import Command

MODULE = "trialyard.sweep.command_trial"
REPEAT = "repeat"  # the folder that a repeated trial writes to, which spares the trial's own files


@dataclass(frozen=True)
class StoredSweep:
    experiment: Experiment
    command: Command
    repeat_folder: Path | None  # if the command has a folder to write to

    @classmethod
    def of(cls, experiment: Experiment) -> Self | None:
        """None for an experiment that is no sweep."""
        words = shlex.split(experiment.trial_command) if MODULE in experiment.trial_command else []
        if "--" not in words:
            return None
        command = Command(words[words.index("--") + 1 :])
        writes = any(TRIAL_DIR in word for word in command.words)
        return cls(experiment, command, experiment.folder / REPEAT if writes else None)

    def line_of(self, trial: TrialRecord) -> str:
        """Ready to paste, once `repeat_folder` exists."""
        seed = seed_given(self.experiment, trial) or 0
        words = self.command.filled(trial.parameters, self.repeat_folder or Path(), seed)
        line = shlex.join(["python", *words] if self.command.python_arguments == 0 else words)
        return f"{SEED_VARIABLE}={seed} {line}" if is_rerun(self.experiment) else line
