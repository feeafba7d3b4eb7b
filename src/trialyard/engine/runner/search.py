"""Runs a search in the foreground: starts its manager, follows it, and ends all that it started.

A search that another process runs can be followed too, without changing it.
"""

import codecs
import contextlib
import http.client
import json
import os
import subprocess
import sys
import time
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any, Protocol, TextIO

import psutil
from nni.experiment import ExperimentConfig, RunMode, launcher, management
from nni.runtime.log import silence_stdout

from trialyard.core.errors import InputError, TrialyardError
from trialyard.core.files import DATABASE, holder
from trialyard.core.listener import LOOPBACK, PortInUse, to_print
from trialyard.core.process import on_stop_signal
from trialyard.core.status import SearchStatus
from trialyard.core.text import printable, say
from trialyard.engine.backends.ray.connection import check_capacity
from trialyard.engine.config import TRIALS
from trialyard.engine.config.cluster import Cluster, Slurm, on_cluster
from trialyard.engine.config.gpus import assign_gpus
from trialyard.engine.config.loading import load_config
from trialyard.engine.config.trials import NOT_FOR_SLURM
from trialyard.engine.nni_fixes.access import (
    SLOW_MACHINE_SECONDS,
    credentials,
    ui_address,
    with_token,
)
from trialyard.engine.runner import detached
from trialyard.engine.runner.dashboard import Dashboard
from trialyard.engine.runner.detached import leave_terminal, note_search_end
from trialyard.engine.runner.limits import as_settings, limits_for_resume
from trialyard.engine.runner.progress import Progress, showing
from trialyard.results.experiment import Experiment, open_experiment
from trialyard.results.folders import (
    is_searching,
    read_last_status,
    refuse_in_use,
    write_last_status,
)
from trialyard.results.inventory import State, state_of
from trialyard.results.records import TrialRecord, search_error
from trialyard.results.retention import clean_up_trials

DEFAULT_PORTS = range(8080, 8280)
STOP_SECONDS = 30
LINGER_SECONDS = 5
SERVERS = {"trialyard.engine.backends.warm.server", "trialyard.engine.backends.ray.relay"}


class ManagerProcess:
    """The manager's process, for the length of one search."""

    def __init__(self, config: ExperimentConfig, id_: str | None, resumes: bool = False) -> None:
        self._config, self._action = config.canonical_copy(), "resume" if resumes else "create"
        self.id: str = id_ or management.generate_experiment_id()
        self.folder = Path(self._config.experiment_working_directory, self.id)

    @contextlib.contextmanager
    def running(self, port: int | None) -> Iterator[None]:
        """Run the manager during the block, on `port` or else the first free default port."""
        silence_stdout()
        self._process = self._start(port)
        try:
            yield
        finally:
            self._stop()

    def _start(self, port: int | None) -> subprocess.Popen[bytes]:
        experiment = self._action, self.id, self._config
        for self.port in DEFAULT_PORTS if port is None else [port]:
            try:
                return launcher.start_experiment(
                    *experiment, self.port, False, RunMode.Detach, None, is_owner=True
                )
            except PortInUse:
                if port is not None:
                    raise
            except (OSError, RuntimeError) as error:
                raise TrialyardError(f"cannot start the search: {error}") from None
        raise InputError(f"no port from {DEFAULT_PORTS[0]} to {DEFAULT_PORTS[-1]} is free")

    @property
    def address(self) -> str:
        return with_token(ui_address(self.port, None))

    def link_to(self, dashboard: str) -> None:
        """Give NNI's page the address of our dashboard."""
        self._request("PUT", "/dashboard", dashboard.encode())

    def status(self) -> tuple[SearchStatus, list[str]]:
        """Return the search's status and the manager's errors."""
        if (code := self._process.poll()) is not None:
            return SearchStatus.DIED if code else SearchStatus.STOPPED, []
        if not (body := self._request("GET", "/api/v1/nni/check-status")):
            return SearchStatus.RUNNING, []  # it closes its port before it exits
        state = json.loads(body)
        return SearchStatus(state["status"]), state["errors"]

    def _request(self, method: str, path: str, body: bytes | None = None) -> bytes | None:
        """Return the body of the manager's answer, or None if it gives none.

        This uses `http.client`, since importing `requests` would hold up the first trial.
        """
        connection = http.client.HTTPConnection(LOOPBACK, self.port, SLOW_MACHINE_SECONDS)
        with (
            contextlib.closing(connection),
            contextlib.suppress(OSError, http.client.HTTPException),
        ):
            connection.request(method, path, body, credentials(self.port))
            answer = connection.getresponse()
            if answer.status >= http.HTTPStatus.BAD_REQUEST:
                raise TrialyardError(f"the manager answered {answer.status} {answer.reason}")
            return answer.read()
        return None

    def _stop(self) -> None:
        """Stop the search, and wait until its processes are gone."""
        helpers: list[psutil.Process] = []
        if self._process.poll() is None:
            helpers = psutil.Process(self._process.pid).children(recursive=True)
            self._process.terminate()  # it stops its trials and stores what they have reported
        try:
            self._process.wait(STOP_SECONDS)
        except subprocess.TimeoutExpired:
            self._process.kill()  # and its watchdog ends the rest
            self._process.wait()
        helpers += filter(self._serves_trials, psutil.process_iter())
        deadline = time.monotonic() + LINGER_SECONDS
        while any(map(_is_alive, helpers)) and time.monotonic() < deadline:
            time.sleep(0.02)

    def _serves_trials(self, process: psutil.Process) -> bool:
        """Return whether it is a server of this search, which may be no child of ours."""
        with contextlib.suppress(psutil.Error):
            words = process.cmdline()
            return not SERVERS.isdisjoint(words) and str(self._process.pid) in words
        return False


