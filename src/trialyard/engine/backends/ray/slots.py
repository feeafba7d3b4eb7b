"""Reserves CPUs and GPUs on the cluster as placement groups, and hands them from trial to trial.

A placement group needs no Ray worker, which would take 100 MiB and half a second for each slot.
"""

import collections
import os
import threading
import time
from concurrent.futures import Future
from typing import Any, NamedTuple

from trialyard.engine.backends.ray.connection import node_sizes
from trialyard.engine.backends.ray.node import trialyard_version

IDLE_SECONDS = 2  # after which a slot that no trial wants goes back to the cluster
PLACEMENT_SECONDS = 0.25  # that one call waits for a slot

Needs = tuple[float, float]  # CPUs and GPUs


class Slot(NamedTuple):
    """The resources for one trial on one node."""

    id: str
    needs: Needs
    node: str
    address: str
    variables: tuple[tuple[str, str], ...]  # that name its GPUs


class Reserver:
    """The actor on the head that owns the placement groups. A Ray client cannot make them fast."""

    def __init__(self) -> None:
        import ray

        def visible_devices() -> dict[str, str]:  # nested, so that it needs no trialyard to run
            return {name: x for name, x in os.environ.items() if name.endswith("_VISIBLE_DEVICES")}

        self._probe: Any = ray.remote(visible_devices)
        self._pending: dict[Any, tuple[Any, Needs]] = {}  # by what is ready once it is placed
        self._placed: dict[str, Any] = {}

    def version(self) -> str:
        return trialyard_version()

    def adjust(
        self, wanted: dict[Needs, int], released: list[str]
    ) -> tuple[list[Slot], list[Needs]]:
        """Ask Ray for so many more slots. Return those that it has placed, and its nodes' sizes."""
        import ray

        unwanted, missing = [self._placed.pop(id_) for id_ in released], collections.Counter(wanted)
        for ready, (group, needs) in list(self._pending.items()):
            missing[needs] -= 1
            if missing[needs] < 0:
                del self._pending[ready]
                unwanted.append(group)
        for group in unwanted:
            ray.util.remove_placement_group(group)
        for needs in missing.elements():
            self._request(needs)
        return self._collect() if self._pending else [], node_sizes()

    def _request(self, needs: Needs) -> None:
        import ray
        from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

        cpus, gpus = needs
        group = ray.util.placement_group([{"CPU": cpus} | ({"GPU": gpus} if gpus else {})])
        if gpus:  # only a task within the group learns which they are
            within = PlacementGroupSchedulingStrategy(group)
            probe = self._probe.options(num_cpus=cpus, num_gpus=gpus, scheduling_strategy=within)
        self._pending[probe.remote() if gpus else group.ready()] = group, needs

    def _collect(self) -> list[Slot]:
        import ray

        ray.wait(waiting := list(self._pending), timeout=PLACEMENT_SECONDS)
        placed, _ = ray.wait(waiting, num_returns=len(waiting), timeout=0)
        addresses = {node["NodeID"]: node["NodeManagerAddress"] for node in ray.nodes()}
        slots = []
        for ready in placed:
            group, needs = self._pending.pop(ready)
            try:
                variables = ray.get(ready) if needs[1] else {"CUDA_VISIBLE_DEVICES": ""}
                node = ray.util.placement_group_table(group)["bundles_to_node_id"][0]
                slots.append(
                    Slot(group.id.hex(), needs, node, addresses[node], (*variables.items(),))
                )
                self._placed[group.id.hex()] = group
            except (ray.exceptions.RayError, KeyError):  # its node has died meanwhile
                ray.util.remove_placement_group(group)
        return slots


class Slots:
    """The relay's pool of slots. It grows while trials wait, and shrinks when none does."""

    def __init__(self, reserver: Any) -> None:
        self._reserver, self._changed = reserver, threading.Condition()
        self._waiting: dict[Needs, list[Future[Slot]]] = collections.defaultdict(list)
        self._idle: dict[Slot, float] = {}
        self._released: list[str] = []
        self.sizes: list[Needs] = []  # of the live nodes
        self.heard_at = time.monotonic()  # from the head

    def request(self, needs: Needs) -> Future[Slot]:
        """Return a slot as soon as there is one. Cancelling the future withdraws the request."""
        future: Future[Slot] = Future()
        with self._changed:
            if slot := next((one for one in self._idle if one.needs == needs), None):
                del self._idle[slot]
                future.set_result(slot)
            else:
                self._waiting[needs].append(future)
                self._changed.notify()
        return future

    def give_back(self, slot: Slot) -> None:
        with self._changed:
            waiting = self._waiting[slot.needs]
            while waiting:
                if (future := waiting.pop(0)).set_running_or_notify_cancel():
                    return future.set_result(slot)
            self._idle[slot] = time.monotonic()

    def discard(self, slot: Slot) -> None:
        """Give up a slot whose node was lost, and the idle ones there."""
        with self._changed:
            for lost in [slot, *(one for one in self._idle if one.node == slot.node)]:
                self._idle.pop(lost, None)
                self._released.append(lost.id)

    def adjust(self) -> None:
        """Bring the reservations up to date. With nothing to do, this first waits for a while."""
        import ray

        with self._changed:
            if not (self._wanted() or self._released) and self.sizes:
                self._changed.wait(IDLE_SECONDS)
            for slot, since in list(self._idle.items()):
                if time.monotonic() - since > IDLE_SECONDS:
                    del self._idle[slot]
                    self._released.append(slot.id)
            wanted, released, self._released = self._wanted(), self._released, []
        placed, self.sizes = ray.get(self._reserver.adjust.remote(wanted, released))
        self.heard_at = time.monotonic()
        for slot in placed:
            self.give_back(slot)

    def _wanted(self) -> dict[Needs, int]:
        for waiting in self._waiting.values():
            waiting[:] = (future for future in waiting if not future.cancelled())
        return {needs: len(waiting) for needs, waiting in self._waiting.items() if waiting}
