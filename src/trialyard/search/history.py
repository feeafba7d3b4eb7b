"""What the tuner knows of each trial. Its scores are signed so that higher is better."""

import math
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from time import monotonic
from typing import Any, NamedTuple, Protocol, runtime_checkable

from trialyard.core.objective import Objective
from trialyard.core.space import point_key
from trialyard.core.status import Status


class Outcome(NamedTuple):
    """A trial's status and its reports, as it sent them."""

    status: Status
    curve: Sequence[Any] = ()
    final: Any = None


@runtime_checkable
class MultiFidelityTuner(Protocol):
    """A tuner that learns from whole curves, which NNI's own interface does not pass on."""

    def observe_trial(self, key: Hashable, point: Any, outcome: Outcome) -> None: ...
    def may_stop_early(self, key: Hashable) -> bool: ...


@runtime_checkable
class TrialObserver(Protocol):
    """An assessor that wants what NNI's own interface does not pass on."""

    def observe_start(self, trial_job_id: str, space: Any, point: Any) -> None: ...
    def observe_progress(self, trial_job_id: str, share: float | None, is_late: bool) -> None: ...
    def observe_result(self, trial_job_id: str, final: Any) -> None: ...


@dataclass(eq=False)
class Trial:
    point: Any
    status: Status = Status.RUNNING  # or SUCCEEDED, EARLY_STOPPED or FAILED
    curve: list[float] = field(default_factory=list)
    final: float = -math.inf
    report: Any = None  # the final one, or else the last
    has_exited: bool = False  # which is some time after its final result
    # These three are known only of a trial that this very tuner issued.
    issued_at: float | None = None
    seconds: float | None = None
    was_concurrent: bool = False

    @property
    def has_score(self) -> bool:
        is_stopped = self.status is Status.EARLY_STOPPED
        return self.status is Status.SUCCEEDED or (is_stopped and bool(self.curve))


class History:
    def __init__(self, objective: Objective) -> None:
        self._objective = objective
        self.trials: list[Trial] = []
        self.by_key: dict[Hashable, Trial] = {}
        self._by_point: dict[str, Trial] = {}

    def issue(self, key: Hashable, point: Any) -> None:
        """Start a trial, and its clock."""
        is_busy = any(other.status is Status.RUNNING and other.issued_at for other in self.trials)
        trial = self._trial(key, point)
        trial.issued_at, trial.was_concurrent = monotonic(), is_busy

    def record(self, key: Hashable, point: Any, outcome: Outcome) -> None:
        """Only a trial's first final result counts, and nothing that comes after its exit."""
        trial, utility = self._trial(key, point), self._objective.utility
        if trial.status is Status.RUNNING and (score := utility(outcome.final)) is not None:
            trial.status, trial.final = Status.SUCCEEDED, score
            trial.report = outcome.final
        if outcome.status is Status.RUNNING or trial.has_exited:
            return
        trial.has_exited = True
        trial.curve = [score for score in map(utility, outcome.curve) if score is not None]
        if trial.issued_at:
            trial.seconds = monotonic() - trial.issued_at
        if trial.status is Status.RUNNING:
            has_failed = outcome.status in (Status.FAILED, Status.DIVERGED)
            trial.report = outcome.curve[-1] if outcome.curve and not has_failed else None
            trial.status = Status.FAILED if has_failed else Status.EARLY_STOPPED

    def add_result(self, point: Any, metric: Any) -> None:
        """Note a result from elsewhere. A resume sends the experiment's own this way once more."""
        score, known = self._objective.utility(metric), self._by_point.get(point_key(point))
        has_ended = known and known.status is not Status.RUNNING
        is_repeat = known and has_ended and score in (known.final, *known.curve[-1:])
        if score is not None and not is_repeat:
            self.record(object(), point, Outcome(Status.SUCCEEDED, final=metric))

    def _trial(self, key: Hashable, point: Any) -> Trial:
        if key not in self.by_key:
            self.by_key[key] = self._by_point[point_key(point)] = Trial(point)
            self.trials.append(self.by_key[key])
        return self.by_key[key]
