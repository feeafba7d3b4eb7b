"""The tokens of a program's output: lines, numbers with units, metric names and loop counters."""

import codecs
import functools
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from decimal import Decimal
from typing import NamedTuple

MAX_LINE_LENGTH = 20_000  # characters; the rest of a line is logged, but not searched

_ENDING = re.compile(r"(\r\n|\n|\r|\x1b\[\d*A)")  # the last two go back, to draw a line again
_ESCAPE = re.compile(r"\x1b(\[[0-?]*[ -/]*[@-~]|\][^\x07\x1b]*(\x07|\x1b\\))|\x08")
_PROGRESS_BAR = re.compile(r"\d%\||[\d?] ?(it/s|s/it)\b")


class Line(NamedTuple):
    """One line of output, without its colours."""

    text: str
    is_progress_bar: bool  # which shows the same numbers again and again


class LineSplitter:
    """Splits a stream of bytes into lines, however the bytes arrive."""

    def __init__(self) -> None:
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")
        self._rest = ""

    def feed(self, data: bytes) -> Iterator[Line]:
        """Yield the lines that `data` completes. Empty data marks the end of the stream."""
        text = self._rest + self._decoder.decode(data, final=not data) + "\n" * (not data)
        *parts, rest = _ENDING.split(text.removesuffix("\r"))
        self._rest = rest[:MAX_LINE_LENGTH] + "\r" * text.endswith("\r")  # a newline may follow
        # These spare most output two searches in each line.
        has_escapes = "\x1b" in text or "\b" in text
        has_bars = "%|" in text or "it/s" in text or "s/it" in text
        for whole, ending in zip(parts[::2], parts[1::2], strict=True):
            line = whole[:MAX_LINE_LENGTH]
            if line := (_ESCAPE.sub("", line) if has_escapes else line).strip():
                is_bar = "\n" not in ending or (has_bars and bool(_PROGRESS_BAR.search(line)))
                yield Line(line, is_bar)


# Each unit's dimension, and its size in the dimension's base unit. A count has no dimension.
UNITS: dict[str, tuple[str, Decimal]] = {
    name: (dimension, Decimal(size))
    for dimension, sizes in {
        "": {"%": "1e-2", "k K": "1e3", "M": "1e6", "B G": "1e9", "T": "1e12"},
        "seconds": {"ns": "1e-9", "us µs μs": "1e-6", "ms": "1e-3", "s sec secs second seconds": 1}
        | {"min mins minute minutes": 60, "h hr hour hours": 3600},
        "bytes": {"bytes": 1, "kB KB": "1e3", "MB": "1e6", "GB": "1e9", "TB": "1e12"}
        | {"KiB": 2**10, "MiB": 2**20, "GiB": 2**30, "TiB": 2**40},
    }.items()
    for names, size in sizes.items()  # type: ignore[attr-defined]
    for name in names.split()
}

_EXPONENT = r"(?:e[-+]?\d{1,3})?"
_DIGITS = (
    rf"[-+]?(?:[1-9]\d{{0,2}}(?:,\d{{3}})+(?!\d)(?:\.\d*)?|\d+,\d+(?![\d.]|,\d)|\d+(?:\.\d*)?|\.\d+)"
    rf"{_EXPONENT}|[-+]?(?:nan|inf(?:inity)?)\b"
)
_ARRAY = r"\[{1,2} *(?=[-+]?(?:\d*\.\d*(?:e[-+]?\d+)?|nan|inf) *\])"  # of one number, as `[60.]`
_KNOWN_UNIT = "|".join(sorted(map(re.escape, UNITS), key=len, reverse=True))
# As in `tensor(0.91)`, `'0.91'`, `91%` and `91/100`, but no time of day, version or file name.
# After a space, a unit might be the name of the next number.
QUANTITY = (
    rf"""(?:[\w.]{{1,20}}\(\[?|["']|{_ARRAY})?(?P<number>(?>{_DIGITS}))(?![.:-]\d)"""
    r"(?![\w=.-]{0,80}\.(?:ckpt|pth?|h5|hdf5|keras|safetensors)\b)"
    r"(?:(?P<duration>(?-i:h ?\d+m(?:in)?(?: ?[\d.]+s)?|m(?:in)? ?[\d.]+s))\b"
    r"|/(?P<total>\d+)\b(?!\.\d)|\s?(?P<percent>%)|(?P<attached>[^\W\d_]{1,12})\b"
    rf"| (?P<spaced>(?-i:{_KNOWN_UNIT}))\b(?![\w.@-]*\s*[=:]| [-+.]?\d))?"
)
_THOUSANDS = re.compile(r"[-+]?[1-9]\d{0,2}(,\d{3})+(\.\d*)?")


class Quantity(NamedTuple):
    """A number as a program printed it, such as `0.91`, `91%`, `0,91`, `11M` or `850ms`."""

    value: float  # in the base unit
    dimension: str  # or the unit as it was printed, if it is not known
    resolution: float  # the value of its last printed digit
    decimal_mark: str  # "." or ",", or "?" for `1,234`, whose value has it as thousands
    is_whole: bool


