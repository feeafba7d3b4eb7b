"""Runs trials on a node, in one Ray actor that forks them from the node's warm server."""

import ctypes
import functools
import os
import queue
import select
import shutil
import signal
import subprocess
import tempfile
import threading
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass
from importlib import metadata
from pathlib import Path
from typing import Any

import psutil

from trialyard.core.errors import TrialyardError
from trialyard.core.files import STDERR, STDOUT
from trialyard.core.process import activated_path
from trialyard.engine.backends.ray.node_files import (
    Delivery,
    Outputs,
    download,
    fetch_original,
    local_copy,
)
from trialyard.engine.backends.ray.transfer import walk
from trialyard.engine.backends.ray.uploads import CODE_FOLDER, Input
from trialyard.engine.backends.warm.channel import Channel, Command
from trialyard.engine.backends.warm.client import WARM_PYTHON, Forked, has_server
from trialyard.engine.backends.warm.forks import open_pidfd
from trialyard.engine.backends.warm.protocol import READ_ON_IMPORT, ColdStart

SEND_SECONDS = 1  # for logs and files; a metric goes at once
RECEIVE_SECONDS = 2  # the longest that the relay's call waits for a message
NODE_DEATH_SECONDS = 2  # a node that shuts down may end the trial a moment before its agent
SCORE_FILE_BYTES = 256

Message = tuple[str, str, Any]  # a run's key, the kind of message, and its content

# Ray kills an actor without notice. The shell's input closes then, and it has left Ray's care.
_CLEAN_UP = 'exec 3<&0; (read -r _ <&3; rm -rf "$1" || { sleep 2; rm -rf "$1"; }) &'
# Likewise this shell's input closes then, and it kills the trial's group.
_GUARDED = """exec 3<&0 </dev/null
( (trap '' INT TERM HUP QUIT USR1 USR2; read -r _ <&3; kill -KILL 0) >/dev/null 2>&1 & )
exec "$@" 3<&-"""


class _Abandoned(Exception):
    """The relay has given the run up."""


class InShell:
    """A `trialyard-exec` in a process group of its own, with the same methods as `Forked`."""

    def __init__(self, command: list[str], environment: dict[str, str], logs: list[int]) -> None:
        self._process = subprocess.Popen(
            ["/bin/sh", "-c", _GUARDED, "sh", *WARM_PYTHON, *command],
            env=environment,
            stdin=subprocess.PIPE,
            stdout=logs[0],
            stderr=logs[1],
            start_new_session=True,
        )
        self._ended = open_pidfd(self._process.pid)

    def fileno(self) -> int:
        return self._ended

    def send_signal(self, number: int) -> None:
        if self._process.returncode is None:
            with suppress(OSError):
                os.killpg(self._process.pid, number)

    def wait(self) -> int:
        return self._process.wait()

    def close(self) -> None:
        with self._process:  # leaving closes its input, which ends whatever is left of it
            os.close(self._ended)


@contextmanager
def _plain_signals() -> Iterator[None]:
    """Unblock this thread's signals during the block, or a child would inherit Ray's mask."""
    blocked = signal.pthread_sigmask(signal.SIG_SETMASK, ())
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, blocked)


@dataclass(frozen=True)
class TrialSpec:
    """All that a node needs to run a trial."""

    command: list[str | Input]  # the arguments of `python`
    variables: dict[str, str]  # the search's, and those that the trial command sets
    has_folder: bool
    has_files: bool  # of an earlier run
    parameters: Command | None
    threads: int
    gpus: tuple[tuple[str, str], ...] = ()  # the variables that name them


@functools.cache
def trialyard_version() -> str:
    return metadata.version("trialyard")


