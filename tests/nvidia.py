"""A stand-in for NVIDIA's libraries, to be imported as `pynvml`. Files beside it hold its state.

`cards` has a model's name a line, by PCI address. `active-N` says that a program runs on card N,
and `starts` gains a line each time that NVML is started. We may not open a card named `forbidden`,
and one named `sliced` has two MIG slices.
"""

import ctypes
import os
import shutil
import uuid
from pathlib import Path
from types import SimpleNamespace

FOLDER = Path(__file__).parent
NVMLError = OSError
NVML_DEVICE_MIG_ENABLE = 1


def install(lab, *cards):
    """Give the lab's programs these cards. Returns the folder of the state."""
    folder = lab.write("driver/cards", "\n".join(cards)).parent
    shutil.copy(__file__, folder / "pynvml.py")
    lab.env["PYTHONPATH"] = str(folder)
    for name in ("CUDA_VISIBLE_DEVICES", "CUDA_DEVICE_ORDER"):
        lab.env.pop(name, None)
    return folder


def nvmlInit():
    with (FOLDER / "starts").open("a") as starts:
        starts.write("started\n")


def nvmlShutdown():
    pass


def nvmlDeviceGetCount():
    return len(_cards())


def nvmlDeviceGetHandleByIndex(index):
    if _cards()[index] == "forbidden":
        raise NVMLError("Insufficient Permissions")
    return index


def nvmlDeviceGetHandleByUUID(name):
    return name


def nvmlDeviceGetMigMode(index):
    if _cards()[index] != "sliced":
        raise NVMLError("Not Supported")
    return [NVML_DEVICE_MIG_ENABLE] * 2


def nvmlDeviceGetMaxMigDeviceCount(index):
    return 7


def nvmlDeviceGetMigDeviceHandleByIndex(index, place):
    if place not in (0, 2):
        raise NVMLError("Not Found")
    return f"MIG-{index}-{place}"


def nvmlDeviceGetName(index):
    return _cards()[index]


def nvmlDeviceGetUUID(handle, env=os.environ):
    """Each lab has cards of its own, or parallel tests would claim each other's."""
    is_slice, lab = isinstance(handle, str), env.get("LAB_ID", "0" * 12)[:12]
    return handle if is_slice else f"GPU-{handle}0000000-0000-0000-0000-{lab}"


def nvmlDeviceGetComputeRunningProcesses(index):
    with (FOLDER / "looks").open("a") as looks:
        looks.write(f"{index}\n")
    return [SimpleNamespace(pid=1)] if (FOLDER / f"active-{index}").exists() else []


def nvmlDeviceGetGraphicsRunningProcesses(index):
    return []


def _cards():
    return (FOLDER / "cards").read_text().splitlines()


class _Cuda:
    """CUDA's driver, which numbers a card called `fast` first."""

    def cuInit(self, flags):
        self.order = sorted(range(len(_cards())), key=lambda index: _cards()[index] != "fast")

    def cuDeviceGetCount(self, count):
        count[0] = len(self.order)

    def cuDeviceGet(self, device, number):
        device[0] = self.order[number]

    def cuDeviceGetUuid(self, raw, device):
        raw.raw = uuid.UUID(nvmlDeviceGetUUID(device.value).removeprefix("GPU-")).bytes


if __name__ == "pynvml":

    class _Library(ctypes.CDLL):
        def __new__(cls, name, *args, **options):
            return _Cuda() if name == "libcuda.so.1" else super().__new__(cls)

    ctypes.CDLL = _Library
