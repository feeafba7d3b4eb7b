"""The two processes below the warm server: a supervisor, and the trial that it forks.

A supervisor ends the trial with its client, and the client with the trial. Each running trial has
its own, so trials lose nothing when the server dies. A trial runs its script as a newly started
`python` would. It may stay as a worker, by asking for each further trial; one that crashes, fails
or is interrupted simply ends, and the supervisor forks a new one.
"""

from __future__ import annotations

import atexit
import builtins
import contextlib
import ctypes
import gc
import io
import os
import runpy
import select
import signal
import socket
import sys
import threading
import time
from dataclasses import dataclass, field
from importlib.machinery import SourceFileLoader
from itertools import islice
from types import ModuleType
from typing import NoReturn

from . import protocol
from .imports import is_installed

if protocol.IS_OTHER_PYTHON:  # which has none of our repairs, so its server never loads NNI

    def adopt_trial() -> None: ...
    def report_if_io_error(error: BaseException | None) -> None: ...
else:
    from trialyard.engine.nni_fixes.reporting import adopt_trial, report_if_io_error

FOLDER_VARIABLE = "TRIALYARD_WORKING_COPY"  # a copy of the server's folder, for one trial to run in
GRACE_SECONDS = 5
FLAG = "--reuse-workers"  # among a script's arguments, it says that the script may ask
DONE = b"\0"  # the trial has succeeded, and its process awaits another

_PR_SET_PDEATHSIG = 1
_PR_SET_CHILD_SUBREAPER = 36
_SYS_PIDFD_OPEN = 434
_libc = ctypes.CDLL(None, use_errno=True)


@dataclass
class ForkContext:
    """What each trial takes over from the server."""

    target: list[str]  # a script's path, or `-m` and a module
    import_sender: socket.socket | None  # where to name the libraries that the server lacked
    variables: dict[str, str] = field(default_factory=dict)  # set by libraries as they loaded


def open_pidfd(pid: int) -> int:
    """Return a descriptor that turns readable when a process ends. Some Pythons lack the call."""
    descriptor = int(_libc.syscall(_SYS_PIDFD_OPEN, pid, 0))
    if descriptor < 0:
        raise OSError(ctypes.get_errno(), "pidfd_open failed")
    return descriptor


class Supervisor:
    """Forks one client's trials, one at a time, and passes its signals on to them."""

    def __init__(
        self, client: socket.socket, context: ForkContext, private: list[socket.socket]
    ) -> None:
        """Start a process group. The `private` sockets are closed in each trial."""
        os.setpgid(0, 0)
        # Python drops an interrupt that comes as it sets up a fork. The trial unblocks it.
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT])
        self._client, self._context, self._private = client, context, private
        self._child = self._ended = 0  # its id, and a descriptor that turns readable as it ends
        self._link: socket.socket | None = None  # to a child that may stay as a worker

    def has_worker(self) -> bool:
        """Return whether a child awaits the next trial, and has not been killed meanwhile."""
        if self._child and select.select([self._ended], [], [], 0)[0]:
            self.dismiss()
        return bool(self._child)

    def run(self, request: dict, streams: list[int]) -> bool:
        """Run a trial to its end, and return whether the client may send another."""
        if self.has_worker() and self._link:
            with contextlib.suppress(OSError):  # the wait below finds it dead
                protocol.send(self._link, request["environment"], streams)
        else:
            self._fork(request, streams)
        for stream in streams:
            os.close(stream)

        group = self._child
        code, any_left = (0, False) if self._wait_for_trial() else self._reap()
        with contextlib.suppress(OSError):
            protocol.send(self._client, {"exit": code, "reusable": not any_left})
        if any_left:
            _end_group(group)
        return not any_left

    def dismiss(self) -> None:
        """Let a waiting worker exit as a script does."""
        if (group := self._child) and self._link:
            self._link.close()
            if not select.select([self._ended], [], [], GRACE_SECONDS)[0]:
                _signal_group(group, signal.SIGKILL)
            if self._reap()[1]:
                _end_group(group)

    def _fork(self, request: dict, streams: list[int]) -> None:
        may_stay = FLAG in request["arguments"]
        self._link, theirs = socket.socketpair() if may_stay else (None, None)
        self._child = os.fork()
        if self._child == 0:
            os.setpgid(0, 0)
            _libc.prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
            for connection in filter(None, (self._client, self._link, *self._private)):
                connection.close()
            if theirs:
                become_worker(theirs, request["environment"])
            run_trial(request["arguments"], request["environment"], streams, self._context)
        if theirs:
            theirs.close()
        with contextlib.suppress(OSError):
            os.setpgid(self._child, self._child)  # from both sides, so no signal comes too early
        self._ended = open_pidfd(self._child)

    def _wait_for_trial(self) -> bool:
        """Pass on signals until the trial is over, and return whether its process stays."""
        watched: list = [self._ended, self._client, *filter(None, [self._link])]
        while self._ended not in (ready := select.select(watched, [], [])[0]):
            if self._link and self._link in ready:
                if _next_byte(self._link) == DONE:
                    return True
                watched.remove(self._link)
            elif number := _next_byte(self._client):
                _signal_group(self._child, number[0])
            else:  # the client was killed
                _signal_group(self._child, signal.SIGKILL)
                break
        return False

    def _reap(self) -> tuple[int, bool]:
        """Return the child's exit code, and whether any of its processes were left to be ended."""
        child, self._child = self._child, 0
        os.close(self._ended)
        if self._link:
            self._link.close()
        code = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
        return code, _signal_group(child, signal.SIGTERM)


