"""Runs commands and scripts in this process, which spares each of them the import of torch."""

import contextlib
import functools
import io
import runpy
import signal
import sys
from importlib.metadata import entry_points
from unittest import mock

from harness import ROOT


def run_trialyard(*arguments):
    return _output(
        entry_points(group="console_scripts")["trialyard"].load(), "trialyard", arguments
    )


def run_script(path, *arguments):
    main = functools.partial(runpy.run_path, str(ROOT / path), run_name="__main__")
    return _output(main, path, arguments)


def run_module(name, *arguments):
    return _output(functools.partial(runpy.run_module, name, run_name="__main__"), name, arguments)


def _output(main, name, arguments):
    stdout = io.TextIOWrapper(io.BytesIO(), encoding="utf-8", write_through=True)
    on_broken_pipe = signal.getsignal(signal.SIGPIPE)
    argv = mock.patch.object(sys, "argv", [name, *map(str, arguments)])
    with argv, contextlib.redirect_stdout(stdout):
        try:
            main()
        except SystemExit as ending:
            if ending.code:
                raise AssertionError(f"{name} {arguments} exited with {ending.code}") from None
        finally:
            signal.signal(signal.SIGPIPE, on_broken_pipe)  # `predict` changes it
    return stdout.buffer.getvalue().decode()
