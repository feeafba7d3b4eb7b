"""Runs a search in the foreground, and ends everything that it started."""

import contextlib
import os
import sys
import time
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any, Protocol, TextIO

from nni.experiment import ExperimentConfig

from trialyard.core.errors import InputError, TrialyardError
from trialyard.core.listener import to_print
from trialyard.core.process import on_stop_signal
from trialyard.core.status import SearchStatus
from trialyard.core.text import printable
from trialyard.engine.backends.ray.preflight import move_to_cluster
from trialyard.engine.config.cluster import Cluster
from trialyard.engine.config.experiment import load_config
from trialyard.engine.runner.dashboard import Dashboard
from trialyard.engine.runner.detached import leave_terminal, note_search_end
from trialyard.engine.runner.manager import Manager
from trialyard.engine.runner.progress import Progress, showing
from trialyard.results.activity import refuse_in_use
from trialyard.results.experiment import Experiment, open_experiment
from trialyard.results.last_status import write_last_status
from trialyard.results.records import TrialRecord
from trialyard.results.retention import tidy

POLL_SECONDS = 0.25


class Watch(Protocol):
    """What a command adds to the following of its search."""

    def lines_on(self, trial: TrialRecord) -> list[str]:
        """Return what to show below a trial that has ended."""

    def why_give_up(self, progress: Progress) -> str | None:
        """Return why the trials so far show that it is no use going on."""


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
    id_: str | None = None,
    watch: Watch | None = None,
) -> Experiment:
    """Show the search's progress until it is done, or until `time.time()` reaches `deadline`.

    A late trial may take `overtime` seconds more, which the time left does not count.
    """
    settings, warnings = load_config(config)
    for warning in warnings:
        print(f"warning: {warning}", file=sys.stderr)
    if cluster:
        move_to_cluster(settings, cluster)
    manager = Manager(settings, id_)
    return _run(manager, port, Progress(manager.folder, deadline), overtime, watch)


def resume_search(
    experiment: Experiment,
    changes: Mapping[str, Any],
    *,
    port: int | None = None,
    deadline: float | None = None,
    overtime: float = 0,
    watch: Watch | None = None,
) -> Experiment:
    """As `run_search`. `changes` are to its limits, its space or its trials' command."""
    refuse_in_use(experiment.folder)
    if experiment.config.get("experimentType") == "nas":
        raise InputError(f"{experiment.id} is an architecture search; resume it from its script")
    stored = experiment.config | {"experimentWorkingDirectory": str(experiment.folder.parent)}
    if isinstance(service := stored.get("trainingService"), dict):  # it repeats some settings
        stored["trainingService"] = {key: x for key, x in service.items() if key not in changes}
    try:
        settings = ExperimentConfig(**stored | dict(changes)).canonical_copy()
    except (ValueError, TypeError, AttributeError) as error:
        raise InputError(f"cannot resume {experiment.id}: {error}") from None
    manager = Manager(settings, experiment.folder.name, resumes=True)
    return _run(manager, port, Progress(manager.folder, deadline, experiment), overtime, watch)


def _run(
    manager: Manager, port: int | None, progress: Progress, overtime: float, watch: Watch | None
) -> Experiment:
    with _noting_signals() as signals, contextlib.redirect_stdout(_Expendable(sys.stdout)):
        with contextlib.ExitStack() as afterwards, manager.running(port):
            print(f"Experiment {manager.id}. Web UI: {to_print(manager.address)}", flush=True)
            wait = _offer_dashboard(manager, afterwards)
            leave_terminal(manager.folder)
            status, errors = _follow(manager, progress, overtime, watch, signals, wait)
        note_search_end()
        tidy(manager.folder)  # the last trials have had none after them to do it
        experiment = open_experiment(manager.folder)
    resume = how_to_resume(experiment)
    if status is SearchStatus.ERROR:
        write_last_status(manager.folder, status)  # the manager does not know if we gave up
        cause = "\n".join(map(printable, "\n".join(errors).splitlines()))
        raise SearchFailed(f"{cause}\nThe logs are in {manager.folder}", experiment)
    if status is SearchStatus.DIED and not signals:
        raise SearchFailed(f"NNI's manager died. {resume}", experiment)
    if status is not SearchStatus.DONE:
        raise SearchInterrupted(
            f"Stopped. {resume}", experiment, 128 + signals[0] if signals else 1
        )
    return experiment


def how_to_resume(experiment: Experiment) -> str:
    return f"Resume the search with:\n  trialyard resume {experiment.id}"


def _offer_dashboard(manager: Manager, afterwards: contextlib.ExitStack) -> Callable[[float], None]:
    """Returns the function to sleep with. The dashboard outlasts the manager, to show its end."""
    try:
        dashboard = afterwards.enter_context(Dashboard(manager.folder))
    except InputError as error:
        print(f"warning: this search has no dashboard, since {error}", file=sys.stderr)
        return time.sleep
    print(f"Dashboard: {to_print(dashboard.address)}", flush=True)
    manager.link_to(dashboard.address)
    return dashboard.wait


def _follow(
    manager: Manager,
    progress: Progress,
    overtime: float,
    watch: Watch | None,
    signals: list[int],
    wait: Callable[[float], None],
) -> tuple[SearchStatus, list[str]]:
    """Returns how the search ended, and the manager's errors."""
    with showing(progress, watch.lines_on if watch else lambda _: []) as refresh:
        while not signals:
            status, errors = manager.status()
            refresh()
            if status is not SearchStatus.RUNNING:
                return status, errors
            if reason := watch and watch.why_give_up(progress):
                return SearchStatus.ERROR, [reason]
            if progress.deadline is not None and time.time() >= progress.deadline + overtime:
                return SearchStatus.DONE, []
            wait(POLL_SECONDS)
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
    with on_stop_signal(noted.append):
        yield noted
