"""The command of a sweep, as its experiment has stored it."""

import shlex
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from trialyard.results.experiment import Experiment
from trialyard.results.records import TrialRecord
from trialyard.sweep.command import TRIAL_DIR, Command

MODULE = "trialyard.sweep.command_trial"
REPEAT = "repeat"  # the folder that a repeated trial writes to, which spares the trial's own files


@dataclass(frozen=True)
class StoredSweep:
    command: Command
    first_seed: int
    repeat_folder: Path | None  # if the command has a folder to write to

    @classmethod
    def of(cls, experiment: Experiment) -> Self | None:
        """None for an experiment that is no sweep."""
        words = shlex.split(experiment.trial_command) if MODULE in experiment.trial_command else []
        if "--" not in words:
            return None
        flags, command = words[: words.index("--")], Command(words[words.index("--") + 1 :])
        seeds = (int(flag.removeprefix("--seed=")) for flag in flags if flag.startswith("--seed="))
        writes = any(TRIAL_DIR in word for word in command.words)
        return cls(command, next(seeds, 0), experiment.folder / REPEAT if writes else None)

    def line_of(self, trial: TrialRecord) -> str:
        """Ready to paste, once `repeat_folder` exists."""
        seed = self.first_seed + trial.number
        words = self.command.filled(trial.parameters, self.repeat_folder or Path(), seed)
        return shlex.join(["python", *words] if self.command.python_arguments == 0 else words)
