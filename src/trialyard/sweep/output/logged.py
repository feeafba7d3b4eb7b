"""Metrics that come with their names: the records of a tracker, and the rows of a file."""

import contextlib
import csv
import glob
import io
import itertools
import json
import math
import os
import re
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple, Self

from trialyard.results.records import flattened
from trialyard.sweep import NoMetric, UnclearScore
from trialyard.sweep.output.printed import LineKind
from trialyard.sweep.output.series import Point, Source
from trialyard.sweep.output.text import (
    LABEL,
    QUANTITY,
    SPLITS,
    name_pattern,
    normalize_name,
    parse_quantity,
    split_of,
    without_split,
)

HISTORY_SECONDS = 0.25  # between two points; a loop over a finished history takes less
# Such as `0.9`, `90%` and `tensor(0.9, device='cuda:0')`.
_CELL = re.compile(rf"{QUANTITY} *\]*(?:, \w+=.*)?\)?", re.I)
_COUNTER = re.compile(rf"(?:.*[_/.])?{LABEL}", re.I)  # a name such as `epoch` or `global_step`
_PARTS = ("fold", "rank")  # values that make their record one of another run


class Record(NamedTuple):
    """The numbers that one call has logged, or one row of a file."""

    source: Source
    run: tuple[Any, ...]  # its tracker's run, writer or file, and its fold and rank
    step: Any
    position: tuple[Any, ...]  # in the training: its step, and its values such as `epoch`
    numbers: dict[str, float | str]  # a text has digits, but cannot be read as one number
    split_word: str = ""  # such as `val`, if its folder or one of its values is that

    @classmethod
    def of(cls, source: Source, run: str, values: Mapping[str, Any], step: Any) -> Self:
        """Return the record of some values, which may be numbers in the form of text."""
        # Scripts often log one name to two writers or files, as `logs/train` and `logs/val`.
        words = [value for value in values.values() if isinstance(value, str)]
        place = Path(run).stem if source is Source.FILE else Path(run).name
        words.append(re.split(r"[_.-]", place)[-1])
        split_word = next((word for word in words if word.lower() in SPLITS), "")
        numbers = {name: x for name in values if (x := _number(values[name], name)) is not None}
        position = tuple(str(x) for x in (step, *_counters(numbers)) if x is not None)
        parts = (str(values.get(name)) for name in _PARTS)
        return cls(source, (run, *parts), step, position, numbers, split_word)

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

    def __init__(self, pattern: str, is_own: Callable[[Path], bool], wanted: Sequence[str]) -> None:
        """Follow the paths that match a glob. `is_own` says whether one is the trial's alone.

        `wanted` are the search's metrics, of which the score is the first.
        """
        self._pattern, self._is_own = pattern, is_own
        self._wanted = re.compile(wanted_pattern(wanted), re.I)
        self._score = re.compile(wanted_pattern(wanted[:1]), re.I)
        self._stamps: dict[str, tuple[int, int]] = {}
        self._tables: dict[str, _Table] = {}
        self._earlier: dict[str, set[tuple[Any, ...]]] = {}  # the positions before a retry

    def paths(self) -> list[str]:
        return [path for path in sorted(glob.glob(self._pattern)) if self._is_own(Path(path))]

    def read_earlier(self) -> Iterator[Record]:
        """Yield the records from before a retry. They are dropped if the script starts over."""
        for path, _, records in self.read():
            self._earlier[path] = {record.position for record in records if record.position}
            yield from (record._replace(position=()) for record in records)

    def read(self, has_ended: bool = False) -> Iterator[tuple[str, bool, list[Record]]]:
        """Yield each changed file, whether its earlier rows are void, and its new records."""
        for path in self.paths():
            with contextlib.suppress(OSError):
                found = os.stat(path)
                if has_ended or self._stamps.get(path) != (found.st_size, found.st_mtime_ns):
                    self._stamps[path] = found.st_size, found.st_mtime_ns
                    yield from self._changes(path, Path(path).read_bytes(), has_ended)
        if has_ended and not self._stamps:
            raise NoMetric("the command ended without writing the file of --metrics-file")

    def _changes(
        self, path: str, content: bytes, has_ended: bool
    ) -> Iterator[tuple[str, bool, list[Record]]]:
        table = self._tables.get(path)
        if not has_ended:
            content = content[: content.rfind(b"\n") + 1]
            if table and table.content.startswith(content):
                return  # a script that writes the whole file anew may be in the middle of that
        document = _json_rows(content) if has_ended else None
        is_void = document is not None or not (table and content.startswith(table.content))
        if is_void or not table:
            table = self._tables[path] = _Table(Path(path).name, self._wanted)
        known = len(table.rows)
        table.rows += table.parse(content) if document is None else document
        rows = table.rows[known:] + (table.diverged(self._score) if has_ended else [])
        records = [
            Record.of(Source.FILE, path, row, row.get("step", row.get("epoch"))) for row in rows
        ]
        if records:
            is_void |= records[0].position in self._earlier.pop(path, ())
        yield path, is_void, records


