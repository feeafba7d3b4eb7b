"""The signals by which a user, a terminal or a system asks a command to stop."""

import contextlib
import signal
import sys
import threading
from collections.abc import Callable, Iterator

from trialyard.core.errors import TrialyardError


@contextlib.contextmanager
def on_stop_signal(handle: Callable[[int], object]) -> Iterator[None]:
    """Call `handle` with the number of each SIGINT, SIGTERM and SIGHUP."""
    numbers = [signal.SIGINT, signal.SIGTERM]
    if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # as it is under nohup
        numbers.append(signal.SIGHUP)
    with contextlib.ExitStack() as restore:
        if threading.current_thread() is threading.main_thread():
            for number in numbers:
                before = signal.signal(number, lambda number, _: handle(number))
                restore.callback(signal.signal, number, before)
        yield


class _Stop(BaseException):
    """Not a KeyboardInterrupt, which scikit-learn's network would swallow."""


@contextlib.contextmanager
def interruptible(outcome: Callable[[], str]) -> Iterator[None]:
    """A stop signal unwinds the work, and becomes an error that tells its `outcome`."""

    def stop(number: int) -> None:
        if not isinstance(sys.exception(), _Stop):  # a second signal lets the cleaning up finish
            raise _Stop(number)

    with on_stop_signal(stop):
        try:
            yield
        except _Stop as stopped:
            [number] = stopped.args
            error = TrialyardError(f"stopped by {signal.Signals(number).name}; {outcome()}")
            error.exit_code = 128 + number
            raise error from None
