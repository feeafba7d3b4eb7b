"""The values that each kind of line gives a metric, and the choice of one kind as the score.

The first trial to end stores its choice as a `ScoreDecision`, and later trials keep to it.
"""

import contextlib
import enum
import itertools
import json
import math
import re
import shlex
from collections.abc import Callable, Collection, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple, Self

from trialyard.core.files import atomic_write
from trialyard.core.text import counted
from trialyard.sweep import UnclearScore
from trialyard.sweep.output.printed import LineKind, PrintedValue
from trialyard.sweep.output.text import (
    TEST,
    TRAIN,
    VALIDATION,
    DecimalMarks,
    Line,
    LoopCounter,
    ProgressCounter,
    Quantity,
    normalize_name,
)

DECISION_FILE = "score.json"  # in each trial's folder, and the first one's in the experiment's
DECISION_VERSION = 1
SHOWN_KINDS, SHOWN_CHARACTERS = 6, 160
WANDB_PREFIX = "wandb: "  # begins the lines of a summary that has five decimals at most
MIN_SUMMARY_VALUE = 0.001  # below which that leaves fewer than three digits
ONE_NAME = "Log the score once under a name of its own, or take a printed line with --pattern."
MAX_SPLITS = 3  # values in one step; more are those of its batches
AGGREGATES = {"mean", "average", "avg", "cv", "overall", "oof", "ensemble"}


class Source(enum.IntEnum):
    """Where a value came from. Once a source has given a metric, the lower ones do not count."""

    UNNAMED = 1  # a bare number to NNI, which may be another metric
    PROGRESS_BAR = 2
    LINE = 3
    TENSORBOARD = 4
    MLFLOW = 5
    WANDB = 6
    LIGHTNING = 7
    FILE = 8
    NNI = 9

    @property
    def has_records(self) -> bool:
        """Whether it is a tracker or a file, which logs in runs and steps."""
        return Source.TENSORBOARD <= self <= Source.WANDB or self is Source.FILE


_SOURCES = {
    Source.UNNAMED: "the bare number that it reports to NNI",
    Source.TENSORBOARD: "what it logs to TensorBoard",
    Source.MLFLOW: "what it logs to MLflow",
    Source.WANDB: "what it logs to wandb",
    Source.FILE: "its --metrics-file",
    Source.LIGHTNING: "what it logs in Lightning",
    Source.NNI: "its reports to NNI",
}


def source_of(line: Line) -> Source:
    return Source.PROGRESS_BAR if line.is_progress_bar else Source.LINE


class Point(NamedTuple):
    """One value of a metric, with what was known of the training when it came."""

    quantity: Quantity
    order: int  # among all that the program has given
    seconds: float  # since the program started
    metrics: dict[str, float]  # the others, as they stood
    own: set[str]  # the names that came with it, or were logged for its step
    counters: Mapping[str, LoopCounter]
    next_counters: Mapping[str, LoopCounter]  # which a script may print after it has logged
    share: float | None = None  # of the training, where its source knows it
    reading: PrintedValue | None = None  # if it was printed
    position: tuple[Any, ...] = ()  # in the training, if it was logged with one


