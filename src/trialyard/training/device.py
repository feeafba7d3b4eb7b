"""Chooses the device and the precision, and sets the device and the model up for speed."""

import ctypes
import multiprocessing
import os
import platform
import re
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack, contextmanager
from statistics import fmean
from typing import Any, TypeVar, cast

import torch
from torch import Tensor, nn

from trialyard.core.errors import InputError
from trialyard.core.gpus import visible_gpus
from trialyard.core.process import PRECISION_VARIABLE
from trialyard.core.text import say
from trialyard.models.bundles.networks.metadata import eval_mode

M_TRIM_THRESHOLD, M_MMAP_THRESHOLD = -1, -3  # from glibc's malloc.h
# The multiply-adds of a batch in the average layer, below which casts cost more than bf16 saves.
MIN_WORK_FOR_BF16 = {"cpu": 2e6, "cuda": 2e9}

Result = TypeVar("Result")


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


def say_device(device: torch.device, asked: str, precision: str = "fp32") -> None:
    say(f"training{' in bf16' * (precision == 'bf16')} on {describe_device(device, asked)}")


def call_on_device(name: str, function: Callable[..., Result], *arguments: Any) -> Result:
    """Call a function that uses the device `name`, in a process of its own if that is a GPU.

    A CUDA context lasts as long as its process. In a search's own process it would hold memory, and
    lock the trials out of a card in exclusive mode.
    """
    if pick_device(name).type != "cuda":
        return function(*arguments)
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        return process.submit(function, *arguments).result()


def has_native_bf16(device: torch.device) -> bool:
    """Return whether `device` has bf16 instructions. Without them, torch emulates bf16 slowly."""
    if device.type == "cuda":
        return bool(torch.version.cuda) and torch.cuda.get_device_capability(device) >= (8, 0)
    has_instructions = torch.cpu._is_avx512_bf16_supported()  # as every processor with AMX has
    return device.type == "cpu" and has_instructions and _onednn_may_use_bf16()


def _onednn_may_use_bf16() -> bool:
    return torch.backends.mkldnn.is_available() and torch.ops.mkldnn._is_mkldnn_bf16_supported()


def choose_precision(
    asked: str, model: nn.Module, batch: object, classifies: bool, resumed: str | None = None
) -> str:
    """Return "bf16" or "fp32" for training `model` on batches like `batch`.

    `auto` keeps the precision that a run is `resumed` from. Otherwise it takes bf16 for a
    classifier of images that gains by it. With 8 significant bits, a table's cells and a numeric
    target would lose digits that matter. No clock decides, so that a seed repeats a run.
    """
    if asked != "auto":
        return asked
    weights = list(model.parameters())
    if resumed and weights:
        return resumed if has_native_bf16(weights[0].device) else "fp32"
    if (forced := os.environ.get(PRECISION_VARIABLE) or "auto") != "auto":
        if forced not in ("fp32", "bf16"):
            raise InputError(f"{PRECISION_VARIABLE} must be auto, fp32 or bf16, got {forced!r}")
        return forced
    is_suitable = (
        classifies
        and isinstance(batch, Tensor)
        and batch.dim() == 4
        and weights
        and all(one.dtype == torch.float32 and not nn.parameter.is_lazy(one) for one in weights)
        and has_native_bf16(weights[0].device)
    )
    return "bf16" if is_suitable and _gains_by_bf16(model, cast(Tensor, batch)) else "fp32"


def _gains_by_bf16(model: nn.Module, batch: Tensor) -> bool:
    """Run two examples in bf16, which shows whether the model can, and how much work it does."""
    device = next(model.parameters()).device
    layers = [one for one in model.modules() if isinstance(one, nn.Linear | nn.Conv2d)]
    convolutions = (one for one in layers if isinstance(one, nn.Conv2d))
    if device.type == "cpu" and any(one.groups == one.in_channels > 1 for one in convolutions):
        return False  # oneDNN trains depthwise convolutions at half the speed in bf16
    work: list[float] = []

    def count(layer: Any, inputs: object, outputs: Tensor) -> None:
        work.append(outputs.numel() * layer.weight[0].numel())

    with ExitStack() as context:
        for layer in layers:
            context.enter_context(layer.register_forward_hook(count))
        try:
            with eval_mode(model), autocast(device, "bf16"):
                model(examples := batch[:2].to(device))
        except Exception:  # an operator has no bf16 kernel, or the model's own code refuses it
            return False
    return bool(work) and fmean(work) * len(batch) / len(examples) >= MIN_WORK_FOR_BF16[device.type]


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
