"""Turns the numbers that a program gives into a learning curve and a final result."""

import collections
import itertools
import math
import re
import statistics
import time
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from trialyard.core.errors import InputError
from trialyard.core.objective import SCORE, Direction, Goal, score_of
from trialyard.sweep import NoMetric, UnclearScore
from trialyard.sweep.output.logged import Record, Runs, Steps, may_be_history
from trialyard.sweep.output.printed import (
    LineKind,
    LineParser,
    ParsedLine,
    PrintedValue,
    counters_of,
)
from trialyard.sweep.output.series import (
    Point,
    ScoreDecision,
    Series,
    Source,
    choose_series,
    preferred_series,
    source_of,
)
from trialyard.sweep.output.text import (
    TRAIN,
    CounterTracker,
    DecimalMarks,
    Line,
    ProgressCounter,
    Quantity,
    heading_of,
    normalize_name,
)

LAST, BEST = "last", "best"
MAX_SERIES = 50  # for one metric
MAX_METRICS = 50  # that are kept beside those which the search needs
MAX_TEMPLATES = 200  # of the lines that wait to be parsed; a template is a line without its digits
LINES_PER_TEMPLATE = 20  # rather than one, since `top1=5` and `top5=9` have the same template


def check_rule(rule: Any) -> None:
    """Raise `InputError` unless the rule is `last`, `best` or `mean:K`."""
    if not (isinstance(rule, str) and re.fullmatch(r"last|best|mean:[1-9]\d{0,8}", rule)):
        raise InputError(f"score must be last, best or mean:K, such as mean:3; got {rule!r:.60}")


class Scorer:
    """Scores a curve by its last value, its best, or the mean of its last few.

    Each point becomes the result that the trial would have if it ended there, so that the tuner
    and the assessor judge a trial by what will count in the end.
    """

    def __init__(self, metric: str, rule: str = LAST, direction: str = Direction.MAXIMIZE) -> None:
        self._goal, self._rule = Goal(Direction(direction), metric), rule
        self._scores: list[float] = []
        self._best: Mapping[str, Any] = {}

    def restart(self) -> None:
        """Forget the points so far."""
        self._scores, self._best = [], {}

    def add(self, metrics: Mapping[str, Any], own: Sequence[str] | None = None) -> dict[str, Any]:
        """Add a point, and return its report. Of its metrics, `own` came with the score."""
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


class OtherMetrics:
    """Keeps the latest value of each named number that the search does not need.

    Most of a long log is overtaken before the next score, so its lines wait unparsed. Of those
    that differ only in their digits, the last few are parsed when the metrics are next needed.
    """

    def __init__(self, parser: LineParser, marks: DecimalMarks, parameters: Iterable[str]) -> None:
        self._parser, self._marks = parser, marks
        self._parameters = set(map(normalize_name, parameters))  # which scripts often print
        self._latest: dict[str, tuple[Source, float]] = {}
        self.names: dict[str, None] = {}  # as they were given, to offer them as the score
        self._waiting: dict[bytes, collections.deque[tuple[int, Line]]] = collections.defaultdict(
            lambda: collections.deque(maxlen=LINES_PER_TEMPLATE)
        )
        self._order = itertools.count()

    def latest(self) -> dict[str, float]:
        self._parse_waiting_lines()
        return {name: value for name, (_, value) in self._latest.items()}

    def read_later(self, line: Line) -> None:
        """Queue a line that gives no metric which the search needs."""
        text = line.text.encode()
        template = text.translate(None, b"0123456789")
        if template != text or "nan" in line.text or "inf" in line.text:
            self._waiting[template].append((next(self._order), line))
            if len(self._waiting) > MAX_TEMPLATES:
                self._parse_waiting_lines()

    def add_printed(self, printed: ParsedLine, source: Source) -> None:
        self._parse_waiting_lines()
        if len(self.names) < MAX_METRICS:
            self.names |= dict.fromkeys(printed.words)
        self._marks.learn([*printed.others.values(), *printed.words.values()])
        self.add({name: self._marks.value(x) for name, x in printed.others.items()}, source)

    def add(self, metrics: Mapping[str, float], source: Source) -> None:
        """Keep each value, unless a higher source has given its name."""
        self._parse_waiting_lines()
        for given, value in metrics.items():
            name = given.replace(" ", "_")
            if normalize_name(name) in self._parameters or name == SCORE:
                continue
            if name in self._latest or len(self._latest) < MAX_METRICS:
                self.names[given] = None
                if source >= self._latest.get(name, (source, 0))[0]:
                    self._latest[name] = source, value

    def _parse_waiting_lines(self) -> None:
        lines = sorted(itertools.chain.from_iterable(self._waiting.values()))
        self._waiting.clear()
        for _, line in lines:
            self.add_printed(self._parser.read(line.text), source_of(line))


