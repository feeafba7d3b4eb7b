"""What the state machine asks of the manager, which does all its input and output."""

import enum
from typing import Any, NamedTuple

from trialyard.engine.backends.base import Place


class Message(enum.StrEnum):
    """NNI's names for what the manager and a tuner say to each other."""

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


class StoreEvent(NamedTuple):
    trial_id: str  # empty for an event of the whole search
    event: str
    data: str | None = None
    number: int | None = None
    message: str | None = None
    place: Place | None = None


class StoreReport(NamedTuple):
    trial_id: str
    parameter_id: Any
    kind: str  # PERIODICAL or FINAL
    sequence: int
    value: str
    progress: float | None
    replaces_rest: bool  # the stored points from this one on are a lost run's


class StoreProfile(NamedTuple):
    """The search's settings and times have changed."""


class TellTuner(NamedTuple):
    message: Message
    content: str


class StartTrial(NamedTuple):
    trial_id: str
    number: int
    parameters: str  # the tuner's record of them
    is_retry: bool
    environment: str | None  # where an earlier run left its files


class StopTrial(NamedTuple):
    trial_id: str


class DropCheckpoints(NamedTuple):
    """The trial was stopped, and so never resumes."""

    trial_id: str


Command = (
    StoreEvent | StoreReport | StoreProfile | TellTuner | StartTrial | StopTrial | DropCheckpoints
)