class DecimalMarks:
    """Tells from the other numbers of a program whether its `1,234` is a fraction or thousands."""

    def __init__(self) -> None:
        self._marks: set[str] = set()

    def learn(self, quantities: Iterable[Quantity]) -> None:
        """Note the decimal marks of these numbers."""
        self._marks.update(quantity.decimal_mark for quantity in quantities)

    def is_unclear(self, quantity: Quantity) -> bool:
        """Return whether the number has a comma that the other numbers do not explain."""
        return quantity.decimal_mark == "?" and len(self._marks & {".", ","}) != 1

    def value(self, quantity: Quantity) -> float:
        """Return the value of a number, with its comma read as the other numbers suggest."""
        is_fraction = quantity.decimal_mark == "?" and "," in self._marks
        return quantity.value / 1000 if is_fraction else quantity.value


def parse_quantity(found: re.Match[str], name: str = "") -> Quantity:
    """Convert a match of `QUANTITY`. A `name` that ends in a unit, as `latency_ms`, keeps it."""
    text = found["number"]
    if _THOUSANDS.fullmatch(text):
        mark = "." if "." in text or text.count(",") > 1 else "?"
        text = text.replace(",", "")
    else:
        mark = "," if "," in text else "." * ("." in text.rstrip("."))
        text = text.replace(",", ".")
    number = Decimal(text)
    unit = found["percent"] or found["attached"] or found["spaced"] or ""
    dimension, size = UNITS.get(unit, (unit, Decimal(1)))
    if found["duration"]:
        parts = re.findall(r"(\d+\.?\d*)([hms])", text + found["duration"])
        number = sum((Decimal(x) * 60 ** "smh".index(one) for x, one in parts), Decimal(0))
        dimension = "seconds"
    elif found["total"]:
        size = 1 / Decimal(found["total"]) if int(found["total"]) else Decimal("nan")
    if dimension and (own := _size_in_name(name, dimension)):
        dimension, size = "", size / own
    if not number.is_finite():
        return Quantity(float(number), dimension, 0, mark, is_whole=False)
    resolution = Decimal(1).scaleb(int(number.as_tuple().exponent)) * size
    is_whole = text.lstrip("+-").isdigit() and found.end() == found.end("number")
    return Quantity(float(number * size), dimension, float(resolution), mark, is_whole)


def _size_in_name(name: str, dimension: str) -> Decimal | None:
    """Return the size of the unit with which a name ends, if it has this dimension."""
    last_word = re.split(r"[\W_]+", name.strip("()[]"))[-1].lower()
    sizes = (
        size for unit, (one, size) in UNITS.items() if (one, unit.lower()) == (dimension, last_word)
    )
    return next(sizes, None)


TRAIN, VALIDATION, TEST = "train", "validation", "test"
SPLITS = {
    **dict.fromkeys(("train", "training"), TRAIN),
    **dict.fromkeys(("val", "valid", "validation", "dev", "eval", "evaluation"), VALIDATION),
    **dict.fromkeys(("test", "testing"), TEST),
}

_START = r"(?<![\w/.@-])"
_SPLIT_WORD = "|".join(SPLITS)
_SPLIT = re.compile(rf"{_START}({_SPLIT_WORD})(?![\w/@-]|\.\w)", re.I)
MAX_HEADING_LENGTH = 100
_FILLER = r"(?:[\W\d]|epoch|phase|results?|metrics|set|on)*"
_HEADING = re.compile(rf"{_FILLER}({_SPLIT_WORD}){_FILLER}", re.I)
_TRAILING_SPLIT = re.compile(rf"\S+ ?%? *[(\[]({_SPLIT_WORD})[)\]]", re.I)
# The words before a name that make it another, as in `best val acc`.
QUALIFIER = (
    rf"{_START}(?P<qualifier>"
    rf"(?:(?:best|max|min|highest|lowest|previous|(?:{_SPLIT_WORD})(?: set)?) ){{0,2}})"
)


@functools.lru_cache(maxsize=1024)
def normalize_name(name: str) -> str:
    """Return the form that `val_acc`, `val/acc` and `Val Acc` have in common."""
    return re.sub(r"[\s_/.-]+", "_", name.strip().casefold())


def name_pattern(normalized: str) -> str:
    """Return a pattern for the names with this normalized form, in lower case."""
    return r"[\s_/.-]+".join(map(re.escape, normalized.split("_")))


def split_of(name: str) -> str:
    """Return the split with which a name begins, if any."""
    return SPLITS.get(normalize_name(name).partition("_")[0], "")


def without_split(key: str) -> str:
    """Return a normalized name without its leading split, as `acc` for `val_acc`."""
    return (split_of(key) and key.partition("_")[2]) or key


