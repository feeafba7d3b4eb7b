"""The result of `trialyard rerun`: each candidate's mean over fresh seeds, and who truly leads.

A candidate is a trial of the original search. Each trial of the rerun is a run of one candidate.
"""

import math
import statistics
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple, Self

from trialyard.core.objective import Objective
from trialyard.core.text import counted
from trialyard.results.records import TrialRecord

RERUN_TUNER = "trialyard.sweep.rerun_tuner.RerunTuner"
CONFIDENCE = 0.95
AS_GOOD = "may be as good"


class ConfidenceInterval(NamedTuple):
    """A mean, and the half-width of its confidence interval."""

    mean: float
    margin: float  # infinite with a single value

    @property
    def bounds(self) -> tuple[float, float] | None:
        is_known = math.isfinite(self.margin)
        return (self.mean - self.margin, self.mean + self.margin) if is_known else None

    def __str__(self) -> str:
        return "{:.4g} to {:.4g}".format(*self.bounds) if self.bounds else "unknown"


def confidence_interval(values: Sequence[float], comparisons: int = 1) -> ConfidenceInterval:
    """Return Student's interval of the mean, with Bonferroni's correction for `comparisons`."""
    if len(values) < 2:
        return ConfidenceInterval(values[0] if values else math.nan, math.inf)
    from scipy.special import stdtrit  # slow to import, and no ranking needs it

    quantile = stdtrit(len(values) - 1, 1 - (1 - CONFIDENCE) / 2 / comparisons)
    error = statistics.stdev(values) / math.sqrt(len(values))
    return ConfidenceInterval(statistics.mean(values), float(quantile * error))


@dataclass(eq=False)
class Candidate:
    """A trial of a search, and its runs on fresh seeds."""

    name: str
    number: int  # in the search; its rank there, if the rerun did not store the number
    search_score: float | None
    parameters: dict[str, Any]  # without those that hold a seed
    runs: dict[int, TrialRecord] = field(default_factory=dict)  # by the seed's place, from 0

    @cached_property
    def scores(self) -> dict[int, float]:
        """The scores of the runs that have finished, by the seed's place."""
        finished = ((seed, run.score) for seed, run in self.runs.items() if run.succeeded)
        return {seed: float(score) for seed, score in finished if score is not None}

    @cached_property
    def failures(self) -> int:
        """The number of its runs that failed, diverged or timed out."""
        return sum(bool(run.error or run.ending.timed_out) for run in self.runs.values())

    @cached_property
    def mean(self) -> float | None:
        return statistics.mean(self.scores.values()) if self.scores else None

    @property
    def interval(self) -> ConfidenceInterval:
        return confidence_interval(list(self.scores.values()))

    @property
    def seeds(self) -> str:
        """How many of its runs have given a score, as in `4 of 5`."""
        return f"{len(self.scores)} of {sum(run.status.has_ended for run in self.runs.values())}"

    def ranked_runs(self) -> list[TrialRecord]:
        """Return its runs, led by the typical one, whose score is the nearest to the mean."""

        def distance(seed: int) -> float:
            return abs(self.scores[seed] - (self.mean or 0)) if seed in self.scores else math.inf

        # Two runs are equally near, so rounding must not choose between them.
        order = distance if len(self.scores) > 2 else lambda seed: seed not in self.scores
        return [self.runs[seed] for seed in sorted(sorted(self.runs), key=order)]


class Verdict(NamedTuple):
    """How a candidate stands against the leader."""

    words: str  # few enough for a table's cell
    sentence: str = ""


