"""Runs a search in the foreground, and ends everything that it started."""

import contextlib
import os
import signal
import sys
import threading
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any, TextIO

from trialyard.config.cluster import Cluster
from trialyard.config.experiment import load_config
from trialyard.core.status import SearchStatus
from trialyard.errors import TrialyardError
from trialyard.launch.cluster.preflight import move_to_cluster
from trialyard.results.experiment import Experiment, open_experiment
from trialyard.runner.manager import Manager
from trialyard.runner.progress import Progress, showing
from trialyard.text import printable

POLL_SECONDS = 0.25


class SearchEnded(TrialyardError):
    """A search ended before its time. `experiment` holds its results so far."""

    def __init__(self, message: str, experiment: Experiment, exit_code: int = 1) -> None:
        super().__init__(message)
        self.experiment, self.exit_code = experiment, exit_code


class SearchInterrupted(SearchEnded):
    """By Ctrl-C, a signal or `nnictl stop`."""


class SearchFailed(SearchEnded):
    """Its tuner, its manager or all its trials failed."""


def run_search(
    config: Path,
    *,
    port: int | None = None,
    deadline: float | None = None,
    overtime: float = 0,
    cluster: Cluster | None = None,
) -> Experiment:
    """Show the search's progress until it is done, or until `time.time()` reaches `deadline`.

    A late trial may take `overtime` seconds more, which the time left does not count.
    """
    settings, warnings = load_config(config)
    for warning in warnings:
        print(f"warning: {warning}", file=sys.stderr)
    if cluster:
        move_to_cluster(settings, cluster)
    with _noting_signals() as signals, contextlib.redirect_stdout(_Expendable(sys.stdout)):
        with contextlib.closing(Manager(settings, port)) as manager:
            status, errors = _follow(manager, deadline, overtime, signals)
        experiment = open_experiment(manager.folder)
    resume = f"nnictl resume {experiment.id} --port {manager.port} --foreground"
    if status is SearchStatus.ERROR:
        cause = "\n".join(map(printable, "\n".join(errors).splitlines()))
        raise SearchFailed(f"{cause}\nThe logs are in {manager.folder}", experiment)
    if status is SearchStatus.DIED and not signals:
        raise SearchFailed(f"NNI's manager died. Resume the search with:\n  {resume}", experiment)
    if status is not SearchStatus.DONE:
        message = f"Stopped. Resume the search with:\n  {resume}"
        raise SearchInterrupted(message, experiment, 128 + signals[0] if signals else 1)
    return experiment


def _follow(
    manager: Manager, deadline: float | None, overtime: float, signals: list[int]
) -> tuple[SearchStatus, list[str]]:
    """Returns how the search ended, and the manager's errors."""
    print(f"Experiment {manager.id}. Web UI: {manager.address}", flush=True)
    progress = Progress(manager.folder, deadline)
    with showing(progress) as refresh:
        while not signals:
            status, errors = manager.status()
            refresh()
            if status is not SearchStatus.RUNNING:
                return status, errors
            if deadline is not None and time.time() >= deadline + overtime:
                return SearchStatus.DONE, []
            time.sleep(POLL_SECONDS)
    return SearchStatus.STOPPED, []


class _Expendable:
    """An output whose loss, as when its terminal or pipe closes, does not end the search."""

    def __init__(self, stream: TextIO) -> None:
        self._stream = stream

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)

    def write(self, text: str) -> int:
        try:
            self._stream.write(text)
            self._stream.flush()
        except OSError:
            with open(os.devnull, "wb") as nowhere:
                os.dup2(nowhere.fileno(), self._stream.fileno())
        return len(text)


@contextlib.contextmanager
def _noting_signals() -> Iterator[list[int]]:
    """Signals are only noted, so that none can cut a start or a stop in half."""
    noted: list[int] = []
    numbers = [signal.SIGINT, signal.SIGTERM]
    if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # as it is under nohup
        numbers.append(signal.SIGHUP)
    with contextlib.ExitStack() as restore:
        if threading.current_thread() is threading.main_thread():
            for number in numbers:
                before = signal.signal(number, lambda number, _: noted.append(number))
                restore.callback(signal.signal, number, before)
        yield noted
