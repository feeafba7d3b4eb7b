"""What a search wants: which way is better, what a report scores, and how trials rank.

A report is a number, or a dictionary of metrics whose `default` is the score.
"""

import enum
import math
import sys
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol, TypeVar

from trialyard.core.status import Status

SCORE = "default"
DIRECTION_VARIABLE = "TRIALYARD_OPTIMIZE_MODE"  # tells trials and the dispatcher; empty if unstated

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


@dataclass(frozen=True)
class Objective:
    """The first goal is the score's. Each further one settles the ties of those before it."""

    goals: tuple[Goal, ...]

    @classmethod
    def to(cls, direction: str) -> "Objective":
        return cls((Goal(Direction(direction)),))

    @classmethod
    def if_stated(cls, mode: Any) -> "Objective | None":
        """From an `optimize_mode`, which may be text, one of NNI's enums, or unset."""
        mode = getattr(mode, "value", mode)
        return cls.to(mode) if mode in DIRECTIONS else None

    @classmethod
    def of_config(cls, config: Mapping[str, Any]) -> "Objective | None":
        """What a stored experiment config states, if anything."""
        for role in ("tuner", "advisor", "assessor"):
            arguments = (config.get(role) or {}).get("classArgs") or {}
            if stated := cls.if_stated(arguments.get("optimize_mode")):
                return stated
        is_tpe = str((config.get("tuner") or {}).get("name")).lower() == "tpe"
        return cls.to(Direction.MINIMIZE) if is_tpe else None  # its default, which is not stored

    def then_by(self, metric: str, direction: Direction) -> "Objective":
        return Objective((*self.goals, Goal(direction, metric)))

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
        utilities = (goal.utility(report) for goal in self.goals)
        return tuple(math.inf if utility is None else -utility for utility in utilities)

    def standing(self, trial: Rankable) -> tuple[float, ...]:
        """Sorts the best trial first. Trials that tie have the same."""
        losses, tier = self.losses(trial.metrics), _TIERS.get(trial.status, _TIER_OF_THE_REST)
        return max(tier, _TIER_OF_THE_REST) if losses[0] == math.inf else tier, *losses

    def ranked(self, trials: Iterable[Ranked]) -> list[Ranked]:
        """Finished trials, then those stopped early, then the rest. The earlier wins a tie."""
        return sorted(trials, key=lambda trial: (self.standing(trial), trial.number))


ASSUMED = Objective.to(Direction.MAXIMIZE)  # where no direction is stated, as in NNI's web UI
