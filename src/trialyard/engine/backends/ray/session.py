"""Holds an experiment's Ray job: its code, its slots, and a link to an agent on each node."""

import contextlib
import logging
import queue
import threading
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from trialyard.core.errors import InputError, TrialyardError
from trialyard.engine.backends.ray.connection import connect, require_ray, translate_error
from trialyard.engine.backends.ray.node import Message, NodeAgent, TrialSpec, trialyard_version
from trialyard.engine.backends.ray.receiver import Curve
from trialyard.engine.backends.ray.slots import Reserver, Slot, Slots
from trialyard.engine.backends.ray.uploads import Uploads
from trialyard.engine.config.cluster import Cluster

SILENCE_SECONDS = 45  # after which the head counts as lost; at 60, Ray would end this process
NODE_SILENCE_SECONDS = 300  # for a node that hangs, though Ray's health checks pass

Inbox = queue.SimpleQueue[tuple[str, Any]]  # a trial's: what has happened, and the details


def in_background(function: Callable, *arguments: object) -> threading.Thread:
    thread = threading.Thread(target=function, args=arguments, daemon=True)
    thread.start()
    return thread


class NodeLink:
    """Carries the messages of all trials on one node. Those that wait together share a call."""

    def __init__(self, agent: Any, address: str) -> None:
        self.name, self._agent = f"node {address}", agent
        self.error: Exception | None = None  # with which it was lost
        self._inboxes: dict[str, Inbox] = {}  # by the key of a run
        self._outbox: queue.SimpleQueue[Message | None] = queue.SimpleQueue()
        self._lock = threading.Lock()
        self.delivered: set[str] = set()  # the runs that the agent is known to have got
        in_background(self._until_lost, self._send_all)
        in_background(self._until_lost, self._receive_all)

    def start(self, key: str, spec: TrialSpec, inbox: Inbox) -> None:
        """Start a run. Its requests go to `inbox`, and so does `lost` if the node is."""
        with self._lock:
            if self.error:
                return inbox.put(("lost", self.error))
            self._inboxes[key] = inbox
        return self.send(key, "start", spec)

    def send(self, key: str, kind: str, value: Any) -> None:
        self._outbox.put((key, kind, value))

    def forget(self, key: str) -> None:
        with self._lock:
            self._inboxes.pop(key, None)
            self.delivered.discard(key)

    def _call(self, method: Any, *arguments: Any) -> Any:
        import ray

        return ray.get(method.remote(*arguments), timeout=NODE_SILENCE_SECONDS)

    def _send_all(self) -> None:
        if (there := self._call(self._agent.version)) != trialyard_version():
            raise InputError(
                f"{self.name} has trialyard {there}, and the manager's machine "
                f"{trialyard_version()}; they must match"
            )
        while first := self._outbox.get():
            waiting = (self._outbox.get() for _ in range(self._outbox.qsize()))
            if self.error:
                return
            self._call(self._agent.send, messages := [first, *filter(None, waiting)])
            with self._lock:
                self.delivered.update(key for key, _, _ in messages if key in self._inboxes)

    def _receive_all(self) -> None:
        while not self.error:
            messages = self._call(self._agent.receive)
            with self._lock:
                for key, kind, value in messages:
                    if inbox := self._inboxes.get(key):
                        inbox.put((kind, value))

    def _until_lost(self, work: Callable[[], None]) -> None:
        import ray

        try:
            work()
        except Exception as error:
            with self._lock:
                if self.error:
                    return
                self.error, inboxes, self._inboxes = error, self._inboxes, {}
            logging.warning("lost %s: %s", self.name, error)
            self._outbox.put(None)
            for inbox in inboxes.values():
                inbox.put(("lost", error))
            with contextlib.suppress(Exception):
                ray.kill(self._agent)  # if it is alive after all, its trials end with it


class Session:
    """An experiment's Ray job."""

    def __init__(self, cluster: Cluster, command: list[str]) -> None:
        self.cluster, self._command = cluster, command
        self.uploads = Uploads(Path.cwd())
        self.is_ready = threading.Event()  # it is open, or `failure` says why not
        self.failure: TrialyardError | None = None
        self.is_lost = threading.Event()
        self.inboxes: set[Inbox] = set()  # of the trials in flight
        self.curves: dict[str, Curve] = {}  # by id, of the trials that may run again
        self.needs_once_met: set[str] = set()
        self._links: dict[str, NodeLink] = {}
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

    def watch(self) -> None:
        """Return once the head is lost, and tell every trial.

        This keeps its own time, since Ray takes minutes to notice a link that was cut.
        """
        in_background(self._adjust_slots)
        while not self.is_lost.wait(1):
            if time.monotonic() - self.slots.heard_at > SILENCE_SECONDS:
                logging.error("the cluster's head has not answered for %s s", SILENCE_SECONDS)
                self.is_lost.set()
        for inbox in list(self.inboxes):
            inbox.put(("wake", None))

    def link_to(self, slot: Slot) -> NodeLink:
        """Return the link to the agent on a slot's node, and start one if there is none."""
        from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

        with self._lock:
            if slot.node not in self._links or self._links[slot.node].error:
                there = NodeAffinitySchedulingStrategy(slot.node, soft=False)
                agent = self._agent_class.options(
                    num_cpus=0,
                    max_concurrency=2,
                    scheduling_strategy=there,  # `send` and `receive`
                ).remote()
                self._links[slot.node] = NodeLink(agent, slot.address)
            return self._links[slot.node]

    def close(self) -> None:
        if self.is_ready.is_set() and not self.failure:
            import ray

            self.failure = TrialyardError("the experiment has ended")
            with contextlib.suppress(Exception):
                ray.shutdown()

    def _open(self, archive: Path) -> None:
        require_ray()
        self.uploads.pack(self._command, archive)
        connect(self.cluster, archive)
        import ray

        # On the head, because the cluster outlives any other node.
        reserver_class: Any = ray.remote(num_cpus=0, resources={"node:__internal_head__": 0.001})
        reserver = reserver_class(Reserver).remote()
        there = ray.get(reserver.version.remote(), timeout=NODE_SILENCE_SECONDS)
        if there != trialyard_version():
            raise InputError(
                f"the head of the Ray cluster at {self.cluster.address} has trialyard {there}, "
                f"and this machine {trialyard_version()}; they must match"
            )
        self._agent_class: Any = ray.remote(NodeAgent)
        self.slots = Slots(reserver)
        self.slots.adjust()

    def _adjust_slots(self) -> None:
        try:
            while True:
                self.slots.adjust()
        except Exception:
            if not self.failure:
                logging.exception("lost the cluster's head")
                self.is_lost.set()
