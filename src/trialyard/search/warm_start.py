"""An earlier experiment's trials, for a tuner to learn from."""

from pathlib import Path

from trialyard.errors import InputError
from trialyard.results.experiment import open_experiment
from trialyard.search.journal import Entry, Journal
from trialyard.search.scores import direction_of


def earlier_trials(exp: str | Path, direction: str) -> list[Entry]:
    """Best first. The earlier experiment's own direction holds, since its metric may differ."""
    experiment = open_experiment(exp)
    journal = Journal(direction_of(experiment.config) or direction)
    for trial in experiment.trials:
        if trial.succeeded or trial.status in ("EARLY_STOPPED", "DIVERGED"):
            journal.start(trial.id, trial.parameters)
            journal.finish(trial.id, trial.score if trial.succeeded else None)
            journal.end(trial.id, trial.curve, failed=trial.status == "DIVERGED")
    if problem := experiment.why_no_best():
        raise InputError(problem)
    return sorted(journal.entries, key=lambda entry: -entry.final)
