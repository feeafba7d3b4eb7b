"""Cuts a program's output into lines."""

import codecs
import re
from collections.abc import Iterator
from typing import NamedTuple

LONGEST_LINE = 20_000  # characters; the rest of a line is logged, but not searched

_ENDING = re.compile(r"(\r\n|\n|\r|\x1b\[\d*A)")  # the last two go back, to draw a line again
_ESCAPE = re.compile(r"\x1b(\[[0-?]*[ -/]*[@-~]|\][^\x07\x1b]*(\x07|\x1b\\))|\x08")
_PROGRESS_BAR = re.compile(r"\d%\||[\d?] ?(it/s|s/it)\b")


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
        # These spare most output two searches in each line.
        has_escapes = "\x1b" in text or "\b" in text
        has_bars = "%|" in text or "it/s" in text or "s/it" in text
        for whole, ending in zip(parts[::2], parts[1::2], strict=True):
            line = whole[:LONGEST_LINE]
            if line := (_ESCAPE.sub("", line) if has_escapes else line).strip():
                is_bar = "\n" not in ending or (has_bars and bool(_PROGRESS_BAR.search(line)))
                yield Line(line, is_bar)