def _is_alive(process: psutil.Process) -> bool:
    with contextlib.suppress(psutil.Error):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False


POLL_SECONDS = 0.25


class Watch(Protocol):
    """The lines and checks that a command adds while its search is followed."""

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
    """A search was stopped by Ctrl-C, a signal or `nnictl stop`."""


class SearchFailed(SearchEnded):
    """A search's tuner, its manager or all its trials failed."""


def run_search(
    config: Path,
    *,
    port: int | None = None,
    deadline: float | None = None,
    overtime: float = 0,
    cluster: Cluster | Slurm | None = None,
    id_: str | None = None,
    watch: Watch | None = None,
    gpus: float | None = None,
) -> Experiment:
    """Run a config's search until it is done, or until `time.time()` reaches `deadline`.

    A late trial may take `overtime` seconds more, which the time left does not count.
    """
    settings, warnings = load_config(config)
    for warning in warnings:
        print(f"warning: {warning}", file=sys.stderr)
    if cluster:
        _move_to_cluster(settings, cluster)
    assign_gpus(settings, None if cluster else gpus)
    manager = ManagerProcess(settings, id_)
    return _run(manager, port, Progress(manager.folder, deadline), overtime, watch)


def check_cluster(cluster: Cluster | Slurm, concurrency: int) -> None:
    """Raise InputError unless the cluster can run a trial."""
    if isinstance(cluster, Cluster):
        return check_capacity(cluster, concurrency)
    from trialyard.engine.backends.slurm.commands import check_options  # it imports asyncio

    return check_options(cluster)


def _move_to_cluster(config: ExperimentConfig, cluster: Cluster | Slurm) -> None:
    """Rewrite an NNI config's command, which the experiment stores, so that a resume has it too."""
    service, flag = config.training_service, cluster.flags()[0]
    if getattr(service, "platform", None) != "local":
        raise InputError(f"{flag} needs `trainingService: {{platform: local}}`")
    if isinstance(cluster, Slurm) and (config.trial_gpu_number or service.gpu_indices):
        raise InputError(f"trialGpuNumber or gpuIndices {NOT_FOR_SLURM}")
    holder = config if config.trial_command else service
    holder.trial_command = on_cluster(holder.trial_command, cluster)
    check_cluster(cluster, config.trial_concurrency)


def resume_search(
    experiment: Experiment,
    changes: Mapping[str, Any],
    *,
    port: int | None = None,
    deadline: float | None = None,
    overtime: float = 0,
    watch: Watch | None = None,
) -> Experiment:
    """Go on with a search as `run_search` does, with `changes` to its limits, space or command."""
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
    if (most := changes.get(TRIALS)) and most < (count := len(experiment.trials)):
        say(f"note: {experiment.id} has {count:,} trials, so a limit of {most:,} allows no more.")
    if "trainingService" in changes:
        assign_gpus(settings, None)
    manager = ManagerProcess(settings, experiment.folder.name, resumes=True)
    return _run(manager, port, Progress(manager.folder, deadline, experiment), overtime, watch)


def _run(
    manager: ManagerProcess,
    port: int | None,
    progress: Progress,
    overtime: float,
    watch: Watch | None,
) -> Experiment:
    with _noting_signals() as signals, contextlib.redirect_stdout(_OptionalOutput(sys.stdout)):
        with contextlib.ExitStack() as afterwards, manager.running(port):
            print(f"Experiment {manager.id}. Web UI: {to_print(manager.address)}", flush=True)
            wait = _offer_dashboard(manager, afterwards)
            leave_terminal(manager.folder)
            status, errors = _follow(manager, progress, overtime, watch, signals, wait)
        note_search_end()
        clean_up_trials(manager.folder)  # the last trials have had none after them to do it
        experiment = open_experiment(manager.folder)
    resume = how_to_resume(experiment)
    if status in (SearchStatus.DONE, SearchStatus.ERROR):
        write_last_status(manager.folder, status)  # the manager does not know why we stopped it
    if status is SearchStatus.ERROR:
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


