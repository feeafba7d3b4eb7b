"""Finds the warm server, or Ray's relay, for a plain `trialyard-exec` command.

The manager sends it each trial itself, since a shell and a Python cost more than a short trial. It
imports little, so that the server loads the trial's libraries while the manager loads its own.
"""

import contextlib
import os
import re
import shlex
import sys
from pathlib import Path
from typing import Any, NamedTuple

from trialyard.core.errors import TrialyardError
from trialyard.core.process import usable_cores
from trialyard.engine.backends.warm import client
from trialyard.engine.backends.warm.protocol import ColdStart

# A program with words that a shell reads alike each time: no variable, glob or second command.
_PLAIN = re.compile(r"""\s*([\w./-]+)((?: (?:[\w@%+=:,./ -]|'[^']*'|"[^"$`\\]*")*)?)\n*""")


class Server(NamedTuple):
    """A warm server or a relay, and the request that has it run a trial."""

    path: str  # of its socket
    request: dict[str, Any]
    if_lost: str | None  # what a trial's loss of its connection means, if not a kill


class Servers:
    """The servers of one search, one for each number of threads that it gives a trial."""

    def __init__(
        self, config: dict[str, Any], experiment: Path, environment: dict[str, str]
    ) -> None:
        """`config` is the search's, whose concurrency may change."""
        self._config, self._experiment, self._environment = config, experiment, environment
        self._cores = usable_cores()
        self._found: dict[str, Server | None] = {}  # by the number of threads
        self.command: str = config["trainingService"]["trialCommand"]
        self.folder: str = config["trainingService"]["trialCodeDirectory"]

    def environment(self) -> dict[str, str]:
        """Return the variables of a trial, which gets its share of the cores.

        At torch's default every trial takes every core, and they spin against each other.
        """
        threads = max(1, self._cores // self._config["trialConcurrency"])
        ours = {"TRIALYARD_MANAGER_PID": str(os.getpid()), "PWD": self.folder}
        return {"OMP_NUM_THREADS": str(threads), **self._environment, **ours}

    def find(self) -> Server | None:
        """Start the server if need be. Return None if the command needs a shell."""
        environment = self.environment()
        if (threads := environment["OMP_NUM_THREADS"]) not in self._found:
            self._found[threads] = None
            with contextlib.suppress(ColdStart, TrialyardError, OSError):  # a shell will say why
                self._found[threads] = self._start(environment)
        return self._found[threads]

    def _start(self, environment: dict[str, str]) -> Server | None:
        own = ("trialyard-exec", str(Path(sys.executable).with_name("trialyard-exec")))
        plain = _PLAIN.fullmatch(self.command)
        if not (plain and plain[1] in own and (arguments := shlex.split(plain[2]))):
            return None
        if_lost = None
        if client.is_remote(arguments):
            from trialyard.engine.backends.ray import proxy

            connection, request = proxy.dial(arguments, self._experiment, environment, self.folder)
            if_lost = proxy.loss_of_relay(arguments, self._experiment)
        else:
            connection, request = client.dial(arguments, environment, self.folder)
        with connection:
            return Server(connection.getpeername(), request, if_lost)
