"""A stand-in for NVIDIA's libraries, to be imported as `pynvml`. Files beside it hold its state.

`cards` has a model's name a line, by PCI address. `active-N` says that a program runs on card N,
and `starts` gains a line each time that NVML is started.
"""

import ctypes
import shutil
from pathlib import Path
from types import SimpleNamespace

FOLDER = Path(__file__).parent
NVMLError = OSError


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
    return index


def nvmlDeviceGetName(index):
    return _cards()[index]


def nvmlDeviceGetUUID(index):
    return f"GPU-{index}0000000-0000-0000-0000-000000000000"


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
        raw.raw = bytes([device.value << 4]) + bytes(15)


if __name__ == "pynvml":

    class _Library(ctypes.CDLL):
        def __new__(cls, name, *args, **options):
            return _Cuda() if name == "libcuda.so.1" else super().__new__(cls)

    ctypes.CDLL = _Library
