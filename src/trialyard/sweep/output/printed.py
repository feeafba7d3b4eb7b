"""Finds the named numbers in one line that a program has printed."""

import contextlib
import json
import re
from collections.abc import Collection, Sequence
from typing import NamedTuple

from trialyard.core.errors import InputError
from trialyard.core.space import is_number
from trialyard.results.records import flattened
from trialyard.sweep.output.text import (
    LABEL,
    QUALIFIER,
    QUANTITY,
    LoopCounter,
    Quantity,
    aliases,
    counters_in,
    name_pattern,
    normalize_name,
    parse_quantity,
    split_of,
    split_word_for,
    without_split,
)

NOTICE = "trialyard-exec: "  # begins our own lines among a program's

_RUNNING_MEAN = re.compile(r"(?<![\w.])[\d.e+-]{1,20} +\( *([\d.e+-]{1,20})\)")
_NAME = rf"{QUALIFIER}(?P<name>[^\W\d][\w/.@-]{{0,80}})"
_PAIR = re.compile(
    rf"""{_NAME}["']?(?:\s*(?P<sign>[=:])\s*|[\s|│┃]+(?=[-+]?\d*\.\d)){QUANTITY}""", re.I
)
# What follows a whole number in a sentence, such as `10 epochs without improvement`.
_PROSE = re.compile(
    rf" (?:(?:{LABEL}|times|checks|records)\b(?![\s:=]*\d)|[a-z]+ [a-z]+\b(?![\w:=]))"
)
_BEFORE_TRAINING = re.compile(r"\b(before (training|fine)|untrained|sanity|zero.shot)", re.I)
_RANK = re.compile(  # of a process; a mean rank is a metric
    r"\A\[\w+?(\d+)\]:|\b(?:local[ _]|global[ _])?(?<!mean )(?<!median )rank[ _:=]*(\d+)\b(?!\.\d)",
    re.I,
)
_POSITION = re.compile(rf"(?<![^\W_])({LABEL}|fold)['\"]?[\s:=#\[(]*(\d+(?:\.\d+)?)", re.I)
_OVER, _OF = re.compile(r"/\s*\d"), re.compile(r" of \s*\d")  # quick to search, unlike a counter
_DATE = re.compile(
    r"\b(Mon|Tue|Wed|Thu|Fri|Sat|Sun|Jan|Feb|Mar|Apr|May|Jun|Jul|Aug|Sep|Oct|Nov|Dec|AM|PM)\b"
)
_WORD = re.compile(r"(?<![\w./-])(?!(?:nan|inf)\b)[^\W\d_][\w@/.-]*(?<![.-])")


class LineKind(NamedTuple):
    """Identifies the lines that give one metric in the same way."""

    words: str  # those before the number
    split: str = ""  # the rows that it was measured on, if the line says so
    is_qualified: bool = False  # as `val loss` is for the name `loss`


class PrintedValue(NamedTuple):
    """One printed value of a metric that the search needs."""

    metric: str
    kind: LineKind
    quantity: Quantity
    line: str
    start: int  # of its number in the line
    own_name: str  # with its split
    batch: LoopCounter | None = None  # the last counter before it, which may count batches
    is_running_mean: bool = False
    rank: int | None = None
    position: tuple[str, ...] = ()  # its epoch, step and so on


class ParsedLine(NamedTuple):
    """The named numbers of one line."""

    readings: list[PrintedValue]
    others: dict[str, Quantity]  # the line's other named numbers
    words: dict[str, Quantity]  # those with only a space before a number, which may be names


