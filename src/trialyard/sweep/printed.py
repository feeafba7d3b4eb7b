"""Finds named numbers in what a program prints."""

import codecs
import contextlib
import json
import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from trialyard.core.distributions import is_number
from trialyard.errors import InputError
from trialyard.results.records import flattened

LONGEST_LINE = 20_000  # characters; the rest of a line is logged, but not searched

_ENDING = re.compile(r"(\r?\n|\r|\x1b\[\d*A)")  # the last two go back, to draw a line again
_ESCAPE = re.compile(r"\x1b(\[[0-?]*[ -/]*[@-~]|\][^\x07\x1b]*(\x07|\x1b\\))|\x08")
_PROGRESS_BAR = re.compile(r"\d%\||[\d?] ?(it/s|s/it)\b")
_BATCH_COUNT = re.compile(r"\[ *\d+/\d+\]")
_RUNNING_MEAN = re.compile(r"(?<![\w.])[\d.e+-]{1,20} +\( *([\d.e+-]{1,20})\)")
_DIGITS = (
    r"[-+]?(?:(?:[1-9]\d{0,2}(?:,\d{3})+(?!\d)|\d+)(?:\.\d*)?|\.\d+)(?:e[-+]?\d+)?"
    r"|[-+]?(?:nan|inf(?:inity)?)\b"
)
# As in `tensor(0.91)`, `'0.91'`, `91%` and `91/100`, but no time, date, version or file name.
_VALUE = (
    rf"""(?:[\w.]{{1,20}}\(\[?|["'])?(?P<number>(?>{_DIGITS}))(?![.:-]\d)"""
    r"(?![\w=.-]{0,80}\.(?:ckpt|pth?|h5|hdf5|keras|safetensors)\b)"
    r"(?:\s?(?P<percent>%)|/(?P<total>\d+)\b(?!\.\d))?"
)
_SPLIT = (
    r"(?:(?:best|max|min|highest|lowest|previous"
    r"|train|training|val|valid|validation|dev|eval|test) ){0,2}"
)
_PAIR = re.compile(
    rf"""(?<![\w/.@-])(?P<name>{_SPLIT}[^\W\d][\w/.@-]{{0,80}})["']?\s*[=:]\s*{_VALUE}""", re.I
)


class Line(NamedTuple):
    text: str
    is_progress_bar: bool  # which shows the same numbers again and again


class Lines:
    """Cuts one stream into lines without colours, however its bytes arrive."""

    def __init__(self) -> None:
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")
        self._rest = ""

    def feed(self, data: bytes) -> Iterator[Line]:
        """No data means the stream's end."""
        text = self._rest + self._decoder.decode(data, final=not data) + "\n" * (not data)
        *parts, rest = _ENDING.split(text.removesuffix("\r"))
        self._rest = rest[:LONGEST_LINE] + "\r" * text.endswith("\r")  # a newline may follow
        for line, ending in zip(parts[::2], parts[1::2], strict=True):
            if line := _ESCAPE.sub("", line[:LONGEST_LINE]).strip():
                yield Line(line, "\n" not in ending or bool(_PROGRESS_BAR.search(line)))


def key_of(name: str) -> str:
    """The same for `val_acc`, `val/acc` and `Val Acc`."""
    return re.sub(r"[\s_/.-]+", "_", name.strip().casefold())


class Reader:
    """`wanted` names the metrics that the search needs, the score first."""

    def __init__(self, wanted: Sequence[str], pattern: str | None = None) -> None:
        self._wanted = {key_of(name): name for name in wanted}
        self._pattern = None if pattern is None else _compiled(pattern)
        groups = self._pattern.groupindex if self._pattern else {}
        self._groups: dict[str, int] = {name: groups[name] for name in wanted if name in groups}
        if self._pattern and not self._groups:
            self._groups = {wanted[0]: 1}
        names = "|".join(r"[\s_/.-]+".join(map(re.escape, key.split("_"))) for key in self._wanted)
        # These names are known, so they need no `=`, and may stand in a table.
        self._known = re.compile(
            rf"""(?<![\w/.@-])(?P<name>{_SPLIT}(?:{names}))["']?[\s=:|│┃]+{_VALUE}""", re.I
        )

    def metrics_in(self, line: str) -> dict[str, float]:
        """The wanted ones go by the names that the user gave them."""
        prefix, brace, rest = line.partition("{")  # a logger may write its own part first
        nested = _in_json(brace + rest)
        found = self._in_text(line) if nested is None else self._in_text(prefix) | nested
        metrics = {self._wanted.get(key_of(name), name): x for name, x in found.items()}
        metrics = {name: x for name, x in metrics.items() if name not in self._groups}
        for match in self._pattern.finditer(line) if self._pattern else ():
            for name, group in self._groups.items():
                if value := re.match(_VALUE, (match[group] or "").strip(), re.I):
                    metrics[name] = _value(value)
        return metrics

    def _in_text(self, text: str) -> dict[str, float]:
        if _BATCH_COUNT.search(text):  # timm and torchvision print `this batch (the mean so far)`
            text = _RUNNING_MEAN.sub(r"\1", text)
        pairs = [pair for pair in _PAIR.finditer(text) if not pair["total"]]  # not `epoch: 3/9`
        pairs += (one for one in self._known.finditer(text) if key_of(one["name"]) in self._wanted)
        return {pair["name"].replace(" ", "_"): _value(pair) for pair in pairs}


def _compiled(pattern: str) -> re.Pattern[str]:
    try:
        compiled = re.compile(pattern)
    except re.error as error:
        raise InputError(f"--pattern {pattern}: {error}") from None
    if not compiled.groups:
        raise InputError(rf"--pattern {pattern}: put the number in a group, as in 'top-1 (\S+)'")
    return compiled


def _in_json(text: str) -> dict[str, float] | None:
    """Nested names are dotted, which no pattern could tell."""
    with contextlib.suppress(ValueError, RecursionError, OverflowError):
        metrics = {}
        for name, value in flattened(json.loads(text)).items():
            if is_number(value):
                metrics[name] = float(value)
            elif isinstance(value, str) and (found := re.fullmatch(_VALUE, value, re.I)):
                metrics[name] = _value(found)
        return metrics
    return None


def _value(found: re.Match[str]) -> float:
    digits = found["number"].replace(",", "")
    if found["percent"] and digits[-1].isdigit() and "e" not in digits.lower():
        return float(f"{digits}e-2")  # 57% is 0.57, with no rounding of a division
    total = float(found["total"] or (100 if found["percent"] else 1))
    return float(digits) / total if total else float("nan")
