"""NNI's manager, for the length of one search."""

import contextlib
import http.client
import json
import subprocess
import time
from collections.abc import Iterator
from pathlib import Path

import psutil
from nni.experiment import ExperimentConfig, RunMode, launcher, management
from nni.runtime.log import silence_stdout

from trialyard.core.errors import InputError, TrialyardError
from trialyard.core.listener import LOOPBACK, PortInUse
from trialyard.core.status import SearchStatus
from trialyard.engine.nni_fixes.access import (
    SLOW_MACHINE_SECONDS,
    credentials,
    ui_address,
    with_token,
)

DEFAULT_PORTS = range(8080, 8280)
STOP_SECONDS = 30
LINGER_SECONDS = 5
SERVERS = {"trialyard.engine.backends.warm.server", "trialyard.engine.backends.ray.relay"}


class Manager:
    def __init__(self, config: ExperimentConfig, id_: str | None, resumes: bool = False) -> None:
        self._config, self._action = config.canonical_copy(), "resume" if resumes else "create"
        self.id: str = id_ or management.generate_experiment_id()
        self.folder = Path(self._config.experiment_working_directory, self.id)

    @contextlib.contextmanager
    def running(self, port: int | None) -> Iterator[None]:
        """On `port`, or else on the first default port that is free."""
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
        self._ask("PUT", "/dashboard", dashboard.encode())

    def status(self) -> tuple[SearchStatus, list[str]]:
        """With the manager's errors."""
        if (code := self._process.poll()) is not None:
            return SearchStatus.DIED if code else SearchStatus.STOPPED, []
        if not (body := self._ask("GET", "/api/v1/nni/check-status")):
            return SearchStatus.RUNNING, []  # it closes its port before it exits
        state = json.loads(body)
        return SearchStatus(state["status"]), state["errors"]

    def _ask(self, method: str, path: str, body: bytes | None = None) -> bytes | None:
        """Return None if it does not answer. Importing `requests` would hold up the first trial."""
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
        patience = time.monotonic() + LINGER_SECONDS
        while any(map(_is_alive, helpers)) and time.monotonic() < patience:
            time.sleep(0.02)

    def _serves_trials(self, process: psutil.Process) -> bool:
        """A server may be no child of the manager, but ends by itself once that is gone."""
        with contextlib.suppress(psutil.Error):
            words = process.cmdline()
            return not SERVERS.isdisjoint(words) and str(self._process.pid) in words
        return False


def _is_alive(process: psutil.Process) -> bool:
    with contextlib.suppress(psutil.Error):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False
