"""`trialyard rerun`: the best trials again, on fresh seeds, as an experiment of its own."""

import secrets
from typing import Any

from trialyard.core.errors import InputError
from trialyard.core.objective import Objective
from trialyard.core.process import SEED_VARIABLE
from trialyard.results.code import read_revisions, record_revision
from trialyard.results.experiment import Experiment
from trialyard.results.provenance import RERUN_TUNER, is_rerun, is_seed
from trialyard.results.records import TrialRecord
from trialyard.sweep import search
from trialyard.sweep.comparison import Rerun

# Of the settings of the search, those that say how a trial runs.
KEPT = (
    *("searchSpace", "trialCodeDirectory", "trialConcurrency", "trialGpuNumber"),
    *("maxTrialDuration", "nniManagerIp", "sharedStorage"),
)


def best_trials(experiment: Experiment, top: int) -> list[TrialRecord]:
    if experiment.config.get("experimentType") == "nas" or is_rerun(experiment):
        raise InputError(f"{experiment.id} is a rerun or an architecture search, so has no rerun")
    experiment.best()
    finished = [trial for trial in experiment.ranked() if experiment.objective.admits(trial)][:top]
    if not all(isinstance(trial.sent, dict) for trial in finished):
        raise InputError(f"the parameters of {experiment.id} have no names, so it has no rerun")
    return finished


def rerun(
    experiment: Experiment,
    trials: list[TrialRecord],
    seeds: int,
    jobs: int | None,
    port: int | None,
) -> Experiment:
    """All of `trials` get the same seeds, so that their scores can be compared in pairs."""
    config = _config(experiment, trials, first_seed=2**20 + secrets.randbelow(2**30))
    config["maxTrialNumber"] = len(trials) * seeds
    config["trialConcurrency"] = jobs or config["trialConcurrency"]
    with search.new_folder() as folder:
        for last in read_revisions(experiment.folder)[-1:]:
            record_revision(folder, last.renewed())
        return search.start(config, folder, port)


def _config(experiment: Experiment, trials: list[TrialRecord], first_seed: int) -> dict[str, Any]:
    service = experiment.config.get("trainingService")
    if not isinstance(service, dict):
        raise InputError(f"{experiment.id} ran on several platforms, so it has no rerun")
    seed = f"$(({first_seed} + NNI_TRIAL_SEQ_ID / {len(trials)}))"
    arguments = {
        "points": [trial.sent for trial in trials],
        "first_seed": first_seed,
        "seed_parameters": [name for name in trials[0].sent if is_seed(name)],
        **Objective(experiment.objective.goals[:1]).arguments,
    }
    return {key: experiment.config.get(key) for key in KEPT} | {
        "experimentName": f"{experiment.name} rerun",
        "trialCommand": f"export {SEED_VARIABLE}={seed}; {experiment.trial_command}",
        "tuner": {"className": RERUN_TUNER, "classArgs": arguments},
        "trainingService": {key: x for key, x in service.items() if key != "trialCommand"},
    }


def reruns_of(trials: list[TrialRecord], again: Experiment) -> list[Rerun]:
    reruns = [Rerun(trial, {}) for trial in trials]
    for trial in again.trials:
        round_, place = divmod(trial.number, len(trials))
        if trial.status.has_ended:
            reruns[place].scores[round_] = trial.score if trial.succeeded else None
    return reruns