class NodeAgent:
    """Stands in for the manager on a node, for as long as the experiment runs.

    Its trials end with it, and so do the node's warm server and the folder with their files.
    """

    def __init__(self) -> None:
        self.folder = Path(tempfile.mkdtemp(prefix="trialyard-trials-"))
        lifeline, _held_until_death = os.pipe()
        subprocess.run(
            ["/bin/sh", "-c", _CLEAN_UP, "sh", self.folder],
            stdin=lifeline,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            start_new_session=True,
        )
        os.chdir(CODE_FOLDER)
        if signal.getsignal(signal.SIGINT) == signal.SIG_IGN:  # which each trial would inherit
            ctypes.CDLL(None).signal(signal.SIGINT, None)  # `signal.signal` needs the main thread
        self.environment = _node_environment()
        self._runs: dict[str, _Run] = {}
        self._idle: dict[str, list[Forked]] = {}  # supervisors, by what their server depends on
        self._outbox: queue.SimpleQueue[Message] = queue.SimpleQueue()
        self._is_due = threading.Event()

    def version(self) -> str:
        return trialyard_version()

    def send(self, messages: list[Message]) -> None:
        """Take the relay's messages: `start`, `answer` or `signal`."""
        for key, kind, value in messages:
            if kind == "start":
                self._runs[key] = _Run(self, key, value)
                threading.Thread(target=self._run, args=[key], daemon=True).start()
            elif (run := self._runs.get(key)) and kind == "answer":
                run.answers.put(value)
            elif run:
                run.send_signal(value)

    def receive(self) -> list[Message]:
        """Return the trials' messages, as soon as one is urgent, or else after a few seconds."""
        self._is_due.wait(RECEIVE_SECONDS)
        self._is_due.clear()
        return [self._outbox.get() for _ in range(self._outbox.qsize())]

    def post(self, message: Message, is_urgent: bool = True) -> None:
        self._outbox.put(message)
        if is_urgent:
            self._is_due.set()

    def start_process(
        self, kind: str, command: list[str], environment: dict[str, str], logs: list[int]
    ) -> Forked | InShell:
        """Start a trial's process, with an idle supervisor of its `kind` if there is one.

        A node's first trials go through a shell to start the warm server, which Ray would kill as
        an actor's own child.
        """
        with suppress(IndexError):
            while not (forked := self._idle.setdefault(kind, []).pop()).reuse(
                command, environment, logs
            ):
                forked.close()
            forked.start()
            return forked
        with _plain_signals():
            with suppress(ColdStart):  # `trialyard-exec` will say why
                if has_server(command, environment):
                    forked = Forked(command, environment, logs)
                    forked.start()
                    return forked
            return InShell(command, environment, logs)

    def end_process(self, kind: str, process: Forked | InShell, was_signalled: bool) -> None:
        """Keep a supervisor for the next trial, since its fork costs as much as the trial's."""
        if isinstance(process, Forked) and process.is_reusable and not was_signalled:
            self._idle[kind].append(process)
        else:
            process.close()

    def _run(self, key: str) -> None:
        try:
            outcome: int | TrialyardError = self._runs[key].run()
        except TrialyardError as error:
            outcome = error
        except Exception as error:
            outcome = TrialyardError(f"on its node: {error}")
        del self._runs[key]
        self.post((key, "exit", outcome))


def _node_environment() -> dict[str, str]:
    """Return the variables that every trial on this node gets."""
    own = {name: value for name, value in os.environ.items() if not name.startswith("NNI_")}
    own.pop("OMP_NUM_THREADS", None)  # Ray has set this actor's, unless the node has its own
    with suppress(psutil.Error, KeyError):
        own["OMP_NUM_THREADS"] = psutil.Process(os.getppid()).environ()["OMP_NUM_THREADS"]
    ours = {"PATH": activated_path(), "PWD": os.getcwd(), "TRIALYARD_MANAGER_PID": str(os.getpid())}
    return own | ours


