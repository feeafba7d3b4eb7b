"""Chooses the device, and sets it and the model up for speed."""

import ctypes
import platform
import re
from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor, nn

from trialyard.core.errors import InputError
from trialyard.core.gpus import visible_gpus
from trialyard.core.text import say

M_TRIM_THRESHOLD, M_MMAP_THRESHOLD = -1, -3  # from glibc's malloc.h


def pick_device(name: str) -> torch.device:
    """Return the device that `name` asks for. Only `auto` falls back to another."""
    if not re.fullmatch(r"auto|cpu|mps|cuda(:[0-9]+)?", name := name.strip().lower()):
        raise InputError(f"device must be auto, cpu, cuda, cuda:N or mps, got {name!r}")
    if name == "cpu":
        return torch.device("cpu")
    # CUDA counts only the GPUs in CUDA_VISIBLE_DEVICES, which is how NNI assigns them.
    gpus = torch.cuda.device_count() if torch.cuda.is_available() else 0
    present = [f"cuda:{index}" for index in range(gpus) if not why_unusable(index)]
    present += ["mps", "cpu"] if torch.backends.mps.is_available() else ["cpu"]
    wanted = {"auto": present[0], "cuda": "cuda:0"}.get(name, name)
    if wanted not in present:
        why = wanted != "mps" and why_unusable(int(wanted.removeprefix("cuda:")))
        raise InputError(
            f"device {name} is not available; {why or 'this process has ' + ', '.join(present)}"
        )
    return torch.device(wanted)


def why_unusable(index: int = 0) -> str | None:
    """Return why torch cannot use a GPU that is present, or None if it can or there is none.

    It allocates nothing: a search's own process must not make a GPU look taken.
    """
    if not torch.cuda.is_available():
        if index >= len(visible_gpus()):
            return None
        if not torch.version.cuda:
            return f"torch {torch.__version__} is built without CUDA; install a CUDA build"
        try:
            torch.cuda.init()
        except RuntimeError as error:  # torch's words name the cause, such as an old driver
            cause = str(error).split(". ")[0]
            return f"{cause}; this torch needs a driver for CUDA {torch.version.cuda}"
        return None
    if index >= torch.cuda.device_count() or not torch.version.cuda:  # the latter is ROCm
        return None
    major, minor = torch.cuda.get_device_capability(index)
    built = re.findall(r"(sm|compute)_(\d+)(\d)", " ".join(torch.cuda.get_arch_list()))
    # Machine code (sm) runs within its major version, and PTX (compute) on any later card.
    if not built or any(
        (int(first), int(second)) <= (major, minor) and (kind == "compute" or int(first) == major)
        for kind, first, second in built
    ):
        return None
    return (
        f"torch {torch.__version__} has no code for the {torch.cuda.get_device_name(index)} "
        f"(compute capability {major}.{minor}); install a build that has"
    )


def describe_device(device: torch.device, asked: str) -> str:
    """Name the device, with the reason if `auto` had to pass over a GPU."""
    line = str(device)
    if device.type == "cuda":
        line += f" ({torch.cuda.get_device_name(device)})"
    if asked.strip().lower() == "auto" and (why := why_unusable()):
        line += f", since a GPU cannot be used: {why}"
    return line


def say_device(device: torch.device, asked: str) -> None:
    say(f"training on {describe_device(device, asked)}")


def prepare_model(model: nn.Module, device: torch.device, example: Tensor) -> None:
    """Move `model` to `device`, in the fastest memory layout that it can run in."""
    if device.type == "cuda":
        torch.cuda.set_device(device)
        torch.set_float32_matmul_precision("high")  # TF32; convolutions use it by default
    if device.type == "cpu":
        _keep_freed_memory()
    model.to(device)
    if not any(isinstance(module, nn.Conv2d) for module in model.modules()):
        return
    try:
        model.to(memory_format=torch.channels_last)
        with torch.no_grad():
            model.eval()(example.to(next(model.parameters())))
    except RuntimeError:  # it calls view() on a feature map, which needs the usual layout
        model.to(memory_format=torch.contiguous_format)


def _keep_freed_memory() -> None:
    """Stop glibc from returning each step's feature maps to the kernel, which is slow."""
    if platform.libc_ver()[0] == "glibc":
        libc = ctypes.CDLL(None)
        libc.mallopt(M_MMAP_THRESHOLD, 32 << 20)  # the most that it allows
        libc.mallopt(M_TRIM_THRESHOLD, 1 << 30)


def random_state(device: torch.device) -> dict[str, Tensor]:
    """Return the state of torch's global generators, on the CPU and on `device`."""
    state = {"cpu": torch.get_rng_state()}
    if device.type != "cpu":
        state[device.type] = torch.get_device_module(device).get_rng_state()
    return state


def set_random_state(state: dict[str, Tensor], device: torch.device) -> None:
    torch.set_rng_state(state["cpu"])
    if device.type != "cpu" and device.type in state:
        torch.get_device_module(device).set_rng_state(state[device.type])


def autocast(device: torch.device, precision: str) -> torch.autocast:
    # A CUDA graph cannot capture autocast's cache of cast weights.
    return torch.autocast(device.type, torch.bfloat16, precision == "bf16", cache_enabled=False)


@contextmanager
def flush_denormals() -> Iterator[None]:
    """Treat the tiniest floats as zero: they are slow, and dead units' momentum decays to them."""
    was_flushing = (torch.tensor(1e-30) * 1e-10).item() == 0
    torch.set_flush_denormal(True)
    try:
        yield
    finally:
        torch.set_flush_denormal(was_flushing)
