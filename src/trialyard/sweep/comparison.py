"""Whether one trial's parameters beat another's by more than the luck of a seed."""

import math
import statistics
from collections.abc import Sequence
from typing import NamedTuple

from scipy.special import stdtrit

from trialyard.core.objective import Objective
from trialyard.core.text import assignments, brief, printable
from trialyard.results.formats import aligned
from trialyard.results.records import TrialRecord, flattened

CONFIDENCE = 0.95


class Rerun(NamedTuple):
    trial: TrialRecord
    scores: dict[int, float | None]  # by seed; None where the run failed or diverged

    @property
    def finished(self) -> list[float]:
        return [score for score in self.scores.values() if score is not None]


class Estimate(NamedTuple):
    mean: float
    margin: float  # infinite with a single value

    def __str__(self) -> str:
        if math.isinf(self.margin):
            return "unknown"
        return f"{self.mean - self.margin:.4g} to {self.mean + self.margin:.4g}"


def estimate(values: Sequence[float], comparisons: int = 1) -> Estimate:
    """The mean with Student's interval, which Bonferroni's rule widens for several comparisons."""
    if len(values) < 2:
        return Estimate(values[0] if values else math.nan, math.inf)
    quantile = stdtrit(len(values) - 1, 1 - (1 - CONFIDENCE) / 2 / comparisons)
    error = statistics.stdev(values) / math.sqrt(len(values))
    return Estimate(statistics.fmean(values), float(quantile * error))


def comparison_lines(reruns: list[Rerun], objective: Objective) -> list[str]:
    objective = Objective.to(objective.direction)  # of several goals, only the score is compared
    ranked = sorted(reruns, key=lambda one: objective.losses(estimate(one.finished).mean))
    rows = [["trial", "in the search", "mean", f"{CONFIDENCE:.0%} interval", "seeds", "parameters"]]
    for one in ranked:
        found, count = estimate(one.finished), f"{len(one.finished)} of {len(one.scores)}"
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
        lead = estimate(_leads(winner, other, objective), pairs)
        names = f"Trial {winner.trial.number}'s lead over trial {other.trial.number}"
        if math.isinf(lead.margin):
            lines.append(f"{names} cannot be judged: fewer than two seeds finished for both.")
        else:
            verdict = "is more than luck" if lead.mean > lead.margin else "may be luck"
            lines.append(f"{names} {verdict}: {lead.mean:.4g}, with an interval of {lead}.")
    return lines


def _leads(winner: Rerun, other: Rerun, objective: Objective) -> list[float]:
    pairs = (
        (objective.utility(score), objective.utility(other.scores.get(seed)))
        for seed, score in winner.scores.items()
    )
    return [ours - theirs for ours, theirs in pairs if ours is not None and theirs is not None]