class LineParser:
    """Parses lines for the metrics that a search needs, and for any other named number."""

    def __init__(
        self, wanted: Sequence[str], pattern: str | None = None, values: Collection[str] = ()
    ) -> None:
        """Prepare for the `wanted` metrics, of which the score is the first.

        `values` are those of the trial's parameters. A line that shows one is of no new kind.
        """
        self._wanted = {normalize_name(name): name for name in wanted}
        self._pattern = None if pattern is None else _compiled(pattern)
        self._values = {value.casefold() for value in values}
        groups = self._pattern.groupindex if self._pattern else {}
        self._groups: dict[str, int] = {name: groups[name] for name in wanted if name in groups}
        if self._pattern and not self._groups:
            self._groups = {wanted[0]: 1}
        # A line that gives a metric has each word of its name. JSON escapes all but ASCII.
        self._name_words = [re.findall("[a-z0-9]+", key) for key in self._wanted]
        keys = {*self._wanted, *map(without_split, self._wanted)}
        names = map(name_pattern, keys)
        # These names are known, so they need no `=`, and may stand in a table.
        self._known = re.compile(
            rf"{QUALIFIER}(?P<name>{'|'.join(sorted(names, key=len, reverse=True))})"
            rf"""["']?[\s=:|│┃]+{QUANTITY}""",
            re.I,
        )

    def has_pattern_for(self, metric: str) -> bool:
        """Return whether `--pattern` gives the metric."""
        return metric in self._groups

    def may_give_a_metric(self, line: str) -> bool:
        """Return whether `read` might find a wanted metric, at a hundredth of its cost."""
        folded = line.casefold()
        for words in self._name_words:
            for word in words:
                if word not in folded:
                    break
            else:
                return True
        return bool(self._pattern and self._pattern.search(line))

    def read(self, line: str) -> ParsedLine:
        """Return the named numbers of a line."""
        printed = ParsedLine([], {}, {})
        if line.startswith(NOTICE):
            return printed
        prefix, brace, rest = line.partition("{")  # a logger may write its own part first
        nested = _in_json(brace + rest) if brace else None
        self._read_text(line if nested is None else prefix, line, printed)
        for name, quantity in (nested or {}).items():
            if not self._take(
                "", name, quantity, line, (len(prefix), _location_of(name, line)), printed
            ):
                printed.others[name] = quantity
        for match in self._pattern.finditer(line) if self._pattern else ():
            for name, group in self._groups.items():
                if found := re.match(QUANTITY, (match[group] or "").strip(), re.I):
                    quantity, start = parse_quantity(found, name), match.start(group)
                    reading = PrintedValue(name, LineKind("--pattern"), quantity, line, start, name)
                    printed.readings.append(_with_position(reading, line[:start]))
        return printed

    def _read_text(self, text: str, line: str, printed: ParsedLine) -> None:
        if "(" in text and _batch_in(text):
            # timm and torchvision print `this batch (the mean so far)`. Columns keep their place.
            text = _RUNNING_MEAN.sub(lambda pair: f"{pair[1]} ".rjust(len(pair[0])), text)
        taken = set()
        for found in self._known.finditer(text):
            quantity = parse_quantity(found, found["name"])
            if quantity.is_whole and _PROSE.match(text, found.end()):
                continue
            place = found.start(), found.start("number")
            if self._take(found["qualifier"], found["name"], quantity, line, place, printed):
                taken.add(found.start("number"))
        for found in _PAIR.finditer(text):
            if not found["total"] and found.start("number") not in taken:  # not `epoch: 3/9`
                name, before = found["qualifier"] + found["name"], text[: found.start()]
                split = split_word_for(name, before, text[found.start("number") :])
                named = printed.others if found["sign"] else printed.words
                named[f"{split} {name}".lstrip()] = parse_quantity(found, found["name"])

    def _take(
        self,
        qualifier: str,
        name: str,
        quantity: Quantity,
        line: str,
        place: tuple[int, int],
        printed: ParsedLine,
    ) -> bool:
        """Add a number if the search needs it. `place` has the columns of its name and value."""
        start, number = place
        before, whole = line[:start], qualifier + name
        if _BEFORE_TRAINING.search(before):
            return True
        split_word = split_word_for(whole, before, line[number:])
        names = aliases(qualifier, name, split_word)
        metric = next(filter(None, (self._wanted.get(normalize_name(one)) for one in names)), None)
        if metric is None or metric in self._groups:
            return False
        is_qualified = len(qualifier.split()) == 1 and normalize_name(metric) == normalize_name(
            name
        )
        own_name = f"{split_word} {whole}".lstrip()
        kind = LineKind(
            " ".join([*self._words_of(before), normalize_name(whole)]),
            split_of(own_name),
            is_qualified,
        )
        reading = PrintedValue(metric, kind, quantity, line, number, own_name)
        printed.readings.append(_with_position(reading, before))
        return True

    def _words_of(self, text: str) -> list[str]:
        """Return the words that stay from line to line, which no date, path or value does."""
        words = _WORD.findall(_DATE.sub("", _RANK.sub("", text)).casefold())
        return [word for word in words if word not in self._values and word.count("/") < 2]


def _with_position(reading: PrintedValue, before: str) -> PrintedValue:
    """Return the reading with what its line tells of its place in the training."""
    line = reading.line
    rank = _RANK.search(line)
    batch = _batch_in(before)
    return reading._replace(
        batch=batch,
        is_running_mean=bool(batch and _RUNNING_MEAN.search(line)),
        rank=int(rank[1] or rank[2]) if rank else None,
        position=tuple(number for _, number in _POSITION.findall(line)),
    )


def counters_of(line: str) -> list[LoopCounter]:
    """Return a line's counters, which may follow its rank."""
    if not (("/" in line and _OVER.search(line)) or (" of " in line and _OF.search(line))):
        return []
    return counters_in(_RANK.sub("", line).lstrip())


def _batch_in(text: str) -> LoopCounter | None:
    """Return the last counter, unless it counts epochs."""
    counters = counters_of(text)
    return counters[-1] if counters and counters[-1].label not in ("epoch", "ep", "round") else None


def _location_of(name: str, line: str) -> int:
    """Return where the value of a JSON key begins."""
    found = re.search(rf'{re.escape(name.rpartition(".")[2])}":\s*"?', line)
    return found.end() if found else 0


def _compiled(pattern: str) -> re.Pattern[str]:
    try:
        compiled = re.compile(pattern)
    except re.error as error:
        raise InputError(f"--pattern {pattern}: {error}") from None
    if not compiled.groups:
        raise InputError(rf"--pattern {pattern}: put the number in a group, as in 'top-1 (\S+)'")
    return compiled


def _in_json(text: str) -> dict[str, Quantity] | None:
    """Return the numbers of a JSON object by their dotted names, or None if it is no JSON."""
    with contextlib.suppress(ValueError, RecursionError):
        quantities = {}
        for name, value in flattened(json.loads(text)).items():
            is_text = is_number(value) or isinstance(value, str)
            if is_text and (found := re.fullmatch(QUANTITY, str(value), re.I)):
                quantities[name] = parse_quantity(found, name)
        return quantities
    return None
