"""Carries out `trialyard-exec --ray`: hands the trial to the relay, and acts as its proxy."""

import os
import sys
from collections.abc import Callable
from pathlib import Path
from socket import socket

from trialyard.core.errors import TrialyardError
from trialyard.core.files import experiment_of
from trialyard.engine.backends.warm import protocol
from trialyard.engine.backends.warm.protocol import ColdStart, connect_shared
from trialyard.engine.config.cluster import split_flags

RELAY = "trialyard.engine.backends.ray.relay"
LOG = "log/ray.log"  # in the experiment's folder
ATTEMPTS = 3


def run_remotely(arguments: list[str], forward_signals: Callable[[socket], int | None]) -> int:
    """Run a trial on the cluster, and return its exit code, or its signal's number negated."""
    try:
        return _hand_over(arguments, forward_signals)
    except (TrialyardError, ColdStart) as error:
        print(f"error: {error}", file=sys.stderr, flush=True)
        return getattr(error, "exit_code", 1)


def dial(
    arguments: list[str], experiment: Path | None, environment: dict[str, str], folder: str
) -> tuple[socket, dict]:
    """Return a connection to the relay, and the request that runs the trial."""
    # Outside an experiment, the relay serves this one run.
    manager = environment.get("TRIALYARD_MANAGER_PID") or str(os.getpid())
    key = [split_flags(arguments)[0].address, os.path.realpath(folder)]
    log = str(experiment / LOG) if experiment else os.devnull
    relay = connect_shared(manager, key, RELAY, [log, *arguments], environment, folder)
    return relay, {"arguments": arguments, "environment": environment}


def loss_of_relay(arguments: list[str], experiment: Path | None) -> str:
    hint = f"; {experiment / LOG} may say why" if experiment else ""
    return f"lost the connection to the Ray cluster at {split_flags(arguments)[0].address}{hint}"


def _hand_over(arguments: list[str], forward_signals: Callable[[socket], int | None]) -> int:
    output = os.environ.get("NNI_OUTPUT_DIR")
    experiment = experiment_of(Path(output)) if output else None
    for _ in range(ATTEMPTS):
        relay, request = dial(arguments, experiment, dict(os.environ), os.curdir)
        with relay:
            try:
                protocol.send(relay, request, descriptors=[1, 2])
                protocol.receive(relay)
            except (OSError, EOFError):
                continue  # that relay was on its way out; nothing has run yet
            if (code := forward_signals(relay)) is not None:
                return code
            break
    raise TrialyardError(loss_of_relay(arguments, experiment))
