"""Gives each trial its GPUs on one machine, within the limits of its config."""

import itertools
from collections import Counter
from collections.abc import Awaitable, Callable, Mapping
from typing import Any

from trialyard.core.errors import TrialyardError

# Returns each usable GPU's name for CUDA_VISIBLE_DEVICES, and whether a program runs on it.
Look = Callable[[], Awaitable[dict[str, bool]]]


class GpuScheduler:
    def __init__(self, settings: Mapping[str, Any], look: Look) -> None:
        """`settings` are a training service's, with those of the machine if it has its own."""
        self._settings, self._look = settings, look
        self._count: int | None = settings.get("trialGpuNumber")
        self._is_needed = bool(settings.get("gpuIndices") if self._count is None else self._count)
        self._held: dict[str, list[str]] = {}  # by trial
        self._paused: dict[str, list[str]] = {}  # which keep their cards, but do not run on them

    async def check(self) -> None:
        """Raise if a trial would wait for ever."""
        if self._count and (found := len(await self._look())) < self._count:
            raise TrialyardError(
                f"trialGpuNumber is {self._count}, but CUDA_VISIBLE_DEVICES and gpuIndices "
                f"leave {found} of this machine's GPUs"
            )

    async def take(self, trial_id: str) -> dict[str, str] | None:
        """Return the variables that give a trial its GPUs, or None if it has to wait."""
        if not self._is_needed:
            return {"CUDA_VISIBLE_DEVICES": ""} if self._count == 0 else {}
        is_active = await self._look()
        gpus = list(is_active)
        if self._count:
            trials = Counter(gpu for held in self._held.values() for gpu in held)
            most, shares = (self._settings.get(k) for k in ("maxTrialNumberPerGpu", "useActiveGpu"))
            ours = {*trials, *(gpu for held in self._paused.values() for gpu in held)}
            # In a container NVML's process ids are not ours, so go by where our trials run.
            gpus = [gpu for gpu in gpus if shares or gpu in ours or not is_active[gpu]]
            gpus = [gpu for gpu in gpus if trials[gpu] < (most or 1)]
            gpus = sorted(gpus, key=lambda gpu: (trials[gpu], is_active[gpu]))[: self._count]
            if len(gpus) < self._count:
                return None
        self._held[trial_id] = gpus
        return {"CUDA_VISIBLE_DEVICES": ",".join(gpus), "CUDA_DEVICE_ORDER": "PCI_BUS_ID"}

    def release(self, trial_id: str) -> None:
        self._held.pop(trial_id, None)
        self._paused.pop(trial_id, None)

    def pause(self, trial_id: str) -> None:
        """Let other trials run on the cards of a paused one."""
        self._paused[trial_id] = self._held.pop(trial_id, [])

    def resume(self, trial_id: str) -> bool:
        """Claim a paused trial's cards again, and return whether its turn on each has come."""
        if trial_id in self._paused:
            self._held[trial_id] = self._paused.pop(trial_id)
        earlier = itertools.takewhile(lambda item: item[0] != trial_id, self._held.items())
        ahead = Counter(gpu for _, held in earlier for gpu in held)
        most = self._settings.get("maxTrialNumberPerGpu") or 1
        return not self._count or all(ahead[gpu] < most for gpu in self._held[trial_id])
