"""What the state machine asks of the manager, which does all its input and output.

A tuner that answers INITIALIZE with `{"schedules": true}` also decides who gets each slot. It is
sent a DECIDE with a `Question`, one at a time, and answers it with a DECISION.
"""

import enum
from typing import Any, NamedTuple

from trialyard.engine.backends.base import Place


class Message(enum.StrEnum):
    """What the manager and a tuner say to each other. All but the last two are NNI's."""

    INITIALIZE = "IN"
    REQUEST_TRIALS = "GE"
    REPORT = "ME"
    UPDATE_SPACE = "SS"
    IMPORT_DATA = "FD"
    RECAP = "AD"
    TRIAL_END = "EN"
    TERMINATE = "TE"
    PING = "PI"  # which a tuner echoes
    INITIALIZED = "ID"
    NEW_TRIAL = "TR"
    NO_MORE_TRIALS = "NO"
    KILL_TRIAL = "KI"
    ERROR = "ER"
    DECIDE = "DE"
    DECISION = "DN"


NEW = "new"  # in a decision, a trial that is yet to be requested


class Question(NamedTuple):
    """Who gets a slot? It is that of `trial`, which is held at a report, or else a free one."""

    trial: str | None
    may_pause: bool  # if not, `trial` keeps its slot unless it is stopped
    may_start: bool
    paused: list[str]
    running: list[str]
    slots: int
    seconds_left: float | None
    trials_left: int | None


class Decision(NamedTuple):
    """The answer to a question. A trial that is neither run nor stopped is paused."""

    run: str | None  # a trial's id, NEW, or None for nobody
    stop: list[str]


class StoreEvent(NamedTuple):
    """Add a row to NNI's table of events."""

    trial_id: str  # empty for an event of the whole search
    event: str
    data: str | None = None
    number: int | None = None
    message: str | None = None
    place: Place | None = None


class StoreReport(NamedTuple):
    """Add a row to NNI's table of metrics."""

    trial_id: str
    parameter_id: Any
    kind: str  # PERIODICAL or FINAL
    sequence: int
    value: str
    progress: float | None
    replaces_rest: bool  # the stored points from this one on are a lost run's


class StoreProfile(NamedTuple):
    """Store the search's settings and times, which have changed."""


class TellTuner(NamedTuple):
    """Send the tuner a message."""

    message: Message
    content: str


class StartTrial(NamedTuple):
    """Start a run of the trial, once the back end has room."""

    trial_id: str
    number: int
    parameters: str  # the tuner's record of them
    is_retry: bool
    environment: str | None  # where an earlier run left its files
    alone: bool = False  # it must share its GPUs with no other trial


class StopTrial(NamedTuple):
    """Interrupt the trial's run, and kill it if it lingers."""

    trial_id: str


class ReleaseTrial(NamedTuple):
    """Answer the report at which the trial is held."""

    trial_id: str


class PauseTrial(NamedTuple):
    """Freeze a held trial. The event `trial_paused` or `trial_cannot_pause` must follow."""

    trial_id: str


class ResumeTrial(NamedTuple):
    """Let a paused trial go on. The event `trial_resumed` follows, unless the trial ends first."""

    trial_id: str


class DropCheckpoints(NamedTuple):
    """Delete the checkpoints of a trial that was stopped, and so never resumes."""

    trial_id: str


Command = (
    StoreEvent
    | StoreReport
    | StoreProfile
    | TellTuner
    | StartTrial
    | StopTrial
    | ReleaseTrial
    | PauseTrial
    | ResumeTrial
    | DropCheckpoints
)
