"""The states of a trial and of a search. Their values are NNI's words, and are stored."""

import enum


class Status(enum.StrEnum):
    WAITING = "WAITING"
    RUNNING = "RUNNING"
    UNKNOWN = "UNKNOWN"
    SUCCEEDED = "SUCCEEDED"
    FAILED = "FAILED"
    EARLY_STOPPED = "EARLY_STOPPED"
    USER_CANCELED = "USER_CANCELED"
    SYS_CANCELED = "SYS_CANCELED"
    # NNI lacks these.
    PAUSED = "PAUSED"  # stored as WAITING, with a mark
    DIVERGED = "DIVERGED"  # its score is not finite
    INTERRUPTED = "INTERRUPTED"  # it runs again on resume
    IMPORTED = "IMPORTED"

    @classmethod
    def _missing_(cls, value: object) -> "Status":
        return cls.USER_CANCELED if value == "USER_TO_CANCEL" else cls.UNKNOWN

    @property
    def has_ended(self) -> bool:
        return self not in _UNFINISHED

    @property
    def word(self) -> str:
        """For people."""
        if self in (Status.USER_CANCELED, Status.SYS_CANCELED):
            return "canceled"
        return "stopped early" if self is Status.EARLY_STOPPED else self.lower()


_UNFINISHED = (Status.WAITING, Status.RUNNING, Status.PAUSED, Status.UNKNOWN, Status.INTERRUPTED)


class SearchStatus(enum.StrEnum):
    RUNNING = "RUNNING"  # stands for each of NNI's words for a search that goes on
    DONE = "DONE"
    ERROR = "ERROR"
    STOPPED = "STOPPED"
    DIED = "DIED"  # its manager was killed

    @classmethod
    def _missing_(cls, value: object) -> "SearchStatus":
        return cls.RUNNING
