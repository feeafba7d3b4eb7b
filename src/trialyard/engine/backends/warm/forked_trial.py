"""Runs a script in a forked process as a newly started `python` would, from start to exit."""

import atexit
import builtins
import contextlib
import ctypes
import gc
import io
import os
import runpy
import signal
import socket
import sys
import threading
from dataclasses import dataclass, field
from importlib.machinery import SourceFileLoader
from itertools import islice
from types import ModuleType
from typing import NoReturn

from trialyard.engine.backends.warm.imports import is_installed
from trialyard.engine.backends.warm.worker import change_environment, take_streams
from trialyard.engine.nni_fixes.reporting import adopt_trial, report_if_io_error

FOLDER_VARIABLE = "TRIALYARD_WORKING_COPY"  # a copy of the server's folder, for one trial to run in

_flush_c_streams = ctypes.CDLL(None).fflush


@dataclass
class ForkContext:
    """What each trial takes over from the server."""

    target: list[str]  # a script's path, or `-m` and a module
    import_sender: socket.socket | None  # where to name the libraries that the server lacked
    variables: dict[str, str] = field(default_factory=dict)  # set by libraries as they loaded


def run_trial(
    arguments: list[str], environment: dict[str, str], streams: list[int], context: ForkContext
) -> NoReturn:
    take_streams(streams)
    if os.isatty(1) and isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(line_buffering=True)
    change_environment(dict(os.environ), environment | context.variables)
    target = context.target
    if folder := os.environ.pop(FOLDER_VARIABLE, None):
        target = _move_to(folder, target)
    sys.argv[:] = [target[-1], *arguments]
    sys.orig_argv[:] = [sys.executable, *context.target, *arguments]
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


def _move_to(copy: str, target: list[str]) -> list[str]:
    """Run in a copy of the working folder, and find the script and its modules there."""
    original = os.getcwd()

    def moved(path: str) -> str:
        is_inside = f"{path}/".startswith(f"{original}/") and not is_installed(f"{path}/")
        return copy + path.removeprefix(original) if is_inside else path

    sys.path[:] = map(moved, sys.path)
    os.chdir(copy)
    return list(map(moved, target))


def _run(target: list[str], main: ModuleType) -> int:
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
    """Python's `random` reseeds itself after a fork; these do not."""
    if numpy_random := sys.modules.get("numpy.random"):
        numpy_random.seed()
    if torch := sys.modules.get("torch"):
        torch.default_generator.seed()


def _libraries(modules: dict[str, ModuleType]) -> list[str]:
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
    _flush_c_streams(None)
    if code < 0:
        signal.signal(-code, signal.SIG_DFL)
        os.kill(os.getpid(), -code)
    os._exit(code)
