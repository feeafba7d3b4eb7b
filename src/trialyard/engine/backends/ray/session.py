"""An experiment's Ray job: its code, its actors, and the requests that its trials make."""

import contextlib
import logging
import threading
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from trialyard.core.errors import InputError, TrialyardError
from trialyard.engine.backends.ray.connection import connect, explained, node_sizes, require_ray
from trialyard.engine.backends.ray.curve import Curve
from trialyard.engine.backends.ray.mailbox import Mailbox, Request, trialyard_version
from trialyard.engine.backends.ray.node import run_trial
from trialyard.engine.backends.ray.node_actor import NodeActor
from trialyard.engine.backends.ray.uploads import Uploads
from trialyard.engine.config.cluster import Cluster

MAX_REQUESTS = 10_000  # at once; each running trial makes two
CAPACITY_TTL_SECONDS = 2


class Session:
    def __init__(self, cluster: Cluster, command: list[str], on_loss: Callable[[], Any]) -> None:
        self.cluster, self._command, self._on_loss = cluster, command, on_loss
        self.uploads = Uploads(Path.cwd())
        self.settled = threading.Event()  # it is open, or `failure` says why not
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
            self.failure = problem if is_local else explained(error, self.cluster)
        self.settled.set()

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
        """The process id and the folder of a node's actor."""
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
        if self.settled.is_set() and not self.failure:
            import ray

            self.failure = TrialyardError("the experiment has ended")
            with contextlib.suppress(Exception):
                ray.shutdown()