class Report(NamedTuple):
    """An intermediate result for the manager."""

    sequence: int
    value: dict[str, float]
    progress: float | None
    is_late: bool  # the trial has gone on since, or the point may yet prove to be no score
    restarts: bool  # it replaces the points so far, which came from another kind of line


class CurveBuilder:
    """Collects a program's metrics from all sources, and yields the reports of its score."""

    def __init__(
        self,
        wanted: Sequence[str],
        parameters: Mapping[str, Any] = {},
        *,
        pattern: str | None = None,
        scorer: Scorer | None = None,
        progress: str | None = None,
        decision: ScoreDecision | None = None,
        is_distributed: bool = False,
    ) -> None:
        """Prepare for the `wanted` metrics, of which the score is the first.

        `progress` names a share of the training. `decision` is that of an earlier trial.
        """
        self._metric, self._progress = wanted[0], progress
        self._wanted = {normalize_name(name): name for name in [*wanted, *filter(None, [progress])]}
        values = [value for value in parameters.values() if isinstance(value, str)]
        self._parser = LineParser(list(self._wanted.values()), pattern, values)
        self._scorer, self._decision = scorer or Scorer(self._metric), decision
        self._is_distributed = is_distributed
        self._marks = DecimalMarks()
        self._others = OtherMetrics(self._parser, self._marks, parameters)
        self._series: dict[str, dict[tuple[Source, LineKind], Series]] = {
            name: {} for name in self._wanted.values()
        }
        self._finals: dict[str, tuple[Source, float]] = {}
        self._refused: dict[str, str] = {}
        self._heading = ""  # the split that a line of its own has announced
        self._counters, self._order = CounterTracker(), 0
        self._reported: list[Point] = []
        self._followed: Series | None = None  # whose points those are
        self._sent, self._awaits_counter = 0, False
        self._started = time.monotonic()
        self._runs, self._steps = Runs(), Steps()

    def add_line(self, line: Line) -> None:
        """Add the metrics and the loop counters of a printed line."""
        for counter in counters_of(line.text):
            self._counters.add(counter)
            self._order += self._awaits_counter
        self._heading = heading_of(line.text) or self._heading
        if not self._parser.may_give_a_metric(line.text):
            return self._others.read_later(line)
        printed, source = self._parser.read(line.text), source_of(line)
        self._marks.learn(reading.quantity for reading in printed.readings)
        self._others.add_printed(printed, source)
        own = [name.replace(" ", "_") for name in printed.others]
        own += [reading.metric for reading in printed.readings]
        for reading in sorted(printed.readings, key=lambda one: one.metric == self._metric):
            kind = self._under_heading(reading) if source is Source.LINE else reading.kind
            self._add(reading.metric, source, kind, reading.quantity, own, reading=reading)

    def _under_heading(self, reading: PrintedValue) -> LineKind:
        """Return the kind of a value, with the split that a heading above it has announced.

        Training may print many scores under its heading, and validation prints one.
        """
        kind, heading = reading.kind, self._heading
        if reading.metric != self._metric or kind.split or kind == LineKind("--pattern"):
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
            self._add(name, source, LineKind(""), quantity, list(named), share=share)

    def add_record(self, record: Record) -> None:
        """Add what a tracker or a file has logged. A metric of `--pattern` is printed instead."""
        named, score = self._named(record.by_name(self._wanted), record.source), None
        own = {name if name in self._series else name.replace(" ", "_") for name in named}
        for name in sorted(named.keys() & self._series, key=lambda name: name == self._metric):
            if not self._parser.has_pattern_for(name):
                quantity = Quantity(named[name], "", 0, "", is_whole=False)
                kind = self._runs.kind_of(record, name)
                point = self._add(name, record.source, kind, quantity, own, step=record.position)
                score = point if name == self._metric and kind.split != TRAIN else None
        if score:
            self._steps.add_score(record, score)
        else:
            self._steps.add_others(record, {n: x for n, x in self._latest().items() if n in own})

    def forget_file(self, path: str) -> None:
        """Drop the points of a file that has been written anew, or whose script starts over."""
        for metric, kind in self._runs.kinds_in(path):
            self._series[metric].pop((Source.FILE, kind), None)

    def add_from_nni(self, report: Any, is_final: bool, share: float | None = None) -> None:
        """Add a report that the program has made through NNI's trial API."""
        names = report if isinstance(report, dict) else [SCORE]
        metrics = {name: x for name in names if (x := score_of(report, name)) is not None}
        source = Source.NNI
        if SCORE in metrics and normalize_name(self._metric) not in map(normalize_name, metrics):
            source, metrics[self._metric] = Source.UNNAMED, metrics.pop(SCORE)
        if not is_final:
            return self.add_logged(metrics, source, share)
        named = self._named(metrics, source)
        self._finals |= {name: (source, named[name]) for name in named.keys() & self._series}

    def refuse(self, reasons: Mapping[str, str]) -> None:
        """Note the metrics that Lightning cannot give truly."""
        self._refused |= {normalize_name(name): reason for name, reason in reasons.items()}

    def _named(self, metrics: Mapping[str, float], source: Source) -> dict[str, float]:
        """Return the metrics under the search's names, and keep those that it does not need."""
        named = {self._wanted.get(normalize_name(name), name): x for name, x in metrics.items()}
        self._others.add({name: x for name, x in named.items() if name not in self._series}, source)
        return named

    def _add(
        self,
        metric: str,
        source: Source,
        kind: LineKind,
        quantity: Quantity,
        own: Collection[str],
        share: float | None = None,
        reading: PrintedValue | None = None,
        step: tuple[Any, ...] = (),
    ) -> Point:
        self._order += 1
        is_score, seconds = metric == self._metric, time.monotonic() - self._started
        metrics, following = (self._latest(), self._counters.following()) if is_score else ({}, {})
        counters = self._counters.latest, following
        point = Point(
            quantity, self._order, seconds, metrics, set(own), *counters, share, reading, step
        )
        every = self._series[metric]
        if series := every.get((source, kind)):
            series.add(point)
        elif len(every) < MAX_SERIES:
            decision = self._decision if metric == self._metric else None
            is_loop = bool(decision and decision.kind == kind and decision.is_loop)
            every[source, kind] = series = Series(source, kind, point, is_loop)
            is_untimed = reading and not reading.position and not self._counters.has_begun
            series.is_before_training = bool(is_untimed)
        return point

    def _latest(self) -> dict[str, float]:
        """Return the latest value of each metric but the score."""
        metrics = self._others.latest()
        for name, every in self._series.items():
            if every and name != self._metric:
                points = (series.points()[-1] for series in preferred_series(list(every.values())))
                newest = max(points, key=lambda point: point.order)
                metrics[name] = self._marks.value(newest.quantity)
        return metrics

    @property
    def has_new_points(self) -> bool:
        return self._order > self._sent

    @property
    def has_unreported_point(self) -> bool:
        """Whether the curve has a point beyond those of the latest `new_reports`."""
        return bool(self._followed and len(self._followed.points(False)) > len(self._reported))

    def new_reports(self, has_ended: bool = False) -> Iterator[Report]:
        """Yield the reports that are due. Only the newest can get the trial stopped."""
        self._sent, self._awaits_counter = self._order, False
        if not (every := self._series[self._metric]):
            return
        decision = self._decision
        series = every.get((decision.source, decision.kind)) if decision else None
        if has_ended:
            series = choose_series(self._metric, list(every.values()))
        elif decision and not series:
            return  # so far there are only the lines that lost in the first trial
        self._followed = series = series or preferred_series(list(every.values()))[0]
        points = series.points(has_ended)
        known = len(self._reported)
        restarts = known > 0 and (
            known > len(points) or points[known - 1] is not self._reported[-1]
        )
        if restarts:
            self._reported = []
            self._scorer.restart()
        clock = decision.clock if decision else None
        clock = self._progress_counter(points) if has_ended and not decision else clock
        is_certain = series.source in (Source.LIGHTNING, Source.NNI)
        is_settled = bool(decision or is_certain) and not has_ended
        for point in points[len(self._reported) :]:
            share = self._share(point, points[0], clock)
            if share is None and clock and point is points[-1] and not (has_ended or restarts):
                self._awaits_counter = len(points) == 1 or clock.name in points[0].next_counters
                if self._awaits_counter:
                    return
            is_history = series.source.has_records and may_be_history(points, share)
            is_late = not is_settled or point is not points[-1] or is_history
            yield Report(len(self._reported), self._scored(point), share, is_late, restarts)
            self._reported.append(point)
            restarts = False

    def _scored(self, point: Point) -> dict[str, float]:
        """Add the next point to the scorer, and return its report."""
        metrics = {**point.metrics, self._metric: self._marks.value(point.quantity)}
        return self._scorer.add(metrics, [name for name in metrics if name in point.own])

    def _progress_counter(self, points: Sequence[Point]) -> ProgressCounter | None:
        """Return the counter that is printed before each point, or else after each."""
        before = self._counters.progress_counter([point.counters for point in points])
        after = self._counters.progress_counter([point.next_counters for point in points])
        return before or (after if after and after.name not in points[0].counters else None)

    def _share(self, point: Point, first: Point, clock: ProgressCounter | None) -> float | None:
        """Return the share of the training that was done at a point, if it is known."""
        if self._progress:
            share = point.metrics.get(self._progress)
            if share is not None and not 0 <= share <= 1:
                raise UnclearScore(
                    f"--progress {self._progress} must be a share from 0 to 1, and was {share:g}"
                )
            return share
        if point.share is not None or not clock:
            return point.share
        return clock.share(point.counters if clock.name in first.counters else point.next_counters)

    def final_result(self) -> tuple[dict[str, float], ScoreDecision]:
        """Return the result and how it was read, once the last reports have been taken."""
        metrics, decision = self._latest(), None
        for name, every in self._series.items():
            series = choose_series(name, list(every.values())) if every else None
            final_source, final = self._finals.get(name, (None, 0))
            source = max(
                filter(None, [series.source if series else None, final_source]), default=None
            )
            if source not in (Source.NNI, Source.FILE) and (
                reason := self._refused.get(normalize_name(name))
            ):
                raise UnclearScore(f"{name} is not that of all rows. {reason}")
            if source is None:
                names = ", ".join(self._others.names) or "no named number"
                raise NoMetric(f"the command ended without giving {name}; it printed {names}")
            if series and source is not final_source:
                series.check_ranks(name, self._is_distributed)
                series.check_values(name, self._marks)
                if name != self._progress:
                    series.check_steps(name)
                final = self._marks.value(series.points()[-1].quantity)
            metrics[name] = final
            decision = decision or self._decide(series, source)
        assert decision
        if decision.source.has_records:  # more of a step's metrics may have come since its report
            self._scorer.restart()
            for point in self._reported:
                self._scored(point)
        return self._scorer.result(metrics), decision

    def _decide(self, series: Series | None, source: Source) -> ScoreDecision:
        """Return how the score was read, which must agree with the first trial's way."""
        points = series.points() if series else []
        clock = self._progress_counter(points)
        is_printed = series and source is series.source
        decision = ScoreDecision(
            metric=self._metric,
            source=series.source if series else source,
            kind=series.kind if series else LineKind(""),
            is_loop=bool(series and series.is_loop),
            dimension=points[-1].quantity.dimension if points else "",
            clock=clock,
            tells_progress=bool(points) and self._share(points[-1], points[0], clock) is not None,
            line=series.example if series and is_printed else "",
            points=max(1, len(points)),
        )
        if (
            self._decision and points and math.isfinite(points[-1].quantity.value)
        ):  # NaN has no unit
            decision.check_consistent_with(self._decision)
        return decision
