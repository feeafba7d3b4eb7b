"""`trialyard rerun`: runs the best trials again on fresh seeds. `results.comparison` judges it."""

import os
import secrets
from typing import Any

from trialyard.core.errors import InputError
from trialyard.core.objective import Objective
from trialyard.core.process import PRECISION_VARIABLE, SEED_VARIABLE
from trialyard.results.code import read_revisions, record_revision
from trialyard.results.comparison import RERUN_TUNER
from trialyard.results.experiment import Experiment
from trialyard.results.provenance import is_rerun, is_seed, search_precision
from trialyard.results.records import TrialRecord
from trialyard.results.reruns import rerun_name
from trialyard.sweep import search

# Of the settings of the search, those that say how a trial runs.
KEPT = (
    *("searchSpace", "trialCodeDirectory", "trialConcurrency", "trialGpuNumber"),
    *("maxTrialDuration", "nniManagerIp", "sharedStorage"),
)


def best_trials(experiment: Experiment, top: int) -> list[TrialRecord]:
    """Return the `top` trials that meet every limit, or refuse a search that has no rerun."""
    if experiment.config.get("experimentType") == "nas" or is_rerun(experiment):
        raise InputError(f"{experiment.id} is a rerun or an architecture search, so has no rerun")
    experiment.best()
    finished = list(filter(experiment.objective.is_feasible, experiment.ranked()))[:top]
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
    """Run the trials again as a new experiment, all on the same seeds so that they pair up."""
    config = _config(experiment, trials, first_seed=2**20 + secrets.randbelow(2**30))
    config["maxTrialNumber"] = len(trials) * seeds
    config["trialConcurrency"] = jobs or config["trialConcurrency"]
    os.environ[PRECISION_VARIABLE] = search_precision(experiment.folder)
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
        "origin": {
            "experiment": experiment.id,
            "trials": [trial.number for trial in trials],
            "scores": [trial.score for trial in trials],
        },
        **Objective(experiment.objective.goals[:1]).arguments,
    }
    return {key: experiment.config.get(key) for key in KEPT} | {
        "experimentName": rerun_name(experiment),
        "trialCommand": f"export {SEED_VARIABLE}={seed}; {experiment.trial_command}",
        "tuner": {"className": RERUN_TUNER, "classArgs": arguments},
        "trainingService": {key: x for key, x in service.items() if key != "trialCommand"},
    }
