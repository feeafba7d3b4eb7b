"""Metrics that come with their names: the records of a tracker, and the rows of a file."""

import contextlib
import csv
import glob
import json
import os
import re
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple, Self

from trialyard.results.records import flattened
from trialyard.sweep import UnclearScore
from trialyard.sweep.output.printed import LineKind
from trialyard.sweep.output.series import Point, Source
from trialyard.sweep.output.text import (
    QUANTITY,
    SPLITS,
    name_pattern,
    normalize_name,
    parse_quantity,
    split_of,
    without_split,
)

HISTORY_SECONDS = 0.25  # between two points; a loop over a finished history takes less
_CELL = re.compile(
    rf"{QUANTITY} *\]*(?:, \w+=.*)?\)?", re.I
)  # as `tensor(0.9, device='cuda:0')` too
_COMMENTS = re.compile(rb"(?:\xef\xbb\xbf)?(?:#.*\n|\r?\n)*")  # before a file's first row
_PARTS = ("fold", "rank")  # values that make their record one of another run


class Record(NamedTuple):
    """The numbers that one call has logged, or one row of a file."""

    source: Source
    run: tuple[Any, ...]  # its tracker's run, writer or file, and its fold and rank
    step: Any
    numbers: dict[str, float | str]  # a text has digits, but cannot be read as one number
    split_word: str = ""  # such as `val`, if its folder or one of its values is that

    @classmethod
    def of(cls, source: Source, run: str, values: Mapping[str, Any], step: Any) -> Self:
        """Return the record of some values, which may be numbers in the form of text."""
        # Scripts often log one name to two writers or files, as `logs/train` and `logs/val`.
        words = [value for value in values.values() if isinstance(value, str)]
        words += re.split(r"[_.-]", Path(run).stem if source is Source.FILE else Path(run).name)[
            -1:
        ]
        split_word = next((word for word in words if word.lower() in SPLITS), "")
        numbers = {name: x for name in values if (x := _number(values[name], name)) is not None}
        return cls(
            source, (run, *(str(values.get(name)) for name in _PARTS)), step, numbers, split_word
        )

    @classmethod
    def from_tracker(cls, sent: Mapping[str, Any]) -> Self:
        """Return a record that `hooks.trackers` has sent."""
        record = cls.of(Source[sent["tracker"]], sent["run"], sent["values"], sent["step"])
        return record._replace(run=(*record.run, sent["rank"]))

    def by_name(self, wanted: Collection[str]) -> dict[str, float]:
        """Return the numbers, with their split before any name that is not `wanted` without it."""
        named = {}
        for name, number in self.numbers.items():
            qualified = f"{self.split_word}/{name}"
            is_bare = normalize_name(name) in wanted and normalize_name(qualified) not in wanted
            name = name if is_bare or split_of(name) or not self.split_word else qualified
            if not isinstance(number, str):
                named[name] = number
            elif normalize_name(name) in wanted:  # else an earlier value would pass for the last
                raise UnclearScore(f"{name} was logged as {number!r:.60}, which is no plain number")
        return named


class Runs:
    """Tells apart the runs that log one metric by their order, since their ids differ by trial."""

    def __init__(self) -> None:
        self._numbers: dict[tuple[Source, str, str], dict[tuple[Any, ...], int]] = {}

    def kind_of(self, record: Record, metric: str) -> LineKind:
        """Return the kind of series to which a record adds its value of a metric."""
        split = split_of(metric) or split_of(record.split_word)
        numbers = self._numbers.setdefault((record.source, metric, split), {})
        return LineKind(f"run {numbers.setdefault(record.run, len(numbers))}", split)

    def kinds_in(self, path: str) -> Iterator[tuple[str, LineKind]]:
        """Yield each metric and kind that a file has given."""
        for (_, metric, split), numbers in self._numbers.items():
            for run in (run for run in numbers if run[0] == path):
                yield metric, LineKind(f"run {numbers[run]}", split)


class Steps:
    """Joins the metrics of one step, which a script may log in calls before or after its score."""

    def __init__(self) -> None:
        self._scores: dict[Source, tuple[Any, Point]] = {}  # the latest, with its step
        self._since: dict[Source, dict[str, Any]] = {}  # the step of each name logged after that

    def add_score(self, record: Record, point: Point) -> None:
        since = self._since.pop(record.source, {})
        point.own.update(name for name, step in since.items() if step == record.step)
        self._scores[record.source] = record.step, point

    def add_others(self, record: Record, metrics: Mapping[str, float]) -> None:
        step, point = self._scores.get(record.source, (None, None))
        for name, value in metrics.items():
            if point and step == record.step and name not in point.own:
                point.own.add(name)
                point.metrics[name] = value
            else:
                self._since.setdefault(record.source, {})[name] = record.step