def _next_byte(peer: socket.socket) -> bytes:
    try:
        return peer.recv(1)
    except OSError:
        return b""


def _end_group(group: int) -> None:
    """Wait for a process group to end, and kill it after the grace period."""
    deadline = time.monotonic() + GRACE_SECONDS
    while time.monotonic() < deadline:
        time.sleep(0.05)
        if not _signal_group(group, 0):
            return
    _signal_group(group, signal.SIGKILL)


def _signal_group(group: int, number: int) -> bool:
    """Send a signal to a process group, and return whether the group exists."""
    try:
        os.killpg(group, number)
    except OSError:
        return False
    return True


def run_trial(
    arguments: list[str], environment: dict[str, str], streams: list[int], context: ForkContext
) -> NoReturn:
    """Run the script in this newly forked process, and exit as Python would."""
    take_streams(streams)
    if os.isatty(1) and isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(line_buffering=True)
    change_environment(dict(os.environ), environment | context.variables)
    target = context.target
    if folder := os.environ.pop(FOLDER_VARIABLE, None):
        target = _enter_working_copy(folder, target)
    sys.argv[:] = [target[-1], *arguments]
    sys.orig_argv = [sys.executable, *context.target, *arguments]
    preloaded, pid = len(sys.modules), os.getpid()
    main = sys.modules["__main__"] = ModuleType("__main__")

    code = _run(target, main)
    try:
        threading._shutdown()  # type: ignore[attr-defined]
    except BaseException:  # an interrupt ends the wait for threads, and no more
        sys.excepthook(*sys.exc_info())
    atexit._run_exitfuncs()
    if context.import_sender and os.getpid() == pid and len(sys.modules) > preloaded:
        with contextlib.suppress(OSError, RuntimeError):
            # Only the newest entries: touching an inherited object copies its page.
            newest = list(islice(reversed(sys.modules.items()), len(sys.modules) - preloaded))
            if names := _libraries(dict(reversed(newest))):
                context.import_sender.send(" ".join(names).encode(), socket.MSG_DONTWAIT)
    _exit(code, main)


def _enter_working_copy(copy: str, target: list[str]) -> list[str]:
    """Change to a copy of the working folder, and return the script as it lies there."""
    original = os.getcwd()

    def moved(path: str) -> str:
        is_inside = f"{path}/".startswith(f"{original}/") and not is_installed(f"{path}/")
        return copy + path.removeprefix(original) if is_inside else path

    sys.path[:] = map(moved, sys.path)
    os.chdir(copy)
    return list(map(moved, target))


def _run(target: list[str], main: ModuleType) -> int:
    """Run the script as `main`, and return its exit code."""
    try:
        try:
            _reseed()
            adopt_trial()
            signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGINT])
            if target[0] == "-m":
                runpy._run_module_as_main(target[1])  # type: ignore[attr-defined]
            else:
                path = os.path.abspath(target[0])
                loader = SourceFileLoader("__main__", path)
                vars(main).update(__file__=path, __loader__=loader, __builtins__=builtins)
                exec(compile(loader.get_data(path), path, "exec", dont_inherit=True), vars(main))
        except SystemExit:
            raise
        except BaseException as error:
            trace = error.__traceback__ and error.__traceback__.tb_next  # without this frame
            sys.excepthook(type(error), error.with_traceback(trace), trace)
            report_if_io_error(error)
            return -signal.SIGINT if isinstance(error, KeyboardInterrupt) else 1
    except SystemExit as request:
        if request.code:  # Hydra, for one, turns any exception into an exit
            report_if_io_error(request)
        if request.code is None or isinstance(request.code, int):
            return (request.code or 0) & 0xFF
        print(request.code, file=sys.stderr)
        return 1
    return 0


