"""Turns a program's numbers into a learning curve, though it may give each in several ways."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from trialyard.core.objective import SCORE, score_of
from trialyard.sweep import NoMetric, UnclearScore
from trialyard.sweep.counters import Clock, Counters
from trialyard.sweep.decision import Decision
from trialyard.sweep.lines import Line
from trialyard.sweep.names import TRAIN, heading_of, key_of
from trialyard.sweep.other_metrics import OtherMetrics
from trialyard.sweep.printed import Kind, Reader, Reading, counters_of
from trialyard.sweep.quantities import Notation, Quantity
from trialyard.sweep.scoring import Scorer
from trialyard.sweep.series import Point, Series, Source, candidates, chosen, source_of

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
