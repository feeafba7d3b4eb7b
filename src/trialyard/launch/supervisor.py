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

from trialyard.launch import wire
from trialyard.launch.forked_trial import ForkContext, run_trial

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


def supervise(
    client: socket.socket,
    request: dict,
    streams: list[int],
    context: ForkContext,
    private: list[socket.socket],
) -> bool:
    """Returns whether the client may send another trial. `private` is kept from the trial."""
    os.setpgid(0, 0)
    # Python drops an interrupt that comes as it sets up a fork. The trial unblocks it.
    signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT])
    trial = os.fork()
    if trial == 0:
        os.setpgid(0, 0)
        _libc.prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
        for connection in (client, *private):
            connection.close()
        run_trial(request["arguments"], request["environment"], streams, context)
    with contextlib.suppress(OSError):
        os.setpgid(trial, trial)  # from both sides, so that no signal comes too early
    for stream in streams:
        os.close(stream)

    ended = open_pidfd(trial)
    while ended not in select.select([ended, client.fileno()], [], [])[0]:
        try:
            number = client.recv(1)[0]
        except (OSError, IndexError):  # the client was killed
            _signal_group(trial, signal.SIGKILL)
            break
        _signal_group(trial, number)
    os.close(ended)

    code = os.waitstatus_to_exitcode(os.waitpid(trial, 0)[1])
    any_left = _signal_group(trial, signal.SIGTERM)
    with contextlib.suppress(OSError):
        wire.send(client, {"exit": code, "reusable": not any_left})
    if not any_left:
        return True
    deadline = time.monotonic() + GRACE_SECONDS
    while any_left and time.monotonic() < deadline:
        time.sleep(0.05)
        any_left = _signal_group(trial, 0)
    if any_left:
        _signal_group(trial, signal.SIGKILL)
    return False


def _signal_group(group: int, number: int) -> bool:
    try:
        os.killpg(group, number)
    except OSError:
        return False
    return True
