"""Which value of a curve is a trial's result: its last, its best, or the mean of its last few."""

import collections
import itertools
import math
import re
import statistics
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from trialyard.core.errors import InputError
from trialyard.core.objective import SCORE, Direction, Goal, score_of
from trialyard.sweep import NoMetric, UnclearScore
from trialyard.sweep.output.printed import Kind, Printed, Reader, Reading, counters_of
from trialyard.sweep.output.series import (
    Decision,
    Point,
    Series,
    Source,
    candidates,
    chosen,
    source_of,
)
from trialyard.sweep.output.text import (
    TRAIN,
    Clock,
    Counters,
    Line,
    Notation,
    Quantity,
    heading_of,
    key_of,
)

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


# JOINED: The named numbers of a program that its search does not need, but keeps as metrics.

MOST_METRICS = 50
MOST_SHAPES = 200  # of the lines that wait to be read
LINES_OF_A_SHAPE = 20  # rather than one, since `top1=5` and `top5=9` have the same


class OtherMetrics:
    """Keeps the latest value of each.

    Most of a long log is overtaken before the next score, so its lines wait unread. Of those that
    differ only in their digits, the last few are read when the metrics are next needed.
    """

    def __init__(self, reader: Reader, notation: Notation, parameters: Iterable[str]) -> None:
        self._reader, self._notation = reader, notation
        self._parameters = set(map(key_of, parameters))  # which scripts often print
        self._latest: dict[str, tuple[Source, float]] = {}
        self.names: dict[str, None] = {}  # as they were given, to offer them as the score
        self._waiting: dict[bytes, collections.deque[tuple[int, Line]]] = collections.defaultdict(
            lambda: collections.deque(maxlen=LINES_OF_A_SHAPE)
        )
        self._order = itertools.count()

    def latest(self) -> dict[str, float]:
        self._catch_up()
        return {name: value for name, (_, value) in self._latest.items()}

    def read_later(self, line: Line) -> None:
        """Take a line that gives no metric which the search needs."""
        text = line.text.encode()
        shape = text.translate(None, b"0123456789")
        if shape != text or "nan" in line.text or "inf" in line.text:
            self._waiting[shape].append((next(self._order), line))
            if len(self._waiting) > MOST_SHAPES:
                self._catch_up()

    def add_printed(self, printed: Printed, source: Source) -> None:
        self._catch_up()
        if len(self.names) < MOST_METRICS:
            self.names |= dict.fromkeys(printed.words)
        self._notation.learn([*printed.others.values(), *printed.words.values()])
        self.add({name: self._notation.value(x) for name, x in printed.others.items()}, source)

    def add(self, metrics: Mapping[str, float], source: Source) -> None:
        self._catch_up()
        for given, value in metrics.items():
            name = given.replace(" ", "_")
            if key_of(name) in self._parameters or name == SCORE:
                continue
            if name in self._latest or len(self._latest) < MOST_METRICS:
                self.names[given] = None
                if source >= self._latest.get(name, (source, 0))[0]:
                    self._latest[name] = source, value

    def _catch_up(self) -> None:
        lines = sorted(itertools.chain.from_iterable(self._waiting.values()))
        self._waiting.clear()
        for _, line in lines:
            self.add_printed(self._reader.read(line.text), source_of(line))


# JOINED: Turns a program's numbers into a learning curve, though it may give each in several ways.

MOST_KINDS = 50  # of line, for one metric


class Report(NamedTuple):
    sequence: int
    value: dict[str, float]
    progress: float | None
    is_late: bool  # the trial has gone on since, or the point may yet prove to be no score
    restarts: bool  # it replaces the points so far, which came from another kind of line


