"""What the manager needs of a place where trials run."""

import abc
import asyncio
import contextlib
import os
import signal
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

from trialyard.core.objective import DIRECTION_VARIABLE, SCORE_VARIABLE
from trialyard.core.process import PRECISION_VARIABLE

GRACE_SECONDS = 5  # for a trial to end by itself, once it is told to
CROWDED_GPU = "GPU memory"  # the cause of a run that found its card full beside other trials
_SIGNALS = {number.value: number.name for number in signal.Signals}


class Place(NamedTuple):
    """Where a trial runs."""

    environment: str
    path: str  # of its folder
    description: str | None = None  # for people, if there is something to say, such as "GPU 0"


def describe_gpus(variables: dict[str, str]) -> str | None:
    """Name the GPUs that a trial's variables give it, if there are any."""
    gpus = variables.get("CUDA_VISIBLE_DEVICES")
    return f"GPU{'s' * (',' in gpus)} {gpus.replace(',', ', ')}" if gpus else None


class Exit(NamedTuple):
    """How one run of a trial's command ended."""

    code: int | None = None  # negative for a signal; None if it never started or was lost
    problem: str = ""  # what prevented its start, or became of its machine
    cause: str | None = None  # outside the trial, such as an errno's name
    last_errors: str = ""  # the end of its stderr
    threads: str = ""  # its OMP_NUM_THREADS
    timed_out: bool = False  # at a limit of its cluster's, which `problem` names
    was_preempted: bool = False  # it lost its place to others, which uses up no retry

    @property
    def signal(self) -> str | None:
        """The name of the signal that ended the run, if one did.

        A shell reports a command that a signal ended as 128 plus the signal's number.
        """
        code = self.code or 0
        return _SIGNALS.get(-code if code < 0 else code - 128)

    def __str__(self) -> str:
        summary = self.problem or f"Exit code {self.code}"
        if self.signal:
            hint = ", perhaps for lack of memory" * (self.signal == "SIGKILL")
            killed = f"{summary}: killed" if (self.code or 0) > 0 else "Killed"
            summary = f"{killed} by {self.signal}{hint}"
        return f"{summary}.\n{self.last_errors}".strip()

    def stored(self) -> dict[str, Any]:
        """Return the fields that `results.ending` reads."""
        code = self.code if self.code is not None and self.code >= 0 else None
        threads = int(self.threads) if self.threads.isdecimal() else None
        fields = {"cause": self.cause, "threads": threads, "exitCode": code}
        return {name: x for name, x in (fields | {"signal": self.signal}).items() if x is not None}


class Launch(NamedTuple):
    """What a back end needs to know to start one run of a trial."""

    trial_id: str
    number: int
    secret: str  # the path of this run on the trials' channel
    environment: str | None  # where an earlier run left its files
    alone: bool = False  # it must share its GPUs with no other trial

    def variables(
        self, experiment: str, platform: str, code: str, folder: str, port: int
    ) -> dict[str, str]:
        """Return the variables of NNI's trial API. `port` leads to the channel from the trial."""
        return {
            "NNI_CODE_DIR": code,
            "NNI_EXP_ID": experiment,
            "NNI_OUTPUT_DIR": folder,
            "NNI_PLATFORM": platform,
            "NNI_SYS_DIR": folder,
            "NNI_TRIAL_COMMAND_CHANNEL": f"http://localhost:{port}/{self.secret}",
            "NNI_TRIAL_JOB_ID": self.trial_id,
            "NNI_TRIAL_SEQ_ID": str(self.number),
        }


def search_variables() -> dict[str, str]:
    """Return the search's own variables, for a trial that does not inherit the manager's."""
    names = DIRECTION_VARIABLE, SCORE_VARIABLE, "TRIALYARD_CUSTOM_TUNER", PRECISION_VARIABLE
    return {name: os.environ[name] for name in names if name in os.environ}


class Reporter(NamedTuple):
    """The processes behind a report, by its own word."""

    pid: int | None = None
    supervisor: int | None = None  # of the program that it follows, if a warm server forked that
    port: int | None = None  # on which it listens to that program


class Run(abc.ABC):
    """One run of a trial's command, with all the processes that it starts."""

    place: Place
    can_pause = False  # whether `pause` may ever succeed

    async def wait_in_queue(self, waits: Callable[[str], None]) -> bool:
        """Return whether it has begun, once it has left its cluster's queue.

        It calls `waits` with each new reason for waiting. The manager calls `wait` afterwards.
        """
        return True

    @abc.abstractmethod
    async def wait(self) -> Exit:
        """Return how it ended. The manager calls this once."""

    @abc.abstractmethod
    def send_signal(self, number: int) -> None:
        """Send a signal to all its processes. It may have ended, or not yet begun."""

    def pause(self, reporter: Reporter) -> bool:
        """Freeze its processes if that is safe, and return whether it was."""
        return False

    def resume(self) -> bool:
        """Let a paused run go on, or return False if it must wait for its GPU."""
        return True

    async def stop(self, ended: asyncio.Future[Exit]) -> None:
        """Interrupt it, and kill it if it has not `ended` after a few seconds."""
        self.send_signal(signal.SIGINT)
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(asyncio.shield(ended), GRACE_SECONDS)
        if not ended.done():
            self.send_signal(signal.SIGKILL)


class Backend(abc.ABC):
    """A place where trials run, such as this machine or a cluster."""

    @abc.abstractmethod
    async def open(self, channel_port: int) -> None:
        """Get ready to start trials. A TrialyardError says why none can run."""

    async def watch(self) -> None:  # noqa: B027
        """Raise a TrialyardError if, once open, it loses every place where trials can run."""

    @abc.abstractmethod
    async def start(self, launch: Launch) -> Run | None:
        """Start a trial, or return None if it must wait for a GPU or a machine."""

    def cancel_start(self, trial_id: str) -> None:  # noqa: B027
        """Forget a trial that was stopped while it waited to start."""

    def is_short_of_memory(self) -> bool:
        """Return whether paused trials hold memory that a running one may soon need."""
        return False

    @abc.abstractmethod
    async def files_of(self, trial_id: str) -> Path:
        """Return the folder on this machine that has the trial's files as they are now."""

    @abc.abstractmethod
    async def close(self) -> None:
        """Give up what it holds, once every run has ended."""