class Series:
    """The values that one source and kind of line has given a metric.

    Of a loop over batches only the last line counts, and of several ranks only the first rank.
    """

    def __init__(self, source: Source, kind: LineKind, first: Point, is_loop: bool) -> None:
        self.source, self.kind, self.first, self.is_loop = source, kind, first, is_loop
        self.is_before_training = False
        self._all: list[Point] = []
        self._loop_ends: list[Point] = []
        self._open: Point | None = None  # the latest line of a loop that has not ended
        self._has_last_batch = False
        self._other_ranks: dict[int | None, list[Point]] = {}
        self.add(first)

    def add(self, point: Point) -> None:
        reading, first = point.reading, self.first.reading
        if reading and first and reading.rank != first.rank:
            return self._other_ranks.setdefault(reading.rank, []).append(point)
        if reading and (batch := reading.batch):
            self._follow_batches(point, batch, reading.is_running_mean)
        is_redrawn = self.source is Source.PROGRESS_BAR and bool(self._all)
        if not (is_redrawn and repr(point.quantity) == repr(self._all[-1].quantity)):
            self._all.append(point)
        self._last = point

    def _follow_batches(self, point: Point, batch: LoopCounter, is_running_mean: bool) -> None:
        before = self._last.reading.batch if self._all and self._last.reading else None
        has_restarted = bool(before and batch.done < before.done)
        self.is_loop |= has_restarted or is_running_mean or batch.label == "batch"
        if has_restarted and self._open:
            self._loop_ends.append(self._open)
        self._has_last_batch |= batch.done >= batch.total - 1
        self._open = point
        if batch.done == batch.total and self.source is not Source.PROGRESS_BAR:
            self._loop_ends.append(point)
            self._open = None

    def points(self, has_ended: bool = True) -> list[Point]:
        """Return the points of the curve. Until the program `has_ended`, a loop may print more."""
        if not self.is_loop or not (self._loop_ends or self._open):
            return self._all
        return [*self._loop_ends, self._open] if has_ended and self._open else self._loop_ends

    @property
    def is_partial(self) -> bool:
        """Whether it gives only running values of loops, and never that of their last batch."""
        return self.is_loop and not self._has_last_batch

    @property
    def example(self) -> str:
        """The line that gave the last point, if it was printed."""
        reading = self.points()[-1].reading
        return reading.line[:SHOWN_CHARACTERS] if reading else ""

    def has_word(self, *words: str) -> bool:
        """Return whether one of the words stands before the number in this kind of line."""
        return not set(words).isdisjoint(self.kind.words.split())

    def repeats(self, other: "Series") -> bool:
        """Return whether it only repeats, perhaps rounded, a longer or an earlier series."""
        ours, theirs = self.points(), other.points()
        if self._precedence() >= other._precedence():
            return False
        if len(ours) == 1 and self.has_word(*AGGREGATES):  # which equals one of its parts by chance
            theirs = theirs[-1:]
        rest = iter(theirs)  # in their order, though one may be said several times
        match = next(rest)
        for point in ours:
            while not _agree(point.quantity, match.quantity):
                if (match := next(rest, None)) is None:  # type: ignore[assignment]
                    return False
        return True

    def has_batches_of(self, printed: "Series") -> bool:
        """Return whether it logs each batch of a split whose means are the `printed` series."""
        return (
            self.source.has_records
            and printed.source is Source.LINE
            and self.kind.split == printed.kind.split != ""
            and 2 <= len(printed.points()) <= len(self.points()) / 2
            and not printed.repeats(self)
        )

    def _precedence(self) -> tuple[int, bool, int]:
        """Return a key to rank by. A summary beats a loop, which may not print its last batch."""
        return len(self.points()), not self.is_loop, -self.first.order

    def check_values(self, metric: str, marks: DecimalMarks) -> None:
        """Raise `UnclearScore` if the size of a number is not known."""
        by_dimension = {}
        for point in self.points():
            quantity, line = point.quantity, point.reading.line if point.reading else ""
            if quantity.resolution:  # NaN has no unit
                by_dimension[quantity.dimension] = line
            if marks.is_unclear(quantity):
                raise UnclearScore(
                    f"the comma in this {metric} may be a decimal mark or may group thousands:",
                    f"  | {line}",
                    "Print the number without a comma.",
                )
            if line.startswith(WANDB_PREFIX) and abs(quantity.value) < MIN_SUMMARY_VALUE:
                raise UnclearScore(
                    f"only a tracker's summary gives {metric}, and it has rounded the digits away:",
                    f"  | {line}",
                    f"Print the score too, as in print(f'{metric}={{value}}').",
                )
        if len(by_dimension) > 1:
            raise mixed_units(metric, by_dimension.values())

    def check_steps(self, metric: str) -> None:
        """Raise `UnclearScore` if one run logs several curves under a name, as of folds or splits.

        The first and the last step may come again, as when the best checkpoint is evaluated.
        """
        points = [point for point in self._all if point.position]
        by_step: dict[tuple[Any, ...], list[str]] = {}
        for point in points:
            by_step.setdefault(point.position, []).append(repr(point.quantity.value))
        repeated = [step for step, values in by_step.items() if len(set(values)) > 1]
        if len(repeated) < 2:
            return
        if len(list(itertools.groupby(point.position for point in points))) == len(by_step):
            are_batches = max(map(len, by_step.values())) > MAX_SPLITS
            is_training = self.kind.split == TRAIN or (are_batches and not self.kind.split)
            if is_training or repeated == [points[0].position, points[-1].position]:
                return
        raise UnclearScore(
            f"{metric} has several values for one step in {_SOURCES[self.source]}, as if splits, "
            f"folds or batches shared that name. Step {repeated[-1][0].removesuffix('.0')} has "
            f"{', '.join(by_step[repeated[-1]][:SHOWN_KINDS])}.",
            ONE_NAME,
        )

    def check_ranks(self, metric: str, is_distributed: bool) -> None:
        """Raise `UnclearScore` if ranks give different values, by their marks or for one epoch."""
        ranks = self._other_ranks.values()
        pairs = [pair for points in ranks for pair in zip(self._all, points, strict=False)]
        if is_distributed and not ranks and not self.is_loop:
            by_position: dict[object, Point] = {}
            for point in self._all:
                position = point.reading.position if point.reading else ()
                pairs.append((by_position.setdefault(position or point.order, point), point))
        for one, other in pairs:
            if one.reading and other.reading and not _agree(one.quantity, other.quantity):
                raise UnclearScore(
                    f"each rank prints its own {metric}, and none is that of all rows:",
                    f"  | {one.reading.line[:SHOWN_CHARACTERS]}",
                    f"  | {other.reading.line[:SHOWN_CHARACTERS]}",
                    "Sum the counts of all ranks, as with torch.distributed.all_reduce, and print "
                    "the score of the sums.",
                )