def may_be_history(points: Sequence[Point], share: float | None) -> bool:
    """Return whether the points may come from a loop over the history of a finished training.

    A tracker's calls are too slow to arrive as one burst, but take little of the trial's time.
    """
    if len(points) == 1:
        return share is None
    span = points[-1].seconds - points[0].seconds
    return span < min(points[0].seconds / 2, HISTORY_SECONDS * (len(points) - 1))


def wanted_pattern(names: Iterable[str]) -> str:
    """Return a pattern for the logged names that may be one of these metrics."""
    keys = {key for name in map(normalize_name, names) for key in (name, without_split(name))}
    return rf"\s*(?:{'|'.join(map(name_pattern, sorted(keys)))})\s*"


def _number(value: Any, name: str) -> float | str | None:
    if isinstance(value, str):
        found = _CELL.fullmatch(value.strip())
        if found and (quantity := parse_quantity(found, name)).decimal_mark != "?":
            return quantity.value
        return value if value != name and re.search(r"\d", value) else None  # a header may recur
    with contextlib.suppress(TypeError, OverflowError):
        return float(value)
    return None


class MetricsFiles:
    """Follows the CSV or JSON Lines files of `--metrics-file` as a trial writes them."""

    def __init__(self, pattern: str, is_own: Callable[[Path], bool]) -> None:
        """Follow the paths that match a glob. `is_own` says whether one is the trial's alone."""
        self._pattern, self._is_own = pattern, is_own
        self._stamps: dict[str, tuple[int, int]] = {}
        self._taken: dict[str, bytes] = {}  # the beginning of each file, whose rows we have

    def paths(self) -> list[str]:
        return [path for path in sorted(glob.glob(self._pattern)) if self._is_own(Path(path))]

    def read(self, has_ended: bool = False) -> Iterator[tuple[str, bool, list[Record]]]:
        """Yield each changed file, whether its earlier rows are gone, and its new records."""
        for path in self.paths():
            with contextlib.suppress(OSError):
                found = os.stat(path)
                if has_ended or self._stamps.get(path) != (found.st_size, found.st_mtime_ns):
                    self._stamps[path] = found.st_size, found.st_mtime_ns
                    yield from self._changes(path, Path(path).read_bytes(), has_ended)

    def _changes(
        self, path: str, content: bytes, has_ended: bool
    ) -> Iterator[tuple[str, bool, list[Record]]]:
        taken, rows = self._taken.get(path, b""), _json_document(content) if has_ended else None
        content = content if has_ended else content[: content.rfind(b"\n") + 1]
        if rows is None and (content == taken or (taken.startswith(content) and not has_ended)):
            return  # a script that writes the whole file anew may be in the middle of that
        is_rewritten = rows is not None or not content.startswith(taken)
        self._taken[path] = content
        rows = rows or list(_rows(content, 0 if is_rewritten else len(taken)))
        records = [
            Record.of(Source.FILE, path, row, row.get("step", row.get("epoch"))) for row in rows
        ]
        yield path, is_rewritten, records


def _json_document(content: bytes) -> list[dict[str, Any]] | None:
    """Return the rows of a file that is one JSON object, or one list of them."""
    with contextlib.suppress(ValueError, RecursionError):
        document = json.loads(content)
        rows = document if isinstance(document, list) else [document]
        return [flattened(row) for row in rows if isinstance(row, dict)]
    return None


def _rows(content: bytes, start: int) -> Iterator[dict[str, Any]]:
    """Yield the rows of a CSV or JSON Lines file from the byte `start` on."""
    first = len(content) - len(_COMMENTS.sub(b"", content, count=1))
    header = content[first:].partition(b"\n")[0].decode(errors="replace")
    lines = content[max(first, start) :].decode(errors="replace").split("\n")
    if header.startswith(("{", "[")):
        for line in lines:
            # The line of an indented document is no row, even if it holds an object.
            if line.startswith("{"):
                yield from _json_document(line.rstrip(", \r").encode()) or ()
        return
    with contextlib.suppress(csv.Error):
        delimiter = max(",\t;", key=header.count)
        names, *rows = csv.reader([header, *lines[start <= first :]], delimiter=delimiter)
        for cells in filter(None, rows):
            yield {name.strip(): cell.strip() for name, cell in zip(names, cells, strict=False)}
