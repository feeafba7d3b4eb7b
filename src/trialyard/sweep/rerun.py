"""`trialyard rerun`: runs the best trials again on fresh seeds, and tests the winner's lead."""

import math
import os
import secrets
import statistics
from collections.abc import Sequence
from typing import Any, NamedTuple

from scipy.special import stdtrit

from trialyard.core.errors import InputError
from trialyard.core.objective import Objective
from trialyard.core.process import PRECISION_VARIABLE, SEED_VARIABLE
from trialyard.core.text import assignments, brief, printable
from trialyard.results.code import read_revisions, record_revision
from trialyard.results.experiment import Experiment
from trialyard.results.formats import aligned
from trialyard.results.provenance import RERUN_TUNER, is_rerun, is_seed, search_precision
from trialyard.results.records import TrialRecord, flattened
from trialyard.sweep import search

CONFIDENCE = 0.95
# Of the settings of the search, those that say how a trial runs.
KEPT = (
    *("searchSpace", "trialCodeDirectory", "trialConcurrency", "trialGpuNumber"),
    *("maxTrialDuration", "nniManagerIp", "sharedStorage"),
)


class Rerun(NamedTuple):
    """A trial of a search, and its scores on fresh seeds."""

    trial: TrialRecord
    scores: dict[int, float | None]  # by seed; None where the run failed or diverged

    @property
    def finished(self) -> list[float]:
        return [score for score in self.scores.values() if score is not None]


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
        **Objective(experiment.objective.goals[:1]).arguments,
    }
    return {key: experiment.config.get(key) for key in KEPT} | {
        "experimentName": f"{experiment.name} rerun",
        "trialCommand": f"export {SEED_VARIABLE}={seed}; {experiment.trial_command}",
        "tuner": {"className": RERUN_TUNER, "classArgs": arguments},
        "trainingService": {key: x for key, x in service.items() if key != "trialCommand"},
    }


def reruns_of(trials: list[TrialRecord], again: Experiment) -> list[Rerun]:
    """Return each of the trials with its scores in the experiment `again`."""
    reruns = [Rerun(trial, {}) for trial in trials]
    for trial in again.trials:
        round_, place = divmod(trial.number, len(trials))
        if trial.status.has_ended:
            reruns[place].scores[round_] = trial.score if trial.succeeded else None
    return reruns


class ConfidenceInterval(NamedTuple):
    """A mean, and the half-width of its confidence interval."""

    mean: float
    margin: float  # infinite with a single value

    def __str__(self) -> str:
        if math.isinf(self.margin):
            return "unknown"
        return f"{self.mean - self.margin:.4g} to {self.mean + self.margin:.4g}"


def confidence_interval(values: Sequence[float], comparisons: int = 1) -> ConfidenceInterval:
    """Return Student's interval of the mean, with Bonferroni's correction for `comparisons`."""
    if len(values) < 2:
        return ConfidenceInterval(values[0] if values else math.nan, math.inf)
    quantile = stdtrit(len(values) - 1, 1 - (1 - CONFIDENCE) / 2 / comparisons)
    error = statistics.stdev(values) / math.sqrt(len(values))
    return ConfidenceInterval(statistics.fmean(values), float(quantile * error))


def comparison_lines(reruns: list[Rerun], objective: Objective) -> list[str]:
    """Return a table of the reruns, and a verdict on each of the winner's leads."""
    objective = Objective.to(objective.direction)  # of several goals, only the score is compared
    ranked = sorted(
        reruns, key=lambda one: objective.losses(confidence_interval(one.finished).mean)
    )
    rows = [["trial", "in the search", "mean", f"{CONFIDENCE:.0%} interval", "seeds", "parameters"]]
    for one in ranked:
        found, count = (
            confidence_interval(one.finished),
            f"{len(one.finished)} of {len(one.scores)}",
        )
        mean = brief(found.mean) if one.finished else "-"
        values = printable(assignments(flattened(one.trial.parameters)))
        rows.append(
            [str(one.trial.number), brief(one.trial.score), mean, str(found), count, values]
        )
    return [*aligned(list(map(list, zip(*rows, strict=True)))), "", *_verdicts(ranked, objective)]


def _verdicts(ranked: list[Rerun], objective: Objective) -> list[str]:
    winner, *others = ranked
    lines = []
    if len(winner.finished) < len(winner.scores):
        lines.append(f"Trial {winner.trial.number}'s mean leaves out the seeds on which it failed.")
    if all(len(one.finished) > 1 and len(set(one.finished)) == 1 for one in ranked):
        return [
            *lines,
            "Every seed gave the same score, so this says nothing about luck. If the training is "
            "random, let it take its seed from '{seed}' or the variable TRIALYARD_SEED.",
        ]
    pairs = math.comb(len(ranked), 2)  # any of them could have become the winner's
    for other in others:
        lead = confidence_interval(_paired_differences(winner, other, objective), pairs)
        names = f"Trial {winner.trial.number}'s lead over trial {other.trial.number}"
        if math.isinf(lead.margin):
            lines.append(f"{names} cannot be judged: fewer than two seeds finished for both.")
        else:
            verdict = "is more than luck" if lead.mean > lead.margin else "may be luck"
            lines.append(f"{names} {verdict}: {lead.mean:.4g}, with an interval of {lead}.")
    return lines


def _paired_differences(winner: Rerun, other: Rerun, objective: Objective) -> list[float]:
    """Return the winner's lead on each seed that both trials have finished."""
    pairs = (
        (objective.utility(score), objective.utility(other.scores.get(seed)))
        for seed, score in winner.scores.items()
    )
    return [ours - theirs for ours, theirs in pairs if ours is not None and theirs is not None]
