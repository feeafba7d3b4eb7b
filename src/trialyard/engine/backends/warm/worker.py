"""Lets a forked trial stay as a worker, which its supervisor then hands the next trial.

The script asks for each further trial. So one that crashes, fails or is interrupted simply ends as
any trial does, and the supervisor forks a new one.
"""

import ctypes
import os
import signal
import socket
import sys
import threading

from trialyard.engine.backends.warm import wire
from trialyard.engine.nni_fixes.reporting import adopt_trial

FLAG = "--reuse-workers"  # among a script's arguments, it says that the script may ask
DONE = b"\0"  # the trial has succeeded, and its process awaits another

_PR_SET_CHILD_SUBREAPER = 36
_libc = ctypes.CDLL(None)


def take_streams(streams: list[int]) -> None:
    """Make them this process's own. They end with stdout and stderr."""
    for number, stream in enumerate(streams, 3 - len(streams)):  # else stdin stays /dev/null
        os.dup2(stream, number)
        os.close(stream)


def change_environment(present: dict[str, str], wanted: dict[str, str]) -> None:
    """Set only what differs: each change searches the whole environment."""
    for name in present.keys() - wanted.keys():
        os.environ.pop(name, None)
    os.environ.update(wanted.items() - present.items())


class _Worker:
    def __init__(self, supervisor: socket.socket, environment: dict[str, str]) -> None:
        self._supervisor, self._environment = supervisor, environment
        self._pid, self._folder = os.getpid(), os.getcwd()
        _libc.prctl(_PR_SET_CHILD_SUBREAPER, 1)  # so that no process of a trial escapes the count

    def take_next(self) -> bool:
        if os.getpid() != self._pid or _has_company():
            return False
        for stream in (sys.stdout, sys.stderr, sys.__stdout__, sys.__stderr__):
            if stream and not getattr(stream, "closed", False):
                stream.flush()
        _libc.fflush(None)
        signal.signal(signal.SIGINT, signal.default_int_handler)
        try:
            self._supervisor.send(DONE)
            environment, streams = wire.receive(self._supervisor)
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
    """End this trial as a success, and become the next. Returns False if the script must exit."""
    return _worker is not None and _worker.take_next()


def _has_company() -> bool:
    """Whether a process or a thread is still at work, and might write among another's files."""
    if not all(one.daemon or one is threading.main_thread() for one in threading.enumerate()):
        return True
    try:
        os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT)
    except ChildProcessError:
        return False
    return True
