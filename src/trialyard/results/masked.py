"""Experiments and trials as a page may show them: without their secrets."""

from dataclasses import replace

from trialyard.core.masking import Mask
from trialyard.results.experiment import Experiment
from trialyard.results.records import TrialRecord


def masked_trial(trial: TrialRecord, mask: Mask) -> TrialRecord:
    parameters = mask.value(trial.parameters)
    if parameters == trial.parameters and not (trial.error or trial.message):
        return trial
    return replace(
        trial,
        parameters=parameters,
        sent=mask.value(trial.sent),
        error=trial.error and mask.output(trial.error),
        message=mask.output(trial.message),
    )


def masked_experiment(experiment: Experiment) -> Experiment:
    mask = Mask(experiment.config)
    return replace(
        experiment,
        config=mask.value(experiment.config),
        trials=[masked_trial(trial, mask) for trial in experiment.trials],
        imported=[masked_trial(trial, mask) for trial in experiment.imported],
    )
