"""How a sweep reads its score. The first trial to end decides it, and later ones keep to it."""

import contextlib
import json
from pathlib import Path
from typing import Any, NamedTuple, Self

from trialyard.core.files import atomic_write
from trialyard.core.text import counted
from trialyard.sweep import UnclearScore
from trialyard.sweep.counters import Clock
from trialyard.sweep.printed import Kind
from trialyard.sweep.series import Source, mixed_units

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