def _reseed() -> None:
    """Reseed NumPy and torch, which unlike `random` do not do so after a fork."""
    if numpy_random := sys.modules.get("numpy.random"):
        numpy_random.seed()
    if torch := sys.modules.get("torch"):
        torch.default_generator.seed()


def _libraries(modules: dict[str, ModuleType]) -> list[str]:
    """Return the names of the modules that are installed libraries."""
    files = {
        name: getattr(module, "__dict__", {}).get("__file__") for name, module in modules.items()
    }
    return [
        name
        for name, file in files.items()
        if file and is_installed(file) and not name.endswith("main__")
    ]


def _exit(code: int, main: ModuleType) -> NoReturn:
    """End without taking the libraries apart, which costs more than a short trial."""
    with contextlib.suppress(Exception):
        sys.stdout.flush()
    with contextlib.suppress(ValueError):  # off the main thread
        if callable(signal.getsignal(signal.SIGINT)):
            signal.signal(signal.SIGINT, signal.SIG_DFL)  # as Python does at this point
    for name in reversed(list(vars(main))):  # so that the script's objects are finalised
        if not isinstance(vars(main)[name], ModuleType) and not name.startswith("__"):
            vars(main)[name] = None
    gc.collect()
    any_file = io.IOBase.__mro__[1]  # its plain base, since a check of an abstract class is slow
    left_open = [held for held in gc.get_objects() if issubclass(type(held), any_file)]
    for file in [*reversed(left_open), sys.__stdout__, sys.__stderr__]:
        with contextlib.suppress(Exception):
            file.flush()  # type: ignore[union-attr]
    _libc.fflush(None)
    if code < 0:
        signal.signal(-code, signal.SIG_DFL)
        os.kill(os.getpid(), -code)
    os._exit(code)


def take_streams(streams: list[int]) -> None:
    """Make the streams this process's own. They end with stdout and stderr."""
    for number, stream in enumerate(streams, 3 - len(streams)):  # else stdin stays /dev/null
        os.dup2(stream, number)
        os.close(stream)


def change_environment(present: dict[str, str], wanted: dict[str, str]) -> None:
    """Set only the variables that differ, since each change searches the whole environment."""
    for name in present.keys() - wanted.keys():
        os.environ.pop(name, None)
    os.environ.update(wanted.items() - present.items())


class _Worker:
    """A trial process that goes on to further trials."""

    def __init__(self, supervisor: socket.socket, environment: dict[str, str]) -> None:
        self._supervisor, self._environment = supervisor, environment
        self._pid, self._folder = os.getpid(), os.getcwd()
        _libc.prctl(_PR_SET_CHILD_SUBREAPER, 1)  # so that no process of a trial escapes the count

    def take_next(self) -> bool:
        if os.getpid() != self._pid or _has_live_child_or_thread():
            return False
        for stream in (sys.stdout, sys.stderr, sys.__stdout__, sys.__stderr__):
            if stream and not getattr(stream, "closed", False):
                stream.flush()
        _libc.fflush(None)
        signal.signal(signal.SIGINT, signal.default_int_handler)
        try:
            self._supervisor.send(DONE)
            environment, streams = protocol.receive(self._supervisor)
        except (OSError, EOFError):
            return False
        take_streams(streams)
        change_environment(self._environment, environment)
        self._environment = environment
        os.chdir(self._folder)
        adopt_trial()
        return True


_worker: _Worker | None = None


def become_worker(supervisor: socket.socket, environment: dict[str, str]) -> None:
    """Note the connection on which further trials come, and the first one's variables."""
    global _worker
    _worker = _Worker(supervisor, environment)


def take_next_trial() -> bool:
    """End this trial as a success, and become the next. Return False if the script must exit."""
    return _worker is not None and _worker.take_next()


def _has_live_child_or_thread() -> bool:
    """Return whether a process or a thread might go on to write among another trial's files."""
    if not all(one.daemon or one is threading.main_thread() for one in threading.enumerate()):
        return True
    try:
        os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT)
    except ChildProcessError:
        return False
    return True
