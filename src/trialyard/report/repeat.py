"""What it takes to run a trial again: its command, its software and its seeds."""

import json
import re
import shlex
from typing import Any

from trialyard.results.experiment import Experiment
from trialyard.results.records import TrialRecord

RERUN_TUNER = "trialyard.sweep.rerun_tuner.RerunTuner"

SWEEP_COMMAND = re.compile(r"-m trialyard\.sweep\.\w+_trial .*? --seed=(\d+)")
# Outside an experiment the warm launcher is only a slower `python`.
_LAUNCHER = re.compile(
    r"(?:\A\s*|(?<=\)\); ))(?:'[^']*/trialyard-exec'|(?:\S*/)?trialyard-exec)(?=\s+(?!--ray))"
)
_ONE_PLAIN_COMMAND = re.compile(r"""(?:'[^']*'|"[^"$`\\]*"|[^;&|()$`\n'"\\])*""")


def repeat_command(experiment: Experiment, trial: TrialRecord, cores: int | None) -> str | None:
    """A shell command. It hands the script its parameters as NNI does, so any script will do."""
    command, folder = experiment.trial_command, experiment.trial_setting("trialCodeDirectory")
    if not command or trial.sent is None:
        return None
    variables = {"NNI_TRIAL_SEQ_ID": str(trial.number)}
    # torch's sums, and so its scores, depend on the threads. Older experiments did not store them.
    concurrency = experiment.config.get("trialConcurrency") or 1
    if threads := trial.ending.threads or (cores and max(1, cores // concurrency)):
        variables["OMP_NUM_THREADS"] = str(threads)
    variables["TRIALYARD_PARAMETERS"] = json.dumps(trial.sent)
    command = _LAUNCHER.sub("python", command).strip()
    if not _ONE_PLAIN_COMMAND.fullmatch(command):
        command = f"bash -c {shlex.quote(command)}"  # so that each of its parts gets the variables
    settings = " ".join(f"{name}={shlex.quote(value)}" for name, value in variables.items())
    return f"cd {shlex.quote(folder or '.')} && \\\n{settings} \\\n{command}"


def cores_of(trial: TrialRecord, starts: list[dict[str, Any]]) -> int | None:
    """Those of the machine on which the trial ended."""
    before = [start for start in starts if start["time"] <= (trial.ended or 0)]
    return before[-1]["cores"] if before else None


def is_rerun(experiment: Experiment) -> bool:
    return (experiment.config.get("tuner") or {}).get("className") == RERUN_TUNER


def seed_given(experiment: Experiment, trial: TrialRecord) -> int | None:
    """Return the seed that `sweep`, `optimize` or `rerun` gave the trial."""
    if is_rerun(experiment):
        arguments = experiment.config["tuner"]["classArgs"]
        return int(arguments["first_seed"] + trial.number // len(arguments["points"]))
    first = SWEEP_COMMAND.search(experiment.trial_command)
    return int(first[1]) + trial.number if first else None


def is_seed(name: str) -> bool:
    return bool(re.search(r"(^|[._-])(seed|random_state)$", name, re.IGNORECASE))
