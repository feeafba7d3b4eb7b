"""How a command ends on an error, on Ctrl-C, or when its output cannot be written."""

import contextlib
import io
import os
import signal
import sys
import threading
from collections.abc import Iterator
from importlib.util import find_spec
from typing import Any

from trialyard.core.errors import NO_ROOM, TrialyardError
from trialyard.core.text import printable


@contextlib.contextmanager
def without_tracebacks() -> Iterator[None]:
    """Turn each expected error of the block into one line on stderr and an exit code."""
    sys.stdout = sys.stdout or open(os.devnull, "w")  # noqa: SIM115 - None if it was closed
    if isinstance(sys.stdout, io.TextIOWrapper) and sys.stdout.errors == "strict":
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        try:
            with _reliable_interrupts():
                yield
        finally:
            _flush_output()
    except BrokenPipeError:  # as after `| head`
        sys.exit(1)
    except OSError as error:
        is_output = error.errno in NO_ROOM and not error.filename
        _fail(
            printable(f"cannot write the output: {error.strerror}" if is_output else str(error)), 1
        )
    except TrialyardError as error:
        _fail(str(error), error.exit_code)
    except ModuleNotFoundError as error:
        if find_spec("nni"):  # in a full install it is a fault, and its traceback helps
            raise
        _fail(_missing_package_message(error), 1)


def _missing_package_message(error: ModuleNotFoundError) -> str:
    problem = f"{(error.name or 'a package').partition('.')[0]} is not installed"
    if sys.argv[1:2] in (["predict"], ["evaluate"], ["serve"]):
        return f"{problem}; in the bundle's folder, run: pip install -r requirements.txt"
    return f"this command needs the full install ({problem}); run `pip install .` in a clone"


def _fail(message: str, code: int) -> None:
    with contextlib.suppress(OSError):
        print(f"error: {message}", file=sys.stderr)
    sys.exit(code)


def _flush_output() -> None:
    try:
        sys.stdout.flush()
    except OSError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # Python flushes it again
        raise


@contextlib.contextmanager
def _reliable_interrupts() -> Iterator[None]:
    """Make Ctrl-C always raise KeyboardInterrupt.

    During an import it may become any other error, or be printed and ignored in a finaliser.
    """
    is_main = threading.current_thread() is threading.main_thread()
    if not is_main or signal.getsignal(signal.SIGINT) is not signal.default_int_handler:
        yield
        return
    pressed, show_ignored = threading.Event(), sys.unraisablehook

    def interrupt(*_: object) -> None:
        pressed.set()
        raise KeyboardInterrupt

    def press_again(ignored: Any) -> None:
        if not isinstance(ignored.exc_value, KeyboardInterrupt):
            return show_ignored(ignored)
        timer = threading.Timer(0.01, os.kill, (os.getpid(), signal.SIGINT))
        timer.daemon = True
        timer.start()

    signal.signal(signal.SIGINT, interrupt)
    sys.unraisablehook = press_again
    try:
        yield
    except Exception as error:
        if pressed.is_set() and not isinstance(error, TrialyardError):
            raise KeyboardInterrupt from None
        raise
    finally:
        signal.signal(signal.SIGINT, signal.default_int_handler)
        sys.unraisablehook = show_ignored
