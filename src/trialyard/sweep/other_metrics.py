"""The named numbers of a program that its search does not need, but keeps as metrics."""

import collections
import itertools
from collections.abc import Iterable, Mapping

from trialyard.core.objective import SCORE
from trialyard.sweep.lines import Line
from trialyard.sweep.names import key_of
from trialyard.sweep.printed import Printed, Reader
from trialyard.sweep.quantities import Notation
from trialyard.sweep.series import Source, source_of

MOST_METRICS = 50
MOST_SHAPES = 200  # of the lines that wait to be read
LINES_OF_A_SHAPE = 20  # rather than one, since `top1=5` and `top5=9` have the same


class OtherMetrics:
    """Keeps the latest value of each.

    Most of a long log is overtaken before the next score, so its lines wait unread. Of those that
    differ only in their digits, the last few are read when the metrics are next needed.
    """

    def __init__(self, reader: Reader, notation: Notation, parameters: Iterable[str]) -> None:
        self._reader, self._notation = reader, notation
        self._parameters = set(map(key_of, parameters))  # which scripts often print
        self._latest: dict[str, tuple[Source, float]] = {}
        self.names: dict[str, None] = {}  # as they were given, to offer them as the score
        self._waiting: dict[bytes, collections.deque[tuple[int, Line]]] = collections.defaultdict(
            lambda: collections.deque(maxlen=LINES_OF_A_SHAPE)
        )
        self._order = itertools.count()

    def latest(self) -> dict[str, float]:
        self._catch_up()
        return {name: value for name, (_, value) in self._latest.items()}

    def read_later(self, line: Line) -> None:
        """Take a line that gives no metric which the search needs."""
        text = line.text.encode()
        shape = text.translate(None, b"0123456789")
        if shape != text or "nan" in line.text or "inf" in line.text:
            self._waiting[shape].append((next(self._order), line))
            if len(self._waiting) > MOST_SHAPES:
                self._catch_up()

    def add_printed(self, printed: Printed, source: Source) -> None:
        self._catch_up()
        if len(self.names) < MOST_METRICS:
            self.names |= dict.fromkeys(printed.words)
        self._notation.learn([*printed.others.values(), *printed.words.values()])
        self.add({name: self._notation.value(x) for name, x in printed.others.items()}, source)

    def add(self, metrics: Mapping[str, float], source: Source) -> None:
        self._catch_up()
        for given, value in metrics.items():
            name = given.replace(" ", "_")
            if key_of(name) in self._parameters or name == SCORE:
                continue
            if name in self._latest or len(self._latest) < MOST_METRICS:
                self.names[given] = None
                if source >= self._latest.get(name, (source, 0))[0]:
                    self._latest[name] = source, value

    def _catch_up(self) -> None:
        lines = sorted(itertools.chain.from_iterable(self._waiting.values()))
        self._waiting.clear()
        for _, line in lines:
            self.add_printed(self._reader.read(line.text), source_of(line))
