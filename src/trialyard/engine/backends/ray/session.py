"""Holds an experiment's Ray job, and answers the requests that its trials make from their nodes."""

import asyncio
import contextlib
import itertools
import logging
import signal
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from trialyard.core.errors import InputError, TrialyardError
from trialyard.engine.backends.ray.connection import (
    connect,
    node_sizes,
    require_ray,
    translate_error,
)
from trialyard.engine.backends.ray.node import NodeActor, run_trial, trialyard_version
from trialyard.engine.backends.ray.receiver import Curve, Receiver
from trialyard.engine.backends.ray.transfer import Piece, batches
from trialyard.engine.backends.ray.uploads import Uploads
from trialyard.engine.config.cluster import Cluster

Request = tuple[int, str, str, tuple]  # a ticket, the attempt's key, a method and its arguments


class Mailbox:
    """The actor on the head through which trials and the relay talk."""

    def __init__(self) -> None:
        self._requests: asyncio.Queue[Request] = asyncio.Queue()
        self._answers: dict[int, asyncio.Future] = {}
        self._signals: dict[str, asyncio.Queue[int | None]] = defaultdict(asyncio.Queue)
        self._tickets = itertools.count()

    async def version(self) -> str:
        return trialyard_version()

    async def ask(self, key: str, method: str, arguments: tuple) -> Any:
        ticket = next(self._tickets)
        answer = self._answers[ticket] = asyncio.get_running_loop().create_future()
        self._requests.put_nowait((ticket, key, method, arguments))
        return await answer

    async def collect(self) -> list[Request]:
        """Wait for a request, and return all that there are."""
        requests = [await self._requests.get()]
        while not self._requests.empty():
            requests.append(self._requests.get_nowait())
        return requests

    async def answer(self, ticket: int, answer: Any) -> None:
        self._answers.pop(ticket).set_result(answer)

    async def send_signal(self, key: str, number: int | None) -> None:
        """Queue a signal for an attempt. None says that the attempt is over."""
        self._signals[key].put_nowait(number)

    async def next_signal(self, key: str) -> int | None:
        if (number := await self._signals[key].get()) is None:
            del self._signals[key]
        return number


MAX_REQUESTS = 10_000  # at once; each running trial makes two
CAPACITY_TTL_SECONDS = 2


class Session:
    """An experiment's Ray job, with its code and its actors."""

    def __init__(self, cluster: Cluster, command: list[str], on_loss: Callable[[], Any]) -> None:
        self.cluster, self._command, self._on_loss = cluster, command, on_loss
        self.uploads = Uploads(Path.cwd())
        self.is_ready = threading.Event()  # it is open, or `failure` says why not
        self.failure: TrialyardError | None = None
        self.attempts: dict[str, Any] = {}  # whatever answers each key's requests
        self.curves: dict[str, Curve] = {}  # by id, of the trials that may run again
        self._actors: dict[str, Any] = {}
        self._capacities: dict[str, tuple[float, int]] = {}  # by needs: when counted, and trials
        self.needs_once_met: set[str] = set()
        self._lock = threading.Lock()

    def open(self, scratch: Path) -> None:
        try:
            self._open(scratch / "code.zip")
        except TrialyardError as error:
            self.failure = error
        except Exception as error:
            logging.exception("cannot start")
            is_local = isinstance(error, OSError) and error.filename
            problem = InputError(f"cannot ship the code: {error}")
            self.failure = problem if is_local else translate_error(error, self.cluster)
        self.is_ready.set()

    def _open(self, archive: Path) -> None:
        require_ray()
        self.uploads.pack(self._command, archive)
        connect(self.cluster, archive)
        import ray

        # On the head, because the cluster outlives any other node.
        on_the_head = {"node:__internal_head__": 0.001}
        mailbox_class: Any = ray.remote(Mailbox)
        self.mailbox = mailbox_class.options(
            num_cpus=0, resources=on_the_head, max_concurrency=MAX_REQUESTS
        ).remote()
        if (there := ray.get(self.mailbox.version.remote())) != trialyard_version():
            raise InputError(
                f"the head of the Ray cluster at {self.cluster.address} has trialyard {there}, "
                f"and this machine {trialyard_version()}; they must match"
            )
        # Ray would end a worker after each task with a GPU, and retry one that ran out of memory.
        self.task: Any = ray.remote(max_calls=0, max_retries=0)(run_trial)
        self._actor_class: Any = ray.remote(NodeActor)
        threading.Thread(target=self._answer_requests, daemon=True).start()

    def _answer_requests(self) -> None:
        pool = ThreadPoolExecutor(MAX_REQUESTS)
        try:
            while True:
                for request in self.mailbox.collect.remote().future().result():
                    pool.submit(self._answer, request)
        except Exception:
            if not self.failure:
                logging.exception("lost the cluster's head")
                self._on_loss()

    def _answer(self, request: Request) -> None:
        ticket, key, method, arguments = request
        try:
            if (attempt := self.attempts.get(key)) is None:
                raise TrialyardError("the trial was given up")
            answer = attempt.answer(method, arguments)
        except TrialyardError as error:
            answer = error
        except Exception as error:
            logging.exception("cannot answer %s", method)
            answer = TrialyardError(f"on the manager's machine: {error}")
        self.mailbox.answer.remote(ticket, answer)

    def actor_on(self, node: str) -> tuple[int, str]:
        """Return the process id and the folder of a node's actor."""
        from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

        with self._lock:
            if node not in self._actors:
                self._actors[node] = self._actor_class.options(
                    num_cpus=0,
                    scheduling_strategy=NodeAffinitySchedulingStrategy(node, soft=False),
                    max_restarts=-1,
                    max_task_retries=1,
                ).remote()
        return self._actors[node].describe.remote().future().result()

    def capacity(self, cluster: Cluster) -> int:
        with self._lock:
            counted, capacity = self._capacities.get(cluster.needs, (-CAPACITY_TTL_SECONDS, 0))
            if time.monotonic() - counted >= CAPACITY_TTL_SECONDS:
                capacity = cluster.capacity(node_sizes())
                self._capacities[cluster.needs] = time.monotonic(), capacity
            if capacity:
                self.needs_once_met.add(cluster.needs)
            return capacity

    def close(self) -> None:
        if self.is_ready.is_set() and not self.failure:
            import ray

            self.failure = TrialyardError("the experiment has ended")
            with contextlib.suppress(Exception):
                ray.shutdown()


