"""Turns a program's numbers into a learning curve, though it may give each in several ways."""

import enum
import math
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

from trialyard.core.objective import SCORE, score_of
from trialyard.sweep.printed import key_of

MOST_METRICS = 50


class Source(enum.IntEnum):
    """Once one has given the score, the lower ones no longer count."""

    UNNAMED = 1  # a bare number to NNI, which may be another metric
    PROGRESS_BAR = 2
    LINE = 3
    LIGHTNING = 4
    NNI = 5


class Curve:
    def __init__(
        self, wanted: Sequence[str], parameters: Collection[str], report: Callable[[Any], None]
    ) -> None:
        """`wanted` names the metrics that the search needs, the score first."""
        self._metric, self._report = wanted[0], report
        self._wanted = {key_of(name): name for name in wanted}
        self._parameters = {key_of(name) for name in parameters}  # which scripts often print
        self._latest: dict[str, tuple[Source, float]] = {}

    @property
    def names(self) -> list[str]:
        return list(self._latest)

    @property
    def missing(self) -> list[str]:
        return [name for name in self._wanted.values() if name not in self._latest]

    @property
    def result(self) -> dict[str, float] | None:
        """The latest value of each metric, once the score is among them."""
        metrics = {name: value for name, (_, value) in self._latest.items()}
        return {**metrics, SCORE: metrics[self._metric]} if self._metric in metrics else None

    def add(self, metrics: Mapping[str, float], source: Source, is_final: bool = False) -> None:
        before, has_score = self._latest.get(self._metric), False
        for name, value in metrics.items():
            name = self._wanted.get(key_of(name), name)
            if self._takes(name, source):
                self._latest[name], has_score = (source, value), has_score or name == self._metric
        if has_score and not is_final and not (before and self._repeats(*before)):
            self._report(self.result)

    def add_from_nni(self, report: Any, is_final: bool) -> None:
        names = report if isinstance(report, dict) else [SCORE]
        metrics = {name: x for name in names if (x := score_of(report, name)) is not None}
        if key_of(self._metric) in map(key_of, metrics) or SCORE not in metrics:
            return self.add(metrics, Source.NNI, is_final)
        self.add({self._metric: metrics.pop(SCORE), **metrics}, Source.UNNAMED, is_final)

    def _takes(self, name: str, source: Source) -> bool:
        if name in self._latest:
            return source >= self._latest[name][0]
        has_room = len(self._latest) < MOST_METRICS and key_of(name) not in self._parameters
        return key_of(name) in self._wanted or (has_room and name != SCORE)

    def _repeats(self, earlier: Source, before: float) -> bool:
        source, score = self._latest[self._metric]
        if source is not earlier:  # the same result, perhaps less rounded
            return math.isclose(score, before, rel_tol=0.01, abs_tol=0.005)
        return source is Source.PROGRESS_BAR and repr(score) == repr(before)
