"""`trialyard-exec --ray`: hands its trial to the experiment's relay, and acts as its proxy."""

import os
import sys
from collections.abc import Callable
from pathlib import Path
from socket import socket

from trialyard.config.cluster import split_flags
from trialyard.core.layout import experiment_of
from trialyard.errors import TrialyardError
from trialyard.launch import wire
from trialyard.launch.rendezvous import ColdStart, connect_shared

RELAY = "trialyard.launch.cluster.relay"
ATTEMPTS = 3


def run_remotely(arguments: list[str], forward_signals: Callable[[socket], int | None]) -> int:
    """Returns the trial's exit code, or its signal's number negated."""
    try:
        return _hand_over(arguments, forward_signals)
    except (TrialyardError, ColdStart) as error:
        print(f"error: {error}", file=sys.stderr, flush=True)
        return getattr(error, "exit_code", 1)


def _hand_over(arguments: list[str], forward_signals: Callable[[socket], int | None]) -> int:
    cluster, _ = split_flags(arguments)
    # Outside an experiment, the relay serves this one run.
    manager = os.environ.get("TRIALYARD_MANAGER_PID") or str(os.getpid())
    log = os.devnull
    if (output := os.environ.get("NNI_OUTPUT_DIR")) and (experiment := experiment_of(Path(output))):
        log = str(experiment / "log" / "ray.log")
    request = {"arguments": arguments, "environment": dict(os.environ)}
    key = [cluster.address, os.getcwd()]
    for _ in range(ATTEMPTS):
        with connect_shared(manager, key, RELAY, [log, *arguments]) as relay:
            try:
                wire.send(relay, request, descriptors=[1, 2])
                wire.receive(relay)
            except (OSError, EOFError):
                continue  # that relay was on its way out; nothing has run yet
            if (code := forward_signals(relay)) is not None:
                return code
            break
    hint = "" if log == os.devnull else f"; {log} may say why"
    raise TrialyardError(f"lost the connection to the Ray cluster at {cluster.address}{hint}")