def heading_of(line: str) -> str:
    """Return the split of a line that says nothing else, such as `--- Validation (epoch 3) ---`."""
    found = _HEADING.fullmatch(line) if len(line) <= MAX_HEADING_LENGTH else None
    return split_of(found[1]) if found else ""


def split_word_for(name: str, before: str, rest: str) -> str:
    """Return the word that gives a split to a name without one, as the line has it.

    That is one in brackets after its number, as in `acc 0.9 (val)`, or else the last one `before`
    the name. `rest` is the line from the number on.
    """
    if split_of(name):
        return ""
    trailing = _TRAILING_SPLIT.match(rest)
    return trailing[1] if trailing else ["", *_SPLIT.findall(before)][-1]


def aliases(qualifier: str, name: str, split_word: str) -> list[str]:
    """Return the names by which a user can ask for a number, the fullest first."""
    first, *rest = qualifier.lower().split() or [""]
    if qualifier and not (first in SPLITS and rest in ([], ["set"])):
        return [qualifier + name]  # `best loss` and `val best loss` are no `loss`
    return [qualifier + name, f"{split_word or first} {name}", name]


LABEL = r"(?:epoch|ep|step|iteration|iter|it|round|batch)s?"
_COUNTER = re.compile(
    rf"(?:(?<![^\W_])(?P<label>{LABEL})[\s:=#]*[\[(]?|(?P<bar>\|)|\[|^)\s*"
    r"(?P<count>\d{1,12})(?: ?/ ?| of )\s*(?P<total>\d{1,12})\b(?![./]\d)",
    re.IGNORECASE,
)
_TITLE = re.compile(r"[^\d%|:\[]*")


class LoopCounter(NamedTuple):
    """A count out of a total, such as `epoch 3/50`."""

    label: str  # such as `epoch`; `bar` for a progress bar's, and empty for a bare `[3/50]`
    done: int
    total: int
    title: str = ""  # of a progress bar, without its numbers


class ProgressCounter(NamedTuple):
    """Identifies the loop counter that tells a trial's progress."""

    name: str
    offset: int  # 1 if it counts from 0
    excess: int  # 1 if its total is then its last number, and not their count

    def share(self, counters: Mapping[str, LoopCounter]) -> float | None:
        """Return the share of the training that is done, or None if the counter is missing."""
        counter = counters.get(self.name)
        return counter and min(1, (counter.done + self.offset) / (counter.total + self.excess))


def counters_in(text: str) -> list[LoopCounter]:
    """Return the loop counters in a text, in their order."""
    counters = []
    for found in _COUNTER.finditer(text):
        label = "bar" if found["bar"] else (found["label"] or "").lower().removesuffix("s")
        done, total = int(found["count"]), int(found["total"])
        if done <= total > 0:
            title = _TITLE.match(text) if found["bar"] else None
            counters.append(LoopCounter(label, done, total, title[0].strip() if title else ""))
    return counters


class CounterTracker:
    """Follows every loop counter of one program, and drops those of inner loops, which restart."""

    def __init__(self) -> None:
        # Those that never went back. Points keep this dict, so it is replaced and never changed.
        self.latest: dict[str, LoopCounter] = {}
        self._following: dict[str, LoopCounter] = {}
        self._names: dict[tuple[str, int], str] = {}
        self._labels: Counter[str] = Counter()
        self._went_back: set[str] = set()

    @property
    def has_begun(self) -> bool:
        return bool(self._names)

    def add(self, counter: LoopCounter) -> None:
        """Note the latest value of a counter."""
        # Totals differ between trials, so counters with one label go by their order. A bar's title
        # counts too, since only the first trial may show that of a download.
        label = counter.label + counter.title
        if not (name := self._names.get((label, counter.total))):
            self._labels[label] += 1
            name = self._names[label, counter.total] = f"{label} {self._labels[label]}"
        if name in self.latest and counter.done < self.latest[name].done:
            self._went_back.add(name)
            self.latest = {other: one for other, one in self.latest.items() if other != name}
        elif name not in self._went_back:
            self.latest = self.latest | {name: counter}
            self._following.setdefault(name, counter)

    def following(self) -> Mapping[str, LoopCounter]:
        """Return a mapping that gets the next value of each counter, until this is called again."""
        self._following = {}
        return self._following

    def progress_counter(self, seen: Sequence[Mapping[str, LoopCounter]]) -> ProgressCounter | None:
        """Return the counter that kept pace with a curve. `seen` has `latest` for each point."""
        counts = {
            name: [counters[name].done for counters in seen]
            for name in self.latest
            if len(seen) > 1 and all(name in counters for counters in seen)
        }
        steps = {name: len(set(done)) for name, done in counts.items()}
        name = max(steps, key=steps.__getitem__, default=None)
        if name is None or steps[name] < max(2, 0.8 * len(seen)):
            return None
        counter, done = self.latest[name], counts[name]
        offset = done[0] == 0 and (counter.label == "epoch" or done[1] == 1)
        return ProgressCounter(name, offset, offset and done[-1] == counter.total)
