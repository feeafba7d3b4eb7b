"""Starts a trial's process from a Ray worker, so that it ends when the worker does."""

import os
import signal
import subprocess
from collections.abc import Iterator
from contextlib import ExitStack, chdir, closing, contextmanager, suppress
from pathlib import Path

from trialyard.core.files import STDERR, STDOUT
from trialyard.engine.backends.ray.uploads import CODE_FOLDER
from trialyard.engine.backends.warm.client import WARM_PYTHON, Forked, has_server
from trialyard.engine.backends.warm.rendezvous import ColdStart
from trialyard.engine.backends.warm.supervisor import open_pidfd

# Ray kills a worker without notice. This shell's input closes then, and it kills the trial's group.
_GUARDED = """exec 3<&0 </dev/null
( (trap '' INT TERM HUP QUIT USR1 USR2; read -r _ <&3; kill -KILL 0) >/dev/null 2>&1 & )
exec "$@" 3<&-"""


class InShell:
    """`trialyard-exec` in a process group of its own. It is used as `Forked` is."""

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


def start(
    command: list[str], environment: dict[str, str], folder: Path
) -> closing[Forked | InShell]:
    """A node's first trials start its warm server, which Ray would kill as a worker's own child."""
    with ExitStack() as starting:
        files = [starting.enter_context((folder / name).open("ab")) for name in (STDOUT, STDERR)]
        logs = [file.fileno() for file in files]
        starting.enter_context(_plain_signals())
        starting.enter_context(chdir(CODE_FOLDER))
        environment = environment | {"PWD": os.getcwd()}
        with suppress(ColdStart):  # `trialyard-exec` will say why
            if has_server(command, environment):
                forked = Forked(command, environment, logs)
                forked.start()
                return closing(forked)
        return closing(InShell(command, environment, logs))


@contextmanager
def _plain_signals() -> Iterator[None]:
    """A child inherits what is blocked or ignored, and Ray's processes do not want SIGINT."""
    if signal.getsignal(signal.SIGINT) == signal.SIG_IGN:
        signal.signal(signal.SIGINT, lambda *_: None)
    blocked = signal.pthread_sigmask(signal.SIG_SETMASK, ())
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, blocked)
