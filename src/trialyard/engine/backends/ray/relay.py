"""Runs the relay: one process per experiment, beside the manager, which is connected to Ray."""

import contextlib
import logging
import math
import os
import queue
import shutil
import signal
import socket
import sys
import tempfile
import threading
import time
import uuid
from collections.abc import Callable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any, BinaryIO, NoReturn

import psutil

from trialyard.core.errors import InputError, TrialyardError
from trialyard.core.objective import DIRECTION_VARIABLE, SCORE_VARIABLE
from trialyard.engine.backends.ray.connection import no_suitable_node, translate_error
from trialyard.engine.backends.ray.node import TrialSpec
from trialyard.engine.backends.ray.receiver import Downloads, Receiver
from trialyard.engine.backends.ray.session import Inbox, NodeLink, Session, in_background
from trialyard.engine.backends.ray.slots import Slot
from trialyard.engine.backends.warm import protocol
from trialyard.engine.config.cluster import Cluster, split_flags

NODE_TIMEOUT_SECONDS = 600  # for a new node, once the last that suits the trial has died
QUIET_WAIT_SECONDS = 0.5  # after which a trial shows as waiting
PLACEMENT_TRIES = 3
POLL_SECONDS = 0.1
RETRY_AFTER_SECONDS = 30  # for so long a failure to connect stands, and then a new relay may try
SHUTDOWN_SECONDS = 3

_SEARCH_VARIABLES = (
    *("NNI_EXP_ID", "NNI_PLATFORM", "NNI_TRIAL_JOB_ID", "NNI_TRIAL_SEQ_ID"),
    *("TRIALYARD_CUSTOM_TUNER", DIRECTION_VARIABLE, SCORE_VARIABLE, "TRIALYARD_PARAMETERS"),
    *("TRIALYARD_TUNE_DEADLINE", "TRIALYARD_PRECISION", "GOMP_SPINCOUNT"),
)
_MACHINE_VARIABLES = (
    *("NNI_", "RAY_", "TRIALYARD_MANAGER_PID", "OMP_NUM_THREADS", "CUDA_VISIBLE_DEVICES"),
    *("PWD", "OLDPWD", "SHLVL", "_", "VIRTUAL_ENV", "CONDA_"),
)


class _Lost(Exception):
    """A run was lost with its node or its cluster."""

    def __init__(self, message: str, cause: str, ends_search: bool = False) -> None:
        super().__init__(message)
        self.cause, self.ends_search = cause, ends_search


class _NeverArrived(_Lost):
    """A run's node was lost before it had got the run."""


