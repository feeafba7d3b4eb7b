"""Gives each trial its GPUs on one machine, within the limits of its config.

With a `trialGpuNumber`, a trial waits until so many cards are free, and reserves them. Without one,
a `maxTrialNumberPerGpu` above 1 spreads the trials: each gets the least used card, and none waits,
since it may not need a GPU at all.
"""

import asyncio
import enum
import errno
import itertools
import re
import socket
from collections import Counter
from collections.abc import Awaitable, Callable, Mapping
from typing import Any

from trialyard.core.errors import TrialyardError

LINGER_SECONDS = 5  # for which a search keeps a card between two of its trials
# What torch, TensorFlow, JAX and CUDA say of a card that is full, or taken in exclusive mode.
_NO_ROOM = re.compile(
    r"out.of.memory|_STATUS_ALLOC_FAILED|cudaErrorMemoryAllocation|RESOURCE_?EXHAUSTED"
    r"|busy or unavailable",
    re.IGNORECASE,
)

# Returns each usable GPU's name for CUDA_VISIBLE_DEVICES, and whether a program runs on it.
Look = Callable[[], Awaitable[dict[str, bool]]]


class Claim(enum.IntEnum):
    """How firmly a search holds a card."""

    NONE = 0
    IN_USE = 1  # other searches take it only if they have no other
    RESERVED = 2  # and those that reserve cards themselves wait for it


class Claims:
    """Tells the other searches on this machine, of any user, which cards this one has.

    A claim is a name in Linux's abstract socket namespace. Only one process can bind it, and it
    ends with that process. Nothing can connect to it.
    """

    def __init__(self, uuid_of: Callable[[str], str]) -> None:
        self._uuid_of = uuid_of
        self._own: dict[str, socket.socket] = {}
        self._expiries: dict[str, asyncio.TimerHandle] = {}

    def __contains__(self, gpu: str) -> bool:
        return gpu in self._own

    def of_others(self, gpu: str, own_kind: Claim) -> Claim:
        """Return the firmest claim that another search has on `gpu`."""
        for kind in (Claim.RESERVED, Claim.IN_USE):
            if not (kind is own_kind and gpu in self):
                if not (probe := self._bind(gpu, kind)):
                    return kind
                probe.close()
        return Claim.NONE

    def take(self, gpu: str, kind: Claim) -> bool:
        """Claim `gpu`, and return whether this search now has it."""
        if expiry := self._expiries.pop(gpu, None):
            expiry.cancel()
        if gpu not in self and (bound := self._bind(gpu, kind)):
            self._own[gpu] = bound
        return gpu in self

    def give_up_soon(self, gpu: str) -> None:
        if gpu in self and gpu not in self._expiries:
            loop = asyncio.get_running_loop()
            self._expiries[gpu] = loop.call_later(LINGER_SECONDS, self._give_up, gpu)

    def _give_up(self, gpu: str) -> None:
        del self._expiries[gpu]
        self._own.pop(gpu).close()

    def _bind(self, gpu: str, kind: Claim) -> socket.socket | None:
        claim = socket.socket(socket.AF_UNIX)
        try:
            claim.bind(f"\0trialyard/{kind.name}/{self._uuid_of(gpu)}")
        except OSError as error:
            if error.errno == errno.EADDRINUSE:  # a sandbox that forbids it must not stop trials
                claim.close()
                return None
        return claim


