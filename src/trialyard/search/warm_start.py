"""An earlier experiment's trials, for a tuner to learn from."""

from pathlib import Path

from trialyard.core.errors import InputError
from trialyard.core.objective import Objective
from trialyard.results.experiment import open_experiment
from trialyard.search.history import History, Outcome, Trial


def earlier_trials(exp: str | Path, objective: Objective) -> list[Trial]:
    """Best first. The earlier experiment's own direction holds, since its metric may differ."""
    experiment = open_experiment(exp)
    history = History(Objective.to((Objective.of_config(experiment.config) or objective).direction))
    for trial in experiment.trials:
        if trial.was_evaluated:
            outcome = Outcome(trial.status, trial.curve, trial.score if trial.succeeded else None)
            history.record(trial.id, trial.parameters, outcome)
    if not any(trial.succeeded for trial in experiment.trials):
        raise InputError(str(experiment.why_no_best()))
    return sorted(history.trials, key=lambda trial: -trial.final)
