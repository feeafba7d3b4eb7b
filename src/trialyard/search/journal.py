"""What the tuner knows of each trial. Its scores are signed so that higher is better."""

import math
import threading
from collections.abc import Hashable, Iterable
from dataclasses import dataclass, field
from time import monotonic
from typing import Any, Literal

from trialyard.core.objective import Objective
from trialyard.core.space import overlaid, point_key

# Unrepaired NNI tells a tuner nothing of a stopped trial. But it tells the assessor of the trial's
# end right before the tuner, on the same thread, so the assessor leaves the curve here.
handover = threading.local()


@dataclass(eq=False)
class Entry:
    point: Any
    state: Literal["running", "finished", "stopped", "failed"] = "running"
    curve: list[float] = field(default_factory=list)
    final: float = -math.inf
    # These three are known only of a trial that this very tuner issued.
    issued_at: float | None = None
    seconds: float | None = None
    had_company: bool = False

    @property
    def has_score(self) -> bool:
        return self.state == "finished" or (self.state == "stopped" and bool(self.curve))


class Journal:
    def __init__(self, objective: Objective) -> None:
        self.objective = objective
        self.entries: list[Entry] = []
        self.starting_points: list[Any] = []
        self._by_id: dict[Hashable, Entry] = {}
        self._by_point: dict[str, Entry] = {}

    def __contains__(self, trial: Hashable) -> bool:
        return trial in self._by_id

    def is_starting_point(self, trial: Hashable) -> bool:
        point = self._by_id[trial].point if trial in self._by_id else None
        return any(overlaid(point, given) == point for given in self.starting_points)

    def start(self, trial: Hashable, point: Any) -> None:
        if trial not in self._by_id:
            self._by_id[trial] = self._by_point[point_key(point)] = Entry(point)
            self.entries.append(self._by_id[trial])

    def issue(self, trial: Hashable, point: Any) -> None:
        """Start a trial, and its clock."""
        had_company = any(entry.state == "running" and entry.issued_at for entry in self.entries)
        self.start(trial, point)
        self._by_id[trial].issued_at, self._by_id[trial].had_company = monotonic(), had_company

    def finish(self, trial: Hashable, metric: Any) -> None:
        """Note a final result. Only the first counts, and none that comes after the trial's end."""
        entry = self._by_id[trial]
        if entry.state == "running" and (score := self.objective.utility(metric)) is not None:
            entry.state, entry.final = "finished", score

    def end(self, trial: Hashable, metrics: Iterable[Any], failed: bool) -> None:
        scores = (self.objective.utility(metric) for metric in metrics)
        self.end_signed(trial, [score for score in scores if score is not None], failed)

    def end_signed(self, trial: Hashable, curve: list[float], failed: bool) -> None:
        entry = self._by_id[trial]
        entry.curve = entry.curve or curve
        if entry.issued_at and not entry.seconds:
            entry.seconds = monotonic() - entry.issued_at
        if entry.state == "running":
            entry.state = "failed" if failed else "stopped"

    def add_result(self, point: Any, metric: Any) -> None:
        """Note a result from elsewhere. A resume sends the experiment's own this way once more."""
        score, known = self.objective.utility(metric), self._by_point.get(point_key(point))
        if score is None or (
            known and score in (known.final, *known.curve[-1:]) and known.state != "running"
        ):
            return
        trial = object()
        self.start(trial, point)
        self.finish(trial, metric)
