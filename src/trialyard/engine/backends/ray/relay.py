"""Runs the relay: one process per experiment, beside the manager, which is connected to Ray."""

import contextlib
import logging
import os
import shutil
import signal
import socket
import sys
import tempfile
import threading
import time
import uuid
from collections.abc import Callable, Mapping
from concurrent.futures import Future
from pathlib import Path
from typing import Any, BinaryIO, NoReturn

import psutil

from trialyard.core.errors import TrialyardError
from trialyard.core.objective import DIRECTION_VARIABLE, SCORE_VARIABLE
from trialyard.engine.backends.ray.connection import no_suitable_node, translate_error
from trialyard.engine.backends.ray.node import TrialSpec, trialyard_version
from trialyard.engine.backends.ray.receiver import Receiver
from trialyard.engine.backends.ray.session import Attempt, Session
from trialyard.engine.backends.warm import protocol
from trialyard.engine.config.cluster import Cluster, split_flags

NODE_TIMEOUT_SECONDS = 600  # for a new node, once the last that suits the trial has died
CAPACITY_POLL_SECONDS = 2

_SEARCH_VARIABLES = (
    *("NNI_EXP_ID", "NNI_PLATFORM", "NNI_TRIAL_JOB_ID", "NNI_TRIAL_SEQ_ID"),
    *("TRIALYARD_CUSTOM_TUNER", DIRECTION_VARIABLE, SCORE_VARIABLE, "TRIALYARD_PARAMETERS"),
    *("TRIALYARD_TUNE_DEADLINE", "TRIALYARD_PRECISION", "GOMP_SPINCOUNT"),
)
_MACHINE_VARIABLES = (
    *("NNI_", "RAY_", "TRIALYARD_MANAGER_PID", "OMP_NUM_THREADS", "CUDA_VISIBLE_DEVICES"),
    *("PWD", "OLDPWD", "SHLVL", "_", "VIRTUAL_ENV", "CONDA_"),
)


class _NodeLost(Exception):
    pass


class RemoteTrial:
    """Gives one trial to Ray, and tells the manager if its node dies."""

    def __init__(
        self,
        session: Session,
        request: dict,
        manager_environment: Mapping[str, str],
        stdout: BinaryIO,
        stderr: BinaryIO,
    ) -> None:
        self.session, self.arguments = session, request["arguments"]
        environment = request["environment"]
        self.variables = {
            name: value
            for name, value in environment.items() - manager_environment.items()
            if not name.startswith(_MACHINE_VARIABLES)
        } | {name: environment[name] for name in _SEARCH_VARIABLES if name in environment}
        output = environment.get("NNI_OUTPUT_DIR")
        channel = environment.get("NNI_TRIAL_COMMAND_CHANNEL")
        self.receiver = Receiver(Path(output) if output else None, channel, stdout, stderr)
        self.attempt: Attempt | None = None
        self.ended_by = 0  # a signal that came when no process could take it, or SIGKILL
        self.wakeup = threading.Event()

    def forward_signals(self, proxy: socket.socket) -> None:
        """Pass on the proxy's signals, and end the trial if the proxy dies."""
        number = 0
        while number != signal.SIGKILL:
            try:
                number = proxy.recv(1)[0]
            except (OSError, IndexError):
                number = signal.SIGKILL
            is_passed_on = (attempt := self.attempt) and attempt.pass_signal(number)
            if not is_passed_on or number == signal.SIGKILL:
                self.ended_by = number
                self.wakeup.set()

    def run(self) -> int:
        """Run the trial, and return its exit code, or its signal's number negated."""
        try:
            while not self.session.is_ready.wait(0.1):
                if self.ended_by:
                    return -self.ended_by
            if self.session.failure:
                raise self.session.failure
            code = self._run_once()
            self.receiver.clean_up_after()
            return code
        except TrialyardError as error:
            failure = error
        except Exception as error:
            logging.exception("a trial failed")
            is_local = isinstance(error, OSError) and error.filename
            failure = (
                TrialyardError(error) if is_local else translate_error(error, self.session.cluster)
            )
        self.receiver.say(f"error: {failure}")
        return failure.exit_code

    def _run_once(self) -> int:
        cluster, command = split_flags(self.arguments)
        if not self.session.capacity(cluster) and cluster.needs not in self.session.needs_once_met:
            raise no_suitable_node(cluster)
        if left := self.session.uploads.left_behind:
            names = ", ".join(left[:10]) + ", ..." * (len(left) > 10)
            self.receiver.say(
                f"trialyard-exec: left behind, as credentials or links out of the code: {names}. "
                "A line !NAME in .nniignore sends one."
            )
        spec = TrialSpec(
            command=self.session.uploads.for_node(command),
            variables=self.variables,
            has_folder=self.receiver.folder is not None,
            parameters=self.receiver.fetch_parameters(),
            gpus=cluster.gpus,
        )
        curves, id_ = self.session.curves, self.variables.get("NNI_TRIAL_JOB_ID", "")
        curve = curves[id_] = self.receiver.curve = curves.get(id_, self.receiver.curve)
        curve.restart()
        try:
            code = self._attempt(cluster, spec)
        except _NodeLost as node:
            lost = f"lost the trial's worker on {node}"
            if not curve.has_final:
                self.receiver.report_loss("a lost node")
                raise TrialyardError(lost) from None
            self.receiver.say(f"trialyard-exec: {lost}, after its final result")
            code = 0
        if code == 0 or (self.attempt and self.attempt.was_told_to_stop):
            curves.pop(id_, None)
        return code

    def _attempt(self, cluster: Cluster, spec: TrialSpec) -> int:
        import ray
        from ray import exceptions

        key = uuid.uuid4().hex
        attempt = Attempt(self.session, self.receiver, key)
        self.attempt = self.session.attempts[key] = attempt
        task = self.session.task.options(num_cpus=cluster.cpus, num_gpus=cluster.gpus)
        reference = task.remote(trialyard_version(), self.session.mailbox, key, spec)
        ended = reference.future()
        ended.add_done_callback(lambda _: self.wakeup.set())
        try:
            self._wait(ended, cluster, attempt)
            outcome: Any = ended.result() if ended.done() else -self.ended_by
        except exceptions.OutOfMemoryError:
            self.receiver.report_loss("a node out of memory")
            raise TrialyardError(f"Ray ended the trial: {attempt.node} ran out of memory") from None
        except (
            exceptions.WorkerCrashedError,
            exceptions.NodeDiedError,
            exceptions.LocalRayletDiedError,
            exceptions.ObjectLostError,
        ):
            outcome = None
        finally:
            del self.session.attempts[key]
            attempt.close()
            if not ended.done() and not attempt.has_launched:
                with contextlib.suppress(Exception):
                    ray.cancel(reference)
        if outcome is None or attempt.has_lost_node:
            if attempt.was_told_to_stop or self.ended_by:
                return -signal.SIGKILL
            raise _NodeLost(attempt.node)
        if isinstance(outcome, TrialyardError):
            raise outcome
        return outcome

    def _wait(self, ended: Future, cluster: Cluster, attempt: Attempt) -> None:
        """Wait until the task ends, or the trial is given up."""
        unschedulable_since = None
        while True:
            self.wakeup.clear()
            if ended.done() or self.ended_by:
                return
            if attempt.has_begun or self.session.capacity(cluster):
                unschedulable_since = None
            elif unschedulable_since is None:
                unschedulable_since = time.monotonic()
                self.receiver.say(f"trialyard-exec: waiting for a node with {cluster.needs}")
            elif time.monotonic() - unschedulable_since > NODE_TIMEOUT_SECONDS:
                raise no_suitable_node(cluster)
            self.wakeup.wait(CAPACITY_POLL_SECONDS)


