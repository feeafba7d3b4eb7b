"""A limit on a reported metric, such as `latency_ms <= 5`. It is parsed, never evaluated."""

import enum
import math
import operator
import re
import sys
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol, TypeVar

from trialyard.core.errors import InputError
from trialyard.core.status import Status

_COMPARISONS = {"<=": operator.le, "<": operator.lt, ">=": operator.ge, ">": operator.gt}
_FORM = re.compile(
    r"\s*([^<>=]*[^<>=\s])\s*(<=|<|>=|>)\s*([-+]?[\d._]+(?:e[-+]?\d+)?)\s*(%?)\s*", re.I
)


class Requirement(NamedTuple):
    """A limit on a reported metric, such as `latency_ms <= 5`. It is parsed, never evaluated."""

    metric: str
    comparison: str
    bound: float

    @classmethod
    def parse(cls, text: object) -> "Requirement":
        """Read a limit as a user types it, or raise InputError."""
        try:
            found = _FORM.fullmatch(text) if isinstance(text, str) else None
            if found and math.isfinite(bound := float(found[3]) / (100 if found[4] else 1)):
                return cls(found[1], found[2], bound)
        except ValueError:
            pass
        raise InputError(
            f"{text!r:.80} is no limit; write a metric, one of {', '.join(_COMPARISONS)} and a "
            "number, as in 'latency_ms <= 5'"
        )

    def __str__(self) -> str:
        return f"{self.metric} {self.comparison} {self.bound:.15g}"

    def slack(self, value: float) -> float:
        """Return how far within the bound a value lies. It is negative beyond the bound."""
        return self.bound - value if "<" in self.comparison else value - self.bound

    def violation(self, value: float | None) -> float:
        """Return 0 if the value meets the limit, and else its distance as a share of the bound."""
        if value is None or math.isnan(value):
            return math.inf
        if _COMPARISONS[self.comparison](value, self.bound):
            return 0
        return max(-self.slack(value) / (abs(self.bound) or 1), math.ulp(0))


SCORE = "default"
DIRECTION_VARIABLE = "TRIALYARD_OPTIMIZE_MODE"  # tells trials and the dispatcher; empty if unstated
SCORE_VARIABLE = "TRIALYARD_SCORE"  # tells trials the first goal's metric, where goals are named

# A stopped trial's score is that of a half-trained model, so it never beats a finished one.
_TIERS = {Status.SUCCEEDED: 0, Status.EARLY_STOPPED: 1, Status.DIVERGED: 3, Status.FAILED: 4}
_TIER_OF_THE_REST = 2


class Direction(enum.StrEnum):
    """Whether a metric is maximized or minimized."""

    MAXIMIZE = "maximize"
    MINIMIZE = "minimize"


DIRECTIONS = tuple(direction.value for direction in Direction)


def score_of(report: Any, metric: str = SCORE) -> float | None:
    """Return a metric of a report, or None if the report has no such number."""
    score = report.get(metric) if isinstance(report, dict) else report if metric == SCORE else None
    return score if isinstance(score, int | float) else None


def is_diverged(report: Any) -> bool:
    """Return whether the report's score is NaN or infinite."""
    score = score_of(report)
    return score is not None and not abs(score) <= sys.float_info.max


def listed(given: Any) -> list[Any]:
    """Return an argument that takes one value or several as a list."""
    return [] if given is None else list(given) if isinstance(given, list | tuple) else [given]


class Goal(NamedTuple):
    """A metric, and the direction in which it is better."""

    direction: Direction
    metric: str = SCORE

    def utility(self, report: Any) -> float | None:
        """Return the metric, signed so that higher is better. It is -inf if it diverged."""
        if (score := score_of(report, self.metric)) is None:
            return None
        if is_diverged(score):
            return -math.inf
        return float(score if self.direction is Direction.MAXIMIZE else -score)


class Rankable(Protocol):
    """What a ranking needs to know of a trial."""

    @property
    def number(self) -> int: ...
    @property
    def status(self) -> Status: ...
    @property
    def metrics(self) -> Any: ...  # the report that holds its score


Ranked = TypeVar("Ranked", bound=Rankable)


def has_result(trial: Rankable, metric: str = SCORE) -> bool:
    """Return whether the trial finished with a finite score."""
    score = score_of(trial.metrics, metric)
    return trial.status is Status.SUCCEEDED and score is not None and not is_diverged(score)