class GpuScheduler:
    """Keeps track of which trial has which cards."""

    def __init__(
        self, settings: Mapping[str, Any], look: Look, claims: Claims | None = None
    ) -> None:
        """`settings` are a training service's, with those of the machine if it has its own."""
        self._settings, self._look, self._claims = settings, look, claims
        self._count: int | None = settings.get("trialGpuNumber")
        self._max_trials: int = settings.get("maxTrialNumberPerGpu") or 1
        self._spreads = self._count is None and self._max_trials > 1
        self._claim = Claim.IN_USE if self._spreads else Claim.RESERVED
        self._held: dict[str, list[str]] = {}  # by trial
        self._paused: dict[str, list[str]] = {}  # which keep their cards, but do not run on them
        self._crowded: set[str] = set()  # the trials that have shared a card in their present run
        self._alone: dict[str, list[str]] = {}  # those that must not, and the cards kept for each

    async def check(self) -> None:
        """Raise if a trial would wait for ever."""
        if self._count and (found := len(await self._look())) < self._count:
            raise TrialyardError(
                f"trialGpuNumber is {self._count}, but CUDA_VISIBLE_DEVICES and gpuIndices "
                f"leave {found} of this machine's GPUs"
            )

    async def take(self, trial_id: str) -> dict[str, str] | None:
        """Return the variables that give a trial its GPUs, or None if it has to wait."""
        if self._count == 0:
            return {"CUDA_VISIBLE_DEVICES": ""}
        is_limited = bool(self._settings.get("gpuIndices"))
        if not (self._count or self._spreads or is_limited):
            return {}
        is_active = await self._look()
        if not (is_active or self._count or is_limited):
            return {}
        gpus = list(is_active)
        if self._count or (self._spreads and gpus):
            if not (gpus := self._choose(trial_id, is_active)):
                return None
            if sharing := self._trials_on(gpus):
                self._crowded |= {trial_id, *sharing}
            self._held[trial_id] = gpus
        return {"CUDA_VISIBLE_DEVICES": ",".join(gpus), "CUDA_DEVICE_ORDER": "PCI_BUS_ID"}

    def _choose(self, trial_id: str, is_active: dict[str, bool]) -> list[str]:
        """Return and claim the best cards for a trial, or none if it has to wait."""
        running, paused = (
            Counter(itertools.chain(*x.values())) for x in (self._held, self._paused)
        )
        kept = {gpu for id_, gpus in self._alone.items() if id_ != trial_id for gpu in gpus}
        claims, is_alone, count = self._claims, trial_id in self._alone, self._count or 1
        others = {gpu: claims.of_others(gpu, self._claim) if claims else 0 for gpu in is_active}

        def is_foreign(gpu: str) -> bool:
            """In a container NVML's process ids are not ours, so go by where our trials run."""
            return is_active[gpu] and not (running[gpu] or paused[gpu])

        def is_allowed(gpu: str) -> bool:
            return self._spreads or (
                others[gpu] != Claim.RESERVED
                and (is_alone or running[gpu] < self._max_trials)
                and bool(self._settings.get("useActiveGpu") or not is_foreign(gpu))
            )

        def cost(gpu: str) -> tuple[int, ...]:
            is_new = not (claims and gpu in claims)
            is_busy = is_new and is_foreign(gpu)  # on a claimed card it may be an idle worker
            return others[gpu], is_alone * paused[gpu], running[gpu], is_busy, is_new

        gpus = sorted(filter(is_allowed, is_active), key=cost)
        if self._spreads:  # it shares its own cards before it takes another search's
            gpus = [gpu for gpu in gpus if others[gpu] == others[gpus[0]]]
        gpus = [gpu for gpu in gpus if gpu not in kept][:count]
        if len(gpus) < count:
            return []
        if is_alone:
            self._alone[trial_id] = gpus  # which get no new trial from now on
            if self._trials_on(gpus):
                return []
        for gpu in gpus:
            if claims and not claims.take(gpu, self._claim) and others[gpu] < self._claim:
                self._give_up_unused(gpus)  # another search was a moment sooner
                return []
        return gpus

    def _trials_on(self, gpus: list[str]) -> set[str]:
        return {id_ for id_, held in (self._held | self._paused).items() if set(held) & set(gpus)}

    def _give_up_unused(self, gpus: list[str]) -> None:
        for gpu in gpus:
            if self._claims and not self._trials_on([gpu]):
                self._claims.give_up_soon(gpu)

    def lacked_room(self, trial_id: str, errors: str) -> bool:
        """Return whether a failed run found its card full while other trials shared it."""
        return trial_id in self._crowded and bool(_NO_ROOM.search(errors))

    def run_alone(self, trial_id: str) -> None:
        """Give the trial's next run cards that no other trial has."""
        self._alone.setdefault(trial_id, [])

    def is_blocked_by_paused(self) -> bool:
        """Return whether a trial that must run alone waits for cards that paused ones hold."""
        kept = {gpu for gpus in self._alone.values() for gpu in gpus}
        return any(kept.intersection(held) for held in self._paused.values())

    def release(self, trial_id: str) -> None:
        """Take back the cards of a trial that has ended, or has stopped waiting."""
        gpus = [*self._held.pop(trial_id, []), *self._paused.pop(trial_id, [])]
        self._alone.pop(trial_id, None)
        self._crowded.discard(trial_id)
        self._give_up_unused(gpus)

    def pause(self, trial_id: str) -> None:
        """Let other trials run on the cards of a paused one."""
        self._paused[trial_id] = self._held.pop(trial_id, [])

    def is_alone(self, trial_id: str) -> bool:
        return trial_id in self._alone

    def resume(self, trial_id: str) -> bool:
        """Claim a paused trial's cards again, and return whether its turn on each has come."""
        if trial_id in self._paused:
            self._held[trial_id] = self._paused.pop(trial_id)
        earlier = itertools.takewhile(lambda item: item[0] != trial_id, self._held.items())
        ahead = Counter(gpu for _, held in earlier for gpu in held)
        return not self._count or all(ahead[gpu] < self._max_trials for gpu in self._held[trial_id])
