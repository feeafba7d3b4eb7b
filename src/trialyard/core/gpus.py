"""The NVIDIA GPUs that this process may use, as NVML lists them. It needs no torch."""

import contextlib
import ctypes
import os
import re
import subprocess
import sys
import uuid
from collections.abc import Collection, Iterator
from dataclasses import dataclass

import pynvml


@dataclass(frozen=True)
class Gpu:
    index: int | None  # as nvidia-smi numbers it; a MIG instance has none
    selector: str  # for CUDA_VISIBLE_DEVICES, given CUDA_DEVICE_ORDER=PCI_BUS_ID


def visible_gpus(indices: Collection[int] | None = None) -> list[Gpu]:
    """Those that CUDA_VISIBLE_DEVICES leaves, and of them only `indices`, if given."""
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
    """As CUDA reads the list: it ends at the first entry that is no GPU, and a repeat voids it."""
    numbers = range(pynvml.nvmlDeviceGetCount())
    if variable is None:
        return [Gpu(index, str(index)) for index in numbers]
    handles = [pynvml.nvmlDeviceGetHandleByIndex(index) for index in numbers]
    uuids = [pynvml.nvmlDeviceGetUUID(handle) for handle in handles]
    # CUDA numbers the fastest first and NVML by PCI address, which is the same for like cards.
    by_address = os.environ.get("CUDA_DEVICE_ORDER") == "PCI_BUS_ID"
    order = uuids
    if not by_address and len({pynvml.nvmlDeviceGetName(handle) for handle in handles}) > 1:
        order = [name for name in _cuda_order() if name in uuids] or uuids

    gpus = []
    for entry in map(str.strip, variable.split(",")):
        matches = [name for name in uuids if entry.startswith("GPU-") and name.startswith(entry)]
        if entry.startswith("MIG-"):
            gpus.append(Gpu(None, entry))
        elif len(matches) == 1:
            gpus.append(Gpu(uuids.index(matches[0]), matches[0]))
        elif (number := re.match(r"\+?[0-9]+", entry)) and int(number[0]) < len(order):
            index = uuids.index(order[int(number[0])])
            gpus.append(Gpu(index, str(index)))
        else:
            break
    return gpus if len(set(gpus)) == len(gpus) else []


def _cuda_order() -> list[str]:
    """All UUIDs in CUDA's order. Another process asks, since CUDA does not survive a fork."""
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
    """Whether any program, a desktop too, runs on it."""
    try:
        if gpu.index is None:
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
    if gpu.index is None:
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
        self._gpus = gpus

    def activity(self) -> dict[str, bool]:
        """Return whether a program runs on each GPU, by its selector."""
        return {gpu.selector: _is_active(gpu) for gpu in self._gpus}
