"""A trial in flight: what it has reported over all its runs, and the verdict on how it ended."""

import enum
import json
from dataclasses import dataclass, field
from typing import Any

from trialyard.core.objective import is_diverged
from trialyard.core.status import Status
from trialyard.engine.backends.base import Exit, Place
from trialyard.results.records import OUTSIDE_SIGNALS

FINAL, PERIODICAL = "FINAL", "PERIODICAL"
FAILURE_LIMIT = 10  # trials, in a search in which none has succeeded
FIRST_FEW = 3  # trials that show that a script does not ask for its parameters
NEVER_ASKED = (
    "The script never called nni.get_next_parameter(), so it did not use its parameters. "
    "Add that call and nni.report_final_result(), or tune it unedited with `trialyard sweep`."
)


@dataclass
class Reports:
    """A trial's curve and final result, each as the JSON text that it sent."""

    curve: dict[int, str] = field(default_factory=dict)
    final: str | None = None
    unconfirmed: set[int] = field(default_factory=set)  # points that this run has yet to repeat

    def restart(self) -> None:
        self.unconfirmed = set(self.curve)

    def add(self, kind: str, sequence: int, value: str) -> tuple[bool, bool]:
        """Return whether the report is new, and whether it replaces the points from its own on.

        Only the first final result counts. From the first point that a run reports differently, the
        earlier run's curve is not its own.
        """
        if kind == FINAL:
            is_first = self.final is None
            self.final = value if is_first else self.final
            return is_first, False
        is_new = self.curve.get(sequence) != value
        if departs := is_new and sequence in self.unconfirmed:
            self.curve = {number: x for number, x in self.curve.items() if number < sequence}
            self.unconfirmed.clear()
        self.unconfirmed.discard(sequence)
        self.curve[sequence] = value
        return is_new, departs

    @property
    def has_diverged(self) -> bool:
        last = self.final if self.final is not None else self.curve.get(max(self.curve, default=0))
        try:
            return last is not None and is_diverged(json.loads(last))
        except ValueError:
            return False


class Phase(enum.Enum):
    """Where a trial's present run stands."""

    WAITING = enum.auto()  # it has a slot, but not yet a GPU or a machine
    RUNNING = enum.auto()
    HELD = enum.auto()  # at a report, until the scheduler has decided
    PAUSED = enum.auto()  # it has no slot


@dataclass
class Trial:
    """A trial that has been offered or queued, and has not ended."""

    number: int
    record: str  # the tuner's, with the parameters and their id
    id: str = ""  # given when it first starts
    reports: Reports = field(default_factory=Reports)
    attempts: int = 1
    environment: str | None = None
    place: Place | None = None
    phase: Phase = Phase.WAITING
    seconds: float = 0  # of its run so far, without its pauses
    can_pause: bool = False  # as far as its back end goes
    has_new_point: bool = False  # which no scheduler has been asked about
    progress: float | None = None
    has_asked: bool = False  # for its parameters
    cause: str | None = None  # that it has given for the loss of its run
    stopped_as: Status | None = None
    stop_reason: str | None = None
    timed_out: bool = False
    was_left_paused: bool = False  # when its search ended, and was stopped for that reason alone
    preemptions: int = 0  # among its attempts, which use up no retry
    alone: bool = False  # it has run out of GPU memory beside other trials
    asked: dict[str, Any] | None = None  # the ranges of what its objective has asked for, by name
    has_reported: bool = False  # in its present run
    has_new_values: bool = False  # in `issued`, which are not stored yet

    def __post_init__(self) -> None:
        self.issued: dict[str, Any] = json.loads(self.record)

    @property
    def has_final(self) -> bool:
        return self.reports.final is not None

    @property
    def is_complete(self) -> bool:
        """Whether it has trained to its end, though it may have yet to exit."""
        return self.has_final or self.progress == 1

    def ending(self, **fields: Any) -> str:
        """Return the data of an event that ends or pauses a run.

        NNI takes an event's data for parameters, but ignores those whose index it has seen.
        """
        return json.dumps(
            {"parameter_index": self.issued.get("parameter_index", 0), "ending": fields}
        )


@dataclass
class Tally:
    """Counts how trials ended, to notice a search that cannot succeed."""

    any_success: bool = False
    any_asked: bool = False  # for its parameters
    never_asked: int = 0
    failures: int = 0
    earlier_failures: int = 0  # before a resume, since when the script may have been mended
    last_failure: str = ""

    def add(self, trial_id: str, status: Status, message: str | None) -> None:
        self.any_success |= status in (Status.SUCCEEDED, Status.EARLY_STOPPED)
        if status is Status.FAILED:
            self.failures += 1
            self.last_failure = f"Trial {trial_id}: {message or 'see its stderr.'}"

    @property
    def is_hopeless(self) -> bool:
        """Whether no further trial should start."""
        only_fails = not self.any_success and self.failures - self.earlier_failures >= FAILURE_LIMIT
        return only_fails or self._ignores_parameters

    @property
    def problem(self) -> str | None:
        """Why a search that ends now has failed, if it has."""
        if self._ignores_parameters:
            return f"Stopped after the first few trials. {NEVER_ASKED}"
        if self.failures and not self.any_success:
            return f"No trial succeeded and {self.failures} failed. {self.last_failure}"
        return None

    @property
    def _ignores_parameters(self) -> bool:
        return self.never_asked >= FIRST_FEW and not self.any_asked


def was_lost(exit_: Exit) -> bool:
    """Return whether a run failed for a reason outside its parameters."""
    return exit_.code != 0 and bool(exit_.signal in OUTSIDE_SIGNALS or exit_.cause)


def verdict(trial: Trial, exit_: Exit, needs_parameters: bool) -> tuple[Status, str | None]:
    """Return the status and the message of a trial that has ended for good."""
    was_killed = exit_.signal in OUTSIDE_SIGNALS or (exit_.code is None and bool(exit_.cause))
    is_complete = not trial.stopped_as and was_killed and trial.has_final
    status = trial.stopped_as or (Status.SUCCEEDED if exit_.code == 0 else Status.FAILED)
    if (is_complete or status is Status.SUCCEEDED) and needs_parameters and not trial.has_asked:
        return Status.FAILED, NEVER_ASKED
    if is_complete:
        return Status.SUCCEEDED, "Killed after it had reported its final result."
    if status is Status.FAILED:
        first, newline, rest = str(exit_).partition("\n")
        count = f" Gave up after {trial.attempts} attempts." * (trial.attempts > 1)
        return status, first + count + newline + rest
    notes = ["Diverged: the score is not finite."] * trial.reports.has_diverged
    if trial.stop_reason:
        notes.append(trial.stop_reason)
    elif not trial.has_final:
        notes += ["Warning: no final result; call nni.report_final_result().", str(exit_)]
    return status, " ".join(notes) or None