class RemoteTrial:
    """Runs one trial in a slot of the cluster, and tells the manager if its node dies."""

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
        self._inbox: Inbox = queue.SimpleQueue()
        self._signal = 0  # the latest that has come
        self._was_told_to_stop = self._is_waiting = False
        self._running: tuple[NodeLink, str] | None = None  # with the key of its run
        self._lock = threading.Lock()

    def forward_signals(self, proxy: socket.socket) -> None:
        """Pass on the proxy's signals, and end the trial if the proxy dies."""
        while self._signal != signal.SIGKILL:
            try:
                number = proxy.recv(1)[0]
            except (OSError, IndexError):
                number = signal.SIGKILL
            with self._lock:
                self._signal = number
                self._was_told_to_stop |= number in (signal.SIGINT, signal.SIGTERM, signal.SIGKILL)
                if self._running:
                    self._running[0].send(self._running[1], "signal", number)
            self._inbox.put(("wake", None))

    def run(self) -> int:
        """Run the trial, and return its exit code, or its signal's number negated."""
        self.session.inboxes.add(self._inbox)
        try:
            if not self._wait(self.session.is_ready.is_set, "Waiting for the Ray cluster."):
                return -self._signal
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
        finally:
            self.session.inboxes.discard(self._inbox)
        self.receiver.say(f"error: {failure}")
        return failure.exit_code

    def _run_once(self) -> int:
        cluster, command = split_flags(self.arguments)
        if cluster.capacity(sizes := self.session.slots.sizes):
            self.session.needs_once_met.add(cluster.needs)
        elif cluster.needs not in self.session.needs_once_met:
            raise no_suitable_node(cluster, sizes)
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
            has_files=bool(self.receiver.kept_files()),
            parameters=self.receiver.fetch_parameters(),
            threads=max(1, int(cluster.cpus)),
        )
        curves, id_ = self.session.curves, self.variables.get("NNI_TRIAL_JOB_ID", "")
        curve = curves[id_] = self.receiver.curve = curves.get(id_, self.receiver.curve)
        curve.restart()
        try:
            code = self._run_in_a_slot(cluster, spec)
        except _Lost as lost:
            if self._was_told_to_stop:
                return -signal.SIGKILL
            if not curve.has_final:
                resume = f"Once it is back: trialyard resume {self.variables.get('NNI_EXP_ID')}"
                self.receiver.report_loss(
                    lost.cause, f"Stopped: {lost}. {resume}" * lost.ends_search
                )
                raise TrialyardError(lost) from None
            self.receiver.say(f"trialyard-exec: {lost}, after its final result")
            code = 0
        if code == 0 or self._was_told_to_stop:
            curves.pop(id_, None)
        return code

    def _run_in_a_slot(self, cluster: Cluster, spec: TrialSpec) -> int:
        """Reserve a slot and run in it. A node that turns out to be dead costs no retry."""
        for tries_left in reversed(range(PLACEMENT_TRIES)):
            if not (slot := self._reserve(cluster)):
                break
            try:
                return self._run_in(slot, replace(spec, gpus=slot.variables))
            except _NeverArrived:
                if not tries_left:
                    raise
        return -self._signal

    def _reserve(self, cluster: Cluster) -> Slot | None:
        """Wait for a slot, or return None if a signal comes first."""
        slots, unsuited_since = self.session.slots, None
        future = slots.request((cluster.cpus, cluster.gpus))
        future.add_done_callback(lambda _: self._inbox.put(("wake", None)))

        def has_slot() -> bool:
            nonlocal unsuited_since
            if future.done() or cluster.capacity(slots.sizes):
                unsuited_since = None
            elif unsuited_since is None:
                unsuited_since = time.monotonic()
                self.receiver.say(f"trialyard-exec: waiting for a node with {cluster.needs}")
            elif time.monotonic() - unsuited_since > NODE_TIMEOUT_SECONDS:
                raise no_suitable_node(cluster, slots.sizes)
            return future.done()

        slot = None
        try:
            if self._wait(has_slot, f"Waiting for {cluster.needs} on the Ray cluster."):
                if self._is_waiting:
                    self.receiver.report_wait(None)
                slot, self._is_waiting = future.result(), False
            return slot
        finally:
            if not slot and not future.cancel():
                slots.give_back(future.result())

    def _wait(self, is_over: Callable[[], bool], reason: str) -> bool:
        """Return True once the wait `is_over`, or False at a signal. A long wait is reported."""
        report_at = time.monotonic() + QUIET_WAIT_SECONDS
        while not self._signal:
            self._check_cluster()
            if is_over():
                return True
            if time.monotonic() > report_at:
                report_at, self._is_waiting = math.inf, True
                self.receiver.report_wait(reason)
            with contextlib.suppress(queue.Empty):
                self._inbox.get(timeout=QUIET_WAIT_SECONDS)
        return False

    def _check_cluster(self) -> None:
        if self.session.is_lost.is_set():
            message = f"lost the Ray cluster at {self.session.cluster.address}"
            raise _Lost(message, "a lost cluster", ends_search=True)

    def _run_in(self, slot: Slot, spec: TrialSpec) -> int:
        link, key = self.session.link_to(slot), uuid.uuid4().hex
        self.receiver.note(f"running on {link.name}")
        try:
            with self._lock:
                if self._signal:
                    return -self._signal
                self._running = link, key
                link.start(key, spec, self._inbox)
            return self._answer_node(link, key)
        except BaseException:
            link.send(key, "signal", signal.SIGKILL)
            raise
        finally:
            self._running = None
            link.forget(key)
            self.receiver.discard_staged()
            (self.session.slots.discard if link.error else self.session.slots.give_back)(slot)

    def _answer_node(self, link: NodeLink, key: str) -> int:
        """Answer the run's requests until it exits."""
        downloads = Downloads(self.session.uploads, self.receiver, link.name)
        while self._signal != signal.SIGKILL:
            self._check_cluster()
            kind, value = self._inbox.get()
            if kind == "exit" and isinstance(value, TrialyardError):
                raise value
            if kind == "exit":
                return int(value)
            if kind == "lost":
                raise self._loss(value, link, has_arrived=key in link.delivered)
            if kind == "tell":
                self.receiver.deliver(value)
            elif kind == "ask":
                method, arguments = value
                owner = self.receiver if method in ("stage", "deliver") else downloads
                link.send(key, "answer", _answer(getattr(owner, method), arguments))
        return -signal.SIGKILL

    def _loss(self, error: Exception, link: NodeLink, has_arrived: bool) -> Exception:
        """Return what to raise for a lost agent: an error of the node's setup, or else a loss."""
        from ray.exceptions import OutOfMemoryError

        is_ours = isinstance(error, TrialyardError)
        problem = error if is_ours else translate_error(error, self.session.cluster)
        if isinstance(problem, InputError):
            return problem
        if isinstance(error, OutOfMemoryError):
            message = f"Ray ended the trial: {link.name} ran out of memory"
            return _Lost(message, "a node out of memory")
        kind = _Lost if has_arrived else _NeverArrived
        return kind(f"lost the trial's worker on {link.name}", "a lost node")