def mixed_units(metric: str, lines: Collection[str]) -> UnclearScore:
    """Return the error for a metric whose lines have units of different dimensions."""
    return UnclearScore(
        f"{metric} comes in units that cannot be converted into each other:",
        *(f"  | {line}" for line in lines),
        "Print it in one unit.",
    )


def _agree(one: Quantity, other: Quantity) -> bool:
    """Return whether two numbers are equal within the rounding of the coarser one."""
    if not (math.isfinite(one.value) and math.isfinite(other.value)):
        return repr(one.value) == repr(other.value)
    return abs(one.value - other.value) <= 0.51 * max(one.resolution, other.resolution)


def preferred_series(every: Sequence[Series]) -> list[Series]:
    """Return the series that no rule puts behind another."""
    left = list(every)

    def drop(is_behind: Callable[[Series], bool]) -> None:
        left[:] = [series for series in left if not is_behind(series)] or left

    drop(lambda one: one.source.has_records and one.kind.split == TRAIN)
    # A `loss` that is logged far more often than `val loss` is printed is that of training batches.
    most = 2 * max((len(one.points()) for one in left if one.kind.split == VALIDATION), default=0)
    drop(lambda one: one.source.has_records and not one.kind.split and 0 < most < len(one.points()))
    newest = max(series.first.order for series in left)
    drop(lambda one: one.is_before_training and len(one.points()) == 1 and one.first.order < newest)
    source = max(series.source for series in left)
    drop(lambda one: one.source < source)
    drop(lambda one: one.kind.split == TRAIN)
    drop(lambda one: one.is_partial)
    # `loss` goes before `val loss`, unless it comes more often, as the loss of one batch does.
    bare = [len(one.points()) for one in left if not one.kind.split and not one.is_loop]
    drop(lambda one: one.kind.is_qualified and any(count <= len(one.points()) for count in bare))
    if any(series.kind.split == VALIDATION for series in left):
        drop(lambda one: one.kind.split == TEST)
    newest = max(series.first.order for series in left)
    drop(lambda one: one.has_word("fold") and one.points()[-1].order < newest)
    return left


def choose_series(metric: str, every: Sequence[Series]) -> Series:
    """Return the one series that gives the metric, or raise `UnclearScore` with the rivals."""
    left = preferred_series([one for one in every if not any(map(one.has_batches_of, every))])
    left = [series for series in left if not any(series.repeats(other) for other in left)]
    if len(left) == 1:
        return left[0]
    if left[0].source.has_records:
        last = ", ".join(f"{one.points()[-1].quantity.value:g}" for one in left[:SHOWN_KINDS])
        raise UnclearScore(
            f"{len(left)} runs, folds or ranks each give their own {metric} in "
            f"{_SOURCES[left[0].source]}, and a score must come from one. They end with {last}.",
            ONE_NAME,
        )
    lines = [f"{len(left)} kinds of line give {metric}, and a score must come from one:"]
    for series in left[:SHOWN_KINDS]:
        lines += [f"  | {series.example}", f"    {_selector(metric, series, left)}"]
    raise UnclearScore(*lines)


