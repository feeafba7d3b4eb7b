"""Lists the NVIDIA GPUs that this process may use, through NVML. It needs no torch.

The SSH back end runs this file on other machines, so it imports nothing of trialyard.
"""

import contextlib
import ctypes
import os
import re
import subprocess
import sys
import uuid
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from typing import NamedTuple

import pynvml


@dataclass(frozen=True)
class Gpu:
    """A card, or one MIG slice of a card."""

    index: int | None  # of the card, as nvidia-smi numbers it, if that is known
    selector: str  # for CUDA_VISIBLE_DEVICES, given CUDA_DEVICE_ORDER=PCI_BUS_ID
    uuid: str = ""

    @property
    def is_slice(self) -> bool:
        return self.selector.startswith("MIG-")


class _Card(NamedTuple):
    number: int
    model: str
    slices: list[str] | None


def visible_gpus(indices: Collection[int] | None = None) -> list[Gpu]:
    """Return the GPUs that CUDA_VISIBLE_DEVICES leaves, on the cards `indices` if given."""
    try:
        with _nvml():
            gpus = _select(os.environ.get("CUDA_VISIBLE_DEVICES"))
    except pynvml.NVMLError:  # no driver
        return []
    return [gpu for gpu in gpus if indices is None or gpu.index in indices]


@contextlib.contextmanager
def _nvml() -> Iterator[None]:
    pynvml.nvmlInit()
    try:
        yield
    finally:
        pynvml.nvmlShutdown()


def _select(variable: str | None) -> list[Gpu]:
    """Read the list as CUDA does: it ends at an entry that is no GPU, and a repeat voids it."""
    count, cards = pynvml.nvmlDeviceGetCount(), {}
    for index in range(count):
        with contextlib.suppress(pynvml.NVMLError):  # no permission, or the card is lost
            handle = pynvml.nvmlDeviceGetHandleByIndex(index)
            name = pynvml.nvmlDeviceGetUUID(handle)
            cards[name] = _Card(index, pynvml.nvmlDeviceGetName(handle), _slices_of(handle))
    # CUDA leaves out a card that it may not open, or that is sliced, so its numbers then differ.
    has_numbers = len(cards) == count and all(card.slices is None for card in cards.values())

    def gpus_of(name: str, by_number: bool = has_numbers) -> list[Gpu]:
        index, _, slices = cards[name]
        if slices is not None:
            return [Gpu(index, one, one) for one in slices]
        return [Gpu(index, str(index) if by_number else name, name)]

    if variable is None:
        return [gpu for name in cards for gpu in gpus_of(name)]
    # CUDA numbers the fastest first and NVML by PCI address, which is the same for like cards.
    by_address = os.environ.get("CUDA_DEVICE_ORDER") == "PCI_BUS_ID"
    order = list(cards)
    if variable and not by_address and len({card.model for card in cards.values()}) > 1:
        order = [name for name in _cuda_order() if name in cards] or order

    gpus = []
    for entry in map(str.strip, variable.split(",")):
        matches = [name for name in cards if entry.startswith("GPU-") and name.startswith(entry)]
        if entry.startswith("MIG-"):
            owners = (card.number for card in cards.values() if entry in (card.slices or ()))
            gpus.append(Gpu(next(owners, None), entry, entry))
        elif len(matches) == 1:
            gpus += gpus_of(matches[0], by_number=False)
        elif (number := re.match(r"\+?[0-9]+", entry)) and int(number[0]) < len(order):
            gpus += gpus_of(order[int(number[0])])
        else:
            break
    return gpus if len(set(gpus)) == len(gpus) else []


def _slices_of(handle: object) -> list[str] | None:
    """Return the UUIDs of a card's MIG slices, or None if it is not in MIG mode."""
    try:
        if pynvml.nvmlDeviceGetMigMode(handle)[0] != pynvml.NVML_DEVICE_MIG_ENABLE:
            return None
    except pynvml.NVMLError:  # the card has no such mode
        return None
    slices = []
    for place in range(pynvml.nvmlDeviceGetMaxMigDeviceCount(handle)):
        with contextlib.suppress(pynvml.NVMLError):  # the place is empty, or its slice is not ours
            slice_ = pynvml.nvmlDeviceGetMigDeviceHandleByIndex(handle, place)
            slices.append(pynvml.nvmlDeviceGetUUID(slice_))
    return slices


def _cuda_order() -> list[str]:
    """Return all UUIDs in CUDA's order. A new process asks, since CUDA does not survive a fork."""
    env = {name: value for name, value in os.environ.items() if name != "CUDA_VISIBLE_DEVICES"}
    command = [sys.executable, "-c", "import trialyard.core.gpus as gpus; gpus._print_cuda_order()"]
    lines = subprocess.run(command, env=env, capture_output=True, text=True, check=False).stdout
    return lines.split()


def _print_cuda_order() -> None:
    cuda = ctypes.CDLL("libcuda.so.1")
    count, device, raw = ctypes.c_int(), ctypes.c_int(), ctypes.create_string_buffer(16)
    cuda.cuInit(0)
    cuda.cuDeviceGetCount(ctypes.pointer(count))  # stays 0 if CUDA could not start
    for number in range(count.value):
        cuda.cuDeviceGet(ctypes.pointer(device), number)
        cuda.cuDeviceGetUuid(raw, device)
        print(f"GPU-{uuid.UUID(bytes=raw.raw)}")


def _is_active(gpu: Gpu) -> bool:
    """Return whether any program runs on `gpu`, even a desktop."""
    try:
        if gpu.is_slice:
            handle = pynvml.nvmlDeviceGetHandleByUUID(gpu.selector)
        else:
            handle = pynvml.nvmlDeviceGetHandleByIndex(gpu.index)
        return bool(
            pynvml.nvmlDeviceGetComputeRunningProcesses(handle)
            or pynvml.nvmlDeviceGetGraphicsRunningProcesses(handle)
        )
    except Exception:  # some drivers and containers do not tell, and trials must still start
        return False


def have_room(selectors: Collection[str] | None) -> bool:
    """Return whether these GPUs, by default all, admit another process and are half empty."""
    try:
        with _nvml():
            gpus = [gpu for gpu in visible_gpus() if selectors is None or gpu.selector in selectors]
            return bool(gpus) and all(map(_has_room, gpus))
    except pynvml.NVMLError:
        return False


def _has_room(gpu: Gpu) -> bool:
    if gpu.is_slice:
        return False
    handle = pynvml.nvmlDeviceGetHandleByIndex(gpu.index)
    memory = pynvml.nvmlDeviceGetMemoryInfo(handle)
    is_shared = pynvml.nvmlDeviceGetComputeMode(handle) == pynvml.NVML_COMPUTEMODE_DEFAULT
    return bool(is_shared and 2 * memory.free >= memory.total)


class Monitor:
    """Keeps NVML started, for a scheduler that looks again and again."""

    def __init__(self, indices: Collection[int] | None) -> None:
        if gpus := visible_gpus(indices):
            pynvml.nvmlInit()
        self.gpus = gpus

    def activity(self) -> dict[str, bool]:
        """Return whether a program runs on each GPU, by its selector."""
        return {gpu.selector: _is_active(gpu) for gpu in self.gpus}
