"""Where a sweep differs from other searches: its parameters are places in a command."""

import shlex
from typing import Any

from trialyard.core.errors import InputError
from trialyard.results.experiment import Experiment
from trialyard.results.records import TrialRecord
from trialyard.sweep.search import StoredSweep


def plain_command(experiment: Experiment, trial: TrialRecord) -> str | None:
    """The user's own command with the trial's values, as `sweep` prints the best one's."""
    sweep = StoredSweep.of(experiment)
    if not sweep or trial.sent is None or set(sweep.command.parameters) - set(trial.parameters):
        return None
    steps = [f"cd {shlex.quote(experiment.trial_setting('trialCodeDirectory') or '.')}"]
    if sweep.repeat_folder:
        steps.append(f"mkdir -p {shlex.quote(str(sweep.repeat_folder))}")
    return " && \\\n".join([*steps, sweep.line_of(trial)])


def refuse_other_names(experiment: Experiment, space: dict[str, Any]) -> None:
    """Every trial would fail for a missing one, and ignore a new one."""
    if (sweep := StoredSweep.of(experiment)) and set(space) != set(sweep.command.parameters):
        names = ", ".join(sweep.command.parameters)
        raise InputError(f"A sweep's space needs exactly the parameters of its command: {names}.")