def _offer_dashboard(
    manager: ManagerProcess, afterwards: contextlib.ExitStack
) -> Callable[[float], None]:
    """Open the dashboard's port, and return the function to sleep with.

    The dashboard outlasts the manager, so that it can show the search's end.
    """
    try:
        dashboard = afterwards.enter_context(Dashboard(manager.folder))
    except InputError as error:
        print(f"warning: this search has no dashboard, since {error}", file=sys.stderr)
        return time.sleep
    print(f"Dashboard: {to_print(dashboard.address)}", flush=True)
    manager.link_to(dashboard.address)
    return dashboard.wait


def _follow(
    manager: ManagerProcess,
    progress: Progress,
    overtime: float,
    watch: Watch | None,
    signals: list[int],
    wait: Callable[[float], None],
) -> tuple[SearchStatus, list[str]]:
    """Show the search until it ends, and return how it ended and the manager's errors."""
    with showing(progress, watch.lines_on if watch else lambda _: []) as refresh:
        while not signals:
            status, errors = manager.status()
            refresh()
            if status is not SearchStatus.RUNNING:
                return status, errors
            if reason := watch and watch.why_give_up(progress):
                return SearchStatus.ERROR, [reason]
            is_late = progress.deadline is not None and time.time() >= progress.deadline + overtime
            if is_late and not progress.has_queued_trial:  # which was promised its turn
                return SearchStatus.DONE, []
            wait(POLL_SECONDS)
    return SearchStatus.STOPPED, []


class _OptionalOutput:
    """Wraps an output so that its loss, as when a terminal closes, does not end the search."""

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
    """Collect stop signals in a list, so that none can cut a start or a stop in half."""
    noted: list[int] = []
    with on_stop_signal(noted.append):
        yield noted


def raised_limits(
    experiment: Experiment, more: int | None, seconds: float | None
) -> dict[str, Any]:
    """Return the changes to a config that give a stopped search more trials or more time."""
    return as_settings(limits_for_resume(experiment, more, seconds)[0])


def follow_search(experiment: Experiment) -> None:
    """Show the progress of a search that another process runs, until it has ended."""
    folder = experiment.folder
    if not _is_unfinished(folder):
        return
    progress = Progress(folder, None, experiment) if (folder / DATABASE).exists() else None
    summary = progress.summary() if progress else experiment.status_counts()
    print(f"Following {experiment.id}: {summary}. Ctrl-C leaves it running.", flush=True)
    if not progress:  # an architecture search that runs in its script
        while _is_unfinished(folder):
            time.sleep(POLL_SECONDS)
        return
    with showing(progress, lambda _: []) as refresh:
        while _is_unfinished(folder):
            refresh()
            time.sleep(POLL_SECONDS)
        refresh()


def _is_unfinished(folder: Path) -> bool:
    """Return whether the search is unfinished. A manager from `nnictl` stays up after its end."""
    is_unfinished = read_last_status(folder) in (None, SearchStatus.RUNNING)
    return is_unfinished and (holder(folder) is not None or is_searching(folder))


def follow_command(folder: Path) -> int | None:
    """Print what a detached command says after its search, and return its exit code.

    Return None if the search was not detached, or its command was killed.
    """
    offset, decoder = None, codecs.getincrementaldecoder("utf-8")(errors="replace")
    while True:
        is_running, record = detached.is_running(folder), detached.Record.read(folder)
        if record and record.search_ended_at is not None:
            with (folder / detached.LOG).open("rb") as log:
                log.seek(record.search_ended_at if offset is None else offset)
                print(decoder.decode(log.read()), end="", flush=True)
                offset = log.tell()
        if not (record and is_running):
            return record.exit_code if record and offset is not None else None
        time.sleep(POLL_SECONDS)


def outcome_of(folder: Path) -> Experiment:
    """Return the experiment if its search is done, or raise as a search in the foreground does."""
    experiment = open_experiment(folder)
    state, record = state_of(experiment, is_live=False), detached.Record.read(folder)
    if state is State.FAILED:
        cause = search_error(folder) or experiment.why_no_best() or "the search has failed"
        raise SearchFailed(f"{cause}\nThe logs are in {folder}", experiment)
    if record:
        problem = f"the command was cut off; its output is in {folder / detached.LOG}"
        advice = "" if state is State.DONE else f"\n{how_to_resume(experiment)}"
        raise SearchFailed(problem + advice, experiment)
    if state is not State.DONE:
        raise SearchInterrupted(f"Stopped. {how_to_resume(experiment)}", experiment)
    return experiment