class Attempt:
    """Answers what one run of a trial asks from its node."""

    def __init__(self, session: Session, receiver: Receiver, key: str) -> None:
        self.session, self.receiver, self.key = session, receiver, key
        self.node = "a node"
        self.has_begun = self.has_launched = self.has_lost_node = self.was_told_to_stop = False
        self._is_over = False
        self._download: Iterator[list[Piece]] = iter(())
        self._lock = threading.Lock()  # so that nothing is stored once the attempt is over

    def answer(self, method: str, arguments: tuple) -> Any:
        if method in ("launch", "stage", "deliver"):
            with self._lock:
                if self._is_over:
                    raise TrialyardError("the trial was given up")
                return getattr(self if method == "launch" else self.receiver, method)(*arguments)
        return getattr(self, method)(*arguments)

    def begin(self, node_id: str, address: str) -> tuple[int, str, bool]:
        """Return the node actor's process id and folder, and whether an earlier run left files."""
        from ray.exceptions import RayError

        self.node, self.has_begun = f"node {address}", True
        self.receiver.note(f"running on {self.node}")
        try:
            return (*self.session.actor_on(node_id), bool(self.receiver.kept_files()))
        except RayError:
            self.has_lost_node = True
            raise

    def offer_kept_files(self) -> None:
        assert self.receiver.folder
        self._download = batches(self.receiver.folder, self.receiver.kept_files())

    def offer_input(self, digest: str) -> None:
        folder, names = self.session.uploads.files[digest]
        self.receiver.note(f"sending {len(names):,} files from {folder} to {self.node}")
        self._download = batches(folder, names)

    def offer_original(self, source: str, file: str) -> None:
        self._download = iter(())
        if path := self.session.uploads.original(source, file):
            self.receiver.note(f"sending {path} to {self.node}")
            self._download = batches(path.parent, [path.name])

    def next_batch(self) -> list[Piece] | None:
        return next(self._download, None)

    def launch(self) -> None:
        self.has_launched = True

    def pass_signal(self, number: int) -> bool:
        """Send a signal to the trial, and return whether there is a process to take it."""
        if not self.has_launched or self._is_over:
            return False
        self.was_told_to_stop |= number in (signal.SIGINT, signal.SIGTERM)
        self._send(number)
        return True

    def close(self) -> None:
        with self._lock:
            self._is_over = True
            self.receiver.discard_staged()
        if self.has_launched:
            self._send(None)

    def _send(self, number: int | None) -> None:
        with contextlib.suppress(Exception):  # without a connection, Ray ends the task itself
            self.session.mailbox.send_signal.remote(self.key, number)