@dataclass(frozen=True)
class Objective:
    """The goals and limits of a search, and the one ranking of trials that follows from them.

    The first goal is the score's. In a ranking, each further one settles the ties before it. The
    best trial thus lies on the Pareto front of all goals. It meets every requirement.
    """

    goals: tuple[Goal, ...]
    requirements: tuple[Requirement, ...] = ()

    @classmethod
    def to(cls, direction: str) -> "Objective":
        """Return the objective of maximizing or minimizing the score."""
        return cls((Goal(Direction(direction)),))

    @classmethod
    def if_stated(cls, mode: Any) -> "Objective | None":
        """Read an `optimize_mode`, which may be text, one of NNI's enums, or unset."""
        mode = getattr(mode, "value", mode)
        return cls.to(mode) if mode in DIRECTIONS else None

    @classmethod
    def of_arguments(cls, arguments: Mapping[str, Any]) -> "Objective | None":
        """Read a tuner's `optimize_mode`, `maximize`, `minimize` and `require`.

        With both kinds of metric, the first is of the kind that `optimize_mode` names.
        """
        stated = cls.if_stated(arguments.get("optimize_mode"))
        requirements = tuple(map(Requirement.parse, listed(arguments.get("require"))))
        first = (stated or ASSUMED).direction
        directions = sorted(Direction, key=lambda direction: direction is not first)
        goals = tuple(Goal(one, name) for one in directions for name in listed(arguments.get(one)))
        if goals or requirements:
            return cls(goals or (Goal(first),), requirements)
        return stated

    @classmethod
    def of_config(cls, config: Mapping[str, Any]) -> "Objective | None":
        """Return the objective that a stored experiment config states, if any."""
        for role in ("tuner", "advisor", "assessor"):
            arguments = (config.get(role) or {}).get("classArgs") or {}
            is_ours = str((config.get(role) or {}).get("className")).startswith("trialyard.")
            mode = {"optimize_mode": arguments.get("optimize_mode")}
            if stated := cls.of_arguments(arguments if is_ours else mode):
                return stated
        is_tpe = str((config.get("tuner") or {}).get("name")).lower() == "tpe"
        return cls.to(Direction.MINIMIZE) if is_tpe else None  # its default, which is not stored

    def then_by(self, metric: str, direction: Direction) -> "Objective":
        """Return this objective with one more goal."""
        return Objective((*self.goals, Goal(direction, metric)), self.requirements)

    def __str__(self) -> str:
        if self.metrics == [SCORE] and self.is_plain:
            return f"{self.better} scores are better"
        goals = ", ".join(f"{goal.direction} {goal.metric}" for goal in self.goals)
        limits = " and ".join(map(str, self.requirements))
        return f"{goals}, with {limits}" if limits else goals

    @property
    def arguments(self) -> dict[str, Any]:
        """The tuner's arguments that `of_arguments` reads back."""
        given: dict[str, Any] = {"optimize_mode": self.direction.value}
        for goal in self.goals if [one.metric for one in self.goals] != [SCORE] else ():
            given.setdefault(goal.direction.value, []).append(goal.metric)
        return given | ({"require": list(map(str, self.requirements))} if self.requirements else {})

    @property
    def metrics(self) -> list[str]:
        """The names of all metrics that a result must hold, the score's first."""
        names = [goal.metric for goal in self.goals] + [one.metric for one in self.requirements]
        return list(dict.fromkeys(names))

    @property
    def is_plain(self) -> bool:
        """Whether there is one goal and no limit."""
        return len(self.goals) == 1 and not self.requirements

    @property
    def direction(self) -> Direction:
        return self.goals[0].direction

    @property
    def better(self) -> str:
        return "higher" if self.direction is Direction.MAXIMIZE else "lower"

    @property
    def worst(self) -> float:
        return -math.inf if self.direction is Direction.MAXIMIZE else math.inf

    def utility(self, report: Any) -> float | None:
        return self.goals[0].utility(report)

    def worst_if_diverged(self, report: Any) -> Any:
        """Return the report, with the worst possible score for one that is not finite."""
        if not is_diverged(report):
            return report
        return {**report, SCORE: self.worst} if isinstance(report, dict) else self.worst

    def losses(self, report: Any) -> tuple[float, ...]:
        """Return the report's goals, with lower as better, and inf for a missing one."""
        return tuple([math.inf if (x := one.utility(report)) is None else -x for one in self.goals])

    def violation(self, report: Any) -> float:
        """Return 0 if the report meets every requirement, and inf if it lacks one's metric."""
        return sum(one.violation(score_of(report, one.metric)) for one in self.requirements)

    def is_feasible(self, trial: Rankable) -> bool:
        """Return whether the trial finished with a score and meets every requirement."""
        return has_result(trial, self.goals[0].metric) and not self.violation(trial.metrics)

    def front(self, trials: Iterable[Ranked]) -> list[Ranked]:
        """Return the Pareto front of the feasible trials, the best first."""
        kept: list[tuple[Ranked, tuple[float, ...]]] = []
        for trial in self.ranked(filter(self.is_feasible, trials)):
            losses = self.losses(trial.metrics)
            is_covered = any(all(map(operator.le, other, losses)) for _, other in kept)
            if not is_covered and (max(losses) < math.inf or not kept):
                kept.append((trial, losses))
        return [trial for trial, _ in kept]

    def rank_key(self, trial: Rankable) -> tuple[float, ...]:
        """Return a key that sorts the best trial first. Trials that tie have the same."""
        losses, tier = self.losses(trial.metrics), _TIERS.get(trial.status, _TIER_OF_THE_REST)
        violation = self.violation(trial.metrics) if self.requirements else 0
        return max(tier, _TIER_OF_THE_REST) if losses[0] == math.inf else tier, violation, *losses

    def ranked(self, trials: Iterable[Ranked]) -> list[Ranked]:
        """Return the trials, the best first.

        Finished trials come first, then those stopped early, then the rest. The earlier wins a tie.
        """
        return sorted(trials, key=lambda trial: (self.rank_key(trial), trial.number))


ASSUMED = Objective.to(Direction.MAXIMIZE)  # where no direction is stated, as in NNI's web UI
