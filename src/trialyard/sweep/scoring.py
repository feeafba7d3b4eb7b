"""Which value of a curve is a trial's result: its last, its best, or the mean of its last few."""

import math
import re
import statistics
from collections.abc import Mapping, Sequence
from typing import Any

from trialyard.core.errors import InputError
from trialyard.core.objective import SCORE, Direction, Goal

LAST, BEST = "last", "best"


def check_rule(rule: Any) -> None:
    if not (isinstance(rule, str) and re.fullmatch(r"last|best|mean:[1-9]\d{0,8}", rule)):
        raise InputError(f"score must be last, best or mean:K, such as mean:3; got {rule!r:.60}")


class Scorer:
    """Turns each point into the result that the trial would have if it ended there.

    The tuner and the assessor thus judge a trial by what will count in the end.
    """

    def __init__(self, metric: str, rule: str = LAST, direction: str = Direction.MAXIMIZE) -> None:
        self._goal, self._rule = Goal(Direction(direction), metric), rule
        self._scores: list[float] = []
        self._best: Mapping[str, Any] = {}

    def restart(self) -> None:
        self._scores, self._best = [], {}

    def add(self, metrics: Mapping[str, Any], own: Sequence[str] | None = None) -> dict[str, Any]:
        """Return the report for a point. Of its metrics, `own` came with the score."""
        self._scores.append(metrics[self._goal.metric])
        if not self._best or self._utility(metrics) > self._utility(self._best):
            self._best = {name: metrics[name] for name in (metrics if own is None else own)}
        return self.result(metrics)

    def result(self, latest: Mapping[str, Any]) -> dict[str, Any]:
        """Return the result, given the latest value of each metric."""
        metric, report = self._goal.metric, dict(latest)
        if self._scores and self._rule == BEST:
            report |= self._best
        elif self._scores and self._rule != LAST:
            last_few = self._scores[-int(self._rule.partition(":")[2]) :]
            is_finite = all(map(math.isfinite, last_few))
            report[metric] = statistics.fmean(last_few) if is_finite else math.nan
        return report | {SCORE: report[metric]}

    def _utility(self, metrics: Mapping[str, Any]) -> float:
        utility = self._goal.utility(dict(metrics))
        return -math.inf if utility is None else utility