def _answer(method: Callable, arguments: tuple) -> Any:
    """Return a method's result, or the error that the node is to raise."""
    try:
        return method(*arguments)
    except TrialyardError as error:
        return error
    except Exception as error:
        logging.exception("cannot answer %s", method.__name__)
        return TrialyardError(f"on the manager's machine: {error}")


class Relay:
    """Accepts trials on a Unix socket, as a warm server does, until the manager is gone."""

    def __init__(self, descriptor: str, manager: str, log: str, *arguments: str) -> None:
        self.listener = socket.socket(fileno=int(descriptor))
        self.listener.set_inheritable(False)
        self.path = self.listener.getsockname()
        self.manager = psutil.Process(int(manager))
        self.manager_environment = self.manager.environ()
        self.scratch = Path(tempfile.mkdtemp(prefix="trialyard-relay-"))
        self.session = Session(*split_flags(list(arguments)))
        self.shutting_down = threading.Lock()
        with open(log, "ab") as file:
            os.dup2(file.fileno(), 1)
            os.dup2(file.fileno(), 2)

    def run(self) -> NoReturn:
        in_background(self.accept_trials)
        in_background(self.end_with_experiment)
        self.session.open(self.scratch)  # Ray wants the main thread
        shutil.rmtree(self.scratch, ignore_errors=True)
        if self.session.failure:
            time.sleep(RETRY_AFTER_SECONDS)
        else:
            self.session.watch()
            time.sleep(SHUTDOWN_SECONDS)  # for each trial to tell the manager
        self.shut_down()

    def accept_trials(self) -> None:
        while True:
            try:
                proxy = self.listener.accept()[0]
            except OSError:  # too many open files, until a trial ends
                time.sleep(POLL_SECONDS)
            else:
                in_background(self.serve, proxy)

    def serve(self, proxy: socket.socket) -> None:
        with proxy, contextlib.suppress(OSError, EOFError):
            request, streams = protocol.receive_request(proxy)
            with open(streams[0], "wb") as stdout, open(streams[1], "wb") as stderr:
                protocol.send(proxy, {})
                if proxy.recv(1) != protocol.READY:
                    return
                trial = RemoteTrial(self.session, request, self.manager_environment, stdout, stderr)
                in_background(trial.forward_signals, proxy)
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
        in_background(self.session.close).join(SHUTDOWN_SECONDS)
        os._exit(0)


def _allow_many_files() -> None:
    import resource

    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    with contextlib.suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))  # a trial takes three


if __name__ == "__main__":
    logging.basicConfig(format="[%(asctime)s] %(levelname)s %(message)s")
    _allow_many_files()
    Relay(*sys.argv[1:]).run()