def _selector(metric: str, series: Series, rivals: Sequence[Series]) -> str:
    """Return what a user can give to select this kind of line."""
    reading = series.points()[-1].reading
    assert reading
    names = [normalize_name(one.first.reading.own_name) for one in rivals if one.first.reading]
    if names.count(normalize_name(reading.own_name)) == 1 and normalize_name(
        reading.own_name
    ) != normalize_name(metric):
        return f"Select it with the name {reading.own_name!r}"
    return f"Select it with --pattern {shlex.quote(_pattern(series, rivals))}"


def _pattern(series: Series, rivals: Sequence[Series]) -> str:
    """Return the shortest end of the text before its number that is before no other number."""
    reading = series.points()[-1].reading
    assert reading
    head = reading.line[: reading.start]
    pieces = list(map(_as_pattern, re.findall(r"[(\[]\s*|\d[\d.]*|\s+|[^\W\d][\w@]*|.", head)))
    starts = [place for place, piece in enumerate(pieces) if piece[0].isalpha()]
    endings = ("".join(pieces[start:]) + r"(\S+)" for start in reversed(starts))
    lines = {last.line for one in rivals if (last := one.points()[-1].reading)}

    def is_unique(pattern: str) -> bool:
        return sum(len(re.findall(pattern, line)) for line in lines) == 1

    return next(filter(is_unique, endings), "^" + "".join(pieces) + r"(\S+)")


def _as_pattern(piece: str) -> str:
    """Return a pattern for a piece of a line, in which numbers and their padding may vary."""
    if piece[0] in "([":
        return rf"\{piece[0]}\s*"
    return r"[\d.]+" if piece[0].isdigit() else r"\s+" if piece.isspace() else re.escape(piece)


class ScoreDecision(NamedTuple):
    """How a trial has read its score. It is stored as `score.json`."""

    metric: str
    source: Source
    kind: LineKind
    is_loop: bool
    dimension: str
    clock: ProgressCounter | None
    tells_progress: bool
    line: str  # the last that gave the score
    points: int
    code: int = 0  # the revision of the code that it was made for

    @classmethod
    def read(cls, folder: Path) -> Self | None:
        """Return the decision in a folder, or None if it has none that this release can read."""
        with contextlib.suppress(OSError, ValueError, TypeError, LookupError):
            stored: dict[str, Any] = json.loads((folder / DECISION_FILE).read_bytes())
            if stored.pop("version") == DECISION_VERSION:
                stored["source"] = Source[stored["source"]]
                stored["kind"] = LineKind(*stored["kind"])
                stored["clock"] = stored["clock"] and ProgressCounter(*stored["clock"])
                return cls(**stored)
        return None

    def write(self, folder: Path, is_durable: bool = False) -> None:
        """Store the decision. One that `is_durable` is written atomically and synced."""
        text = json.dumps(
            {"version": DECISION_VERSION, **self._asdict(), "source": self.source.name}
        )
        if not is_durable:
            (folder / DECISION_FILE).write_text(text)
            return
        with atomic_write(folder / DECISION_FILE) as file:
            file.write(text.encode())

    def check_consistent_with(self, first: Self) -> None:
        """Raise `UnclearScore` if the score came in another way than the first trial's."""
        sources = (first.source, self.source)
        if first.source is not self.source and any(one.has_records for one in sources):
            places = " and in ".join(_SOURCES.get(one, "printed lines") for one in sources)
            raise UnclearScore(
                f"trials give {self.metric} in {places}, which may not compare.",
                "Log it in every trial, or take a printed line with --pattern.",
            )
        if not (self.line and first.line):
            return
        if first.dimension != self.dimension:
            raise mixed_units(self.metric, [first.line, self.line])
        if (first.source, first.kind.split) != (self.source, self.kind.split):
            raise UnclearScore(
                f"trials give {self.metric} in different kinds of line:",
                *(f"  | {line}" for line in (first.line, self.line)),
                "Select one with --pattern.",
            )

    def lines(self, trial: int) -> list[str]:
        """Return what a user needs to see that the right number was taken."""
        where = _SOURCES.get(self.source, "lines like this one:")
        lines = [
            f"Trial {trial} gave {counted(self.points, 'point')} of {self.metric}, from {where}"
        ]
        lines += [f"  | {self.line}"] if self.line else []
        if self.points > 2 and not self.tells_progress:
            lines.append(
                "It does not tell its progress, as `epoch 3/50` or --progress would, so a trial is "
                "stopped early only once finished ones show its length."
            )
        return lines
