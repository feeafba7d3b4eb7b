"""The warm server: imports a script's libraries once, and then forks a process for each trial."""

from __future__ import annotations

import contextlib
import ctypes
import gc
import os
import pkgutil
import select
import signal
import socket
import struct
import sys
import time
import weakref
from collections.abc import Iterator
from typing import NoReturn

from . import protocol
from .forks import ForkContext, Supervisor, open_pidfd
from .imports import is_installed, plan_imports
from .protocol import IS_OTHER_PYTHON, WARM_SERVER, server_command

# Arrow, which pandas loads, would start a thread that only returns memory to the system.
QUIET_ALLOCATOR = {"JE_ARROW_MALLOC_CONF": "background_thread:false"}
THREAD_EXIT_SECONDS = 0.5  # a thread stays listed for a moment after it is joined
REAP_SECONDS = 5  # how long an ended supervisor may stay a zombie


class Server:
    """Serves the trials of one script until the manager ends.

    Its `mode` says what it loads. "lazy" adds what trials import as they run, "static" has only
    the script's top-level imports and its `__preload__`, and "bare" only the imports.
    """

    def __init__(self, descriptor: str, manager: str, mode: str, *command: str) -> None:
        is_module = command[0] == "-m"
        target = command[: 2 if is_module else 1]
        self.listener = socket.socket(fileno=int(descriptor))
        self.manager_pid, self.command, self.target = manager, command, list(target)
        self.manager = open_pidfd(int(manager))
        self.import_receiver, import_sender = socket.socketpair(type=socket.SOCK_DGRAM)
        # Supervisors keep the second end, and see by its closing that their copy of us is old.
        self.current, self.outdated = socket.socketpair()
        self.finalizers: list[weakref.finalize] = []
        self.initial_environment = dict(os.environ)
        os.environ.update(QUIET_ALLOCATOR)

        sys.argv[:] = command[len(target) - 1 :]  # the first trial's, for imports that read them
        sys.path.insert(
            0, os.getcwd() if is_module else os.path.dirname(os.path.realpath(target[0]))
        )
        self.plan = plan_imports(self.target)
        may_preload_lazy = mode == "lazy" and self.plan.may_preload_lazy
        self.context = ForkContext(self.target, import_sender if may_preload_lazy else None)
        hidden = self.plan.own_modules & set(sys.modules)
        self.cold_reason = f"the script's own {min(hidden)} hides a library" if hidden else ""
        self.cold_reason = self.cold_reason or self.load(self.plan.imports)
        if self.plan.preload and mode != "bare" and not self.cold_reason and self.preload_data():
            self.restart("bare")  # each trial then loads the data for itself

    def preload_data(self) -> str:
        """Call the script's `__preload__`, and return why a fork is then unsafe, if it is.

        The user's own modules may come with its data, and are then not read anew by each trial.
        The function returns False if what it has loaded may change what a later import does.
        """
        with self.loading(), contextlib.suppress(Exception, SystemExit):  # the trial will show it
            if pkgutil.resolve_name(self.plan.preload)(sys.argv[1:]) is False:
                self.context.import_sender = None
        return _why_fork_is_unsafe(set())

    def load(self, imports: list[tuple[str, list[str]]]) -> str:
        """Import modules, and return why a fork is then unsafe, if it is."""
        before = set(sys.modules)
        with self.loading():
            for name, members in imports:
                if IS_OTHER_PYTHON and name.partition(".")[0] in ("nni", "trialyard"):
                    continue
                with contextlib.suppress(Exception, SystemExit):  # the trial will show the error
                    __import__(name, fromlist=members)
        return _why_fork_is_unsafe(set(sys.modules) - before)

    @contextlib.contextmanager
    def loading(self) -> Iterator[None]:
        """Load something while watching for the manager's end, and then prepare it for forks."""
        gc.disable()
        signal.signal(signal.SIGALRM, lambda *_: self.end_with_experiment())
        signal.setitimer(signal.ITIMER_REAL, 0.1, 0.1)
        yield
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGALRM, signal.SIG_DFL)

        changes = os.environ.items() - self.initial_environment.items() - QUIET_ALLOCATOR.items()
        self.context.variables = dict(changes)
        sys.stdout.flush()
        gc.freeze()  # the collector would write to, and so copy, every page in each trial
        gc.enable()
        # What the imports left to clean up is shared by all trials, so it waits for the server.
        for finalizer in list(weakref.finalize._registry):  # type: ignore[attr-defined]
            if finalizer.atexit:
                finalizer.atexit = False
                self.finalizers.append(finalizer)

    def serve(self) -> NoReturn:
        while True:
            watched = [self.manager, self.import_receiver.fileno(), self.listener.fileno()]
            ready, _, _ = select.select(watched, [], [], REAP_SECONDS)
            self.end_with_experiment()
            with contextlib.suppress(ChildProcessError):
                while os.waitpid(-1, os.WNOHANG)[0]:
                    pass
            if self.import_receiver.fileno() in ready:
                self.retire_supervisors()
                self.preload_lazy(self.import_receiver.recv(2**18).decode().split())
            elif self.listener.fileno() in ready:
                self.follow_edits()
                with self.listener.accept()[0] as client, contextlib.suppress(OSError, EOFError):
                    self.fork_supervisor(client)

    def retire_supervisors(self) -> None:
        """Tell the supervisors that the server has loaded more than they have."""
        self.current.close()
        self.outdated.close()
        self.current, self.outdated = socket.socketpair()

    def preload_lazy(self, names: list[str]) -> None:
        """Load what a trial imported as it ran, so that later trials find it there."""
        new: list[tuple[str, list[str]]] = [(name, []) for name in names if name not in sys.modules]
        if new and self.load(new):
            self.restart("static")

    def follow_edits(self) -> None:
        """Restart if an edit has changed the script's imports."""
        if not self.plan.is_current():
            plan = plan_imports(self.target)
            if plan != self.plan:
                self.restart("lazy")
            self.plan = plan

    def fork_supervisor(self, client: socket.socket) -> None:
        """Fork a supervisor for a client of the same user."""
        credentials = client.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12)
        if struct.unpack("iII", credentials)[1] != os.getuid():
            return
        if os.fork() != 0:
            return
        try:
            self.listener.close()
            self.current.close()
            os.close(self.manager)
            supervisor = Supervisor(client, self.context, [self.outdated, self.import_receiver])
            while self.run_next(client, supervisor):
                if not (supervisor.has_worker() or self.is_still_current(client)):
                    break
            supervisor.dismiss()
        finally:
            os._exit(1)  # a trial that fails outside its script ends here too

    def run_next(self, client: socket.socket, supervisor: Supervisor) -> bool:
        """In a supervisor, run the client's next trial, and return whether more may follow."""
        try:
            request, streams = protocol.receive_request(client)
            protocol.send(
                client, {"cold": self.cold_reason} if self.cold_reason else {"pid": os.getpid()}
            )
            if self.cold_reason or client.recv(1) != protocol.READY:
                return False
        except (OSError, EOFError):
            return False
        if self.plan.note:
            with contextlib.suppress(OSError):
                os.write(streams[-1], os.fsencode(f"trialyard-exec: {self.plan.note}\n"))
        return supervisor.run(request, streams)

    def is_still_current(self, client: socket.socket) -> bool:
        """In a supervisor, await the next request, and return whether a new fork would be equal."""
        ready, _, _ = select.select([client, self.outdated, self.import_receiver], [], [])
        return ready == [client] and self.plan.is_current()

    def restart(self, mode: str) -> NoReturn:
        """Start afresh on the same socket; waiting clients stay queued."""
        self.listener.set_inheritable(True)
        python = sys.executable if IS_OTHER_PYTHON else None
        command = server_command(
            WARM_SERVER, self.listener, self.manager_pid, [mode, *self.command], python
        )
        os.execve(sys.executable, command, self.initial_environment)

    def end_with_experiment(self) -> None:
        """Clean up and exit if the manager has ended."""
        if select.select([self.manager], [], [], 0)[0]:
            with contextlib.suppress(OSError):
                os.unlink(self.listener.getsockname())
            for finalizer in reversed(self.finalizers):
                with contextlib.suppress(Exception):
                    finalizer()
            os._exit(0)