POLL_SECONDS = 0.1
RETRY_AFTER_SECONDS = 30  # for so long a failure to connect stands, and then a new relay may try
SHUTDOWN_SECONDS = 3


class Relay:
    """Accepts trials on a Unix socket, as a warm server does, until the manager is gone."""

    def __init__(self, descriptor: str, manager: str, log: str, *arguments: str) -> None:
        self.listener = socket.socket(fileno=int(descriptor))
        self.listener.set_inheritable(False)
        self.path = self.listener.getsockname()
        self.manager = psutil.Process(int(manager))
        self.manager_environment = self.manager.environ()
        self.scratch = Path(tempfile.mkdtemp(prefix="trialyard-relay-"))
        self.session = Session(*split_flags(list(arguments)), on_loss=self.shut_down)
        self.shutting_down = threading.Lock()
        with open(log, "ab") as file:
            os.dup2(file.fileno(), 1)
            os.dup2(file.fileno(), 2)

    def run(self) -> NoReturn:
        _in_background(self.accept_trials)
        _in_background(self.end_with_experiment)
        self.session.open(self.scratch)  # Ray wants the main thread
        shutil.rmtree(self.scratch, ignore_errors=True)
        if self.session.failure:
            time.sleep(RETRY_AFTER_SECONDS)
            self.shut_down()
        while True:
            time.sleep(3600)

    def accept_trials(self) -> None:
        while True:
            try:
                proxy = self.listener.accept()[0]
            except OSError:  # too many open files, until a trial ends
                time.sleep(POLL_SECONDS)
            else:
                _in_background(self.serve, proxy)

    def serve(self, proxy: socket.socket) -> None:
        with proxy, contextlib.suppress(OSError, EOFError):
            request, streams = protocol.receive_request(proxy)
            with open(streams[0], "wb") as stdout, open(streams[1], "wb") as stderr:
                protocol.send(proxy, {})
                if proxy.recv(1) != protocol.READY:
                    return
                trial = RemoteTrial(self.session, request, self.manager_environment, stdout, stderr)
                _in_background(trial.forward_signals, proxy)
                protocol.send(proxy, {"exit": trial.run()})

    def end_with_experiment(self) -> None:
        with contextlib.suppress(psutil.Error):
            while self.manager.is_running() and self.manager.status() != psutil.STATUS_ZOMBIE:
                time.sleep(POLL_SECONDS)
        self.shut_down()

    def shut_down(self) -> NoReturn:
        """Disconnect and exit. Ray ends a job's tasks and actors once its driver has left."""
        self.shutting_down.acquire()
        with contextlib.suppress(OSError):
            os.unlink(self.path)
        shutil.rmtree(self.scratch, ignore_errors=True)
        _in_background(self.session.close).join(SHUTDOWN_SECONDS)
        os._exit(0)


def _in_background(function: Callable, *arguments: object) -> threading.Thread:
    thread = threading.Thread(target=function, args=arguments, daemon=True)
    thread.start()
    return thread


def _allow_many_files() -> None:
    import resource

    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    with contextlib.suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))  # a trial takes three


if __name__ == "__main__":
    logging.basicConfig(format="[%(asctime)s] %(levelname)s %(message)s")
    _allow_many_files()
    Relay(*sys.argv[1:]).run()