class _Table:
    """The rows of a CSV or JSON Lines file, which is parsed a piece at a time."""

    def __init__(self, name: str, wanted: re.Pattern[str]) -> None:
        self._name, self._wanted = name, wanted
        self.content = b""  # as far as it has been parsed
        self.rows: list[dict[str, Any]] = []
        self._header: list[str] = []
        self._delimiter, self._has_wanted_column, self._is_json = ",", False, False

    def parse(self, content: bytes) -> Iterator[dict[str, Any]]:
        """Yield the rows that have been added to the file, which now has this content."""
        text = content[len(self.content) :].decode("utf-8-sig", errors="replace")
        self.content, lines = content, io.StringIO(text, newline=None)
        for line in lines:
            self._is_json |= not self._has_wanted_column and line.startswith(("{", "["))
            if self._is_json:
                yield from self._json_line(line)
            elif line.strip() and not line.startswith("#"):
                yield from self._csv_line(line, lines)

    def _json_line(self, line: str) -> list[dict[str, Any]]:
        if not line.startswith("{"):  # the line of an indented document is no row
            return []
        rows = _json_rows(line.rstrip(", \n"))
        is_whole = line.count("{") == line.count("}") or not line.endswith("\n")
        names = re.findall(r"""["']([^"']*)["'] *:""", line) if rows is None and is_whole else []
        if any(map(self._wanted.fullmatch, names)):
            raise self._refusal("is not JSON", line)
        return rows or []

    def _csv_line(self, line: str, lines: Iterator[str]) -> Iterator[dict[str, Any]]:
        """Yield the row that begins with a line, unless it is a header, which may change."""
        delimiter = self._delimiter if self._has_wanted_column else max(",\t;", key=line.count)
        try:
            row = next(csv.reader(itertools.chain([line], lines), delimiter=delimiter))
        except csv.Error as error:
            raise self._refusal(f"is not CSV ({error})", line) from None
        cells = [cell.strip() for cell in row]
        is_header = any(map(self._wanted.fullmatch, cells)) and not (
            self._has_wanted_column and any(map(_CELL.fullmatch, cells))
        )
        if is_header or not self._header:
            self._header, self._delimiter, self._has_wanted_column = cells, delimiter, is_header
            return
        is_cut = len(cells) < len(self._header) and not line.endswith("\n")
        if self._has_wanted_column and (is_cut or any(cells[len(self._header) :])):
            raise self._refusal(f"does not fit its header of {len(self._header)} names", line)
        if any(cells):
            yield dict(zip(self._header, cells, strict=False))

    def _refusal(self, problem: str, line: str) -> UnclearScore:
        return UnclearScore(f"this line of {self._name} {problem}:", f"  | {line.strip():.160}")

    def diverged(self, score: re.Pattern[str]) -> list[dict[str, Any]]:
        """Return a last row with NaN if each row has had the score until it turned blank.

        pandas writes NaN as a blank or null. Other blanks are in rows that log something else.
        """
        if not self.rows or any(_number(x, "") is None for x in _counters(self.rows[-1])):
            return []  # a row such as `total` is no step
        filled = [{name for name in row if row[name] not in ("", None)} for row in self.rows]
        blanks = {}
        for name in filter(score.fullmatch, self.rows[-1].keys() - filled[-1]):
            has_score = [name in names for names in filled]
            if has_score == sorted(has_score, reverse=True) and filled[-1] <= filled[0]:
                blanks[name] = math.nan
        return [self.rows[-1] | blanks] if blanks else []


def _counters(values: Mapping[str, Any]) -> list[Any]:
    return [value for name, value in values.items() if _COUNTER.fullmatch(name)]


def _json_rows(text: str | bytes) -> list[dict[str, Any]] | None:
    """Return the rows of a text that is one JSON object, or one list of them."""
    with contextlib.suppress(ValueError, RecursionError):
        document = json.loads(text)
        rows = document if isinstance(document, list) else [document]
        return [flattened(row) for row in rows if isinstance(row, dict)]
    return None
