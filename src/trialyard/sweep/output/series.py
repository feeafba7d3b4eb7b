"""The values that one kind of line has given a metric, and the choice among several kinds."""

import contextlib
import enum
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
from trialyard.sweep.output.printed import Kind, Reading
from trialyard.sweep.output.text import (
    TEST,
    TRAIN,
    VALIDATION,
    Clock,
    Counter,
    Line,
    Notation,
    Quantity,
    key_of,
)

SHOWN_KINDS, SHOWN_CHARACTERS = 6, 160
TRACKER = "wandb: "  # begins the lines of a summary that has five decimals at most
LEAST_TRACKED = 0.001  # below which that leaves fewer than three digits
AGGREGATES = {"mean", "average", "avg", "cv", "overall", "oof", "ensemble"}


class Source(enum.IntEnum):
    """Once one has given a metric, the lower ones do not count."""

    UNNAMED = 1  # a bare number to NNI, which may be another metric
    PROGRESS_BAR = 2
    LINE = 3
    LIGHTNING = 4
    NNI = 5


def source_of(line: Line) -> Source:
    return Source.PROGRESS_BAR if line.is_progress_bar else Source.LINE


class Point(NamedTuple):
    quantity: Quantity
    order: int  # among all that the program has given
    metrics: Mapping[str, float]  # the others, as they stood
    own: Collection[str]  # the names that came with it
    counters: Mapping[str, Counter]
    share: float | None = None  # of the training, where its source knows it
    reading: Reading | None = None  # if it was printed


class Series:
    """Of a loop over batches only the last line counts, and of several ranks only the first."""

    def __init__(self, source: Source, kind: Kind, first: Point, is_loop: bool) -> None:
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

    def _follow_batches(self, point: Point, batch: Counter, is_running_mean: bool) -> None:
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
        """Return its curve. Until the program `has_ended`, a loop may print more."""
        if not self.is_loop or not (self._loop_ends or self._open):
            return self._all
        return [*self._loop_ends, self._open] if has_ended and self._open else self._loop_ends

    @property
    def is_partial(self) -> bool:
        """Whether it gives only running values of loops, and never that of their last batch."""
        return self.is_loop and not self._has_last_batch

    @property
    def example(self) -> str:
        reading = self.points()[-1].reading
        return reading.line[:SHOWN_CHARACTERS] if reading else ""

    def has_word(self, *words: str) -> bool:
        return not set(words).isdisjoint(self.kind.words.split())

    def repeats(self, other: "Series") -> bool:
        """Whether it only says again, perhaps rounded, what a longer or an earlier one says."""
        ours, theirs = self.points(), other.points()
        if self._standing() >= other._standing():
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

    def _standing(self) -> tuple[int, bool, int]:
        """A summary goes before a loop, whose last batch another batch size may not print."""
        return len(self.points()), not self.is_loop, -self.first.order

    def check_values(self, metric: str, notation: Notation) -> None:
        """Refuse numbers whose size is not known."""
        by_dimension = {}
        for point in self.points():
            quantity, line = point.quantity, point.reading.line if point.reading else ""
            if quantity.resolution:  # NaN has no unit
                by_dimension[quantity.dimension] = line
            if notation.is_unclear(quantity):
                raise UnclearScore(
                    f"the comma in this {metric} may be a decimal mark or may group thousands:",
                    f"  | {line}",
                    "Print the number without a comma.",
                )
            if line.startswith(TRACKER) and abs(quantity.value) < LEAST_TRACKED:
                raise UnclearScore(
                    f"only a tracker's summary gives {metric}, and it has rounded the digits away:",
                    f"  | {line}",
                    f"Print the score too, as in print(f'{metric}={{value}}').",
                )
        if len(by_dimension) > 1:
            raise mixed_units(metric, by_dimension.values())

    def check_ranks(self, metric: str, is_distributed: bool) -> None:
        """Refuse values that each rank has for itself. Unmarked ranks print one epoch twice."""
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
    return UnclearScore(
        f"{metric} comes in units that cannot be converted into each other:",
        *(f"  | {line}" for line in lines),
        "Print it in one unit.",
    )


def _agree(one: Quantity, other: Quantity) -> bool:
    if not (math.isfinite(one.value) and math.isfinite(other.value)):
        return repr(one.value) == repr(other.value)
    return abs(one.value - other.value) <= 0.51 * max(one.resolution, other.resolution)


def candidates(every: Sequence[Series]) -> list[Series]:
    """Return the kinds that no rule sets behind another."""
    left = list(every)

    def drop(is_behind: Callable[[Series], bool]) -> None:
        left[:] = [series for series in left if not is_behind(series)] or left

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


def chosen(metric: str, every: Sequence[Series]) -> Series:
    """Return the kind that gives the metric, once the program has ended."""
    left = candidates(every)
    left = [series for series in left if not any(series.repeats(other) for other in left)]
    if len(left) == 1:
        return left[0]
    lines = [f"{len(left)} kinds of line give {metric}, and a score must come from one:"]
    for series in left[:SHOWN_KINDS]:
        lines += [f"  | {series.example}", f"    {_selector(metric, series, left)}"]
    raise UnclearScore(*lines)


def _selector(metric: str, series: Series, rivals: Sequence[Series]) -> str:
    """Return what a user can give to select this kind of line."""
    reading = series.points()[-1].reading
    assert reading
    names = [key_of(one.first.reading.own_name) for one in rivals if one.first.reading]
    if names.count(key_of(reading.own_name)) == 1 and key_of(reading.own_name) != key_of(metric):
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
    """Numbers and their padding vary from line to line, but the digit of `Acc@1` does not."""
    if piece[0] in "([":
        return rf"\{piece[0]}\s*"
    return r"[\d.]+" if piece[0].isdigit() else r"\s+" if piece.isspace() else re.escape(piece)


# JOINED: How a sweep reads its score. The first trial to end decides it, and later ones keep to it.

FILE = "score.json"  # in each trial's folder, and the first one's in the experiment's
VERSION = 1
_SOURCES = {
    Source.UNNAMED: "the bare number that it reports to NNI",
    Source.LIGHTNING: "what it logs in Lightning",
    Source.NNI: "its reports to NNI",
}


class Decision(NamedTuple):
    metric: str
    source: Source
    kind: Kind
    is_loop: bool
    dimension: str
    clock: Clock | None
    tells_progress: bool
    line: str  # the last that gave the score
    points: int
    code: int = 0  # the revision of the code that it was made for

    @classmethod
    def read(cls, folder: Path) -> Self | None:
        """Return None if the folder has none that this release can read."""
        with contextlib.suppress(OSError, ValueError, TypeError, LookupError):
            stored: dict[str, Any] = json.loads((folder / FILE).read_bytes())
            if stored.pop("version") == VERSION:
                stored["source"], stored["kind"] = Source[stored["source"]], Kind(*stored["kind"])
                stored["clock"] = stored["clock"] and Clock(*stored["clock"])
                return cls(**stored)
        return None

    def write(self, folder: Path, is_durable: bool = False) -> None:
        text = json.dumps({"version": VERSION, **self._asdict(), "source": self.source.name})
        if not is_durable:
            (folder / FILE).write_text(text)
            return
        with atomic_write(folder / FILE) as file:
            file.write(text.encode())

    def check_beside(self, first: Self) -> None:
        """Refuse a score that was printed in another way than the first trial's."""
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