class Curve:
    def __init__(
        self,
        wanted: Sequence[str],
        parameters: Mapping[str, Any] = {},
        *,
        pattern: str | None = None,
        scorer: Scorer | None = None,
        progress: str | None = None,
        decision: Decision | None = None,
        is_distributed: bool = False,
    ) -> None:
        """`wanted` names the metrics that the search needs, the score first.

        `progress` names a share of the training. `decision` is an earlier trial's.
        """
        self._metric, self._progress = wanted[0], progress
        self._wanted = {key_of(name): name for name in [*wanted, *filter(None, [progress])]}
        values = [value for value in parameters.values() if isinstance(value, str)]
        self._reader = Reader(list(self._wanted.values()), pattern, values)
        self._scorer, self._decision = scorer or Scorer(self._metric), decision
        self._is_distributed = is_distributed
        self._notation = Notation()
        self._others = OtherMetrics(self._reader, self._notation, parameters)
        self._series: dict[str, dict[tuple[Source, Kind], Series]] = {
            name: {} for name in self._wanted.values()
        }
        self._finals: dict[str, tuple[Source, float]] = {}
        self._refused: dict[str, str] = {}
        self._heading = ""  # the split that a line of its own has announced
        self._counters, self._order = Counters(), 0
        self._reported: list[Point] = []
        self._followed: Series | None = None  # whose points those are
        self._sent = 0

    def add_line(self, line: Line) -> None:
        for counter in counters_of(line.text):
            self._counters.add(counter)
        self._heading = heading_of(line.text) or self._heading
        if not self._reader.may_give_a_metric(line.text):
            return self._others.read_later(line)
        printed, source = self._reader.read(line.text), source_of(line)
        self._notation.learn(reading.quantity for reading in printed.readings)
        self._others.add_printed(printed, source)
        own = [name.replace(" ", "_") for name in printed.others]
        own += [reading.metric for reading in printed.readings]
        for reading in sorted(printed.readings, key=lambda one: one.metric == self._metric):
            kind = self._under_heading(reading) if source is Source.LINE else reading.kind
            self._add(reading.metric, source, kind, reading.quantity, own, reading=reading)

    def _under_heading(self, reading: Reading) -> Kind:
        """Training may print many scores under its heading, and validation prints one."""
        kind, heading = reading.kind, self._heading
        if reading.metric != self._metric or kind.split or kind == Kind("--pattern"):
            return kind
        self._heading = heading if heading == TRAIN else ""
        return kind._replace(split=heading)

    def add_logged(
        self, metrics: Mapping[str, float], source: Source, share: float | None = None
    ) -> None:
        """Add metrics that came with their names, and not as text."""
        named = self._named(metrics, source)
        for name in sorted(named.keys() & self._series, key=lambda name: name == self._metric):
            quantity = Quantity(named[name], "", 0, "", is_whole=False)
            self._add(name, source, Kind(""), quantity, list(named), share=share)

    def add_from_nni(self, report: Any, is_final: bool, share: float | None = None) -> None:
        names = report if isinstance(report, dict) else [SCORE]
        metrics = {name: x for name in names if (x := score_of(report, name)) is not None}
        source = Source.NNI
        if SCORE in metrics and key_of(self._metric) not in map(key_of, metrics):
            source, metrics[self._metric] = Source.UNNAMED, metrics.pop(SCORE)
        if not is_final:
            return self.add_logged(metrics, source, share)
        named = self._named(metrics, source)
        self._finals |= {name: (source, named[name]) for name in named.keys() & self._series}

    def refuse(self, reasons: Mapping[str, str]) -> None:
        """Note the metrics that Lightning cannot give truly."""
        self._refused |= {key_of(name): reason for name, reason in reasons.items()}

    def _named(self, metrics: Mapping[str, float], source: Source) -> dict[str, float]:
        """Return the metrics under the search's names, and keep those that it does not need."""
        named = {self._wanted.get(key_of(name), name): x for name, x in metrics.items()}
        self._others.add({name: x for name, x in named.items() if name not in self._series}, source)
        return named

    def _add(
        self,
        metric: str,
        source: Source,
        kind: Kind,
        quantity: Quantity,
        own: Collection[str],
        share: float | None = None,
        reading: Reading | None = None,
    ) -> None:
        self._order += 1
        metrics = self._latest() if metric == self._metric else {}
        point = Point(quantity, self._order, metrics, own, self._counters.latest, share, reading)
        every = self._series[metric]
        if series := every.get((source, kind)):
            series.add(point)
        elif len(every) < MOST_KINDS:
            decision = self._decision if metric == self._metric else None
            is_loop = bool(decision and decision.kind == kind and decision.is_loop)
            every[source, kind] = series = Series(source, kind, point, is_loop)
            is_untimed = reading and not reading.position and not self._counters.has_begun
            series.is_before_training = bool(is_untimed)

    def _latest(self) -> dict[str, float]:
        """Return each metric but the score."""
        metrics = self._others.latest()
        for name, every in self._series.items():
            if every and name != self._metric:
                points = (series.points()[-1] for series in candidates(list(every.values())))
                newest = max(points, key=lambda point: point.order)
                metrics[name] = self._notation.value(newest.quantity)
        return metrics

    @property
    def has_news(self) -> bool:
        return self._order > self._sent

    @property
    def has_gone_on(self) -> bool:
        """Whether the curve has a point beyond those of the latest `news`."""
        return bool(self._followed and len(self._followed.points(False)) > len(self._reported))

    def news(self, has_ended: bool = False) -> Iterator[Report]:
        """Yield the reports that are due. Only the newest can get the trial stopped."""
        self._sent = self._order
        if not (every := self._series[self._metric]):
            return
        decision = self._decision
        series = every.get((decision.source, decision.kind)) if decision else None
        if has_ended:
            series = chosen(self._metric, list(every.values()))
        elif decision and not series:
            return  # so far there are only the lines that lost in the first trial
        self._followed = series = series or candidates(list(every.values()))[0]
        points = series.points(has_ended)
        known = len(self._reported)
        restarts = known > 0 and (
            known > len(points) or points[known - 1] is not self._reported[-1]
        )
        if restarts:
            self._reported = []
            self._scorer.restart()
        clock = decision.clock if decision else self._clock(points) if has_ended else None
        is_settled = bool(decision or series.source >= Source.LIGHTNING) and not has_ended
        for point in points[len(self._reported) :]:
            metrics = {**point.metrics, self._metric: self._notation.value(point.quantity)}
            value = self._scorer.add(metrics, [name for name in point.own if name in metrics])
            share = self._share(point, clock)
            is_late = not is_settled or point is not points[-1]
            yield Report(len(self._reported), value, share, is_late, restarts)
            self._reported.append(point)
            restarts = False

    def _clock(self, points: Sequence[Point]) -> Clock | None:
        return self._counters.clock([point.counters for point in points])

    def _share(self, point: Point, clock: Clock | None) -> float | None:
        if self._progress:
            share = point.metrics.get(self._progress)
            if share is not None and not 0 <= share <= 1:
                raise UnclearScore(
                    f"--progress {self._progress} must be a share from 0 to 1, and was {share:g}"
                )
            return share
        return point.share if point.share is not None or not clock else clock.share(point.counters)

    def conclude(self) -> tuple[dict[str, float], Decision]:
        """Return the result and how it was read, once the program has ended and `news` is sent."""
        metrics, decision = self._latest(), None
        for name, every in self._series.items():
            series = chosen(name, list(every.values())) if every else None
            final_source, final = self._finals.get(name, (None, 0))
            source = max(
                filter(None, [series.source if series else None, final_source]), default=None
            )
            if source is not Source.NNI and (reason := self._refused.get(key_of(name))):
                raise UnclearScore(f"{name} is not that of all rows. {reason}")
            if source is None:
                names = ", ".join(self._others.names) or "no named number"
                raise NoMetric(f"the command ended without giving {name}; it printed {names}")
            if series and source is not final_source:
                series.check_ranks(name, self._is_distributed)
                series.check_values(name, self._notation)
                final = self._notation.value(series.points()[-1].quantity)
            metrics[name] = final
            decision = decision or self._decide(series, source)
        assert decision
        return self._scorer.result(metrics), decision

    def _decide(self, series: Series | None, source: Source) -> Decision:
        """Return how the score was read, which must agree with the first trial's way."""
        points = series.points() if series else []
        clock = self._clock(points)
        is_printed = series and source is series.source
        decision = Decision(
            metric=self._metric,
            source=series.source if series else source,
            kind=series.kind if series else Kind(""),
            is_loop=bool(series and series.is_loop),
            dimension=points[-1].quantity.dimension if points else "",
            clock=clock,
            tells_progress=bool(points) and self._share(points[-1], clock) is not None,
            line=series.example if series and is_printed else "",
            points=max(1, len(points)),
        )
        if self._decision and points and points[-1].quantity.resolution:  # NaN has no unit
            decision.check_beside(self._decision)
        return decision
