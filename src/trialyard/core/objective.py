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
    metric: str
    comparison: str
    bound: float

    @classmethod
    def parse(cls, text: object) -> "Requirement":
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
        """How far within the bound a value lies. It is negative beyond it."""
        return self.bound - value if "<" in self.comparison else value - self.bound

    def violation(self, value: float | None) -> float:
        """0 if the value meets it, and else its distance as a share of the bound."""
        if value is None or math.isnan(value):
            return math.inf
        if _COMPARISONS[self.comparison](value, self.bound):
            return 0
        return max(-self.slack(value) / (abs(self.bound) or 1), math.ulp(0))


# JOINED: What a search wants: which way is better, what a report scores, and how trials rank.
# JOINED:
# JOINED: A report is a number, or a dictionary of metrics whose `default` is the score.

SCORE = "default"
DIRECTION_VARIABLE = "TRIALYARD_OPTIMIZE_MODE"  # tells trials and the dispatcher; empty if unstated
SCORE_VARIABLE = "TRIALYARD_SCORE"  # tells trials the first goal's metric, where goals are named

# A stopped trial's score is that of a half-trained model, so it never beats a finished one.
_TIERS = {Status.SUCCEEDED: 0, Status.EARLY_STOPPED: 1, Status.DIVERGED: 3, Status.FAILED: 4}
_TIER_OF_THE_REST = 2


class Direction(enum.StrEnum):
    MAXIMIZE = "maximize"
    MINIMIZE = "minimize"


DIRECTIONS = tuple(direction.value for direction in Direction)


def score_of(report: Any, metric: str = SCORE) -> float | None:
    score = report.get(metric) if isinstance(report, dict) else report if metric == SCORE else None
    return score if isinstance(score, int | float) else None


def is_diverged(report: Any) -> bool:
    score = score_of(report)
    return score is not None and not abs(score) <= sys.float_info.max


def listed(given: Any) -> list[Any]:
    """An argument that takes one value or several."""
    return [] if given is None else list(given) if isinstance(given, list | tuple) else [given]


class Goal(NamedTuple):
    direction: Direction
    metric: str = SCORE

    def utility(self, report: Any) -> float | None:
        """The metric with higher as better, and minus infinity if it diverged."""
        if (score := score_of(report, self.metric)) is None:
            return None
        if is_diverged(score):
            return -math.inf
        return float(score if self.direction is Direction.MAXIMIZE else -score)


class Rankable(Protocol):
    @property
    def number(self) -> int: ...
    @property
    def status(self) -> Status: ...
    @property
    def metrics(self) -> Any: ...  # the report that holds its score


Ranked = TypeVar("Ranked", bound=Rankable)


def has_result(trial: Rankable, metric: str = SCORE) -> bool:
    """Whether the trial finished, with a finite score."""
    score = score_of(trial.metrics, metric)
    return trial.status is Status.SUCCEEDED and score is not None and not is_diverged(score)


@dataclass(frozen=True)
class Objective:
    """The first goal is the score's. In a ranking, each further one settles the ties before it.

    The best trial thus lies on the Pareto front of all goals. It meets every requirement.
    """

    goals: tuple[Goal, ...]
    requirements: tuple[Requirement, ...] = ()

    @classmethod
    def to(cls, direction: str) -> "Objective":
        return cls((Goal(Direction(direction)),))

    @classmethod
    def if_stated(cls, mode: Any) -> "Objective | None":
        """From an `optimize_mode`, which may be text, one of NNI's enums, or unset."""
        mode = getattr(mode, "value", mode)
        return cls.to(mode) if mode in DIRECTIONS else None

    @classmethod
    def of_arguments(cls, arguments: Mapping[str, Any]) -> "Objective | None":
        """From an `optimize_mode`, or the metrics to `maximize` and `minimize`, and `require`.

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
        """What a stored experiment config states, if anything."""
        for role in ("tuner", "advisor", "assessor"):
            arguments = (config.get(role) or {}).get("classArgs") or {}
            is_ours = str((config.get(role) or {}).get("className")).startswith("trialyard.")
            mode = {"optimize_mode": arguments.get("optimize_mode")}
            if stated := cls.of_arguments(arguments if is_ours else mode):
                return stated
        is_tpe = str((config.get("tuner") or {}).get("name")).lower() == "tpe"
        return cls.to(Direction.MINIMIZE) if is_tpe else None  # its default, which is not stored

    def then_by(self, metric: str, direction: Direction) -> "Objective":
        return Objective((*self.goals, Goal(direction, metric)), self.requirements)

    def __str__(self) -> str:
        if self.metrics == [SCORE] and self.is_plain:
            return f"{self.better} scores are better"
        goals = ", ".join(f"{goal.direction} {goal.metric}" for goal in self.goals)
        limits = " and ".join(map(str, self.requirements))
        return f"{goals}, with {limits}" if limits else goals

    @property
    def arguments(self) -> dict[str, Any]:
        """What `of_arguments` reads."""
        given: dict[str, Any] = {"optimize_mode": self.direction.value}
        for goal in self.goals if [one.metric for one in self.goals] != [SCORE] else ():
            given.setdefault(goal.direction.value, []).append(goal.metric)
        return given | ({"require": list(map(str, self.requirements))} if self.requirements else {})

    @property
    def metrics(self) -> list[str]:
        """All that a result must hold, the score's first."""
        names = [goal.metric for goal in self.goals] + [one.metric for one in self.requirements]
        return list(dict.fromkeys(names))

    @property
    def is_plain(self) -> bool:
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
        """The report, with a NaN or infinite score moved to the losing end."""
        if not is_diverged(report):
            return report
        return {**report, SCORE: self.worst} if isinstance(report, dict) else self.worst

    def losses(self, report: Any) -> tuple[float, ...]:
        """Sorts the best report first, and last one with no finite score."""
        return tuple([math.inf if (x := one.utility(report)) is None else -x for one in self.goals])

    def violation(self, report: Any) -> float:
        """0 if the report meets every requirement, and infinite if it lacks one's metric."""
        return sum(one.violation(score_of(report, one.metric)) for one in self.requirements)

    def is_feasible(self, trial: Rankable) -> bool:
        """Whether the trial could be the best."""
        return has_result(trial, self.goals[0].metric) and not self.violation(trial.metrics)

    def front(self, trials: Iterable[Ranked]) -> list[Ranked]:
        """Those that no other beats by one goal and matches by the rest. The best comes first."""
        kept: list[tuple[Ranked, tuple[float, ...]]] = []
        for trial in self.ranked(filter(self.is_feasible, trials)):
            losses = self.losses(trial.metrics)
            is_covered = any(all(map(operator.le, other, losses)) for _, other in kept)
            if not is_covered and (max(losses) < math.inf or not kept):
                kept.append((trial, losses))
        return [trial for trial, _ in kept]

    def rank_key(self, trial: Rankable) -> tuple[float, ...]:
        """Sorts the best trial first. Trials that tie have the same."""
        losses, tier = self.losses(trial.metrics), _TIERS.get(trial.status, _TIER_OF_THE_REST)
        violation = self.violation(trial.metrics) if self.requirements else 0
        return max(tier, _TIER_OF_THE_REST) if losses[0] == math.inf else tier, violation, *losses

    def ranked(self, trials: Iterable[Ranked]) -> list[Ranked]:
        """Finished trials, then those stopped early, then the rest. The earlier wins a tie."""
        return sorted(trials, key=lambda trial: (self.rank_key(trial), trial.number))


ASSUMED = Objective.to(Direction.MAXIMIZE)  # where no direction is stated, as in NNI's web UI