def _why_fork_is_unsafe(new_modules: set[str]) -> str:
    """Return why a fork of this process would differ from a cold start, if it would."""
    if (child := os.fork()) == 0:  # a first fork makes OpenBLAS put its thread pool away
        os._exit(0)
    with contextlib.suppress(ChildProcessError):  # an import may have reaped it
        os.waitpid(child, 0)
    deadline = time.monotonic() + THREAD_EXIT_SECONDS
    while len(os.listdir("/proc/self/task")) > 1:
        if time.monotonic() > deadline:
            return "one of its imports starts a thread, which a fork would lose"
        time.sleep(0.005)
    if _has_started_cuda():
        return "one of its imports starts CUDA, which does not survive a fork"
    if IS_OTHER_PYTHON and "nni" in sys.modules:
        return "one of its installed imports loads NNI, which would keep the first trial's id"
    if _has_acted_as_trial():
        return "one of its installed imports calls NNI as it loads"
    for name in new_modules:
        if not is_installed(getattr(sys.modules.get(name), "__dict__", {}).get("__file__")):
            return f"a library imports {name}, which is not installed and may be edited"
    return ""


def _has_acted_as_trial() -> bool:
    """Return whether this process has asked NNI for parameters, or reported to it."""
    channels = sys.modules.get("nni.runtime.trial_command_channel")
    return channels is not None and channels._channel is not None


def _has_started_cuda() -> bool:
    """Return whether CUDA has started, as it has after `torch.cuda.is_available()` too."""
    if "torch.cuda" in sys.modules and sys.modules["torch.cuda"].is_initialized():
        return True
    try:
        driver = ctypes.CDLL("libcuda.so.1", os.RTLD_NOLOAD)
    except OSError:
        return False
    return bool(driver.cuDeviceGetCount(ctypes.byref(ctypes.c_int())) == 0)  # fails before cuInit


if __name__ == "__main__":
    Server(*sys.argv[1:]).serve()
