"""One forked trial's parent: ends the trial with its client, and the client with the trial.

Each running trial has its own, so trials lose nothing when the server dies.
"""

import contextlib
import ctypes
import os
import select
import signal
import socket
import time

from trialyard.engine.backends.warm import wire, worker
from trialyard.engine.backends.warm.forked_trial import ForkContext, run_trial

GRACE_SECONDS = 5
_PR_SET_PDEATHSIG = 1
_SYS_PIDFD_OPEN = 434
_libc = ctypes.CDLL(None, use_errno=True)


def open_pidfd(pid: int) -> int:
    """A descriptor that turns readable when the process ends. Some Pythons lack os.pidfd_open."""
    descriptor = int(_libc.syscall(_SYS_PIDFD_OPEN, pid, 0))
    if descriptor < 0:
        raise OSError(ctypes.get_errno(), "pidfd_open failed")
    return descriptor


class Supervisor:
    def __init__(
        self, client: socket.socket, context: ForkContext, private: list[socket.socket]
    ) -> None:
        """`private` is kept from the trials."""
        os.setpgid(0, 0)
        # Python drops an interrupt that comes as it sets up a fork. The trial unblocks it.
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT])
        self._client, self._context, self._private = client, context, private
        self._child = self._ended = 0  # its id, and a descriptor that turns readable as it ends
        self._link: socket.socket | None = None  # to a child that may stay as a worker

    def has_worker(self) -> bool:
        """Whether a child awaits the next trial. It may have been killed meanwhile."""
        if self._child and select.select([self._ended], [], [], 0)[0]:
            self.dismiss()
        return bool(self._child)

    def run(self, request: dict, streams: list[int]) -> bool:
        """Run a trial to its end. Returns whether the client may send another."""
        if self.has_worker() and self._link:
            with contextlib.suppress(OSError):  # the wait below finds it dead
                wire.send(self._link, request["environment"], streams)
        else:
            self._fork(request, streams)
        for stream in streams:
            os.close(stream)

        group = self._child
        code, any_left = (0, False) if self._stays() else self._reap()
        with contextlib.suppress(OSError):
            wire.send(self._client, {"exit": code, "reusable": not any_left})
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
        may_stay = worker.FLAG in request["arguments"]
        self._link, theirs = socket.socketpair() if may_stay else (None, None)
        self._child = os.fork()
        if self._child == 0:
            os.setpgid(0, 0)
            _libc.prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
            for connection in filter(None, (self._client, self._link, *self._private)):
                connection.close()
            if theirs:
                worker.become_worker(theirs, request["environment"])
            run_trial(request["arguments"], request["environment"], streams, self._context)
        if theirs:
            theirs.close()
        with contextlib.suppress(OSError):
            os.setpgid(self._child, self._child)  # from both sides, so no signal comes too early
        self._ended = open_pidfd(self._child)

    def _stays(self) -> bool:
        """Pass on signals until the trial is over. Returns whether its process stays."""
        watched: list = [self._ended, self._client, *filter(None, [self._link])]
        while self._ended not in (ready := select.select(watched, [], [])[0]):
            if self._link and self._link in ready:
                if _next_byte(self._link) == worker.DONE:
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
    deadline = time.monotonic() + GRACE_SECONDS
    while time.monotonic() < deadline:
        time.sleep(0.05)
        if not _signal_group(group, 0):
            return
    _signal_group(group, signal.SIGKILL)


def _signal_group(group: int, number: int) -> bool:
    try:
        os.killpg(group, number)
    except OSError:
        return False
    return True
