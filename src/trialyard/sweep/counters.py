"""Counters in a program's output, such as `epoch 3/50`, and the progress that they tell."""

import re
from collections import Counter as Tally
from collections.abc import Mapping, Sequence
from typing import NamedTuple

LABEL = r"(?:epoch|ep|step|iteration|iter|it|round|batch)s?"
_COUNTER = re.compile(
    rf"(?:(?<![^\W_])(?P<label>{LABEL})[\s:=#]*[\[(]?|(?P<bar>\|)|\[|^)\s*"
    r"(?P<count>\d{1,12})(?: ?/ ?| of )\s*(?P<total>\d{1,12})\b(?![./]\d)",
    re.IGNORECASE,
)
_TITLE = re.compile(r"[^\d%|:\[]*")


class Counter(NamedTuple):
    label: str  # such as `epoch`; `bar` for a progress bar's, and empty for a bare `[3/50]`
    done: int
    total: int
    title: str = ""  # of a progress bar, without its numbers


class Clock(NamedTuple):
    """The counter that tells a trial's progress."""

    name: str
    offset: int  # 1 if it counts from 0
    excess: int  # 1 if its total is then its last number, and not their count

    def share(self, counters: Mapping[str, Counter]) -> float | None:
        counter = counters.get(self.name)
        return counter and min(1, (counter.done + self.offset) / (counter.total + self.excess))


def counters_in(text: str) -> list[Counter]:
    counters = []
    for found in _COUNTER.finditer(text):
        label = "bar" if found["bar"] else (found["label"] or "").lower().removesuffix("s")
        done, total = int(found["count"]), int(found["total"])
        if done <= total > 0:
            title = _TITLE.match(text) if found["bar"] else None
            counters.append(Counter(label, done, total, title[0].strip() if title else ""))
    return counters


class Counters:
    """Follows every counter of one program. One that goes back counts an inner loop."""

    def __init__(self) -> None:
        self.latest: dict[str, Counter] = {}  # of those that never went back; replaced, not changed
        self._names: dict[tuple[str, int], str] = {}
        self._labels: Tally[str] = Tally()
        self._went_back: set[str] = set()

    @property
    def has_begun(self) -> bool:
        return bool(self._names)

    def add(self, counter: Counter) -> None:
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

    def clock(self, seen: Sequence[Mapping[str, Counter]]) -> Clock | None:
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
        return Clock(name, offset, offset and done[-1] == counter.total)