@dataclass
class Comparison:
    """The candidates of a rerun, the leader first."""

    search: str | None  # the id of the original, which the first reruns did not store
    objective: Objective
    candidates: list[Candidate]

    @classmethod
    def of(
        cls, config: Mapping[str, Any], runs: list[TrialRecord], objective: Objective
    ) -> Self | None:
        """Compare the runs of an experiment, or return None if it is no rerun.

        Fewer failures rank first, or a candidate could win by the one seed that it survived.
        """
        if not (arguments := rerun_arguments(config)):
            return None
        origin, seeds = arguments.get("origin"), arguments["seed_parameters"]
        points = [{key: x[key] for key in x if key not in seeds} for x in arguments["points"]]
        candidates = [
            Candidate(
                f"trial {origin['trials'][at]}", origin["trials"][at], origin["scores"][at], x
            )
            if origin
            else Candidate(f"candidate {at + 1}", at + 1, None, x)
            for at, x in enumerate(points)
        ]
        for run in runs:
            if run.parameter_id is not None:  # a trial that a user has queued has none
                seed, at = divmod(run.parameter_id, len(points))
                candidates[at].runs[seed] = run
        score = Objective.to(objective.direction)  # which takes a bare number
        candidates.sort(key=lambda one: (not one.scores, one.failures, score.losses(one.mean)))
        return cls(origin and origin["experiment"], score, candidates)

    @property
    def leader(self) -> Candidate | None:
        return self.candidates[0] if self.candidates[0].scores else None

    @cached_property
    def by_run(self) -> dict[str, Candidate]:
        """The candidate of each run, by the run's id."""
        return {run.id: one for one in self.candidates for run in one.runs.values()}

    def name_of(self, run: TrialRecord) -> str:
        """Return a run's number with the candidate that it ran, as in `run 3 (trial 17)`."""
        candidate = self.by_run.get(run.id)
        return f"run {run.number}" + (f" ({candidate.name})" if candidate else "")

    @cached_property
    def ignores_seeds(self) -> bool:
        """Whether no candidate's score has changed with the seed."""
        repeated = [one.scores.values() for one in self.candidates if len(one.scores) > 1]
        return bool(repeated) and all(len(set(scores)) == 1 for scores in repeated)

    @cached_property
    def verdicts(self) -> dict[Candidate, Verdict]:
        return {one: self._verdict(one) for one in self.candidates}

    def sentences(self) -> list[str]:
        """Return what the rerun has shown, with a sentence for each of the leader's rivals."""
        sentences = [one.sentence for one in self.verdicts.values() if one.sentence]
        if self.ignores_seeds:
            sentences.append(
                "Every seed gave the same score, so this says nothing about luck. If the training "
                "is random, let it take its seed from '{seed}' or the variable TRIALYARD_SEED."
            )
        return sentences

    def _verdict(self, other: Candidate) -> Verdict:
        leader, name = self.candidates[0], other.name.capitalize()
        failed = f"failed on {counted(other.failures, 'seed')}"
        if not other.scores:
            return Verdict("no score", f"{name} {failed}." if other.failures else "")
        if other is leader:
            left_out = f"{name}'s mean leaves out the seeds on which it failed."
            return Verdict("leads", left_out if other.failures else "")
        if other.failures > leader.failures:
            sentence = f"{name} {failed}, so it ranks below {leader.name} whatever its mean."
            return Verdict("fails more often", sentence)
        if self.ignores_seeds:
            return Verdict("not judged")
        pairs = math.comb(len(self.candidates), 2)  # any of them could have become the leader's
        lead = confidence_interval(self._paired_differences(leader, other), pairs)
        subject = f"{leader.name.capitalize()}'s lead over {other.name}"
        if not lead.bounds:
            why = "fewer than two seeds finished for both"
            return Verdict("not judged", f"{subject} cannot be judged: {why}.")
        size = f"{lead.mean:.4g}, with an interval of {lead}"
        if lead.mean > lead.margin:
            return Verdict("worse", f"{subject} is more than luck: {size}.")
        return Verdict(AS_GOOD, f"{subject} may be luck: {size}.")

    def _paired_differences(self, leader: Candidate, other: Candidate) -> list[float]:
        """Return the leader's lead on each seed that both have finished."""
        losses = self.objective.losses
        both = sorted(leader.scores.keys() & other.scores.keys())
        return [losses(other.scores[seed])[0] - losses(leader.scores[seed])[0] for seed in both]


def rerun_arguments(config: Mapping[str, Any]) -> dict[str, Any] | None:
    """Return the arguments of a rerun's tuner, or None for the config of any other experiment."""
    tuner = config.get("tuner") or {}
    return tuner["classArgs"] if tuner.get("className") == RERUN_TUNER else None
