"""An earlier experiment's trials, for a tuner to learn from."""

from pathlib import Path

from trialyard.core.objective import Objective
from trialyard.core.status import Status
from trialyard.errors import InputError
from trialyard.results.experiment import open_experiment
from trialyard.search.journal import Entry, Journal


def earlier_trials(exp: str | Path, direction: str) -> list[Entry]:
    """Best first. The earlier experiment's own direction holds, since its metric may differ."""
    experiment = open_experiment(exp)
    journal = Journal(Objective.of_config(experiment.config) or Objective.to(direction))
    for trial in experiment.trials:
        if trial.was_judged:
            journal.start(trial.id, trial.parameters)
            journal.finish(trial.id, trial.score if trial.succeeded else None)
            journal.end(trial.id, trial.curve, failed=trial.status == Status.DIVERGED)
    if problem := experiment.why_no_best():
        raise InputError(problem)
    return sorted(journal.entries, key=lambda entry: -entry.final)