class _Run:
    """One run of a trial, on a thread of its own."""

    def __init__(self, agent: NodeAgent, key: str, spec: TrialSpec) -> None:
        self.agent, self.key, self.spec = agent, key, spec
        self.answers: queue.SimpleQueue[Any] = queue.SimpleQueue()
        self._process: Forked | InShell | None = None
        self._signal = 0  # the latest that it was sent
        self._is_abandoned = False  # by the relay, which answers no more
        self._lock = threading.Lock()

    def ask(self, method: str, *arguments: Any) -> Any:
        """Call a method of the trial's `Receiver` or `Downloads` on the manager's machine."""
        if self._is_abandoned:
            raise _Abandoned
        self.agent.post((self.key, "ask", (method, arguments)))
        if isinstance(answer := self.answers.get(), Exception):
            raise answer
        return answer

    def send_signal(self, number: int) -> None:
        """Pass a signal on. After one that comes before the process, none is started."""
        with self._lock:
            self._signal = number
            if self._process:
                self._process.send_signal(number)
        if number == signal.SIGKILL:
            self._is_abandoned = True
            self.answers.put(_Abandoned())

    def run(self) -> int:
        """Run the trial, and return its exit code, or its signal's number negated."""
        folder = (
            self.agent.folder / "trials" / self.spec.variables.get("NNI_TRIAL_JOB_ID", self.key)
        )
        shutil.rmtree(folder, ignore_errors=True)  # of an earlier run
        code = None
        try:
            folder.mkdir(parents=True)
            command = list(map(self._argument, self.spec.command))
            if self.spec.has_files:
                download(self.ask, folder, "offer_kept_files")
            self._outputs = Outputs(folder, self.ask)
            with closing(self._outputs), Channel(self.spec.parameters, self._handle) as channel:
                code = self._run_process(command, folder, channel)
            return code
        finally:
            _clear(folder, keep_scores=code == 0)

    def _argument(self, argument: str | Input) -> str:
        if isinstance(argument, str):
            return argument
        return f"{argument.prefix}{local_copy(argument, self.ask, self.agent.folder)}"

    def _environment(self, folder: Path, url: str) -> dict[str, str]:
        threads = {"OMP_NUM_THREADS": str(self.spec.threads)}
        environment = self.spec.variables | threads | self.agent.environment | dict(self.spec.gpus)
        environment["TRIALYARD_RELAY"] = url
        if self.spec.has_folder:
            environment |= dict.fromkeys(("NNI_OUTPUT_DIR", "NNI_SYS_DIR"), str(folder))
            environment["NNI_CODE_DIR"] = environment["PWD"]
        if self.spec.parameters:
            environment["NNI_TRIAL_COMMAND_CHANNEL"] = url
        return environment

    def _run_process(self, command: list[str], folder: Path, channel: Channel) -> int:
        environment = self._environment(folder, channel.url)
        kind = repr([command, [x for x in environment.items() if x[0].startswith(READ_ON_IMPORT)]])
        with (folder / STDOUT).open("ab") as stdout, (folder / STDERR).open("ab") as stderr:
            if self._signal:
                return -self._signal
            logs = [stdout.fileno(), stderr.fileno()]
            process = self.agent.start_process(kind, command, environment, logs)
        try:
            with self._lock:
                self._process = process
                if self._signal:  # it came as the process started
                    process.send_signal(self._signal)
            code = self._follow(process, channel)
        finally:
            with self._lock:
                self._process = None
            self.agent.end_process(kind, process, bool(self._signal))
        if code in (-signal.SIGKILL, -signal.SIGTERM, 128 + signal.SIGTERM) and not self._signal:
            time.sleep(NODE_DEATH_SECONDS)
        self._outputs.send(is_at_rest=True)
        return code

    def _handle(self, command: Command) -> None:
        if command.get("type") == "original":
            fetch_original(self.ask, command["source"], Path(command["path"]))
        elif command.get("type") == "request_parameter":  # which it has here already
            self.agent.post((self.key, "tell", Delivery(command=command)), is_urgent=False)
        else:
            self._outputs.send(command, is_at_rest=True)

    def _follow(self, process: Forked | InShell, channel: Channel) -> int:
        ended, due = process.fileno(), time.monotonic() + SEND_SECONDS
        with select.epoll() as events:
            events.register(ended, select.EPOLLIN)
            events.register(channel, select.EPOLLIN)
            while ended not in (ready := dict(events.poll(max(0, due - time.monotonic())))):
                if ready:
                    channel.handle_request()
                else:
                    self._outputs.send(is_at_rest=False)
                due = time.monotonic() + SEND_SECONDS
        return process.wait()


def _clear(folder: Path, keep_scores: bool) -> None:
    """Delete a trial's folder, apart from the small files where later trials read its score."""
    if not keep_scores:
        return shutil.rmtree(folder, ignore_errors=True)
    for name, (size, _) in walk(folder, follow=False):
        if size > SCORE_FILE_BYTES or (folder / name).parent == folder:
            (folder / name).unlink(missing_ok=True)
    with suppress(OSError):
        folder.rmdir()  # only if it is empty
